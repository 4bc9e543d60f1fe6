//! One compute: starting it, stopping it, and starting it again after a crash.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use flint_proto::agent_api::{
    ComputeKey, ComputeSpec, ComputeState, ComputeStatus, Crash, HAS_UNLOGGED, NEEDS_RESTART,
    NOT_IDLE, Restart, Role, StartOutcome, StartQuery, Started, StopQuery,
};
use flint_proto::bundle::BundleFile;
use flint_proto::safekeeper_api::BranchStatus;
use flint_proto::setting_rules;
use flint_service::{ApiError, ApiResult};
use tokio::sync::watch;
use tokio::task::block_in_place;

use crate::epochs::{Epochs, SUPERSEDED};
use crate::host::Host;
use crate::launch::{self, START_FAILED};
use crate::run::{CLEAN_STOP_WAIT, Run};
use crate::settings_check::{self, BAD_SETTING};
use crate::{
    access, build, data_dir, delay, history, log, node_map, orders, reach, reload, unlogged,
};

const RESTART_PAUSE_MIN: Duration = Duration::from_millis(100);
const RESTART_PAUSE_MAX: Duration = Duration::from_secs(10);
/// If a compute ran for this long before it crashed, the pause goes back to its minimum.
const STEADY_AFTER: Duration = Duration::from_secs(10);
/// How long a replica's transactions get to finish before it restarts for a setting.
const RESTART_DRAIN: Duration = Duration::from_secs(5);
const HANDOVER_TIME: Duration = Duration::from_millis(500);
const ANSWER_WAIT: Duration = Duration::from_secs(30);

pub struct Compute {
    host: Arc<Host>,
    key: ComputeKey,
    /// What the API reports, and what to restart from. `None` when the compute is stopped.
    status: watch::Sender<Option<ComputeStatus>>,
    crash: watch::Sender<Option<Crash>>,
    /// The latest run. Invariant: every process of this compute belongs to this run.
    run: Option<Run>,
    epochs: Epochs,
    restart_pause: Duration,
    running_since: Instant,
}

impl Compute {
    /// `run` is what an earlier agent left running, or fenced.
    pub fn new(host: Arc<Host>, key: ComputeKey, run: Option<Run>) -> Compute {
        run.iter().filter(|it| !it.fenced).for_each(|it| host.reach.adopt(it.site(), &it.spec));
        Compute {
            host,
            key,
            status: watch::Sender::new(run.as_ref().map(Run::status)),
            crash: watch::Sender::new(None),
            epochs: Epochs::holding(run.as_ref().and_then(|run| run.epoch)),
            run,
            restart_pause: RESTART_PAUSE_MIN,
            running_since: Instant::now(),
        }
    }

    pub fn watch(&self) -> watch::Receiver<Option<ComputeStatus>> {
        self.status.subscribe()
    }

    pub fn watch_crashes(&self) -> watch::Receiver<Option<Crash>> {
        self.crash.subscribe()
    }

    pub fn status(&self) -> Option<ComputeStatus> {
        self.status.borrow().clone()
    }

    fn is_running(&self) -> bool {
        self.status.borrow().as_ref().is_some_and(|status| status.state == ComputeState::Running)
    }

    fn is_outdated(&self, status: &ComputeStatus) -> bool {
        let installed = build::installed(self.host.postgres.dir());
        status.state == ComputeState::Running && build::is_outdated(status.build, installed)
    }

    /// Returns when the compute takes queries with this spec.
    pub async fn start(&mut self, spec: ComputeSpec, how: StartQuery) -> ApiResult<StartOutcome> {
        let has_moved = self.take_storage(&spec).await?;
        self.take_terms(&spec);
        match self.status() {
            Some(status) if how.restart == Restart::IfOutdated && self.is_outdated(&status) => {
                // A compute that works is not stopped for programs that do not.
                settings_check::check_install(&self.host).await?;
                self.host.check_spec(&spec, how).await?;
            }
            Some(status) if status.spec == spec => {
                if status.state == ComputeState::Running {
                    // A trial login could wait for the new servers, and the caller must not.
                    if has_moved || self.still_serves().await? {
                        return Ok(unchanged(status));
                    }
                    // The caller thought that it was running, and did not ask to fence a successor.
                    if self.run.as_ref().is_some_and(Run::has_fenced_file) {
                        self.note_fenced();
                        return Err(ApiError::conflict("another primary has just fenced this one"));
                    }
                }
            }
            _ if how.restart == Restart::Now => {}
            _ => {
                self.host.check_spec(&spec, how).await?;
                if self.is_running()
                    && let Some(run) = &mut self.run
                    && run.spec.role == spec.role
                    && reload::is_same_server(&run.spec, &spec)
                    && reload::apply(&self.host, run, &spec).await?
                {
                    tracing::info!("{} has its new settings", self.key);
                    run.spec = spec;
                    run.save(&self.host.layout)?;
                    self.status.send_replace(Some(run.status()));
                    return Ok(unchanged(run.status()));
                }
                if self.is_running() && how.restart == Restart::Refuse {
                    return Err(ApiError::conflict("it needs a restart").with_code(NEEDS_RESTART));
                }
            }
        }
        let was_running = self.is_running();
        if was_running && spec.role != Role::Primary {
            self.drain(RESTART_DRAIN).await?;
        }
        // After a restore the endpoint has another branch, which counts its own epochs.
        if self.status().is_none_or(|status| status.spec.branch != spec.branch) {
            self.epochs = Epochs::default();
        }
        self.set_starting(&spec, None);
        let clean = was_running && self.run.as_ref().is_some_and(Run::has_data_dir);
        let attempt = async {
            if spec.role == Role::Primary {
                self.epochs.grant(&self.host.storage(&spec), how.epoch).await?;
            }
            self.end_run(clean, Duration::ZERO).await?;
            self.launch(&spec, how).await
        };
        let result = attempt.await;
        if let Err(error) = &result {
            tracing::info!("{} did not start: {}", self.key, headline(error));
            self.status.send_replace(None);
            // A primary that has opened must stop cleanly, or its unlogged relations are lost.
            let has_opened = self.run.as_ref().is_some_and(Run::says_ready);
            let stops_cleanly = has_opened && error.code == BAD_SETTING;
            self.end_run(stops_cleanly, Duration::ZERO).await?;
        }
        self.restart_pause = RESTART_PAUSE_MIN;
        result
    }

    /// Gives a running compute the order's storage, and returns whether that was a change. It comes
    /// before all else, because a reload, a promotion and a clean stop all need storage.
    async fn take_storage(&mut self, order: &ComputeSpec) -> ApiResult<bool> {
        reach::look_up(&order.storage).await;
        node_map::encode(&order.storage, &reach::known(&order.storage))?;
        let is_running = self.is_running();
        let is_due = |run: &&mut Run| {
            let is_live = is_running && run.is_alive() && run.has_data_dir();
            is_live && run.spec.branch == order.branch && run.spec.storage != order.storage
        };
        let Some(run) = self.run.as_mut().filter(is_due) else { return Ok(false) };
        let spec = ComputeSpec { storage: order.storage.clone(), ..run.spec.clone() };
        if let Err(error) = self.host.reach.change(&self.host.sandbox, run.site(), &spec) {
            // The specs still differ, so the start restarts the compute if it may.
            tracing::info!("{} cannot take its new storage as it runs: {error:#}", self.key);
            return Ok(false);
        }
        tracing::info!("{} has its new storage", self.key);
        run.spec = spec;
        if let Err(error) = run.save(&self.host.layout) {
            tracing::info!("{error:#}");
        }
        self.status.send_replace(Some(run.status()));
        Ok(true)
    }

    /// Takes the parts of an order that need no reload. They come first, so that nothing that a
    /// tenant does to its data directory can keep a lower limit or a closed destination away.
    fn take_terms(&mut self, order: &ComputeSpec) {
        let is_running = self.is_running();
        let Some(run) = self.run.as_mut().filter(|_| is_running) else { return };
        if (run.spec.branch, run.spec.grant()) != (order.branch, order.grant()) {
            return;
        }
        if let Some(guard) = run.guard.filter(|_| run.spec.outbound != order.outbound)
            && let Err(error) = self.host.reach.change(&self.host.sandbox, run.site(), order)
        {
            tracing::warn!("{} is restarted to change its destinations: {error:#}", self.key);
            guard.kill();
        }
        (run.spec.limits, run.spec.outbound) = (order.limits, order.outbound.clone());
        let (credential, router_keys) = (order.credential.clone(), order.router_keys.clone());
        let renewed = ComputeSpec { credential, router_keys, ..run.spec.clone() };
        // If the files cannot be written, the specs differ, and the start deals with the compute.
        if reload::put_secrets(run, &renewed).is_ok() {
            run.spec = renewed;
        }
        if let Err(error) = run.save(&self.host.layout) {
            tracing::info!("{error:#}");
        }
        self.status.send_replace(Some(run.status()));
    }

    /// Returns when the compute takes writes. If it cannot be promoted as it runs, it is restarted.
    pub async fn promote(&mut self, spec: ComputeSpec, how: StartQuery) -> ApiResult<StartOutcome> {
        if spec.role != Role::Primary {
            return Err(ApiError::bad_request("a promotion needs the spec of a primary"));
        }
        self.take_storage(&spec).await?;
        let runs = self.is_running();
        let fits = |run: &&mut Run| {
            runs && run.spec.role == Role::Replica && reload::is_same_server(&run.spec, &spec)
        };
        let Some(run) = self.run.as_mut().filter(fits) else {
            return self.start(spec, how).await;
        };

        let (host, started, as_replica) = (&self.host, Instant::now(), run.spec.clone());
        let storage = host.storage(&spec);
        self.epochs.grant(&storage, how.epoch).await?;
        let branch = self.epochs.take(&storage).await?;
        // Without a bundle a restart would fail too, so an error here leaves the replica running.
        let bundle = storage.bundle_at_end(&branch).await?;
        let promoted = async {
            // If the agent died now, the next could not tell the server's role, and must kill it.
            run.remove_record(&host.layout)?;
            // The replica does not know what ALTER SYSTEM has changed since it started.
            let altered = run.altered.clone().merged(&launch::altered_in(&bundle)?);
            if !reload::for_promotion(host, run, &spec, &altered).await? {
                return Ok(None);
            }
            if how.disable_subscriptions {
                data_dir::put(&run.data_dir, orders::SUBSCRIPTIONS, b"")?;
            }
            run.leave_recovery(&branch, &bundle).await?;
            (run.spec, run.epoch, run.altered) = (spec.clone(), Some(branch.epoch), altered);
            let disabled = launch::finish(host, run, branch.end_lsn, how).await?;
            run.save(&host.layout).map(|()| Some(disabled))
        };
        let disabled_subscriptions = match promoted.await {
            Ok(Some(disabled)) => disabled,
            outcome => {
                let key = &self.key;
                match outcome {
                    Err(error) => tracing::warn!("{key} is restarted to promote it: {error:#}"),
                    _ => tracing::info!("{key} is restarted to have the branch's settings"),
                }
                self.set_starting(&as_replica, None);
                return self.start(spec, StartQuery { epoch: Some(branch.epoch), ..how }).await;
            }
        };
        tracing::info!("{} promoted at {} in {:.1?}", self.key, branch.end_lsn, started.elapsed());
        self.status.send_replace(Some(run.status()));
        Ok(StartOutcome { status: run.status(), disabled_subscriptions })
    }

    pub async fn stop(&mut self, how: StopQuery) -> ApiResult<()> {
        let StopQuery {
            force,
            forget,
            has_successor,
            drain_millis,
            if_idle_seconds,
            unless_unlogged,
        } = how;
        let was_running = !force && self.is_running();
        if let Some(seconds) = if_idle_seconds {
            match self.run.as_ref().filter(|_| was_running) {
                Some(run) if orders::consents_to_stop(&run.data_dir, seconds).await => {}
                _ => return Err(ApiError::conflict("it is not idle").with_code(NOT_IDLE)),
            }
        }
        let has_unlogged = |run: &Run| block_in_place(|| unlogged::has_data(&run.data_dir));
        let refusal = || ApiError::conflict("it has unlogged data").with_code(HAS_UNLOGGED);
        let watched = self.run.clone().filter(|_| unless_unlogged && was_running);
        if watched.as_ref().is_some_and(has_unlogged) {
            return Err(refusal());
        }
        if was_running && drain_millis > 0 {
            self.drain(Duration::from_millis(drain_millis.into())).await?;
        }
        if let Some(run) = self.run.as_ref().filter(|_| has_successor) {
            // Without the file the stop only takes longer.
            data_dir::put(&run.data_dir, "flint_has_successor", b"").ok();
        }
        // Clients wait for a successor, whose syncs the removal would slow on a shared disk.
        let removal_delay =
            if has_successor || unless_unlogged { HANDOVER_TIME } else { Duration::ZERO };
        // Clients that bypass the pools can write until the end, so only this second look is sure.
        let mut outcome = Ok(());
        if let Some(run) = watched {
            run.stop(&self.host.layout, self.host.postgres.dir(), CLEAN_STOP_WAIT).await?;
            outcome = if has_unlogged(&run) { Err(refusal()) } else { Ok(()) };
        }
        self.end_run(was_running, removal_delay).await?;
        self.status.send_replace(None);
        self.epochs = Epochs::default();
        if forget {
            log::remove(&self.host.layout.log(&self.key)).context("cannot remove the log")?;
        }
        outcome
    }

    async fn drain(&self, patience: Duration) -> anyhow::Result<()> {
        let Some(run) = &self.run else { return Ok(()) };
        run.remove_record(&self.host.layout)?;
        let state = ComputeState::Draining;
        self.status.send_replace(Some(ComputeStatus { state, ..run.status() }));
        run.drain(patience).await;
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
                        self.set_starting(&spec, Some(error.message));
                    }
                }
                _ => std::future::pending().await,
            }
        }
    }

    fn note_exit(&mut self) {
        let Some(run) = &self.run else { return };
        if run.has_fenced_file() {
            return self.note_fenced();
        }
        let is_for_settings = run.stopped_for_primarys_settings();
        if is_for_settings {
            tracing::info!("{} is restarted with its primary's new settings", self.key);
        } else {
            tracing::warn!("{} exited unexpectedly, and will be restarted", self.key);
            let cause = self.host.limiter.killed_since(&self.key, self.running_since);
            self.crash.send_replace(Some(Crash { at: history::now(), cause }));
        }
        if is_for_settings || self.running_since.elapsed() > STEADY_AFTER {
            self.restart_pause = RESTART_PAUSE_MIN;
        }
        self.set_starting(&run.spec, None);
    }

    fn note_fenced(&mut self) {
        tracing::warn!("{} was fenced by another primary, and stays stopped", self.key);
        if let Some(run) = &mut self.run {
            run.fenced = true;
            self.host.reach.forget(&run.data_dir);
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

    async fn restart(&mut self, spec: &ComputeSpec) -> ApiResult<()> {
        if let Some(run) = &self.run {
            run.stop(&self.host.layout, self.host.postgres.dir(), Duration::ZERO).await?;
        }
        tokio::time::sleep(self.restart_pause).await;
        self.restart_pause = (self.restart_pause * 2).min(RESTART_PAUSE_MAX);

        // The last run stays until the next has an epoch, so that a fence can be recorded with it.
        match self.launch(spec, StartQuery::default()).await {
            // A primary can die before it hears that it is fenced.
            Err(error) if error.code == SUPERSEDED => self.note_fenced(),
            outcome => drop(outcome?),
        }
        Ok(())
    }

    async fn launch(&mut self, spec: &ComputeSpec, how: StartQuery) -> ApiResult<StartOutcome> {
        let (host, started) = (self.host.clone(), Instant::now());
        // The port is checked first, so that a start that cannot succeed fences nobody.
        host.check_port(spec).await?;
        let storage = host.storage(spec);
        let branch = match spec.role {
            Role::Primary => self.epochs.take(&storage).await?,
            Role::Replica => storage.branch_status().await?,
            Role::Reader => {
                BranchStatus { end_lsn: spec.at.unwrap_or_default(), ..BranchStatus::default() }
            }
        };
        let needed_before = self.run.as_ref().and_then(Run::control_file).map(|it| it.settings());
        self.end_run(false, Duration::ZERO).await?;
        let mut bundle = storage.bundle_at_end(&branch).await?;
        let mut minimums = launch::control_file(&bundle)?.settings();
        if let Some(lsn) = delay::start_lsn(&host, spec, branch.end_lsn).await? {
            bundle = storage.bundle(lsn, true).await?;
            // A delayed replica replays again any record that raised these limits. It starts with
            // the highest values, or it would shut down at that record each time.
            let earlier =
                needed_before.into_iter().chain([launch::control_file(&bundle)?.settings()]);
            minimums = earlier.fold(minimums, setting_rules::highest);
        }
        if how.disable_subscriptions {
            bundle.files.push(BundleFile::whole(orders::SUBSCRIPTIONS, ""));
        }
        let (lsn, fetched) = (bundle.lsn, started.elapsed());

        let (run, log) = block_in_place(|| host.spawn(&self.key, spec, &branch, bundle, minimums))?;
        let (run, spawned) = (self.run.insert(run), started.elapsed());
        block_in_place(|| access::certificates::start(&host, run))?;
        launch::wait_until_ready(run, &log, how).await?;
        let disabled_subscriptions = launch::finish(&host, run, lsn, how).await?;
        run.started =
            Some(Started { at: history::now(), seconds: started.elapsed().as_secs_f64() });
        run.save(&host.layout)?;
        let (key, role, total) = (&self.key, spec.role.as_str(), started.elapsed());
        let steps = format!("storage {fetched:.1?}, files {:.1?}", spawned - fetched);
        tracing::info!("{key} started as a {role} at {lsn} in {total:.1?}: {steps}");
        self.running_since = Instant::now();
        self.status.send_replace(Some(run.status()));
        Ok(StartOutcome { status: run.status(), disabled_subscriptions })
    }

    /// Whether the run takes connections (true) or is past saving (false). Having a
    /// postmaster is not enough: it may have been killed a moment ago, or be shutting down.
    async fn still_serves(&self) -> ApiResult<bool> {
        let Some(run) = &self.run else { return Ok(false) };
        let verdict = async {
            while run.is_alive() && run.has_data_dir() {
                if run.says_ready() && run.answers().await {
                    return true;
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            false
        };
        let pid = run.postmaster.pid();
        let silent = format!("Postgres runs as process {pid} but takes no connections");
        tokio::time::timeout(ANSWER_WAIT, verdict).await.map_err(|_| ApiError::unavailable(silent))
    }

    /// Stops the run, and has its data directory removed after `removal_delay`.
    async fn end_run(&mut self, cleanly: bool, removal_delay: Duration) -> anyhow::Result<()> {
        if let Some(run) = &self.run {
            let patience = if cleanly { CLEAN_STOP_WAIT } else { Duration::ZERO };
            run.stop(&self.host.layout, self.host.postgres.dir(), patience).await?;
            self.host.reach.forget(&run.data_dir);
            let dir = run.data_dir.clone();
            tokio::spawn(async move {
                tokio::time::sleep(removal_delay).await;
                data_dir::discard(dir);
            });
            self.run = None;
        }
        Ok(())
    }

    fn set_starting(&self, spec: &ComputeSpec, error: Option<String>) {
        self.status.send_replace(Some(ComputeStatus {
            key: self.key.clone(),
            spec: spec.clone(),
            state: ComputeState::Starting,
            pid: None,
            dir: None,
            error,
            epoch: None,
            altered: Default::default(),
            started: None,
            report: None,
            outage: None,
            usage: None,
            crash: None,
            build: None,
            is_outdated: false,
        }));
    }
}

fn unchanged(status: ComputeStatus) -> StartOutcome {
    StartOutcome { status, disabled_subscriptions: Vec::new() }
}

/// Returns an error's message without its quote from Postgres, whose own log has those lines.
fn headline(error: &ApiError) -> &str {
    match error.code.as_str() {
        START_FAILED | BAD_SETTING => error.message.split(':').next().unwrap_or_default(),
        _ => &error.message,
    }
}
