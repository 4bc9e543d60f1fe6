//! `flint node` and `flint health`

use anyhow::Context;
use flint_client::{Client, ClientError};
use flint_control::api::AddNode;
use flint_proto::agent_api::Name;
use flint_service::{Token, tls};

use crate::client::Api;
use crate::output;

pub const EXAMPLES: &str = "\
Examples:
  flint node token host-7 >host-7.token
  flint node add host-7 10.0.0.7:7430
  flint node delete host-3";

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the safekeepers, page servers, agents and routers
    List,
    /// Print the token for the agent that has, or will have, this name
    Token { name: Name },
    /// Add a running agent, or change its address
    Add {
        name: Name,
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
    /// Move an agent's endpoints to the others, and forget it; it need not answer
    Delete { name: Name },
}

pub async fn run(api: &Api, command: Command) -> anyhow::Result<()> {
    match command {
        Command::List => output::show(&api.nodes().await?, |all| {
            let rows = all
                .iter()
                .map(|it| [it.name.to_string(), it.role.clone(), it.address.clone(), it.state()]);
            output::table(["NODE", "ROLE", "ADDRESS", "STATE"], rows)
        }),
        Command::Token { name } => {
            output::show(&api.node_token(&name).await?, |token| output::result(&token.secret))
        }
        Command::Add { name, address } => {
            output::quietly(&api.add_node(&name, &AddNode { address }).await?)
        }
        Command::Delete { name } => {
            api.delete_node(&name).await?;
            output::deleted(&name)
        }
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
