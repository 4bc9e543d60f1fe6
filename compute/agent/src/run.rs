//! One run of a compute, from a start to a stop: a postmaster and the data directory made for it.

use std::error::Error;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use flint_host::files::{create_private_dir, if_found, missing_is_fine};
use flint_host::process::{Process, Signal};
use flint_pg::control::{self, ControlFile, DbState};
use flint_proto::agent_api::{
    ComputeKey, ComputeSpec, ComputeState, ComputeStatus, Role, STOP_SECONDS_MAX, Started,
};
use flint_proto::bundle::StartBundle;
use flint_proto::kept;
use flint_proto::safekeeper_api::BranchStatus;
use flint_proto::settings::{BranchSettings, Settings};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio_postgres::NoTls;
use tokio_postgres::error::SqlState;

use crate::layout::Layout;
use crate::reach::Site;
use crate::{config, data_dir, leftovers, report};

/// How long a primary's clean shutdown may go without progress. Its steps are the shutdown
/// checkpoint, pushing its last WAL, and each part of logging its unlogged relations.
pub const CLEAN_STOP_WAIT: Duration = Duration::from_secs(60);
/// A replica has nothing to save. Its clean shutdown only tells its clients why they are cut off.
const REPLICA_STOP_WAIT: Duration = Duration::from_secs(2);
const IMMEDIATE_STOP_WAIT: Duration = Duration::from_secs(3);
const KILL_WAIT: Duration = Duration::from_secs(30);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A replica that is further behind than this is better started afresh than promoted.
const REPLAY_WAIT: Duration = Duration::from_secs(30);

const SESSION_BYTES_MAX: u64 = 4 << 20;

const RECORD_VERSION: u32 = 2;

/// A run has a record on disk from when the server takes queries until it is told to stop. So a
/// restarted agent can adopt a server that has a record, and must kill one that has none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    pub key: ComputeKey,
    pub spec: ComputeSpec,
    /// The epoch in which it writes, if it is a primary.
    pub epoch: Option<u64>,
    /// The primary's settings as of the start bundle.
    pub primary_settings: control::Settings,
    /// The changes by `ALTER SYSTEM` that it knew of when it started or was promoted.
    #[serde(default)]
    pub altered: BranchSettings,
    /// The users' settings that the postmaster started with.
    #[serde(default)]
    pub started_with: Settings,
    pub address: SocketAddr,
    pub data_dir: PathBuf,
    pub postmaster: Process,
    /// The first process of its sandbox, if it has one. No other outlives it.
    pub guard: Option<Process>,
    pub has_sql_tls: bool,
    /// What [`build::installed`](crate::build::installed) said just before it started.
    pub build: Option<u32>,
    /// This is set once the server takes queries.
    pub started: Option<Started>,
    /// The postmaster is gone, and another primary has the branch.
    pub fenced: bool,
}

#[derive(Serialize, Deserialize)]
struct Record<R> {
    version: u32,
    /// After a reboot, another process can have the postmaster's pid and even its start time.
    boot_id: String,
    run: R,
}

/// Ends a connection to a compute after a few megabytes, because a tenant decides what it sends.
pub fn bounded(socket: impl AsyncRead + AsyncWrite) -> impl AsyncRead + AsyncWrite + Unpin {
    let (reader, writer) = tokio::io::split(socket);
    tokio::io::join(reader.take(SESSION_BYTES_MAX), writer)
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

impl Run {
    /// Writes the record without a sync, because the process does not survive a power loss either.
    pub fn save(&self, layout: &Layout) -> Result<()> {
        let path = layout.record(&self.key);
        let draft = path.with_extension("draft");
        let record = Record { version: RECORD_VERSION, boot_id: boot_id(), run: self };
        let record = serde_json::to_vec(&record)?;
        create_private_dir(&layout.records())
            .and_then(|()| fs::write(&draft, record))
            .and_then(|()| fs::rename(&draft, &path))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn remove_record(&self, layout: &Layout) -> Result<()> {
        Ok(missing_is_fine(fs::remove_file(layout.record(&self.key)))?)
    }

    pub fn load_all(layout: &Layout) -> Result<Vec<Run>> {
        let entries = if_found(fs::read_dir(layout.records()));
        let mut runs: Vec<Run> = Vec::new();
        for entry in entries.context("cannot list the agent's records")?.into_iter().flatten() {
            let path = entry?.path();
            if path.extension() != Some("json".as_ref()) {
                continue;
            }
            let failed = || format!("cannot read {}", path.display());
            let Some(bytes) = if_found(fs::read(&path)).with_context(failed)? else { continue };
            // Only a power loss tears a record.
            let Ok(Record { version, boot_id: boot, run }) = serde_json::from_slice(&bytes) else {
                continue;
            };
            ensure!(
                version <= RECORD_VERSION,
                "{} has version {version}, and this build reads version {RECORD_VERSION}",
                path.display()
            );
            if boot != boot_id() {
                continue;
            }
            let run = serde_json::from_value(run);
            runs.push(run.with_context(|| format!("cannot understand {}", path.display()))?);
        }
        runs.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(runs)
    }

    /// Returns the recorded runs that are alive or were fenced, and clears up after the dead.
    ///
    /// A dead one is not started again from its record, which may be out of date:
    /// the controller says what should run.
    pub async fn load_survivors(layout: &Layout, pg_dir: &Path) -> Result<Vec<Run>> {
        let mut survivors = Vec::new();
        for mut run in Run::load_all(layout)? {
            if !run.is_alive() && !run.fenced {
                run.fenced = run.has_fenced_file();
                run.stop(layout, pg_dir, Duration::ZERO).await?;
                if !run.fenced {
                    continue;
                }
                run.save(layout)?;
            }
            survivors.push(run);
        }
        Ok(survivors)
    }

    pub fn site(&self) -> Site {
        let (dir, address) = (self.data_dir.clone(), self.address);
        Site { dir, address, is_sandboxed: self.guard.is_some() }
    }

    pub fn is_alive(&self) -> bool {
        self.postmaster.is_alive()
    }

    /// Whether the extension found that another primary has the branch, and stopped the server.
    pub fn has_fenced_file(&self) -> bool {
        self.data_dir.join("flint_fenced").exists()
    }

    pub fn has_data_dir(&self) -> bool {
        self.data_dir.join("global/pg_control").exists()
    }

    /// Returns `None` if the file is missing, and also if Postgres was just writing it.
    pub fn control_file(&self) -> Option<ControlFile> {
        ControlFile::parse(&data_dir::get(&self.data_dir, "global/pg_control", 8192).ok()?.0).ok()
    }

    /// Whether a replica shut itself down, to be started with the primary's new settings.
    pub fn stopped_for_primarys_settings(&self) -> bool {
        self.control_file().is_some_and(|file| {
            file.state() == DbState::ShutDownInRecovery && file.settings() != self.primary_settings
        })
    }

    /// Whether the postmaster says that it accepts connections, on the eighth line of its pid file.
    pub fn says_ready(&self) -> bool {
        data_dir::pid_file(&self.data_dir)
            .lines()
            .nth(7)
            .is_some_and(|state| state.trim_end() == "ready")
    }

    /// Whether the server gets as far as asking for a password, or says that it is full. The login
    /// is given up there, and Postgres logs nothing of that. The caller limits the wait.
    pub async fn answers(&self) -> bool {
        let mut login = tokio_postgres::Config::new();
        login.user(config::PROBE_NAME);
        let Ok(socket) = TcpStream::connect(self.address).await else { return false };
        let Err(error) = login.connect_raw(bounded(socket), NoTls).await else { return true };
        match error.code() {
            Some(code) => *code == SqlState::TOO_MANY_CONNECTIONS,
            // Of the client's own errors, only a missing password has a cause other than I/O.
            None => error.source().is_some_and(|cause| !cause.is::<io::Error>()),
        }
    }

    pub fn status(&self) -> ComputeStatus {
        ComputeStatus {
            key: self.key.clone(),
            spec: self.spec.clone(),
            state: if self.fenced { ComputeState::Fenced } else { ComputeState::Running },
            pid: (!self.fenced).then(|| self.postmaster.pid()),
            dir: (!self.fenced).then(|| self.data_dir.clone()),
            error: None,
            epoch: self.epoch,
            altered: self.spec.branch_settings.news_in(&self.altered),
            started: self.started,
            report: None,
            outage: None,
            usage: None,
            crash: None,
            build: self.build,
            is_outdated: false,
        }
    }

    /// Has a replica replay to the start of the new epoch, and returns when it takes writes, with
    /// its connections and caches. `bundle` is the one that a primary would get for that LSN.
    pub async fn leave_recovery(&self, branch: &BranchStatus, bundle: &StartBundle) -> Result<()> {
        for file in bundle.files.iter().filter(|file| file.path.starts_with(kept::FILE_PREFIX)) {
            let contents = file.extents.first().map(|(_, bytes)| &bytes[..]);
            data_dir::put(&self.data_dir, &file.path, contents.unwrap_or_default())?;
        }
        let epoch = format!("{} {}\n", branch.epoch, branch.end_lsn);
        for (name, text) in [("flint_epoch", epoch.as_str()), ("promote", "")] {
            data_dir::put(&self.data_dir, name, text.as_bytes())?;
        }
        self.postmaster.signal(Signal::SIGUSR1);

        let started = Instant::now();
        while self.control_file().is_none_or(|file| file.state() != DbState::InProduction) {
            ensure!(self.is_alive(), "it has exited");
            ensure!(started.elapsed() < REPLAY_WAIT, "it is still replaying after {REPLAY_WAIT:?}");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    /// Has Postgres refuse new connections, and returns once no session is in a transaction.
    /// Postgres itself would also wait for idle ones, which a pool never closes.
    pub async fn drain(&self, patience: Duration) {
        self.postmaster.signal(Signal::SIGTERM);
        let started = Instant::now();
        while self.is_alive() && started.elapsed() < patience {
            let report = report::read(&self.data_dir);
            if report.is_some_and(|(it, age)| it.busy_sessions == 0 && age < started.elapsed()) {
                break;
            }
            tokio::time::sleep(DRAIN_POLL_INTERVAL).await;
        }
    }

    /// Ends every process of the run: cleanly if that takes less than `patience`, and otherwise by
    /// force. It leaves the data directory to the caller, and is safe to cancel and to repeat.
    pub async fn stop(&self, layout: &Layout, pg_dir: &Path, patience: Duration) -> Result<()> {
        self.remove_record(layout)?;
        let patience = match self.spec.role {
            Role::Primary => patience,
            Role::Replica | Role::Reader => patience.min(REPLICA_STOP_WAIT),
        };
        let (key, pid) = (&self.key, self.postmaster.pid());
        if self.is_alive() {
            let was_clean = !patience.is_zero() && self.shut_down(patience).await;
            let steps = [(Signal::SIGQUIT, IMMEDIATE_STOP_WAIT), (Signal::SIGKILL, KILL_WAIT)];
            let signal = match was_clean {
                true => Some(Signal::SIGINT),
                false => self.postmaster.stop(&steps).await,
            };
            let signal = signal.with_context(|| format!("process {pid} of {key} does not die"))?;
            tracing::info!("{key} stopped on {signal}");
        }
        match self.guard {
            // The sandbox's processes and its shared memory end with it.
            Some(guard) => drop(guard.stop(&[(Signal::SIGKILL, KILL_WAIT)]).await),
            None => leftovers::clear_after(pg_dir, Some(pid), &self.data_dir).await,
        }
        Ok(())
    }

    /// Returns false once a clean shutdown has made no progress for `patience`.
    async fn shut_down(&self, patience: Duration) -> bool {
        let (started, mut wait) = (Instant::now(), patience);
        while self.postmaster.stop(&[(Signal::SIGINT, wait)]).await.is_none() {
            match data_dir::get(&self.data_dir, "flint_stop_progress", 0) {
                _ if started.elapsed().as_secs() > STOP_SECONDS_MAX => return false,
                Ok((_, age)) if age < patience => wait = patience - age,
                _ => return false,
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_endless_reply_is_cut_off() {
        let endless = tokio::io::join(tokio::io::repeat(b'x'), tokio::io::sink());
        let mut reply = bounded(endless).take(2 * SESSION_BYTES_MAX);
        let length = tokio::io::copy(&mut reply, &mut tokio::io::sink()).await.unwrap();
        assert_eq!(length, SESSION_BYTES_MAX);
    }
}
