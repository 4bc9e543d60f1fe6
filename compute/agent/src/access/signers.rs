//! The [signers](super::signer) of a compute that has TLS: one for each certificate that it may show.
//!
//! A signer is not a task of the agent, because logins must go on while the agent is down.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, lchown};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use flint_host::files::missing_is_fine;
use flint_host::process::{Process, detach};
use flint_service::certificate;
use flint_service::tls::Pair;

use super::signer::SUBCOMMAND;
use crate::host::Host;
use crate::run::Run;

/// The certificate's fingerprint follows.
const SOCKET: &str = "flint_signer_";
/// By default, Postgres gives a client this long for its handshake.
const RETIREMENT_WAIT: Duration = Duration::from_secs(60);

/// Each signer with its certificate's fingerprint. The last is for the newest certificate.
#[derive(Default)]
pub struct Signers(Vec<(String, Process)>);

impl Signers {
    /// The signers that an earlier agent left running, for each run.
    pub fn find(runs: &[Run]) -> Vec<Signers> {
        let all = Vec::from_iter(Process::all().map(|process| (process, process.arguments())));
        let find = |run| {
            let own = identifying_arguments(run);
            let found = all.iter().filter(|(_, arguments)| arguments.get(1..3) == Some(&own));
            Signers(found.filter_map(|(it, words)| Some((words.get(3)?.clone(), *it))).collect())
        };
        runs.iter().map(find).collect()
    }

    /// Makes this certificate the newest, and starts a signer for it unless one runs.
    pub fn provide(&mut self, host: &Host, run: &Run, pair: &Pair) -> anyhow::Result<()> {
        let fingerprint = certificate::fingerprint(&pair.chain[0]);
        let known = self.0.iter().position(|it| it.0 == fingerprint);
        let signer = match known.map(|index| self.0[index].1).filter(|it| it.is_alive()) {
            Some(signer) => signer,
            None => {
                let signer = spawn(host, run, pair, &fingerprint);
                let signer = signer.context("cannot start the process for the TLS key")?;
                if known.is_some() {
                    let key = &run.key;
                    tracing::warn!("{key} lost the process for its TLS key, and has a new one");
                }
                signer
            }
        };
        self.0.retain(|it| it.0 != fingerprint);
        self.0.push((fingerprint, signer));
        Ok(())
    }

    /// Returns when the newest signer has died.
    pub async fn lose_newest(&self) {
        match self.0.last() {
            Some((_, signer)) => signer.exited().await,
            None => std::future::pending().await,
        }
    }

    pub fn has_older(&self) -> bool {
        self.0.len() > 1
    }

    pub fn retire_older(&mut self) {
        for (_, signer) in self.0.drain(..self.0.len().saturating_sub(1)) {
            tokio::spawn(async move {
                tokio::time::sleep(RETIREMENT_WAIT).await;
                signer.kill();
            });
        }
    }
}

fn identifying_arguments(run: &Run) -> [String; 2] {
    [SUBCOMMAND.into(), serde_json::json!(run.postmaster).to_string()]
}

fn spawn(host: &Host, run: &Run, pair: &Pair, fingerprint: &str) -> anyhow::Result<Process> {
    // This path works even after an upgrade has replaced the program's file.
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("flint-agent")
        .args(identifying_arguments(run))
        .arg(fingerprint)
        .arg(&run.data_dir);
    let listener = listen(&run.data_dir, fingerprint).context("cannot make its socket")?;
    // The folder may have another key by now. A key is far smaller than a pipe's buffer.
    let (key, mut pipe) = std::io::pipe()?;
    pipe.write_all(pair.key.secret_der())?;
    drop(pipe);
    command.stdin(key).stdout(OwnedFd::from(listener)).stderr(Stdio::null());
    detach(&mut command);
    // Signing costs CPU time, which counts against the tenant's limit.
    host.limiter.join(&run.key, &run.data_dir, &mut command)?;
    // Tokio reaps a child whose handle was dropped.
    let child = tokio::process::Command::from(command).spawn()?;
    child.id().and_then(Process::find).context("it has exited")
}

/// The tenant owns the folder, so no step here follows a link that is in it.
fn listen(data_dir: &Path, fingerprint: &str) -> std::io::Result<UnixListener> {
    // The folder's own path may be too long for a socket's address.
    let folder = File::open(data_dir)?;
    let path = format!("/proc/self/fd/{}/{SOCKET}{fingerprint}", folder.as_raw_fd());
    missing_is_fine(fs::remove_file(&path))?;
    let (listener, owner) = (UnixListener::bind(&path)?, folder.metadata()?);
    lchown(&path, Some(owner.uid()), Some(owner.gid()))?;
    Ok(listener)
}
