//! The Job that follows an install, an upgrade or a rollback. Its deadline bounds its waits.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::ValueEnum;
use flint_client::{Client, Server, TRANSFER_TIMEOUT};
use flint_control::api::{Node, Page};
use flint_service::Token;
use reqwest::Method;

use crate::api::Api;
use crate::order::{self, Set, Step};
use crate::part::Part;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Settings {
    /// What the names of the chart's objects begin with
    name: String,
    /// The origin of the controllers
    #[arg(long)]
    controller: String,
    /// The authority of their certificate
    #[arg(long)]
    ca_file: PathBuf,
    /// An admin token
    #[arg(long)]
    token_file: PathBuf,
}

pub async fn run(Settings { name, controller, ca_file, token_file }: Settings) -> Result<()> {
    let client = Client::for_api(&controller, Token::load(&token_file)?, Some(&ca_file))?;
    let (api, controller, mut said) = (Api::open()?, client.server(&controller), String::new());
    while let Err(error) = advance(&name, &api, &controller).await {
        let cause = format!("{error:#}");
        if cause != said {
            tracing::info!("{cause}");
            said = cause;
        }
        tokio::time::sleep(INTERVAL).await;
    }
    Ok(())
}

/// Takes steps until there is none left, or fails with the reason to wait.
async fn advance(name: &str, api: &Api, controller: &Server) -> Result<()> {
    loop {
        // This call can be slow, and what Kubernetes says must be fresh.
        let nodes = nodes(controller).await;
        let mut sets = Vec::new();
        for &part in Part::value_variants() {
            let name = format!("{name}-{part}");
            sets.push(Set { part, state: api.stateful_set(&name).await?, name });
        }
        match order::next(&sets, &api.pods().await?, nodes.as_deref().unwrap_or_default()) {
            Step::Evict(pod) => {
                api.evict(pod).await?;
                tracing::info!("replacing {}", pod.name);
            }
            Step::Delete(node) => {
                let call = controller.call(Method::DELETE, &format!("/v1/nodes/{node}"));
                call.timeout(TRANSFER_TIMEOUT).await?;
                tracing::info!("deleted the node {node}");
            }
            Step::Await(what) => match &nodes {
                Ok(_) => bail!("waiting for {what}"),
                Err(error) => bail!("waiting for {what}: {error}"),
            },
            Step::Done => return Ok(()),
        }
    }
}

async fn nodes(controller: &Server) -> Result<Vec<Node>> {
    let (mut all, mut after) = (Vec::new(), None);
    loop {
        let call = controller.call(Method::GET, "/v1/nodes").query(&[("after", after)]);
        let page: Page<Node> = call.json_answer().await?;
        all.extend(page.items);
        if page.next.is_none() {
            return Ok(all);
        }
        after = page.next;
    }
}
