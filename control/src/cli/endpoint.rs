//! `flint endpoint`

use anyhow::Context;
use flint_control::api::{Drain, Endpoint, StartEndpoint};
use flint_proto::agent_api::{Name, Role};

use crate::output;
use crate::target::Api;

pub const EXAMPLES: &str = "\
Examples:
  flint endpoint start reports -c work_mem=64MB
  flint endpoint start second --warm-from reports
  flint endpoint start before --at '10m ago'
  flint endpoint stop reports --drain 1m";

#[derive(clap::Args)]
pub struct Ending {
    name: Name,
    /// How long its transactions get to finish [default: 0s for a primary, and otherwise 5s]
    #[arg(long, value_name = "TIME", value_parser = crate::tenant::seconds)]
    drain: Option<u32>,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start an endpoint, making it if it is new, and print its URL when it takes queries
    #[command(after_help = EXAMPLES)]
    Start {
        name: Name,
        /// The branch of a new endpoint [default: main]
        #[arg(long)]
        branch: Option<Name>,
        /// Make it the branch's primary
        #[arg(long, conflicts_with = "replica")]
        primary: bool,
        /// Make it a replica, as a new endpoint is by default
        #[arg(long)]
        replica: bool,
        /// Make it a reader that stays at an LSN, a time with its zone, or one like "10m ago"
        #[arg(long, value_name = "LSN|TIME", conflicts_with_all = ["primary", "replica"])]
        at: Option<String>,
        /// Have it read, in the background, the pages that this running endpoint has cached
        #[arg(long, value_name = "ENDPOINT")]
        warm_from: Option<Name>,
        /// A Postgres setting, for the branch on a primary and otherwise for this endpoint alone
        #[arg(short = 'c', value_name = "SETTING=VALUE", value_parser = setting)]
        settings: Vec<(String, String)>,
    },
    /// Print an endpoint's URL, with its password
    Url { name: Name },
    /// List the tenant's endpoints
    List,
    /// Stop the branch's primary and make this replica the next
    ///
    /// It keeps its connections, unless the branch's settings need a restart.
    Promote { name: Name },
    /// Stop an endpoint; it keeps its URL and its settings
    Stop(Ending),
    /// Stop an endpoint and free its name; the branch keeps the data
    Delete(Ending),
}

/// Takes a name as `postgres -c` does: in any case, and with hyphens for underscores.
pub fn setting(text: &str) -> anyhow::Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write it as SETTING=VALUE")?;
    Ok((name.trim().replace('-', "_").to_ascii_lowercase(), value.to_owned()))
}

pub async fn run(api: &Api, tenant: &Name, command: Command) -> anyhow::Result<()> {
    let path = format!("/v1/tenants/{tenant}/endpoints");
    match command {
        Command::Start { name, branch, primary, replica, at, warm_from, settings } => {
            let role = primary.then_some(Role::Primary).or(replica.then_some(Role::Replica));
            let settings = settings.into_iter().map(|(name, value)| (name, Some(value))).collect();
            let request = StartEndpoint { branch, role, at, settings, warm_from };
            print_url(api.fetch(api.post(&format!("{path}/{name}/start")).json(&request)).await?)
        }
        Command::Url { name } => print_url(api.fetch(api.get(&format!("{path}/{name}"))).await?),
        Command::List => output::show(&api.list(&path).await?, |all| print_table(all, tenant)),
        Command::Promote { name } => {
            print_url(api.fetch(api.post(&format!("{path}/{name}/promote"))).await?)
        }
        Command::Stop(Ending { name, drain }) => {
            let call =
                api.post(&format!("{path}/{name}/stop")).query(&Drain { drain_seconds: drain });
            output::quietly(&api.fetch::<Endpoint>(call).await?)
        }
        Command::Delete(Ending { name, drain }) => {
            api.send(api.delete(&format!("{path}/{name}")).query(&Drain { drain_seconds: drain }))
                .await?;
            output::deleted(&name)
        }
    }
}

fn print_url(endpoint: Endpoint) -> anyhow::Result<()> {
    for subscription in &endpoint.disabled_subscriptions {
        output::progress(format_args!(
            "{subscription} is disabled on this branch, because its slot is the parent's"
        ));
    }
    output::show(&endpoint, |it| {
        output::result(it.url.as_ref().context("the controller's answer has no URL")?)
    })
}

/// Endpoints of other tenants than `tenant` are shown as `TENANT/NAME`.
pub fn print_table(endpoints: &[Endpoint], tenant: &Name) -> anyhow::Result<()> {
    let rows = endpoints.iter().map(|endpoint| {
        let Endpoint { name, state, .. } = endpoint;
        [
            match endpoint.tenant == *tenant {
                true => name.to_string(),
                false => format!("{}/{name}", endpoint.tenant),
            },
            endpoint.branch.to_string(),
            endpoint.at.map_or(endpoint.role.as_str().into(), |lsn| format!("reader at {lsn}")),
            endpoint.address.clone(),
            match endpoint.lag {
                Some(lag) if lag.bytes == 0 => "0".into(),
                Some(lag) => format!("{:.3}s", lag.seconds),
                None => output::or_dash(endpoint.lag_is_stale.then_some("stale")),
            },
            match &endpoint.error {
                Some(error) => format!("{}: {}", state.as_str(), error.replace('\n', " ")),
                None => state.as_str().to_owned(),
            },
        ]
    });
    output::table(["ENDPOINT", "BRANCH", "ROLE", "ADDRESS", "LAG", "STATE"], rows)
}
