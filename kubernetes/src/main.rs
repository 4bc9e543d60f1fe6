//! `flint-kubernetes`: what the Helm chart runs. The README has the rules that it keeps.

mod api;
mod order;
mod part;
mod roll;
mod run;
mod secrets;

use std::process::ExitCode;

use clap::Parser;

/// Runs inside the pods of Flint's Helm chart.
#[derive(Parser)]
#[command(name = "flint-kubernetes", version)]
enum Command {
    /// Run a pod's service, and drain its node first if the pod is going away
    Run(run::Settings),
    /// Make the Secrets that are missing, and derive the others from them
    Secrets(secrets::Settings),
    /// Replace the outdated pods in order, and wait until all are ready
    Roll(roll::Settings),
}

fn main() -> ExitCode {
    let command = Command::parse();
    let is_json = std::env::var("FLINT_LOG_FORMAT").is_ok_and(|it| it == "json");
    flint_service::init_logging("info", is_json);
    flint_service::run(&mut tokio::runtime::Builder::new_current_thread(), async {
        let shutdown = flint_service::shutdown_signal()?;
        let finished = match command {
            Command::Run(settings) => return run::run(settings, shutdown).await,
            Command::Secrets(settings) => {
                shutdown.run_until_cancelled(secrets::run(settings)).await
            }
            Command::Roll(settings) => shutdown.run_until_cancelled(roll::run(settings)).await,
        };
        finished.unwrap_or_else(|| anyhow::bail!("it was stopped before the end"))
    })
}
