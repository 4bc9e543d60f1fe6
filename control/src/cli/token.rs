//! `flint token`

use anyhow::{Context, ensure};
use flint_control::api::{ApiToken, CreateToken};
use flint_control::branch_pattern::BranchPattern;
use flint_proto::agent_api::Name;

use crate::client::Api;
use crate::output;

pub const EXAMPLES: &str = "\
Examples:
  flint token create shop-ci --tenant shop --branches 'ci-*'
  flint token create shop-dashboard --tenant shop --read-only
  flint token create operations --admin";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a new secret for --tenant or --admin; the token's earlier secret ends at once
    Create {
        name: Name,
        /// It may do everything
        #[arg(long)]
        admin: bool,
        /// It is only for the tenant's branches whose names match, like 'ci-*', and their endpoints
        #[arg(long, value_name = "PATTERN", conflicts_with = "admin")]
        branches: Option<BranchPattern>,
        /// It changes nothing, and gets no password, log or export
        #[arg(long)]
        read_only: bool,
    },
    /// List the tokens
    List,
    /// Delete a token
    Delete { name: Name },
    /// Print the token that opens /metrics on every service, and nothing else
    Metrics,
    /// Print the token that all routers share
    Router,
}

pub async fn run(api: &Api, tenant: Option<Name>, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create { name, admin, branches, read_only } => {
            ensure!(admin == tenant.is_none(), "give either --tenant or --admin");
            let token =
                api.create_token(&name, &CreateToken { tenant, branches, read_only }).await?;
            let secret = token.secret.as_ref().context("the controller's answer has no secret")?;
            output::show(&token, |_| output::result(secret))
        }
        Command::List => output::show(&api.tokens().await?, |all| {
            let scope = |it: &ApiToken| {
                let parts = [
                    Some(it.tenant.as_ref().map_or("admin".into(), |it| format!("tenant {it}"))),
                    it.branches.as_ref().map(|pattern| format!("branches {pattern}")),
                    it.read_only.then(|| "read-only".into()),
                ];
                Vec::from_iter(parts.into_iter().flatten()).join(", ")
            };
            output::table(["TOKEN", "SCOPE"], all.iter().map(|it| [it.name.to_string(), scope(it)]))
        }),
        Command::Delete { name } => {
            api.delete_token(&name).await?;
            output::deleted(&name)
        }
        Command::Router => {
            output::show(&api.router_token().await?, |it| output::result(&it.secret))
        }
        Command::Metrics => {
            output::show(&api.metrics_token().await?, |it| output::result(&it.secret))
        }
    }
}
