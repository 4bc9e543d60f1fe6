//! Running each compute in a sandbox. Bubblewrap makes its namespaces, and `flint-guard` is its
//! first process. `compute/guard/README.md` says what each of them closes.

mod view;

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use flint_host::process::{Process, detach, output_within};
use flint_host::{PgInstall, files};
use flint_proto::TenantId;
use flint_proto::agent_api::ComputeSpec;
use flint_proto::bundle::BundleFile;
use flint_proto::outbound::{NetworkPolicy, OutboundRule};
use flint_service::{ApiError, ApiResult};

use crate::data_dir;
use crate::node_map::{self, Lookups};

const SETUP_WAIT: Duration = Duration::from_secs(30);
const SETUP_POLL_INTERVAL: Duration = Duration::from_micros(250);
/// On a host without a sandbox, this file in the agent's folder has the id of its one tenant.
const ONLY_TENANT: &str = "only-tenant";
/// This file says that the agent has made a sandbox here, and whether it could set a user id.
const HAS_WORKED: &str = "sandbox-works";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Mode {
    On,
    Off,
    Auto,
}

#[derive(Debug, clap::Args)]
pub struct SandboxSettings {
    /// Whether computes run in a sandbox; with "auto" they do if the host allows it
    #[arg(long, default_value = "auto")]
    sandbox: Mode,
    /// The tenants trust each other, so they may share a host that has no sandbox
    #[arg(long)]
    trusted_tenants: bool,
    /// A host or network that every compute may connect to, with or without a port
    #[arg(long, value_name = "DESTINATION")]
    allow_outbound: Vec<OutboundRule>,
    /// A folder that every compute sees, whatever its tenant
    #[arg(long, value_name = "FOLDER")]
    sandbox_share: Vec<PathBuf>,
    /// The user ids from which an agent that is root gives each tenant one
    #[arg(long, value_name = "FIRST-LAST", default_value = "1900000000-2099999999", value_parser = uids)]
    tenant_uids: RangeInclusive<u32>,
}

fn uids(text: &str) -> anyhow::Result<RangeInclusive<u32>> {
    let (first, last) = text.split_once('-').context("write it as FIRST-LAST")?;
    let range = first.trim().parse()?..=last.trim().parse()?;
    ensure!(!range.is_empty() && *range.start() > 0, "it needs at least one id, and not root's");
    Ok(range)
}

/// A compute, the address that it listens on, and the IP addresses of its storage.
pub type Subject<'a> = (&'a ComputeSpec, SocketAddr, &'a Lookups);

pub struct Sandbox {
    settings: SandboxSettings,
    postgres: PgInstall,
    has_tenant_uids: bool,
    /// Why computes run without a sandbox, if they do.
    off_because: Option<String>,
    only_tenant: PathBuf,
}

impl Sandbox {
    /// Finds out what the host allows, by making a sandbox.
    pub async fn open(
        mut settings: SandboxSettings,
        postgres: &PgInstall,
        private: [&Path; 3],
        keys: &[PathBuf],
    ) -> anyhow::Result<Sandbox> {
        let [data_root, agent_dir, _] = private;
        for folder in &mut settings.sandbox_share {
            *folder = std::path::absolute(&*folder)?;
        }
        let mut sandbox = Sandbox {
            settings,
            postgres: postgres.clone(),
            has_tenant_uids: nix::unistd::geteuid().is_root(),
            off_because: None,
            only_tenant: agent_dir.join(ONLY_TENANT),
        };
        if sandbox.settings.sandbox == Mode::Off {
            return Ok(Sandbox {
                off_because: Some("its agent has --sandbox off".into()),
                ..sandbox
            });
        }
        private.iter().try_for_each(|path| sandbox.require_hidden(path))?;
        keys.iter().try_for_each(|path| sandbox.require_hidden(path))?;
        // A tenant can make a probe fail, as by filling the disk. That must not end the sandboxes.
        let note = agent_dir.join(HAS_WORKED);
        if let Some(had_uids) = files::if_found(std::fs::read_to_string(&note))? {
            sandbox.has_tenant_uids &= had_uids == "true";
            return Ok(sandbox);
        }
        let mut outcome = sandbox.probe(data_root).await;
        if let Some(error) = outcome.as_ref().err().filter(|_| sandbox.has_tenant_uids) {
            // The root of a user namespace may have only a few ids.
            tracing::info!("tenants get no user ids of their own: {error:#}");
            sandbox.has_tenant_uids = false;
            outcome = sandbox.probe(data_root).await;
        }
        match outcome {
            Ok(()) => {
                tracing::info!("computes run in sandboxes");
                files::write_durably(&note, sandbox.has_tenant_uids.to_string().as_bytes())
                    .with_context(|| format!("cannot write {}", note.display()))?;
            }
            Err(error) if sandbox.settings.sandbox == Mode::On => {
                return Err(error.context("cannot make a sandbox"));
            }
            Err(error) => {
                tracing::warn!("computes run without a sandbox: {error:#}");
                sandbox.off_because = Some(format!("{error:#}"));
            }
        }
        Ok(sandbox)
    }

    fn require_hidden(&self, path: &Path) -> anyhow::Result<()> {
        let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path));
        let shared = self.settings.sandbox_share.iter().map(PathBuf::as_path);
        let read_only = view::SYSTEM.into_iter().chain(self.postgres.extensions().named());
        for shown in read_only.map(Path::new).chain(shared).chain([self.postgres.dir()]) {
            let (name, folder) = (path.display(), shown.display());
            ensure!(
                !real(path)?.starts_with(real(shown)?),
                "{name} is in {folder}, which every compute sees"
            );
        }
        Ok(())
    }

    async fn probe(&self, data_root: &Path) -> anyhow::Result<()> {
        let dir = data_dir::fresh_path(data_root, "probe");
        let mut command = self.prepare(None, &dir, view::GUARD, &[], &[])?;
        command.arg("probe");
        let output = output_within(command, SETUP_WAIT).await;
        data_dir::remove(&dir);
        let output = output.context("bubblewrap is needed")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }

    /// Without a sandbox a tenant can leave programs behind, so the host stays that tenant's.
    pub fn admit(&self, tenant: TenantId) -> ApiResult<()> {
        let Some(cause) = self.off_because.as_ref().filter(|_| !self.settings.trusted_tenants)
        else {
            return Ok(());
        };
        let read = || std::fs::read_to_string(&self.only_tenant);
        let create = || files::create_durably(&self.only_tenant, tenant.to_string().as_bytes());
        let first = read().or_else(|_| create().and_then(|()| read()));
        let first = first.context("cannot record the host's tenant")?;
        if first == tenant.to_string() {
            return Ok(());
        }
        Err(ApiError::conflict(format!(
            "this host takes no second tenant, because it has no sandbox ({cause}); if the tenants \
             trust each other, start its agent with --trusted-tenants or FLINT_TRUSTED_TENANTS=true"
        )))
    }

    /// Writes a data directory, and returns the command that runs one of the install's programs on
    /// it. A program that is not a `compute` gets no network.
    pub fn prepare(
        &self,
        compute: Option<Subject<'_>>,
        dir: &Path,
        program: &str,
        directories: &[String],
        files: &[BundleFile],
    ) -> anyhow::Result<Command> {
        let install = self.postgres.dir();
        if self.off_because.is_some() {
            data_dir::write(&self.postgres, dir, directories, files.iter())?;
            return Ok(self.postgres.host_command(install.join(program)));
        }
        let user = self.user_of(compute.map(|(spec, ..)| spec.tenant));
        let (uid, gid) = user.ids();
        let own = [
            BundleFile::whole(view::PASSWD, format!("postgres:x:{uid}:{gid}::/tmp:/bin/sh\n")),
            BundleFile::whole(view::POLICY, self.policy(compute)?),
        ];
        let directories = [directories, &[view::FOLDER.into()]].concat();
        data_dir::write(&user, dir, &directories, files.iter().chain(&own))?;
        let mut command = user.host_command(OsStr::new("bwrap"));
        // A check that takes too long is ended by killing bubblewrap. A compute outlives the agent.
        match compute {
            None => command.arg("--die-with-parent"),
            Some(_) => command.args(["--block-fd", "0"]),
        };
        command.args(view::arguments(&self.postgres, &self.settings.sandbox_share, dir));
        command.arg(install.join(program));
        Ok(command)
    }

    /// Writes a compute's data directory and starts Postgres in it, once `configure` has had the
    /// command. Returns what [`find_postmaster`](Self::find_postmaster) does. This call blocks.
    pub fn start(
        &self,
        compute: Subject<'_>,
        dir: &Path,
        (directories, files): (&[String], &[BundleFile]),
        configure: impl FnOnce(&mut Command) -> anyhow::Result<()>,
    ) -> anyhow::Result<Option<(Process, Option<Process>)>> {
        // Bubblewrap makes its mounts while the files are written, and then waits for its input to end.
        let is_sandboxed = self.off_because.is_none();
        let first = if is_sandboxed { Default::default() } else { (directories, files) };
        let mut command = self.prepare(Some(compute), dir, "bin/postgres", first.0, first.1)?;
        command.arg("-D").arg(dir).stdin(if is_sandboxed { Stdio::piped() } else { Stdio::null() });
        configure(detach(&mut command))?;
        // Tokio reaps a child whose handle was dropped.
        let child =
            tokio::process::Command::from(command).spawn().context("cannot run postgres")?;
        let started = child.id().and_then(Process::find);
        if is_sandboxed {
            // A failure removes the directory, so Postgres does not start either.
            data_dir::write(&self.user_of(Some(compute.0.tenant)), dir, directories, files)?;
        }
        drop(child);
        Ok(started.and_then(|it| self.find_postmaster(it)))
    }

    /// Gives a running sandbox the spec's destinations. Connections that are open stay so.
    pub fn update(&self, compute: Subject<'_>, dir: &Path) -> anyhow::Result<()> {
        let (folder, name) = view::POLICY.split_once('/').expect("it is in a folder");
        data_dir::put(&dir.join(folder), name, &self.policy(Some(compute))?)
    }

    /// Waits until the process that [`prepare`](Self::prepare)'s command started has a postmaster.
    /// Returns that with its guard, or `None` if either has ended. This call blocks.
    fn find_postmaster(&self, started: Process) -> Option<(Process, Option<Process>)> {
        if self.off_because.is_some() {
            return Some((started, None));
        }
        let deadline = Instant::now() + SETUP_WAIT;
        while started.is_alive() && Instant::now() < deadline {
            let guard = started.first_child();
            if let Some(postmaster) = guard.and_then(Process::first_child) {
                return Some((postmaster, guard));
            }
            std::thread::sleep(SETUP_POLL_INTERVAL);
        }
        started.first_child().into_iter().chain([started]).for_each(Process::kill);
        None
    }

    /// The id follows from the tenant's, so nothing has to be stored. Two tenants that get the same
    /// one are still kept apart by their namespaces, as all are under an agent that is not root.
    fn user_of(&self, tenant: Option<TenantId>) -> PgInstall {
        let (first, last) = self.settings.tenant_uids.clone().into_inner();
        let number = tenant.map_or(0, |it| u128::from_le_bytes(*it.as_bytes()));
        match self.has_tenant_uids {
            true => self.postgres.as_uid(first + (number % (u128::from(last - first) + 1)) as u32),
            false => self.postgres.clone(),
        }
    }

    fn policy(&self, compute: Option<Subject<'_>>) -> anyhow::Result<Vec<u8>> {
        let policy = compute.map(|(spec, listen, lookups)| {
            let allowed = self.settings.allow_outbound.iter().chain(&spec.outbound).cloned();
            let resolv_conf = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
            let storage = node_map::destinations(&spec.storage, lookups);
            NetworkPolicy::new(listen, &storage, allowed.collect(), &resolv_conf)
        });
        Ok(serde_json::to_vec(&policy.unwrap_or_default())?)
    }
}
