//! `flint upgrade`

use std::collections::BTreeSet;

use anyhow::ensure;
use flint_control::api::{EndpointState, FIRST_TENANT, UpgradeQuery};
use flint_control::branch_name::BranchName;
use flint_proto::agent_api::Name;
use serde::Serialize;

use crate::client::Api;
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// Upgrade every tenant's endpoints, and not only those of --tenant
    #[arg(long)]
    all: bool,
}

#[derive(Serialize)]
struct Outcome {
    tenant: Name,
    branch: BranchName,
    steps: Vec<String>,
    error: Option<String>,
}

pub async fn run(
    api: &Api,
    tenant: Option<Name>,
    Arguments { all }: Arguments,
) -> anyhow::Result<()> {
    let status = match tenant {
        Some(_) if all => anyhow::bail!("give either --all or --tenant"),
        Some(tenant) => api.tenant(&tenant).status(),
        None if all => api.status(),
        None => api.tenant(&FIRST_TENANT.parse()?).status(),
    };
    // A compute on a host that does not answer may be outdated too.
    let mut endpoints = status.await?.endpoints;
    endpoints.retain(|it| it.is_outdated || it.state == EndpointState::Unknown);
    let mut outcomes = Vec::new();
    for (tenant, branch) in
        BTreeSet::from_iter(endpoints.into_iter().map(|it| (it.tenant, it.branch)))
    {
        outcomes.push(upgrade_branch(api, tenant, branch).await);
    }
    let failed = outcomes.iter().filter(|it| it.error.is_some());
    let failed = Vec::from_iter(failed.map(|it| format!("{}/{}", it.tenant, it.branch)));
    output::quietly(&outcomes)?;
    ensure!(failed.is_empty(), "these branches are not upgraded: {}", failed.join(", "));
    output::progress("No running endpoint is outdated.");
    Ok(())
}

async fn upgrade_branch(api: &Api, tenant: Name, branch: BranchName) -> Outcome {
    let (api, mut steps) = (api.tenant(&tenant), Vec::new());
    let say = |news: &str| output::progress(format_args!("{tenant}/{branch}: {news}"));
    let error = loop {
        match api.upgrade(&branch, UpgradeQuery { one_step: true }).await {
            Ok(done) if done.steps.is_empty() => break None,
            Ok(done) => steps.extend(done.steps.into_iter().inspect(|it| say(it))),
            Err(error) => break Some(error.to_string()),
        }
    };
    error.iter().for_each(|it| say(it));
    Outcome { tenant, branch, steps, error }
}
