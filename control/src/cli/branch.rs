//! `flint branch`

use anyhow::Context;
use flint_control::api::{Branch, ChangeBranch, CreateBranch, Hold, Password, Replicas};
use flint_proto::agent_api::Name;

use crate::client::TenantApi;
use crate::{endpoint, output};

pub const EXAMPLES: &str = "\
Examples:
  flint branch create rescue --at '2026-01-31 14:30+01'
  flint endpoint start rescue-primary --branch rescue --primary
  flint branch set main -c timezone=Europe/Berlin
  flint branch replicas main 3 -c shared_buffers=1GB
  psql \"$(flint branch url main --read)\"";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a branch, which copies nothing and has no endpoint yet
    #[command(after_help = EXAMPLES)]
    Create {
        name: Name,
        /// Its parent [default: main]
        #[arg(long, value_name = "BRANCH")]
        from: Option<Name>,
        /// An LSN, a time with its zone, or one like "10m ago" [default: the parent's end]
        #[arg(long, value_name = "LSN|TIME")]
        at: Option<String>,
    },
    /// List the tenant's branches
    List,
    /// Change the Postgres settings of a branch, and of all its endpoints
    Set {
        name: Name,
        /// A Postgres setting; running endpoints reload, or restart in turn if they must
        #[arg(short = 'c', value_name = "SETTING=VALUE", value_parser = endpoint::setting, required = true)]
        settings: Vec<(String, String)>,
    },
    /// Delete a branch that has no endpoint and no branch of its own, for good
    Delete { name: Name },
    /// Keep this many replicas of a branch running, spread over the agents
    Replicas {
        name: Name,
        count: u32,
        /// A Postgres setting for those that the controller makes
        #[arg(short = 'c', value_name = "SETTING=VALUE", value_parser = endpoint::setting)]
        settings: Vec<(String, String)>,
    },
    /// Give a role a new password on a branch, and print it
    Password {
        name: Name,
        /// The role [default: postgres]
        #[arg(long)]
        role: Option<String>,
        /// Take the password from standard input, in place of a random one
        #[arg(long)]
        stdin: bool,
    },
    /// Print a URL of a branch, with its password
    Url {
        name: Name,
        #[command(flatten)]
        kind: UrlKind,
    },
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct UrlKind {
    /// For whichever endpoint is the primary
    #[arg(long)]
    write: bool,
    /// For any replica, or else the primary
    #[arg(long)]
    read: bool,
    /// For pg_receivewal or a stock standby, to stream the branch's WAL
    #[arg(long)]
    wal: bool,
}

pub async fn run(api: &TenantApi, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create { name, from, at } => {
            let branch = api.create_branch(&name, &CreateBranch { from, at }).await?;
            output::progress(
                "any subscriptions that the branch has from its parent start disabled",
            );
            output::show(&branch, |one| print_table(std::slice::from_ref(one)))
        }
        Command::List => output::show(&api.branches().await?, |all| print_table(all)),
        Command::Set { name, settings } => {
            let settings = settings.into_iter().map(|(name, value)| (name, Some(value))).collect();
            output::quietly(&api.change_branch(&name, &ChangeBranch { settings }).await?)
        }
        Command::Delete { name } => {
            api.delete_branch(&name).await?;
            output::deleted(&name)
        }
        Command::Replicas { name, count, settings } => {
            let plan = Replicas { count, settings: settings.into_iter().collect() };
            output::quietly(&api.set_replicas(&name, &plan).await?)
        }
        Command::Password { name, role, stdin } => {
            let text = stdin.then(|| std::io::read_to_string(std::io::stdin())).transpose()?;
            let password = text.map(|it| {
                it.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned()
            });
            output::show(&api.set_password(&name, &Password { role, password }).await?, |set| {
                set.password.as_ref().filter(|_| !stdin).map_or(Ok(()), output::result)
            })
        }
        Command::Url { name, kind } => {
            let urls = api.branch_urls(&name).await?;
            let url = match kind {
                UrlKind { write: true, .. } => urls.write,
                UrlKind { read: true, .. } => urls.read,
                _ => Some(urls.wal),
            };
            let url = url.with_context(|| format!("branch \"{name}\" has no endpoint"))?;
            output::show(&serde_json::json!({"url": url}), |_| output::result(&url))
        }
    }
}

pub fn list_holds(holds: &[Hold]) -> String {
    let each = holds.iter().map(|it| format!("{} {} at {}", it.kind, it.name, it.lsn));
    each.collect::<Vec<_>>().join(", ")
}

fn print_table(branches: &[Branch]) -> anyhow::Result<()> {
    let rows = branches.iter().map(|it| {
        [
            it.name.to_string(),
            output::or_dash(it.parent.as_ref()),
            it.origin.lsn.to_string(),
            it.history_start.time.to_rfc3339_opts(chrono::SecondsFormat::Secs, true),
            it.replicas.count.to_string(),
            list_holds(&it.held_by),
        ]
    });
    let header = ["BRANCH", "PARENT", "BEGINS AT", "HISTORY FROM", "REPLICAS KEPT", "HELD BACK BY"];
    output::table(header, rows)
}
