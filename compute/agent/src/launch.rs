//! The steps of starting Postgres on this host.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Context;
use axum::http::StatusCode;
use flint_pg::{ControlFile, Lsn, control};
use flint_proto::agent_api::{ComputeKey, ComputeSpec, PORT_TAKEN, Role, StartQuery};
use flint_proto::bundle::{BundleFile, StartBundle};
use flint_proto::safekeeper_api::BranchStatus;
use flint_proto::settings::BranchSettings;
use flint_proto::{kept, setting_rules};
use flint_service::{ApiError, ApiResult};

use crate::file_settings::{self, Verdict};
use crate::host::Host;
use crate::log::{self, RunLog};
use crate::run::Run;
use crate::{access, altered, build, config, data_dir, node_map, orders, reach, settings_check};

pub const START_FAILED: &str = "start_failed";
const READY_WAIT: Duration = Duration::from_secs(60);
/// A start takes some tens of milliseconds. One that has taken this long is polled less often.
const FAST_POLL_TIME: Duration = Duration::from_secs(1);

fn start_failed(what: &str, log: &RunLog) -> ApiError {
    let message = format!("Postgres {what}: {}", log::cause(&log.text()));
    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, message).with_code(START_FAILED)
}

impl Host {
    pub async fn check_spec(&self, spec: &ComputeSpec, how: StartQuery) -> ApiResult<()> {
        self.sandbox.admit(spec.tenant)?;
        config::hba(&spec.host_rules, false).map_err(ApiError::bad_request)?;
        if spec.at.is_some() != (spec.role == Role::Reader) {
            let message = "a reader needs an LSN, and no other role takes one";
            return Err(ApiError::bad_request(message));
        }
        settings_check::check_spec(self, spec, how).await
    }

    pub async fn check_port(&self, spec: &ComputeSpec) -> ApiResult<()> {
        flint_service::http::wait_until_free(SocketAddr::new(self.listen_sql, spec.port))
            .await
            .map_err(|error| ApiError::conflict(error).with_code(PORT_TAKEN))
    }

    /// Writes a data directory and starts a postmaster in it. It is synchronous so that
    /// a cancelled start cannot lose track of either.
    pub fn spawn(
        &self,
        key: &ComputeKey,
        spec: &ComputeSpec,
        branch: &BranchStatus,
        mut bundle: StartBundle,
        primary_settings: control::Settings,
    ) -> ApiResult<(Run, RunLog)> {
        // A restart after a crash has not passed `check_spec`.
        self.sandbox.admit(spec.tenant)?;
        let dir = data_dir::fresh_path(&self.data_root, key.endpoint.as_str());
        let epoch = (spec.role == Role::Primary).then_some((branch.epoch, branch.end_lsn));
        let fixed = config::fixed(self, key, spec, &dir, epoch);
        let mut altered = altered_in(&bundle)?;
        if spec.role == Role::Primary {
            altered = spec.branch_settings.clone().merged(&altered).started();
        }
        let started_with = setting_rules::chosen(spec, &altered, &primary_settings);
        bundle.directories.extend([altered::NOTES, node_map::FOLDER].map(String::from));
        let (mut files, lookups) = (bundle.files, reach::known(&spec.storage));
        files.extend([
            BundleFile::whole(config::MAIN_FILE, config::defaults(self, spec)),
            BundleFile::whole(config::FIXED_FILE, setting_rules::render(&fixed)),
            BundleFile::whole(config::USERS_FILE, setting_rules::render(&started_with)),
            BundleFile::whole(node_map::FILE, node_map::encode(&spec.storage, &lookups)?),
            BundleFile::whole("flint_reserved", setting_rules::reserved_list()),
        ]);
        files.extend(access::files(self, spec)?);
        if spec.role != Role::Primary {
            files.push(BundleFile::whole("standby.signal", ""));
        }

        let (log, log_file) =
            RunLog::open(self.layout.log(key), spec.tenant).context("cannot open the log")?;
        let stdout = log_file.try_clone().context("cannot open the log")?;
        let address = SocketAddr::new(self.listen_sql, spec.port);
        let contents = (&bundle.directories[..], &files[..]);
        // If the programs are replaced during the start, the run counts as outdated.
        let build = build::installed(self.postgres.dir());
        let started = self.sandbox.start((spec, address, &lookups), &dir, contents, |command| {
            self.limiter.confine(key, spec, &dir, command.stdout(stdout).stderr(log_file))
        });
        let postmaster = (started.map_err(ApiError::from))
            .and_then(|it| it.ok_or_else(|| start_failed("did not start", &log)));
        let (postmaster, guard) = postmaster.inspect_err(|_| data_dir::discard(dir.clone()))?;
        self.limiter.note_postmaster(&dir, postmaster);
        let run = Run {
            key: key.clone(),
            spec: spec.clone(),
            epoch: epoch.map(|(epoch, _)| epoch),
            primary_settings,
            altered,
            started_with,
            address,
            data_dir: dir,
            postmaster,
            guard,
            has_sql_tls: self.sql_tls.is_some(),
            build,
            started: None,
            fenced: false,
        };
        self.reach.follow(run.site(), spec);
        Ok((run, log))
    }
}

fn contents<'a>(bundle: &'a StartBundle, path: &str) -> anyhow::Result<&'a [u8]> {
    let file = bundle.files.iter().find(|file| file.path == path);
    match file.map(|file| file.extents.as_slice()) {
        Some([(0, bytes), ..]) => Ok(bytes),
        _ => anyhow::bail!("the start bundle has no {path}"),
    }
}

pub fn control_file(bundle: &StartBundle) -> anyhow::Result<ControlFile> {
    Ok(ControlFile::parse(contents(bundle, "global/pg_control")?)?)
}

/// What `ALTER SYSTEM` had changed by the bundle's LSN.
pub fn altered_in(bundle: &StartBundle) -> anyhow::Result<BranchSettings> {
    Ok(serde_json::from_slice(contents(bundle, kept::SETTINGS_FILE)?)?)
}

pub async fn wait_until_ready(run: &Run, log: &RunLog, how: StartQuery) -> ApiResult<()> {
    let started = Instant::now();
    while !run.says_ready() {
        if !run.is_alive() {
            return Err(start_failed("did not start", log));
        }
        if started.elapsed() > READY_WAIT {
            return Err(start_failed(&format!("is not ready after {READY_WAIT:?}"), log));
        }
        let pause_ms = if started.elapsed() < FAST_POLL_TIME { 1 } else { 20 };
        tokio::time::sleep(Duration::from_millis(pause_ms)).await;
    }

    // An extension checks its settings only when it is loaded, and then only warns. A warning in
    // any language names the setting, so a start whose log names none is spared a login.
    let given = if how.check_branch_settings { &run.started_with } else { &run.spec.settings };
    let mut suspects: BTreeSet<_> = given.keys().filter(|it| it.contains('.')).cloned().collect();
    suspects.retain(|name| log.text().contains(name));
    if suspects.is_empty() {
        return Ok(());
    }
    match file_settings::verdict(run, &suspects).await {
        Some(Verdict::Refused(cause)) => Err(settings_check::refused_by_postgres(&cause)),
        Some(_) => Ok(()),
        None => Err(start_failed("warns of a setting, and takes no login to check it", log)),
    }
}

/// Ends a start or a promotion. It waits until the safekeepers have a primary's WAL after `lsn`,
/// and until subscriptions are disabled if `how` asks for that. Returns those that were enabled.
pub async fn finish(host: &Host, run: &Run, lsn: Lsn, how: StartQuery) -> ApiResult<Vec<String>> {
    if run.spec.role == Role::Primary {
        host.storage(&run.spec).await_first_wal(lsn).await?;
    }
    match how.disable_subscriptions {
        true => orders::disabled_subscriptions(&run.data_dir).await,
        false => Ok(Vec::new()),
    }
}
