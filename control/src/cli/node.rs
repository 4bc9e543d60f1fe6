//! `flint node` and `flint health`

use anyhow::Context;
use flint_client::{Client, ClientError};
use flint_control::api::AddNode;
use flint_proto::agent_api::Name;
use flint_service::{Token, tls};

use crate::target::Target;
use crate::{local, output};

pub const EXAMPLES: &str = "\
Examples:
  flint node token host-7 >host-7.token
  flint node add host-7 10.0.0.7:7430
  flint node drain pageserver-2
  flint node delete host-3";

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the safekeepers, page servers, agents, routers and controllers
    List,
    /// Print the token for the agent that has, or will have, this name
    Token { name: Name },
    /// Add a running agent, or change its address
    Add {
        name: Name,
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
    /// Move away all that a page server, safekeeper or agent has, or retire a controller; it need not answer
    Drain { name: Name },
    /// Drain a node and forget it, so that its name can register again
    Delete { name: Name },
}

pub async fn run(target: &Target, command: Command) -> anyhow::Result<()> {
    let api = target.api()?;
    match command {
        Command::List => output::show(&api.nodes().await?, |all| {
            let rows = all.iter().map(|it| {
                let [zone, group] = [&it.zone, &it.group].map(|it| output::or_dash(it.as_ref()));
                let (name, tenants) = (it.name.to_string(), output::or_dash(it.tenants));
                [
                    name,
                    it.role.clone(),
                    it.address.clone(),
                    zone,
                    group,
                    tenants,
                    it.state() + if it.leads { ", leads" } else { "" },
                ]
            });
            output::table(["NODE", "ROLE", "ADDRESS", "ZONE", "GROUP", "TENANTS", "STATE"], rows)
        }),
        Command::Token { name } => {
            output::show(&api.node_token(&name).await?, |token| output::result(&token.secret))
        }
        Command::Add { name, address } => {
            output::quietly(&api.add_node(&name, &AddNode { address }).await?)
        }
        Command::Drain { name } => {
            api.drain_node(&name).await?;
            note_drained(target, &name).await?;
            output::progress(format_args!("\"{name}\" holds nothing, and can be stopped"));
            output::quietly(&serde_json::json!({"drained": name}))
        }
        Command::Delete { name } => {
            api.delete_node(&name).await?;
            note_drained(target, &name).await?;
            output::deleted(&name)
        }
    }
}

async fn note_drained(target: &Target, name: &Name) -> anyhow::Result<()> {
    match target {
        Target::Local(dir) => local::note_drained(dir, name).await,
        Target::Remote(_) => Ok(()),
    }
}

#[derive(clap::Args)]
pub struct Health {
    /// A service's HTTP address, or the origin of the API
    #[arg(value_name = "HOST:PORT|URL")]
    address: String,
    /// The folder of the services' certificates, or of an agent's, if they use TLS
    #[arg(long, value_name = "FOLDER", env = "FLINT_TLS")]
    tls: Option<String>,
    /// The authority that signed the API's certificate
    #[arg(long, value_name = "FILE", env = "FLINT_CA_FILE")]
    authority: Option<String>,
}

pub async fn health(Health { address, tls, authority }: Health) -> anyhow::Result<()> {
    let ask = |client: Client| client.server(&address).health().json_answer::<serde_json::Value>();
    let token = Token::random;
    let answer = match tls::chosen(&tls) {
        _ if address.contains("://") => {
            ask(Client::for_api(&address, token(), tls::chosen(&authority))?).await?
        }
        None => ask(Client::new(token())).await?,
        // An address does not say whether an agent is there. No real token is sent to either kind.
        Some(folder) => match ask(Client::with_tls(folder, tls::Peer::Service, token())?).await {
            Err(first @ ClientError::Unreachable { .. }) => {
                let context = || format!("{first}; and if it is an agent");
                let client = Client::with_tls(folder, tls::Peer::Agent, token());
                ask(client.with_context(context)?).await.with_context(context)?
            }
            answer => answer?,
        },
    };
    output::quietly(&answer)
}
