//! `flint tenant`

use anyhow::bail;
use flint_control::api::{ChangeTenant, MoveTenant, Tenant};
use flint_control::duration;
use flint_proto::agent_api::{HostRule, Name};

use crate::client::Api;
use crate::limits::seconds;
use crate::{limits, output, usage};

pub const EXAMPLES: &str = "\
Examples:
  flint tenant create shop
  flint tenant set shop --history 7d
  flint tenant set shop --cpu 1.5 --memory 2GB --disk 20GB --storage 100GB
  flint tenant usage shop
  flint tenant move shop --to pageserver-3
  flint tenant set shop --host-rule user=postgres,address=10.0.0.0/8 \\
      --host-rule user=postgres,reject --host-rule all";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an empty cluster with the branch main and no endpoint, unless it exists
    Create { name: Name },
    /// List the tenants
    List,
    /// Change a tenant's history window, host rules or limits
    #[command(after_help = EXAMPLES)]
    Set {
        name: Name,
        /// How far back its branches can be read; a day at first
        #[arg(long, value_name = "TIME", value_parser = seconds)]
        history: Option<u32>,
        /// How much further back a replica that is behind can hold that; six hours at first
        #[arg(long, value_name = "TIME", value_parser = seconds)]
        replica_lease: Option<u32>,
        /// Replaces the rules, of which the first that matches a login decides: "all", or some
        /// of database=NAME, user=NAME, address=NETWORK, tls or no-tls, and reject, with commas between
        #[arg(long, value_name = "RULE", value_parser = host_rule)]
        host_rule: Vec<HostRule>,
        #[command(flatten)]
        limits: Box<limits::Flags>,
    },
    /// Show what a tenant and each of its branches use, with its limits
    Usage { name: Name },
    /// Move one of a tenant's copies to another page server, while it serves
    Move {
        name: Name,
        #[arg(long, value_name = "PAGESERVER")]
        to: Name,
        /// The page server that it leaves [default: one in the same zone, or else the busiest]
        #[arg(long, value_name = "PAGESERVER")]
        from: Option<Name>,
    },
    /// Delete a tenant with its endpoints and all its data, for good
    Delete { name: Name },
}

fn host_rule(text: &str) -> anyhow::Result<HostRule> {
    let mut rule = HostRule::default();
    for word in text.split(',').map(str::trim) {
        match word.split_once('=') {
            Some(("database", name)) => rule.database = Some(name.into()),
            Some(("user", name)) => rule.user = Some(name.into()),
            Some(("address", network)) => rule.address = Some(network.into()),
            None if word == "reject" => rule.reject = true,
            None if word == "tls" || word == "no-tls" => rule.tls = Some(word == "tls"),
            None if word == "all" => {}
            _ => bail!(
                "{word:?} is none of all, database=NAME, user=NAME, address=NETWORK, tls, no-tls and reject"
            ),
        }
    }
    Ok(rule)
}

pub async fn run(api: &Api, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create { name } => announce(&api.tenant(&name).create().await?),
        Command::List => output::show(&api.tenants().await?, |all| print_table(all)),
        Command::Set { name, history, replica_lease, host_rule, limits } => {
            let change = ChangeTenant {
                history_seconds: history,
                replica_lease_seconds: replica_lease,
                host_rules: Some(host_rule).filter(|rules| !rules.is_empty()),
                limits: limits.changes()?,
            };
            let tenant = api.tenant(&name).change(&change).await?;
            if change.limits.keys().any(|name| name.starts_with("history_")) {
                limits::warn_if_out_of_bounds(&tenant);
            }
            output::show(&tenant, |one| {
                print_table(std::slice::from_ref(one))?;
                limits::print(&one.limits)
            })
        }
        Command::Usage { name } => output::show(&api.tenant(&name).usage().await?, usage::print),
        Command::Move { name, to, from } => {
            let tenant = api.tenant(&name).move_to(&MoveTenant { to, from }).await?;
            output::show(&tenant, |one| print_table(std::slice::from_ref(one)))
        }
        Command::Delete { name } => {
            api.tenant(&name).delete().await?;
            output::deleted(&name)
        }
    }
}

fn print_table(tenants: &[Tenant]) -> anyhow::Result<()> {
    let rows = tenants.iter().map(|it| {
        let (history, lease) =
            (duration::format(it.history_seconds), duration::format(it.replica_lease_seconds));
        let servers = Vec::from_iter(it.pageservers.iter().map(Name::as_str)).join(",");
        [
            it.name.to_string(),
            it.id.to_string(),
            history,
            lease,
            it.host_rules.len().to_string(),
            servers,
        ]
    });
    output::table(["TENANT", "ID", "HISTORY", "REPLICA LEASE", "HOST RULES", "PAGE SERVERS"], rows)
}

pub fn announce(tenant: &Tenant) -> anyhow::Result<()> {
    let name = &tenant.name;
    output::progress(format_args!(
        "tenant \"{name}\" is ready; `flint --tenant {name} endpoint start primary --primary` starts it"
    ));
    output::quietly(tenant)
}
