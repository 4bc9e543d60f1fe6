//! `flint tenant`

use anyhow::{bail, ensure};
use flint_control::api::{
    ChangeTenant, DeleteTenant, DeletedTenant, MoveTenant, Tenant, UndeleteTenant,
};
use flint_control::duration;
use flint_control::point::Point;
use flint_proto::TenantId;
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
  flint tenant undelete shop --as shop-before
  flint tenant set shop --host-rule user=postgres,address=10.0.0.0/8 \\
      --host-rule user=postgres,reject --host-rule all";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an empty cluster with the branch main and no endpoint, unless it exists
    Create { name: Name },
    /// List the tenants
    List {
        /// List those that can be undeleted instead
        #[arg(long)]
        deleted: bool,
    },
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
        /// of database=NAME, user=NAME, address=NETWORK, tls or no-tls, and a final reject,
        /// gss=REALM or ldap=URL, with commas between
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
    /// Stop a tenant's endpoints, URLs and tokens and free its name; its data goes after a day
    Delete {
        name: Name,
        /// Remove its data now, so that it cannot be undeleted
        #[arg(long)]
        now: bool,
    },
    /// Bring a deleted tenant back, with its branches, endpoints, URLs and tokens
    Undelete {
        name: Name,
        /// Which one, if several were deleted with that name [default: the last]
        #[arg(long)]
        id: Option<TenantId>,
        /// Give it this name, for instance because its own has been taken
        #[arg(long = "as", value_name = "NEW")]
        new_name: Option<Name>,
    },
    /// Remove a deleted tenant's data now, so that it cannot be undeleted
    Purge {
        name: Name,
        /// Which one, if several were deleted with that name
        #[arg(long)]
        id: Option<TenantId>,
    },
}

fn host_rule(text: &str) -> anyhow::Result<HostRule> {
    // An LDAP name has commas, so it takes the rest of the text.
    let (text, ldap) = match text.split_once("ldap=") {
        Some((before, url)) => (before.trim_end(), Some(url.trim().into())),
        None => (text, None),
    };
    ensure!(ldap.is_some() || !text.is_empty(), "the rule is empty");
    let mut rule = HostRule { ldap, ..HostRule::default() };
    for word in text.split_terminator(',').map(str::trim) {
        match word.split_once('=') {
            Some(("database", name)) => rule.database = Some(name.into()),
            Some(("user", name)) => rule.user = Some(name.into()),
            Some(("address", network)) => rule.address = Some(network.into()),
            Some(("gss", realm)) => rule.gss = Some(realm.into()),
            None if word == "reject" => rule.reject = true,
            None if word == "tls" || word == "no-tls" => rule.tls = Some(word == "tls"),
            None if word == "all" => {}
            _ => bail!(
                "{word:?} is none of all, database=NAME, user=NAME, address=NETWORK, tls, no-tls, \
                 reject, gss=REALM and ldap=URL"
            ),
        }
    }
    Ok(rule)
}

pub async fn run(api: &Api, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create { name } => announce(&api.tenant(&name).create().await?),
        Command::List { deleted: false } => {
            output::show(&api.tenants().await?, |all| print_table(all))
        }
        Command::List { deleted: true } => output::show(&deleted(api).await?, |all| {
            let rows = all.iter().map(|it| {
                let [at, until] = [it.deleted_at, it.purge_at].map(Point::Time);
                [it.name.to_string(), it.id.to_string(), at.to_string(), until.to_string()]
            });
            output::table(["TENANT", "ID", "DELETED", "KEPT UNTIL"], rows)
        }),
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
        Command::Delete { name, now } => {
            api.tenant(&name).delete(&DeleteTenant { now }).await?;
            if !now && let Ok([.., last]) = deleted_as(api, &name, None).await.as_deref() {
                let until = Point::Time(last.purge_at);
                output::progress(format_args!(
                    "`flint tenant undelete {name}` brings it back until {until}"
                ));
            }
            output::deleted(&name)
        }
        Command::Undelete { name, mut id, new_name } => {
            if id.is_some() || new_name.is_some() {
                id = deleted_as(api, &name, id).await?.pop().map(|it| it.id);
            }
            let tenant = api.tenant(&new_name.unwrap_or(name)).undelete(&UndeleteTenant { id });
            output::show(&tenant.await?, |one| print_table(std::slice::from_ref(one)))
        }
        Command::Purge { name, id } => match &deleted_as(api, &name, id).await?[..] {
            [only] => {
                api.purge_tenant(only.id).await?;
                output::deleted(&name)
            }
            all => bail!(
                "{} tenants were deleted as \"{name}\"; give the --id that `flint tenant list --deleted` shows",
                all.len()
            ),
        },
    }
}

/// The oldest deletion is first.
async fn deleted(api: &Api) -> anyhow::Result<Vec<DeletedTenant>> {
    let mut all = api.deleted_tenants().await?;
    all.sort_by_key(|it| it.deleted_at);
    Ok(all)
}

/// Fails if there is none.
async fn deleted_as(
    api: &Api,
    name: &Name,
    id: Option<TenantId>,
) -> anyhow::Result<Vec<DeletedTenant>> {
    let mut all = deleted(api).await?;
    all.retain(|it| it.name == *name && id.is_none_or(|id| id == it.id));
    let with_id = id.map(|id| format!(" with the id {id}")).unwrap_or_default();
    ensure!(!all.is_empty(), "there is no deleted tenant \"{name}\"{with_id}");
    Ok(all)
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
