//! One compute: starting it, stopping it, and starting it again after a crash.

use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_proto::agent_api::{
    ComputeKey, ComputeSpec, ComputeState, ComputeStatus, Role, Started, StopQuery,
};
use flint_proto::safekeeper_api::BranchStatus;
use flint_service::ApiError;
use flint_service::files::missing_is_fine;
use tokio::sync::watch;
use tokio::task::block_in_place;

use crate::epochs::{Epochs, SUPERSEDED};
use crate::launch::{self, Host};
use crate::run::{CLEAN_STOP_WAIT, Run};
use crate::{config, data_dir, drain, promote, reload, storage};

const RESTART_PAUSE_MIN: Duration = Duration::from_millis(100);
const RESTART_PAUSE_MAX: Duration = Duration::from_secs(10);
/// A compute that lived this long starts its back-off afresh.
const STEADY_AFTER: Duration = Duration::from_secs(10);
const ANSWER_WAIT: Duration = Duration::from_secs(30);

pub struct Compute {
    host: Arc<Host>,
    key: ComputeKey,
    /// What the API reports, and what to restart from. `None` when the compute is stopped.
    status: watch::Sender<Option<ComputeStatus>>,
    /// The latest run. Invariant: every process of this compute belongs to it.
    run: Option<Run>,
    epochs: Epochs,
    restart_pause: Duration,
    running_since: Instant,
}

impl Compute {
    /// `run` is what an earlier agent left running, or fenced.
    pub fn new(host: Arc<Host>, key: ComputeKey, run: Option<Run>) -> Compute {
        Compute {
            host,
            key,
            status: watch::Sender::new(run.as_ref().map(Run::status)),
            epochs: Epochs::holding(run.as_ref().and_then(|run| run.epoch)),
            run,
            restart_pause: RESTART_PAUSE_MIN,
            running_since: Instant::now(),
        }
    }

    pub fn watch(&self) -> watch::Receiver<Option<ComputeStatus>> {
        self.status.subscribe()
    }

    pub fn status(&self) -> Option<ComputeStatus> {
        self.status.borrow().clone()
    }

    /// Returns when the compute takes queries with this spec.
    pub async fn start(
        &mut self,
        spec: ComputeSpec,
        epoch: Option<u64>,
    ) -> Result<ComputeStatus, ApiError> {
        match self.status() {
            Some(status) if status.spec == spec => {
                if status.state == ComputeState::Running {
                    if self.still_serves().await? {
                        return Ok(status);
                    }
                    // The caller took it to be running, so has not chosen to take the branch back.
                    if self.run.as_ref().is_some_and(Run::left_fence_mark) {
                        self.note_fenced();
                        return Err(ApiError::conflict("another primary has just fenced this one"));
                    }
                }
            }
            status => {
                self.host.check_settings(&self.key, &spec).await?;
                if status.is_some_and(|status| status.state == ComputeState::Running)
                    && let Some(run) = &mut self.run
                    && reload::apply(&self.host.layout, run, &spec).await?
                {
                    tracing::info!("{} reloaded its settings", self.key);
                    self.status.send_replace(Some(run.status()));
                    return Ok(run.status());
                }
            }
        }
        let was_running = self.status().is_some_and(|old| old.state == ComputeState::Running);
        self.report_starting(&spec, None);
        let clean = was_running && self.run.as_ref().is_some_and(Run::has_data_dir);
        let result = async {
            if spec.role == Role::Primary {
                self.epochs.grant(&self.host.client, &spec, epoch).await?;
            }
            self.end_run(if clean { CLEAN_STOP_WAIT } else { Duration::ZERO }).await?;
            self.launch(&spec).await
        };
        let result = result.await;
        if let Err(error) = &result {
            tracing::info!("{} did not start: {}", self.key, headline(error));
            self.status.send_replace(None);
            self.end_run(Duration::ZERO).await?;
        }
        self.restart_pause = RESTART_PAUSE_MIN;
        result
    }

    /// Returns when the compute takes writes. If it cannot be promoted as it runs, it is restarted.
    pub async fn promote(
        &mut self,
        spec: ComputeSpec,
        epoch: Option<u64>,
    ) -> Result<ComputeStatus, ApiError> {
        if spec.role != Role::Primary {
            return Err(ApiError::bad_request("a promotion needs the spec of a primary"));
        }
        let runs = self.status().is_some_and(|status| status.state == ComputeState::Running);
        let fits = |run: &&mut Run| {
            let settings = config::with_minimums(&run.spec.settings, &run.primary_settings);
            let as_primary = ComputeSpec { role: Role::Primary, settings, ..run.spec.clone() };
            runs && run.spec.role == Role::Replica && as_primary == spec
        };
        let Some(run) = self.run.as_mut().filter(fits) else {
            return self.start(spec, epoch).await;
        };

        let (host, started, as_replica) = (&self.host, Instant::now(), run.spec.clone());
        self.epochs.grant(&host.client, &spec, epoch).await?;
        let branch = self.epochs.take(&host.client, &spec).await?;
        let promoted = async {
            // An agent that took over from here could not tell what the server is.
            run.unsave(&host.layout)?;
            promote::leave_recovery(run, &branch).await?;
            (run.spec, run.epoch) = (spec.clone(), Some(branch.epoch));
            storage::await_first_wal(&host.client, &spec, branch.end_lsn).await?;
            run.save(&host.layout)
        };
        if let Err(error) = promoted.await {
            tracing::warn!("{} is restarted to promote it: {error:#}", self.key);
            self.report_starting(&as_replica, None);
            return self.start(spec, Some(branch.epoch)).await;
        }
        tracing::info!("{} promoted at {} in {:.1?}", self.key, branch.end_lsn, started.elapsed());
        self.status.send_replace(Some(run.status()));
        Ok(run.status())
    }

    pub async fn stop(
        &mut self,
        StopQuery { forget, drain_millis }: StopQuery,
    ) -> Result<(), ApiError> {
        let was_running = self.status().is_some_and(|old| old.state == ComputeState::Running);
        if let Some(run) = self.run.as_ref().filter(|_| was_running && drain_millis > 0) {
            run.unsave(&self.host.layout)?;
            self.status.send_replace(Some(ComputeStatus {
                state: ComputeState::Draining,
                ..run.status()
            }));
            drain::wait(run, Duration::from_millis(drain_millis.into())).await;
        }
        self.end_run(if was_running { CLEAN_STOP_WAIT } else { Duration::ZERO }).await?;
        self.status.send_replace(None);
        self.epochs = Epochs::default();
        if forget {
            let log = self.host.layout.log(&self.key);
            for path in [crate::log::earlier(&log), log] {
                missing_is_fine(std::fs::remove_file(path)).map_err(|error| {
                    ApiError::internal(format!("cannot remove the log: {error}"))
                })?;
            }
        }
        Ok(())
    }

    /// Restarts the compute whenever it dies. Never returns, and is safe to cancel at any point.
    pub async fn supervise(&mut self) {
        loop {
            match (self.status(), &self.run) {
                (Some(ComputeStatus { state: ComputeState::Running, .. }), Some(run)) => {
                    run.postmaster.exited().await;
                    self.note_exit();
                }
                (Some(ComputeStatus { state: ComputeState::Starting, spec, .. }), _) => {
                    if let Err(error) = self.restart(&spec).await {
                        tracing::info!("{} did not restart: {}", self.key, headline(&error));
                        self.report_starting(&spec, Some(error.message));
                    }
                }
                _ => std::future::pending().await,
            }
        }
    }

    fn note_exit(&mut self) {
        let Some(run) = &self.run else { return };
        if run.left_fence_mark() {
            return self.note_fenced();
        }
        let outgrown = run.was_outgrown();
        if outgrown {
            tracing::info!("{} is restarted with its primary's new settings", self.key);
        } else {
            tracing::warn!("{} exited unexpectedly, and will be restarted", self.key);
        }
        if outgrown || self.running_since.elapsed() > STEADY_AFTER {
            self.restart_pause = RESTART_PAUSE_MIN;
        }
        self.report_starting(&run.spec, None);
    }

    fn note_fenced(&mut self) {
        tracing::warn!("{} was fenced by another primary, and stays stopped", self.key);
        if let Some(run) = &mut self.run {
            run.fenced = true;
            if let Err(error) = run.save(&self.host.layout) {
                tracing::warn!("{error:#}");
            }
        }
        self.status.send_modify(|status| {
            if let Some(status) = status {
                (status.state, status.pid, status.dir) = (ComputeState::Fenced, None, None);
            }
        });
    }

    async fn restart(&mut self, spec: &ComputeSpec) -> Result<(), ApiError> {
        if let Some(run) = &self.run {
            run.stop(&self.host.layout, Duration::ZERO).await?;
        }
        tokio::time::sleep(self.restart_pause).await;
        self.restart_pause = (self.restart_pause * 2).min(RESTART_PAUSE_MAX);

        // The last run stays until the next has an epoch, so that a fence can be recorded with it.
        match self.launch(spec).await {
            // A primary can die before it hears that it is fenced.
            Err(error) if error.code == SUPERSEDED => self.note_fenced(),
            outcome => drop(outcome?),
        }
        Ok(())
    }

    async fn launch(&mut self, spec: &ComputeSpec) -> Result<ComputeStatus, ApiError> {
        let (host, started) = (self.host.clone(), Instant::now());
        // First, so that a start that cannot succeed fences nobody.
        host.check_port(spec).await?;
        let branch = match spec.role {
            Role::Primary => self.epochs.take(&host.client, spec).await?,
            Role::Replica => storage::branch_status(&host.client, spec).await?,
            Role::Reader => {
                BranchStatus { epoch: 0, end_lsn: spec.at.unwrap_or_default(), has_primary: false }
            }
        };
        self.end_run(Duration::ZERO).await?;
        let bundle = host.fetch_bundle(spec, &branch).await?;
        let (lsn, fetched) = (bundle.lsn, started.elapsed());

        let (run, log) = block_in_place(|| host.spawn(&self.key, spec, &branch, bundle))?;
        let (run, spawned) = (self.run.insert(run), started.elapsed());
        launch::wait_until_ready(run, &log).await?;
        if spec.role == Role::Primary {
            storage::await_first_wal(&host.client, spec, lsn).await?;
        }
        let at = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
        run.started = Some(Started { at, seconds: started.elapsed().as_secs_f64() });
        run.save(&host.layout)?;
        tracing::info!(
            "{} started as a {} at {lsn} in {:.1?}: storage {fetched:.1?}, files {:.1?}",
            self.key,
            spec.role.as_str(),
            started.elapsed(),
            spawned - fetched,
        );
        self.running_since = Instant::now();
        self.status.send_replace(Some(run.status()));
        Ok(run.status())
    }

    /// Whether the run takes connections (true) or is past saving (false). Having a
    /// postmaster is not enough: it may have been killed a moment ago, or be shutting down.
    async fn still_serves(&self) -> Result<bool, ApiError> {
        let Some(run) = &self.run else { return Ok(false) };
        let verdict = async {
            while run.is_alive() && run.has_data_dir() {
                if run.says_ready() && run.answers().await.unwrap_or(false) {
                    return true;
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            false
        };
        tokio::time::timeout(ANSWER_WAIT, verdict).await.map_err(|_| {
            let pid = run.postmaster.pid();
            ApiError::unavailable(format!(
                "Postgres runs as process {pid} but takes no connections"
            ))
        })
    }

    async fn end_run(&mut self, patience: Duration) -> anyhow::Result<()> {
        if let Some(run) = &self.run {
            run.stop(&self.host.layout, patience).await?;
            data_dir::discard(run.data_dir.clone());
            self.run = None;
        }
        Ok(())
    }

    fn report_starting(&self, spec: &ComputeSpec, error: Option<String>) {
        let (key, spec, state) = (self.key.clone(), spec.clone(), ComputeState::Starting);
        self.status.send_replace(Some(ComputeStatus {
            key,
            spec,
            state,
            pid: None,
            dir: None,
            error,
            epoch: None,
            primary_settings: None,
            started: None,
            report: None,
        }));
    }
}

/// An error without the lines that it quotes from Postgres's log, which has them already.
fn headline(error: &ApiError) -> &str {
    match error.code.as_str() {
        "start_failed" | "bad_setting" => error.message.split(':').next().unwrap_or_default(),
        _ => &error.message,
    }
}
