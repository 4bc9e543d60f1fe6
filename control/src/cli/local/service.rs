//! One service on this machine. It is running if, and only if, its folder is locked.

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use flint_client::{ClientError, Server};
use flint_host::DirLock;
use flint_host::process::{Process, Signal, detach};
use tokio::process::Child;

use crate::output::progress;

const READY_WAIT: Duration = Duration::from_secs(120);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(2);
pub const STOP_WAIT: Duration = Duration::from_secs(30);
pub const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A longer log is moved aside when its service starts.
const LOG_BYTES_MAX: u64 = 64 << 20;
const LOG_TAIL_BYTES: u64 = 8192;
const LOG_TAIL_LINES: usize = 5;

/// All routers listen for SQL on one port, so a URL works while any of them does.
pub const SHARED_PORT: &str = "sql";

/// A service's ports, each named by what follows `--listen-` in its flag.
pub type Ports = BTreeMap<String, u16>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub enum Role {
    Controller,
    Safekeeper,
    Pageserver,
    Agent,
    Router,
}

impl Role {
    pub fn port_names(self) -> &'static [&'static str] {
        match self {
            Role::Controller | Role::Agent => &["http"],
            Role::Safekeeper => &["http", "push", "replication", "raft"],
            Role::Pageserver => &["http", "pages"],
            Role::Router => &["http", SHARED_PORT],
        }
    }

    /// Whether the service inherits this environment variable. An agent or a router gets only its
    /// settings and what any program needs, because there is no list of the variables that can hold a secret.
    fn gets(self, variable: &str) -> bool {
        const BASIC: [&str; 6] =
            ["PATH", "LANG", "TZ", "TMPDIR", "LD_LIBRARY_PATH", "RUST_BACKTRACE"];
        match variable {
            "FLINT_TOKEN" | "FLINT_CONFIG" => false,
            _ if !matches!(self, Role::Agent | Role::Router) => true,
            // This URL can have a password in it.
            "FLINT_OBJECT_STORE" => false,
            _ => variable.starts_with("FLINT_") || BASIC.contains(&variable),
        }
    }
}

/// Creates a folder that others cannot list. If we are root, the Postgres user can pass through it.
pub fn create_passable_dir(dir: &Path) -> anyhow::Result<()> {
    let mode = if nix::unistd::geteuid().is_root() { 0o711 } else { 0o700 };
    fs::create_dir_all(dir)
        .and_then(|()| fs::set_permissions(dir, fs::Permissions::from_mode(mode)))
        .with_context(|| format!("cannot create {}", dir.display()))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    /// The service answers, if only to say that it is not ready.
    Answers,
    Ready,
}

pub struct Service {
    pub role: Role,
    /// The services of each role are numbered from 1.
    pub number: u32,
    pub name: String,
    pub dir: PathBuf,
    pub log: PathBuf,
    /// The folder that its supervisor locks, if it has one.
    pub supervisor_dir: PathBuf,
    pub ports: Ports,
}

impl Service {
    pub fn new(root: &Path, role: Role, number: u32, ports: &Ports) -> Service {
        let name = match role {
            Role::Controller if number == 1 => role.to_string(),
            _ => format!("{role}-{number}"),
        };
        let (dir, log) = (root.join(&name), root.join(format!("logs/{name}.log")));
        let supervisor_dir = root.join("supervisors").join(&name);
        Service { role, number, name, dir, log, supervisor_dir, ports: ports.clone() }
    }

    pub fn address(&self, port: &str) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.ports[port]).into()
    }

    pub fn http(&self) -> String {
        self.address("http").to_string()
    }

    pub fn pid(&self) -> anyhow::Result<Option<u32>> {
        DirLock::holder(&self.dir)
    }

    pub fn is_running(&self) -> bool {
        matches!(self.pid(), Ok(Some(_)))
    }

    /// `server` is this service's HTTP server. The lock is tested too, because another program may
    /// answer on the port.
    pub async fn health(&self, server: &Server) -> Result<(), ClientError> {
        if !self.is_running() {
            let (server, cause) = (self.http(), "it is not running".into());
            return Err(ClientError::Unreachable { server, cause });
        }
        server.health().timeout(HEALTH_TIMEOUT).await
    }

    /// Runs `command` if the service is not running, and returns at the goal. A process that
    /// is dying keeps its lock for a moment but is never ready, so it is waited for and then
    /// replaced. The command may be a supervisor, which until then exits as its service does.
    pub async fn ensure(
        &self,
        goal: Goal,
        server: &Server,
        command: impl Fn() -> Command,
    ) -> anyhow::Result<()> {
        let deadline = Instant::now() + READY_WAIT;
        let mut child = None;
        while self
            .health(server)
            .await
            .is_err_and(|it| goal == Goal::Ready || it.status().is_none())
        {
            if self.pid()?.is_none() {
                match &mut child {
                    None => child = self.start(command()).await?,
                    Some(child) => match child.try_wait()? {
                        // It has found that it was drained.
                        Some(status) if status.success() && self.role == Role::Controller => break,
                        Some(status) => {
                            bail!("{} did not start ({status}){}", self.name, self.log_tail())
                        }
                        None => {}
                    },
                }
            }
            if Instant::now() > deadline {
                bail!("{} is not ready after {READY_WAIT:?}{}", self.name, self.log_tail());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Returns `None` if it turns out that an `up` that was killed has just started the service.
    async fn start(&self, command: Command) -> anyhow::Result<Option<Child>> {
        // It may be waiting to start the service. One that it has just started is replaced, so
        // that no service is left without a supervisor.
        if DirLock::holder(&self.supervisor_dir)?.is_some() {
            self.stop().await?;
        }
        for port in self.ports.keys().filter(|port| *port != SHARED_PORT) {
            let free = flint_service::http::wait_until_free(self.address(port)).await;
            if self.pid()?.is_some() {
                return Ok(None);
            }
            free.with_context(|| format!("{} needs its {port} port", self.name))?;
        }
        progress(format_args!("starting {}", self.name));
        self.spawn(command, Stdio::piped()).map(Some)
    }

    /// Runs the service or its supervisor, in a session of its own and with the service's log.
    pub fn spawn(&self, mut command: Command, input: Stdio) -> anyhow::Result<Child> {
        if matches!(self.role, Role::Controller | Role::Agent) {
            create_passable_dir(&self.dir)?;
        }
        let logs = self.log.parent().expect("a log is in a folder");
        if self.log.metadata().is_ok_and(|log| log.len() > LOG_BYTES_MAX) {
            fs::rename(&self.log, self.log.with_extension("log.1"))?;
        }
        let log = flint_host::files::create_private_dir(logs)
            .and_then(|()| File::options().append(true).create(true).open(&self.log))
            .with_context(|| format!("cannot open {}", self.log.display()))?;

        let passed_on = env::vars_os().filter(|(name, _)| self.role.gets(&name.to_string_lossy()));
        command.current_dir("/").env_clear().envs(passed_on);
        detach(command.stdin(input).stdout(log.try_clone()?).stderr(log));
        let program = command.get_program().display().to_string();
        let child = tokio::process::Command::from(command).spawn();
        child.with_context(|| format!("cannot run {program}"))
    }

    pub async fn stop(&self) -> anyhow::Result<()> {
        let name = &self.name;
        let steps = [(Signal::SIGTERM, STOP_WAIT), (Signal::SIGKILL, STOP_WAIT)];
        // The supervisor goes first, or it would start a service that has to be killed again.
        if let Some(supervisor) = DirLock::holder(&self.supervisor_dir)?.and_then(Process::find) {
            ensure!(supervisor.stop(&steps).await.is_some(), "{name}'s supervisor does not stop");
        }
        if let Some(process) = self.pid()?.and_then(Process::find) {
            progress(format_args!("stopping {name}"));
            if process.stop(&steps).await == Some(Signal::SIGKILL) {
                progress(format_args!("{name} did not stop in {STOP_WAIT:?}, and was killed"));
            }
        }
        // A process's last thread, which lets go of the lock, can outlive its first.
        let deadline = Instant::now() + STOP_WAIT;
        while let Some(pid) = self.pid()? {
            ensure!(Instant::now() <= deadline, "{name} still runs as process {pid}");
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    fn log_tail(&self) -> String {
        let mut bytes = Vec::new();
        let read = File::open(&self.log).and_then(|mut file| {
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LOG_TAIL_BYTES)))?;
            file.read_to_end(&mut bytes)
        });
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.lines().collect();
        let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].join("\n");
        read.map(|_| format!("; {} ends with:\n{tail}", self.log.display())).unwrap_or_default()
    }
}
