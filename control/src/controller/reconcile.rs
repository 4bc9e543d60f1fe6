//! Making the agents and the page servers agree with the database.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_proto::BranchId;
use flint_proto::agent_api::{ComputeKey, ComputeState, ComputeStatus, Name, Role, StopQuery};
use flint_proto::pageserver_api::AttachBranch;
use flint_service::ApiError;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use crate::agents::{Survey, compute_of};
use crate::store::{EndpointRow, Stage};
use crate::{Controller, endpoints, promotion, restore, settings, storage, tenants};

const INTERVAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(30);
const CONCURRENT_STARTS_MAX: usize = 8;

/// The back-off of endpoints that the background loop failed to start.
#[derive(Default)]
pub struct Retries(Mutex<HashMap<ComputeKey, Retry>>);

struct Retry {
    error: String,
    pause: Duration,
    at: Instant,
}

impl Retries {
    pub fn forget(&self, key: &ComputeKey) {
        self.0.lock().remove(key);
    }

    pub fn last_error(&self, key: &ComputeKey) -> Option<String> {
        self.0.lock().get(key).map(|retry| retry.error.clone())
    }

    pub fn is_due(&self, key: &ComputeKey) -> bool {
        self.0.lock().get(key).is_none_or(|retry| retry.at <= Instant::now())
    }

    pub fn note(&self, key: &ComputeKey, outcome: &Result<(), ApiError>) {
        let Err(error) = outcome else { return self.forget(key) };
        let mut retries = self.0.lock();
        let pause = retries.get(key).map_or(INTERVAL, |last| (last.pause * 2).min(RETRY_PAUSE_MAX));
        tracing::info!("cannot settle {key} ({}); trying again in {pause:?}", error.code);
        let retry = Retry { error: error.message.clone(), pause, at: Instant::now() + pause };
        retries.insert(key.clone(), retry);
    }
}

/// Brings one compute on one agent in line with its row. The caller has claimed the endpoint.
///
/// With `verify`, one that seems right is also made to show that it takes connections.
pub async fn settle(
    controller: &Controller,
    agent: &Name,
    key: &ComputeKey,
    verify: bool,
) -> Result<(), ApiError> {
    let Controller { agents, store, .. } = controller;
    let row = store.endpoint(key)?.filter(|row| row.agent == *agent);
    let Some(mut row) = row else {
        return agents.stop(agent, key, StopQuery { forget: true, ..StopQuery::default() }).await;
    };
    if !row.should_run {
        return agents.stop(agent, key, StopQuery::default()).await;
    }
    let compute = agents.status(agent, key).await?;
    let seen = compute.as_ref().map(|compute| (compute.state, compute.spec.role));
    if row.role == Role::Primary && seen == Some((ComputeState::Running, Role::Replica)) {
        return promotion::finish(controller, &row).await.map(drop);
    }
    if row.role == Role::Primary && seen == Some((ComputeState::Fenced, Role::Primary)) {
        tracing::info!("{key} was fenced, so it is stopped until it is started again");
        let stop_cause = Some(endpoints::FENCED.to_owned());
        store.save_endpoint(&EndpointRow { should_run: false, stop_cause, ..row })?;
        return agents.stop(agent, key, StopQuery::default()).await;
    }
    if let Some(compute) = compute.as_ref().filter(|it| settings::awaits_its_turn(&row, it)) {
        row.branch.settings = compute.spec.branch_settings.clone();
    }
    if verify || !agrees(controller, &row, compute.as_ref()) {
        if compute.is_none() {
            restore::refuse_if_lost(controller, endpoints::spec(controller, &row).branch).await?;
        }
        endpoints::run(controller, &row).await?;
    }
    Ok(())
}

/// A compute that its agent is restarting agrees: the agent has its own back-off.
fn agrees(controller: &Controller, row: &EndpointRow, compute: Option<&ComputeStatus>) -> bool {
    match compute {
        None => !row.should_run,
        Some(compute) => {
            let mut spec = endpoints::spec(controller, row);
            if settings::awaits_its_turn(row, compute) {
                spec.branch_settings = compute.spec.branch_settings.clone();
            }
            row.should_run && compute.state != ComputeState::Fenced && compute.spec == spec
        }
    }
}

/// The computes that may need settling. Whoever has claimed one looks again before acting.
fn suspects(
    controller: &Controller,
    rows: &[EndpointRow],
    mut survey: Survey,
) -> BTreeSet<(Name, ComputeKey)> {
    let mut suspects = BTreeSet::new();
    for row in rows {
        if let Some(computes) = survey.get_mut(&row.agent)
            && !agrees(controller, row, computes.remove(&row.key()).as_ref())
        {
            suspects.insert((row.agent.clone(), row.key()));
        }
    }
    for (agent, orphans) in survey {
        suspects.extend(orphans.into_keys().map(|key| (agent.clone(), key)));
    }
    suspects
}

/// Returns when every branch is attached and every endpoint that should run takes
/// connections, or else with all that went wrong.
pub async fn now(controller: &Controller, accept_loss: bool) -> Result<(), ApiError> {
    // The rest would wait for the WAL of a branch that is not back.
    let restored = restore::missing_branches(controller, accept_loss).await;
    restored.map_err(|error| ApiError::unavailable(error.message))?;

    let mut failures = Vec::new();
    for server in &controller.storage.pageserver_http {
        let outcomes = attach_all(controller, server, None).await?;
        failures.extend(outcomes.into_iter().map(|error| error.message));
    }

    let rows = controller.store.endpoints(None)?;
    let mut computes = suspects(controller, &rows, controller.agents.survey().await);
    computes
        .extend(rows.iter().filter(|row| row.should_run).map(|row| (row.agent.clone(), row.key())));
    let outcomes = stream::iter(computes).map(|(agent, key)| async move {
        let settled = async {
            let _claim = controller.changing_endpoint.claim(&key).await?;
            let outcome = settle(controller, &agent, &key, true).await;
            controller.retries.note(&key, &outcome);
            outcome
        };
        settled.await.err().map(|error| format!("endpoint {key}: {error}"))
    });
    let outcomes: Vec<_> = outcomes.buffer_unordered(CONCURRENT_STARTS_MAX).collect().await;
    failures.extend(outcomes.into_iter().flatten());
    if failures.is_empty() { Ok(()) } else { Err(ApiError::unavailable(failures.join("\n"))) }
}

pub async fn forever(controller: Arc<Controller>) {
    let servers = controller.storage.pageserver_http.iter();
    let attaching = join_all(servers.map(|server| keep_attached(&controller, server)));
    let settling = async {
        let slots = Arc::new(tokio::sync::Semaphore::new(CONCURRENT_STARTS_MAX));
        loop {
            if let Err(error) = settle_in_background(&controller, &slots).await {
                tracing::error!("{error:#}");
            }
            tokio::time::sleep(INTERVAL).await;
        }
    };
    let purging = async {
        loop {
            tenants::purge_discarded(&controller).await;
            tokio::time::sleep(INTERVAL).await;
        }
    };
    tokio::join!(attaching, settling, purging, restore::forever(&controller));
}

/// Each compute gets a task, so that one slow start holds up no other.
async fn settle_in_background(
    controller: &Arc<Controller>,
    slots: &Arc<tokio::sync::Semaphore>,
) -> anyhow::Result<()> {
    let survey = controller.agents.survey().await;
    let rows = controller.store.endpoints(None)?;
    // The controller may have died before it heard that a primary had started.
    for row in &rows {
        let compute = compute_of(&survey, row);
        if let Some(compute) = compute.filter(|it| it.epoch > Some(row.branch.epoch)) {
            controller.store.note_epoch(compute.spec.branch, compute.epoch)?;
        }
        compute.map(|compute| settings::learn(controller, compute)).transpose()?;
    }
    settings::spread_in_background(controller, &rows, &survey);
    for (agent, key) in suspects(controller, &rows, survey) {
        let (controller, slots) = (controller.clone(), slots.clone());
        tokio::spawn(async move {
            if controller.retries.is_due(&key)
                && let Some(_claim) = controller.changing_endpoint.try_claim(&key)
            {
                let _slot = slots.acquire().await;
                controller.retries.note(&key, &settle(&controller, &agent, &key, false).await);
            }
        });
    }
    Ok(())
}

/// A page server may come back with an empty disk, or with an old copy of it.
async fn keep_attached(controller: &Controller, server: &String) {
    loop {
        let list = controller.client.get(server, "/v1/branches").timeout(INTERVAL);
        if let Ok(attached) = list.fetch::<HashMap<BranchId, AttachBranch>>().await {
            // The other loop reports a failing database.
            for error in attach_all(controller, server, Some(&attached)).await.unwrap_or_default() {
                tracing::info!("{error}");
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Tells the server of each branch that it is not known to have right. Returns what failed.
async fn attach_all(
    controller: &Controller,
    server: &String,
    known: Option<&HashMap<BranchId, AttachBranch>>,
) -> anyhow::Result<Vec<ApiError>> {
    let (rows, survey) = (controller.store.endpoints(None)?, controller.agents.last_survey());
    let meant = rows.iter().filter(|row| row.should_run && row.role == Role::Primary);
    // One that has been told to stop may still be draining.
    let seen =
        survey.values().flat_map(BTreeMap::values).filter(|it| it.spec.role == Role::Primary);
    let written: HashSet<_> =
        meant.map(|row| row.branch.id).chain(seen.map(|it| it.spec.branch)).collect();
    let mut failures = Vec::new();
    let mut strangers: HashSet<_> = known.into_iter().flat_map(HashMap::keys).collect();
    for branch in controller.store.branches_in(Stage::Awake)? {
        strangers.remove(&branch.id);
        let wanted = storage::attachment(controller, &branch, !written.contains(&branch.id));
        if known.is_none_or(|known| known.get(&branch.id) != Some(&wanted)) {
            // A purge waits for this, so that a branch which has just been deleted stays so.
            let _turn = controller.attaching.read().await;
            if controller.store.branch_by_id(branch.id)?.is_some() {
                let path = storage::path_of(&branch);
                failures
                    .extend(storage::attach(controller, server, &path, &wanted, false).await.err());
            }
        }
    }
    // Its uploads would wait for that branch's WAL for ever.
    for branch in strangers {
        if let Some(tenant) = controller.store.purged(*branch)? {
            let call = controller
                .client
                .delete(server, &format!("/v1/tenants/{tenant}/branches/{branch}"));
            failures.extend(
                call.timeout(storage::LONG_CALL).send().await.err().map(ApiError::unavailable),
            );
        }
    }
    Ok(failures)
}
