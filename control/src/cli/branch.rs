//! `flint branch`

use anyhow::ensure;
use chrono::{DateTime, SecondsFormat, Utc};
use clap::builder::BoolishValueParser;
use flint_control::api::{
    Branch, ChangeBranch, CreateBranch, DeleteBranch, Hold, MoveBranch, RenameBranch, Replicas,
};
use flint_control::branch_name::BranchName;
use flint_control::duration;
use flint_control::logins::Password;
use flint_control::restores::{RestoreBranch, RestoredBranch};
use flint_proto::agent_api::Name;

use crate::client::TenantApi;
use crate::{diff, endpoint, logins, output};

pub const EXAMPLES: &str = "\
Examples:
  flint branch create rescue --at '2026-01-31 14:30+01'
  flint endpoint start rescue-primary --branch rescue --primary
  flint branch create feature/login-fix --expires 7d
  flint branch restore main --at '10m ago'
  flint branch set main -c timezone=Europe/Berlin
  flint branch set rescue --suspend-after 5m
  flint branch replicas main 1 --max 8 -c shared_buffers=1GB
  psql \"$(flint branch url main --read)\"";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a branch, which copies nothing and has no endpoint yet
    #[command(after_help = EXAMPLES)]
    Create {
        name: BranchName,
        /// Its parent [default: main]
        #[arg(long, value_name = "BRANCH")]
        from: Option<BranchName>,
        /// An LSN, a time with its zone, or one like "10m ago" [default: the parent's end]
        #[arg(long, value_name = "LSN|TIME")]
        at: Option<String>,
        /// Delete it with its endpoints after a duration like 7d, or at a time with its zone
        #[arg(long, value_name = "TIME")]
        expires: Option<String>,
    },
    /// List the tenant's branches
    List,
    /// Change the Postgres settings of a branch and all its endpoints, its protection, or when it is suspended or expires
    #[command(group = clap::ArgGroup::new("change").args(["settings", "suspend_after", "expires", "protected"]).required(true).multiple(true))]
    Set {
        name: BranchName,
        /// A Postgres setting; running endpoints reload, or restart in turn if they must
        #[arg(short = 'c', value_name = "SETTING=VALUE", value_parser = endpoint::setting)]
        settings: Vec<(String, String)>,
        /// Stop its servers once they have been idle for this long; a connection starts them again
        #[arg(long, value_name = "TIME|never", value_parser = idle_seconds)]
        suspend_after: Option<std::option::Option<u32>>,
        /// Delete it with its endpoints after a duration like 7d, or at a time with its zone
        #[arg(long, value_name = "TIME|never")]
        expires: Option<String>,
        /// Protect it against deletion, expiry and reset
        #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
        protected: Option<bool>,
    },
    /// Take a branch back to a point; its URLs stay, and its state from before becomes a backup branch
    Restore {
        name: BranchName,
        /// An LSN, a time with its zone, or one like "10m ago" [default with --from: its end]
        #[arg(long, value_name = "LSN|TIME", required_unless_present = "from")]
        at: Option<String>,
        /// The branch whose history has the point, such as a backup [default: the branch itself]
        #[arg(long, value_name = "BRANCH")]
        from: Option<BranchName>,
    },
    /// Give a branch all that its parent has now; its URLs stay, and its state from before becomes a backup branch
    Reset { name: BranchName },
    /// Give a branch another name; its URLs and its endpoints stay as they are
    Rename { old: BranchName, new: BranchName },
    /// Move a branch's WAL to another group of safekeepers, while it serves
    Move {
        name: BranchName,
        #[arg(long, value_name = "GROUP")]
        to: Name,
    },
    /// Delete a branch for good
    Delete {
        name: BranchName,
        /// Also delete its endpoints, and all the branches below it with theirs
        #[arg(long)]
        cascade: bool,
    },
    /// Keep this many replicas of a branch running, spread over the agents
    Replicas {
        name: BranchName,
        count: u32,
        /// Let the number follow the load, from COUNT up to this
        #[arg(long, value_name = "N")]
        max: Option<u32>,
        /// How many sessions should be at work on a replica, on average [default: 2]
        #[arg(long, value_name = "SESSIONS", requires = "max")]
        target_load: Option<f64>,
        /// A Postgres setting for those that the controller makes
        #[arg(short = 'c', value_name = "SETTING=VALUE", value_parser = endpoint::setting)]
        settings: Vec<(String, String)>,
    },
    /// Give a role a new password on a branch, and print it
    Password {
        name: BranchName,
        /// The role [default: postgres]
        #[arg(long)]
        role: Option<String>,
        /// Take the password from standard input, in place of a random one
        #[arg(long)]
        stdin: bool,
    },
    /// Show how a branch's schema differs from its parent's, or from another branch's
    Diff(diff::Arguments),
    /// Print a URL of a branch, with its password
    Url(logins::Url),
}

fn is_never(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("never")
}

fn idle_seconds(text: &str) -> anyhow::Result<Option<u32>> {
    if is_never(text) {
        return Ok(None);
    }
    let seconds = flint_service::parse_duration(text).map_err(anyhow::Error::msg)?.as_secs();
    ensure!(seconds > 0, "give at least a second, or \"never\"");
    Ok(Some(seconds.try_into()?))
}

pub async fn run(api: &TenantApi, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create { name, from, at, expires } => {
            let expires = expires.filter(|it| !is_never(it));
            let created = api.create_branch(&name, &CreateBranch { from, at, expires }).await?;
            output::progress(match created.is_new {
                true => format!(
                    "branch \"{name}\" is new; any subscriptions that it has from its parent start disabled"
                ),
                false => format!("branch \"{name}\" exists already, and keeps its data"),
            });
            output::show(&created, |it| print_table(std::slice::from_ref(&it.branch)))
        }
        Command::List => output::show(&api.branches().await?, |all| print_table(all)),
        Command::Set {
            name,
            settings,
            suspend_after: suspend_after_seconds,
            expires,
            protected,
        } => {
            let settings = settings.into_iter().map(|(name, value)| (name, Some(value))).collect();
            let expires = expires.map(|text| Some(text).filter(|it| !is_never(it)));
            let change = ChangeBranch { settings, suspend_after_seconds, expires, protected };
            output::quietly(&api.change_branch(&name, &change).await?)
        }
        Command::Restore { name, at, from } => {
            let request = RestoreBranch { from, at, request_id: None };
            print_restored(&api.restore_branch(&name, &request).await?)
        }
        Command::Reset { name } => print_restored(&api.reset_branch(&name).await?),
        Command::Rename { old, new } => {
            output::quietly(&api.rename_branch(&old, &RenameBranch { to: new }).await?)
        }
        Command::Move { name, to } => {
            output::quietly(&api.move_branch(&name, &MoveBranch { to }).await?)
        }
        Command::Delete { name, cascade } => {
            api.delete_branch(&name, DeleteBranch { cascade }).await?;
            output::deleted(&name)
        }
        Command::Replicas { name, count, max, target_load, settings } => {
            let plan =
                Replicas { count, max, target_load, settings: settings.into_iter().collect() };
            output::quietly(&api.set_replicas(&name, &plan).await?)
        }
        Command::Password { name, role, stdin } => {
            let password = logins::password_from_stdin(stdin)?;
            output::show(&api.set_password(&name, &Password { role, password }).await?, |set| {
                set.password.as_ref().filter(|_| !stdin).map_or(Ok(()), output::result)
            })
        }
        Command::Diff(arguments) => diff::run(api, arguments).await,
        Command::Url(arguments) => logins::print_url(api, arguments).await,
    }
}

fn print_restored(restored: &RestoredBranch) -> anyhow::Result<()> {
    let RestoredBranch { branch, backup, disabled_subscriptions } = restored;
    let Branch { name, origin, .. } = branch;
    output::progress(format!(
        "branch \"{name}\" has the data as of {} ({})",
        origin.lsn,
        in_seconds(origin.time)
    ));
    if let Some(Branch { name, expires_at: Some(time), .. }) = backup {
        output::progress(format!(
            "its earlier state is in branch \"{name}\" until {}; to undo this, restore it --from that branch",
            in_seconds(*time)
        ));
    }
    for subscription in disabled_subscriptions {
        output::progress(format!(
            "{subscription} is disabled, because its slot on the publisher is past this point or is another branch's"
        ));
    }
    output::show(restored, |_| {
        print_table(&Vec::from_iter([branch].into_iter().chain(backup).cloned()))
    })
}

pub fn list_holds(holds: &[Hold]) -> String {
    let each = holds.iter().map(|it| format!("{} {} at {}", it.kind, it.name, it.lsn));
    each.collect::<Vec<_>>().join(", ")
}

fn in_seconds(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}

fn print_table(branches: &[Branch]) -> anyhow::Result<()> {
    let rows = branches.iter().map(|it| {
        [
            it.name.to_string(),
            output::or_dash(it.parent.as_ref()),
            it.origin.lsn.to_string(),
            in_seconds(it.history_start.time),
            match it.replicas.max {
                Some(max) => format!("{} to {max}", it.replicas.count),
                None => it.replicas.count.to_string(),
            },
            it.suspend_after_seconds.map_or("never".into(), duration::format),
            match it.protected {
                true => "protected".into(),
                false => it.expires_at.map_or("never".into(), in_seconds),
            },
            list_holds(&it.held_by),
        ]
    });
    let header = [
        "BRANCH",
        "PARENT",
        "BEGINS AT",
        "HISTORY FROM",
        "REPLICAS KEPT",
        "SUSPEND AFTER",
        "EXPIRES",
        "HELD BACK BY",
    ];
    output::table(header, rows)
}
