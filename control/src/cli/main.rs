//! `flint`: a client of the management API, which can also run the services on this machine.

mod audit;
mod branch;
mod certificate;
mod client;
mod diff;
mod endpoint;
mod export;
mod import;
mod limits;
mod local;
mod logins;
mod meter;
mod node;
mod output;
mod status;
mod target;
mod tenant;
mod token;
mod upgrade;
mod usage;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use flint_control::api::{FIRST_TENANT, Reconcile};
use flint_proto::agent_api::Name;
use futures_util::TryFutureExt;

use crate::target::Target;

const EXAMPLES: &str = "\
Examples:
  flint up                                     Run Flint on this machine, with a primary
  psql \"$(flint branch url main --write)\"      Connect to it
  psql \"$(flint endpoint start reports)\"       Start a replica, and connect to that
  flint endpoint start before --at '10m ago'   Read the data as it was
  flint branch create staging                  Make a copy that can be written to
  flint branch replicas main 1 --max 8         Have the replicas follow the load";

/// PostgreSQL with its storage in a separate service, made for read replicas.
#[derive(Parser)]
#[command(name = "flint", version, after_help = EXAMPLES, next_help_heading = "Global options")]
struct Arguments {
    #[command(flatten)]
    target: target::Flags,
    /// The tenant whose branches and endpoints are meant [default: default]
    #[arg(long, global = true, value_name = "NAME")]
    tenant: Option<Name>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start whatever should be running and is not; the first time, also make a primary
    #[command(after_help = "Example:\n  flint up --safekeepers 3 --agents 2 --tls")]
    Up(local::Up),
    /// Stop everything, and keep the data
    Down,
    /// Restart the services one at a time, while the endpoints keep running
    Restart,
    /// Give running endpoints the programs that are installed now: replicas first, then a switchover
    #[command(after_help = "Example:\n  flint restart && flint upgrade --all")]
    Upgrade(upgrade::Arguments),
    /// Replace secrets and certificates, while everything keeps running
    #[command(
        after_help = "Examples:\n  flint rotate all\n  flint rotate certificates --until add"
    )]
    Rotate(local::rotate::Arguments),
    /// Start now whatever endpoint should be running, or say why it cannot
    Reconcile {
        /// Continue branches that the safekeepers have lost from the object store, without their last commits
        #[arg(long)]
        accept_loss: bool,
    },
    /// Show the services, the endpoints, and what holds history back
    Status,
    /// Print the log of an endpoint, or of a service such as controller or pageserver-1
    Logs { name: Name },
    /// Start, stop and find Postgres servers
    #[command(subcommand, after_help = endpoint::EXAMPLES)]
    Endpoint(endpoint::Command),
    /// Make branches, keep their replicas, and find their servers
    #[command(subcommand, after_help = branch::EXAMPLES)]
    Branch(branch::Command),
    /// Make Postgres roles
    #[command(subcommand, after_help = logins::EXAMPLES)]
    Role(logins::RoleCommand),
    /// Make databases
    #[command(subcommand, after_help = logins::EXAMPLES)]
    Database(logins::DatabaseCommand),
    /// Create, change and delete tenants, each a Postgres cluster of its own
    #[command(subcommand, after_help = tenant::EXAMPLES)]
    Tenant(tenant::Command),
    /// List the services, add compute hosts, and drain and remove nodes
    #[command(subcommand, after_help = node::EXAMPLES)]
    Node(node::Command),
    /// Make and delete tokens of the API
    #[command(subcommand, after_help = token::EXAMPLES)]
    Token(token::Command),
    /// Show who has changed what through the API, in every tenant or in the one of --tenant
    Audit(audit::Arguments),
    /// Show failovers, crashes, wakes, moves and the like, in every tenant or in the one of --tenant
    Events(audit::Arguments),
    /// Make a tenant from a running or cleanly stopped PostgreSQL 14 to 18, which is left as it is
    #[command(
        after_help = "Example:\n  flint import shop --from postgresql://postgres@db.example.com"
    )]
    Import(import::Arguments),
    /// Run a program for an import, and stop all its processes when the input closes
    #[command(hide = true)]
    Supervise(import::supervised::Arguments),
    /// Write a branch as a data directory for stock PostgreSQL 18
    #[command(after_help = "Example:\n  flint export /srv/copy --at '2026-01-31 14:30+01'")]
    Export(export::Arguments),
    /// Write a folder with a TLS certificate, its key and an authority of its own, or replace them
    #[command(after_help = certificate::EXAMPLES)]
    Certificate(certificate::Arguments),
    /// Succeed if a service is ready, as a container's health check
    Health(node::Health),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(flint completion bash)")]
    Completion { shell: clap_complete::Shell },
}

async fn run(Arguments { target, tenant: chosen, json, command }: Arguments) -> anyhow::Result<()> {
    output::choose_json(json);
    let tenant = chosen.clone().map_or_else(|| FIRST_TENANT.parse(), Ok)?;
    let target = || Target::choose(&target);
    let tenant_api = || target()?.tenant_api(&tenant);
    let summary = async || match json {
        true => status::show(&target()?, &tenant).await,
        false => Ok(()),
    };
    let outcome = match command {
        Command::Up(options) => {
            local::up(target()?.local_dir("up")?, options).and_then(|()| summary()).await
        }
        Command::Down => {
            local::down(target()?.local_dir("down")?).await?;
            output::quietly(&serde_json::json!({"processes": []}))
        }
        Command::Restart => {
            local::restart(target()?.local_dir("restart")?).await?;
            summary().await
        }
        Command::Upgrade(arguments) => upgrade::run(&target()?.api()?, chosen, arguments).await,
        Command::Rotate(what) => local::rotate::run(target()?.local_dir("rotate")?, what).await,
        Command::Reconcile { accept_loss } => {
            target()?.api()?.reconcile(&Reconcile { accept_loss }).await?;
            summary().await
        }
        Command::Status => status::show(&target()?, &tenant).await,
        Command::Logs { name } => status::logs(&target()?, tenant.clone(), name).await,
        Command::Endpoint(command) => endpoint::run(&tenant_api()?, command).await,
        Command::Branch(command) => branch::run(&tenant_api()?, command).await,
        Command::Role(command) => logins::role(&tenant_api()?, command).await,
        Command::Database(command) => logins::database(&tenant_api()?, command).await,
        Command::Tenant(command) => tenant::run(&target()?.api()?, command).await,
        Command::Node(command) => node::run(&target()?, command).await,
        Command::Token(command) => token::run(&target()?.api()?, chosen, command).await,
        Command::Audit(arguments) => audit::run(&target()?.api()?, chosen, arguments).await,
        Command::Events(arguments) => audit::events(&target()?.api()?, chosen, arguments).await,
        Command::Import(arguments) => import::run(&target()?.api()?, arguments).await,
        Command::Supervise(arguments) => return import::supervised::supervise(arguments).await,
        Command::Export(arguments) => export::run(&tenant_api()?, arguments).await,
        Command::Certificate(arguments) => return certificate::run(arguments),
        Command::Health(arguments) => return node::health(arguments).await,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "flint", &mut script);
            return output::result(String::from_utf8(script)?);
        }
    };
    outcome.or_else(|error| Err(target()?.explain(error)))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Arguments::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            output::progress(format_args!("flint: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
