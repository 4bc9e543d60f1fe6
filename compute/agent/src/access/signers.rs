//! Keeps a [signer](super::signer) running beside each compute that has TLS.
//!
//! A signer is not a task of the agent, because logins must go on while the agent is down.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, lchown};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use flint_host::files::missing_is_fine;
use flint_host::process::{Process, Signal, detach};
use flint_service::{RepeatedErrorLog, tls};

use super::signer::SUBCOMMAND;
use crate::data_dir;
use crate::host::Host;
use crate::run::Run;

pub const CERTIFICATE: &str = "server.crt";
const SOCKET: &str = "flint_signer";
const RESTART_PAUSE: Duration = Duration::from_millis(500);

/// Reads the certificate for a compute, and checks that the key beside it is the right one.
pub fn certificate(folder: &Path) -> anyhow::Result<String> {
    tls::SigningKey::load(folder)?;
    tls::public_part(&folder.join(tls::CERTIFICATE))
}

/// Starts the signer of a postmaster that has just been started.
pub fn start(host: &Arc<Host>, run: &Run) -> anyhow::Result<()> {
    if let Some(folder) = &host.sql_tls {
        let signer =
            spawn(host, folder, run).context("cannot start the process for the TLS key")?;
        tokio::spawn(supervise(host.clone(), run.clone(), signer));
    }
    Ok(())
}

/// Takes over the signers of the computes that an earlier agent left running.
pub fn adopt(host: &Arc<Host>, runs: &[Run]) {
    let all = Vec::from_iter(Process::all().map(|process| (process, process.arguments())));
    for run in runs.iter().filter(|run| run.has_sql_tls) {
        let own = identifying_arguments(run);
        let signer = all.iter().find(|(_, arguments)| arguments.get(1..3) == Some(&own));
        tokio::spawn(supervise(host.clone(), run.clone(), signer.map(|it| it.0)));
    }
}

fn identifying_arguments(run: &Run) -> [String; 2] {
    [SUBCOMMAND.into(), serde_json::json!(run.postmaster).to_string()]
}

/// Replaces the signer whenever it dies before its compute.
async fn supervise(host: Arc<Host>, run: Run, mut signer: Option<Process>) {
    let Some(folder) = &host.sql_tls else { return };
    let mut errors = RepeatedErrorLog::new("replace the process for a compute's TLS key");
    loop {
        if let Some(signer) = signer {
            signer.exited().await;
        }
        tokio::time::sleep(RESTART_PAUSE).await;
        if !run.is_alive() {
            return;
        }
        let outcome = tokio::task::block_in_place(|| replace(&host, folder, &run));
        signer = errors.note(outcome.with_context(|| run.key.to_string())).flatten();
        if signer.is_some() {
            tracing::warn!("{} lost the process for its TLS key, and has a new one", run.key);
        }
    }
}

/// The folder may have another key by now, so the compute gets the certificate again.
fn replace(host: &Host, folder: &Path, run: &Run) -> anyhow::Result<Option<Process>> {
    data_dir::put(&run.data_dir, CERTIFICATE, certificate(folder)?.as_bytes())?;
    run.postmaster.signal(Signal::SIGHUP);
    spawn(host, folder, run)
}

/// Returns `None` if the signer has exited already.
fn spawn(host: &Host, folder: &Path, run: &Run) -> anyhow::Result<Option<Process>> {
    // This path works even after an upgrade has replaced the program's file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("flint-agent").args(identifying_arguments(run)).arg(folder);
    let listener = listen(&run.data_dir).context("cannot make its socket")?;
    command.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(Stdio::null());
    detach(&mut command);
    // Signing costs CPU time, which counts against the tenant's limit.
    host.limiter.join(&run.key, &run.data_dir, &mut command)?;
    // Tokio reaps a child whose handle was dropped.
    Ok(tokio::process::Command::from(command).spawn()?.id().and_then(Process::find))
}

/// The tenant owns the folder, so no step here follows a link that is in it.
fn listen(data_dir: &Path) -> std::io::Result<UnixListener> {
    // The folder's own path may be too long for a socket's address.
    let folder = File::open(data_dir)?;
    let path = format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd());
    missing_is_fine(fs::remove_file(&path))?;
    let (listener, owner) = (UnixListener::bind(&path)?, folder.metadata()?);
    lchown(&path, Some(owner.uid()), Some(owner.gid()))?;
    Ok(listener)
}
