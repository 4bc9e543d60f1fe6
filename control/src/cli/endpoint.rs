//! `flint endpoint`

use anyhow::Context;
use axum::http::StatusCode;
use flint_control::api::{Drain, Endpoint, Promotion, StartEndpoint};
use flint_control::branch_name::BranchName;
use flint_proto::agent_api::{Name, Role};

use crate::client::TenantApi;
use crate::output;

pub const EXAMPLES: &str = "\
Examples:
  flint endpoint start reports -c work_mem=64MB
  flint endpoint start second --warm-from reports
  flint endpoint start before --at '10m ago'
  flint endpoint stop reports --drain 1m";
/// Two names are alike if at most three letters in ten differ.
const SIMILARITY_MIN: f64 = 0.7;

#[derive(clap::Args)]
pub struct StopArguments {
    name: Name,
    /// How long its transactions get to finish [default: 0s for a primary, and otherwise 5s]
    #[arg(long, value_name = "TIME", value_parser = crate::limits::seconds)]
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
        branch: Option<BranchName>,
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
    /// It keeps its connections, unless the branch's settings need a restart. In a tenant that follows
    /// a stock primary, this is the cutover: it ends the writes there, and waits for the last commit.
    Promote {
        name: Name,
        /// Cut over even if the followed primary is unreachable, or has data that Flint lacks
        #[arg(long)]
        accept_loss: bool,
        /// Cut over from a primary that you have shut down: its "Latest checkpoint location"
        #[arg(long, value_name = "LSN", conflicts_with = "accept_loss")]
        stopped_at: Option<flint_pg::Lsn>,
    },
    /// Stop an endpoint; it keeps its URL and its settings
    Stop(StopArguments),
    /// Stop an endpoint and free its name; the branch keeps the data
    Delete(StopArguments),
}

/// Takes a name as `postgres -c` does: in any case, and with hyphens for underscores.
pub fn setting(text: &str) -> anyhow::Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write it as SETTING=VALUE")?;
    Ok((name.trim().replace('-', "_").to_ascii_lowercase(), value.to_owned()))
}

pub async fn run(api: &TenantApi, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Start { name, branch, primary, replica, at, warm_from, settings } => {
            let role = primary.then_some(Role::Primary).or(replica.then_some(Role::Replica));
            let settings = settings.into_iter().map(|(name, value)| (name, Some(value))).collect();
            start(api, &name, &StartEndpoint { branch, role, at, settings, warm_from }).await
        }
        Command::Url { name } => print_url(api.endpoint(&name).await?),
        Command::List => output::show(&api.endpoints().await?, |all| print_table(all, &api.name)),
        Command::Promote { name, accept_loss, stopped_at } => {
            print_url(api.promote_endpoint(&name, Promotion { accept_loss, stopped_at }).await?)
        }
        Command::Stop(StopArguments { name, drain }) => {
            output::quietly(&api.stop_endpoint(&name, Drain { drain_seconds: drain }).await?)
        }
        Command::Delete(StopArguments { name, drain }) => {
            api.delete_endpoint(&name, Drain { drain_seconds: drain }).await?;
            output::deleted(&name)
        }
    }
}

/// A mistyped name makes a new endpoint, so the user is told when that has happened.
async fn start(api: &TenantApi, name: &Name, how: &StartEndpoint) -> anyhow::Result<()> {
    if !api.endpoint(name).await.is_err_and(|it| it.status() == Some(StatusCode::NOT_FOUND)) {
        return print_url(api.start_endpoint(name, how).await?);
    }
    let (started, others) = tokio::join!(api.start_endpoint(name, how), api.endpoints());
    let (started, others) = (started?, others.unwrap_or_default());
    let role = if started.at.is_some() { "reader" } else { started.role.as_str() };
    let hint = nearest(name, &others).map(|other| format!("; did you mean \"{other}\"?"));
    let (branch, hint) = (&started.branch, hint.unwrap_or_default());
    output::progress(format!("endpoint \"{name}\" is a new {role} of branch \"{branch}\"{hint}"));
    print_url(started)
}

/// Returns the other endpoint's name that is most like `name`, if any is alike.
fn nearest<'a>(name: &Name, endpoints: &'a [Endpoint]) -> Option<&'a Name> {
    let lower = |name: &Name| name.as_str().to_ascii_lowercase();
    let others = endpoints.iter().map(|it| &it.name).filter(|other| *other != name);
    let scored =
        others.map(|it| (strsim::normalized_damerau_levenshtein(&lower(name), &lower(it)), it));
    let (similarity, best) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (similarity >= SIMILARITY_MIN).then_some(best)
}

fn print_url(endpoint: Endpoint) -> anyhow::Result<()> {
    for subscription in &endpoint.disabled_subscriptions {
        output::progress(format_args!(
            "{subscription} is disabled on this branch, because its slot is the parent's or has moved on"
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
                Some(error) => format!("{state}: {}", error.replace('\n', " ")),
                None if endpoint.is_outdated => format!("{state}, outdated"),
                None => state.to_string(),
            },
        ]
    });
    output::table(["ENDPOINT", "BRANCH", "ROLE", "ADDRESS", "LAG", "STATE"], rows)
}
