//! `flint token`

use anyhow::{Context, ensure};
use flint_control::api::{ApiToken, CreateToken};
use flint_proto::agent_api::Name;

use crate::client::Api;
use crate::output;

pub const EXAMPLES: &str = "\
Examples:
  flint token create shop-ci --tenant shop
  flint token create operations --admin";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a new secret for --tenant or --admin; the token's earlier secret ends at once
    Create {
        name: Name,
        /// It may do everything
        #[arg(long)]
        admin: bool,
    },
    /// List the tokens
    List,
    /// Delete a token
    Delete { name: Name },
    /// Print the token that opens /metrics on every service, and nothing else
    Metrics,
}

pub async fn run(api: &Api, tenant: Option<Name>, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create { name, admin } => {
            ensure!(admin == tenant.is_none(), "give either --tenant or --admin");
            let token = api.create_token(&name, &CreateToken { tenant }).await?;
            let secret = token.secret.as_ref().context("the controller's answer has no secret")?;
            output::show(&token, |_| output::result(secret))
        }
        Command::List => output::show(&api.tokens().await?, |all| {
            let scope = |it: &ApiToken| {
                it.tenant.as_ref().map_or("admin".into(), |it| format!("tenant {it}"))
            };
            output::table(["TOKEN", "SCOPE"], all.iter().map(|it| [it.name.to_string(), scope(it)]))
        }),
        Command::Delete { name } => {
            api.delete_token(&name).await?;
            output::deleted(&name)
        }
        Command::Metrics => {
            output::show(&api.metrics_token().await?, |it| output::result(&it.secret))
        }
    }
}
