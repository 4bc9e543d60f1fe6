//! Runs `flint-agent offline`, which works on an agent's folder whether or not the agent answers.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use flint_host::process::{die_with_parent, output_within};
use flint_proto::agent_api::{ComputeKey, ComputeStatus, STOP_SECONDS_MAX};
use serde::de::DeserializeOwned;

use super::install::Install;

const READ_WAIT: Duration = Duration::from_secs(60);
/// This allows for the longest clean stop of a primary, and then for killing it.
const STOP_WAIT: Duration = Duration::from_secs(STOP_SECONDS_MAX + 600);

pub async fn running_computes(dir: &Path) -> anyhow::Result<Vec<ComputeStatus>> {
    run("list", dir, &[], READ_WAIT).await
}

pub async fn log_path(dir: &Path, key: &ComputeKey) -> anyhow::Result<PathBuf> {
    let names = [&key.tenant, &key.endpoint].map(|name| name.as_str().as_ref());
    run("log-path", dir, &names, READ_WAIT).await
}

/// Each compute gets `patience` for a clean shutdown, or else the agent's usual time.
pub async fn stop_computes(dir: &Path, patience: Option<Duration>) -> anyhow::Result<()> {
    let (pg_dir, seconds) = (Install::find()?.pg_dir, patience.map(|it| it.as_secs().to_string()));
    let mut arguments = vec![pg_dir.as_os_str()];
    arguments.extend(seconds.as_ref().map(OsStr::new));
    run("stop", dir, &arguments, STOP_WAIT).await
}

async fn run<T: DeserializeOwned>(
    action: &str,
    dir: &Path,
    arguments: &[&OsStr],
    limit: Duration,
) -> anyhow::Result<T> {
    let mut command = Command::new(Install::find()?.bin.join("flint-agent"));
    die_with_parent(command.args(["offline", action, "--"]).arg(dir).args(arguments));
    let output = output_within(command, limit).await?;
    let cause = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} (flint-agent, {})", cause.trim(), output.status);
    serde_json::from_slice(&output.stdout).context("cannot understand flint-agent's answer")
}
