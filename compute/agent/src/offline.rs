//! `flint-agent offline`, through which `flint` sees and stops the computes in an agent's folder
//! whether or not the agent answers. It is not in the help, because only `flint` runs it.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use flint_host::DirLock;
use flint_proto::agent_api::{ComputeKey, Name};
use futures_util::future::try_join_all;

use crate::layout::Layout;
use crate::run::{CLEAN_STOP_WAIT, Run};
use crate::{leftovers, limits};

#[derive(Parser)]
#[command(bin_name = "flint-agent offline")]
enum Command {
    /// Print the statuses of the computes that are running
    List { dir: PathBuf },
    /// Print the path of an endpoint's log
    LogPath { dir: PathBuf, tenant: Name, endpoint: Name },
    /// Stop the computes of an agent that is not running, and remove their data directories
    Stop { dir: PathBuf, pg_dir: PathBuf, clean_stop_seconds: Option<u64> },
}

/// Prints the command's result as JSON, or its error on stderr.
pub fn main() -> ExitCode {
    let outcome = carry_out(Command::parse_from(std::env::args_os().skip(1)));
    let outcome = outcome.map(|json| println!("{json}")).map_err(|error| eprintln!("{error:#}"));
    ExitCode::from(u8::from(outcome.is_err()))
}

#[tokio::main(flavor = "current_thread")]
async fn carry_out(command: Command) -> anyhow::Result<serde_json::Value> {
    Ok(match command {
        Command::List { dir } => {
            let running = Run::load_all(&Layout(dir))?.into_iter().filter(Run::is_alive);
            serde_json::to_value(Vec::from_iter(running.map(|run| run.status())))?
        }
        Command::LogPath { dir, tenant, endpoint } => {
            serde_json::to_value(Layout(dir).log(&ComputeKey { tenant, endpoint }))?
        }
        Command::Stop { dir, pg_dir, clean_stop_seconds } => {
            let patience = clean_stop_seconds.map_or(CLEAN_STOP_WAIT, Duration::from_secs);
            stop_computes(&dir, &pg_dir, patience).await?.into()
        }
    })
}

async fn stop_computes(dir: &Path, pg_dir: &Path, patience: Duration) -> anyhow::Result<()> {
    let _lock = DirLock::acquire(dir)?;
    let layout = Layout(dir.to_owned());
    let survivors = Run::load_survivors(&layout, pg_dir).await?;
    let running = survivors.iter().filter(|run| !run.fenced);
    try_join_all(running.map(|run| run.stop(&layout, pg_dir, patience))).await?;
    if let Some(data_root) = layout.find_data_root() {
        leftovers::clear_strays(pg_dir, &data_root, &[]).await;
    }
    limits::remove_cgroups(dir);
    Ok(())
}
