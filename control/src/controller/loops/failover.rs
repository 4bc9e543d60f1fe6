//! Watching the primaries, and replacing those that [`Detector`] gives up on.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_client::Pageserver;
use flint_proto::agent_api::Name;
use flint_proto::pageserver_api::ReadPoint;
use flint_service::RepeatedErrorLog;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::task::JoinHandle;

use crate::actuate::Fleet;
use crate::actuate::locks::Lock;
use crate::clients::Storage;
use crate::model::{ADMIN, BranchRow, EndpointRow};
use crate::ops::promotion;
use crate::plan::events::failover_cause;
use crate::plan::failover::{Detector, Remedy, Suspect, host_silence_max};

const INTERVAL: Duration = Duration::from_millis(250);
/// While a primary's silence is short of a verdict, the safekeepers are asked this often.
const ALERT_INTERVAL: Duration = Duration::from_millis(50);
/// A primary that is well is heard more often than this. After it, its agent is asked too.
const SILENCE_ORDINARY: Duration = Duration::from_millis(400);
const PROBE_WAIT: Duration = Duration::from_millis(600);
const ANSWER_WAIT: Duration = Duration::from_secs(1);
const CONCURRENT_CALLS_MAX: usize = 16;

pub async fn forever(fleet: Arc<Fleet>, patience: Duration) {
    let Fleet { store, agents, storage, locks, retries, .. } = &*fleet;
    let mut error_log = RepeatedErrorLog::new("watch the primaries");
    let (mut detector, mut pause) = (Detector::default(), INTERVAL);
    let (mut probes, mut replacements) = (HashMap::new(), HashMap::new());
    loop {
        tokio::time::sleep(std::mem::replace(&mut pause, INTERVAL)).await;
        let Some(active) = error_log.note(store.active()) else { continue };
        let has_failed = |key: &_| retries.last_error(key).is_some();
        let mut suspects =
            detector.suspects(&active, &agents.last_survey(), has_failed, Instant::now());
        replacements.retain(|_, task: &mut JoinHandle<()>| !task.is_finished());
        suspects.retain(|it| !replacements.contains_key(&it.primary.branch.id));
        let branches = Vec::from_iter(suspects.iter().map(|it| it.primary.branch.id));
        let mut statuses = storage.statuses(branches, ANSWER_WAIT).await;
        let answered = suspects
            .into_iter()
            .filter_map(|it| Some((statuses.remove(&it.primary.branch.id)?, it)));
        let answers =
            stream::iter(Vec::from_iter(answered)).map(|(status, mut suspect)| async move {
                suspect.is_host_away = agents.is_away(&suspect.primary.agent);
                suspect.may_try_a_move = suspect.may_try_a_move
                    && !suspect.is_host_away
                    && is_readable(storage, &suspect.primary.branch).await;
                (suspect, status)
            });
        let answers: Vec<_> = answers.buffer_unordered(CONCURRENT_CALLS_MAX).collect().await;
        probes.retain(|_, task: &mut JoinHandle<()>| !task.is_finished());
        let alert = SILENCE_ORDINARY..host_silence_max(patience) + PROBE_WAIT;
        for (Suspect { primary, .. }, status) in &answers {
            if alert.contains(&Duration::from_millis(status.silent_millis)) {
                pause = ALERT_INTERVAL;
                let probe = || tokio::spawn(probe(fleet.clone(), primary.agent.clone()));
                probes.entry(primary.agent.clone()).or_insert_with(probe);
            }
        }
        let is_locked = |key: &_| locks.try_lock(Lock::Endpoint(Clone::clone(key))).is_none();
        for (primary, remedy) in detector.verdicts(answers, is_locked, (Instant::now(), patience)) {
            replacements
                .insert(primary.branch.id, tokio::spawn(replace(fleet.clone(), primary, remedy)));
        }
    }
}

/// A survey would notice a lost host only after some seconds.
async fn probe(fleet: Arc<Fleet>, name: Name) {
    let Some(address) = fleet.agents.address(&name) else { return };
    let answer = fleet.agents.at(&name, &address).identity().timeout(PROBE_WAIT).await;
    fleet.agents.note_answer(&name, answer.as_ref().map(drop));
}

/// Whether a page server that the controller reaches could serve a new primary.
async fn is_readable(storage: &Storage, branch: &BranchRow) -> bool {
    let points = [ReadPoint { branch: branch.id, lsn: None }];
    let ask = |it: &Pageserver| it.readable(&points).timeout(ANSWER_WAIT).into_future();
    let calls = Vec::from_iter(storage.pageservers(branch.tenant_id).iter().map(ask));
    join_all(calls).await.into_iter().flatten().flatten().any(|answer| answer.follows())
}

async fn replace(fleet: Arc<Fleet>, primary: EndpointRow, remedy: Remedy) {
    let old = primary.key();
    let is_host_away = fleet.agents.is_away(&primary.agent);
    let cause = &failover_cause(&primary, &fleet.agents.last_survey(), is_host_away);
    let outcome = match remedy {
        Remedy::Promote(new) => {
            (promotion::promote(&fleet, &ADMIN, &new, Some((&old, cause)), Default::default())
                .await)
                .map(|_| format!("{new} is the primary now"))
        }
        _ => (promotion::restart_primary(&fleet, &primary, remedy == Remedy::Move, cause).await)
            .map(|row| format!("it has been started again on {}", row.agent)),
    };
    match outcome {
        Ok(outcome) => tracing::warn!("{old} has stayed away or unready, so {outcome}"),
        Err(error) => {
            tracing::info!("cannot replace {old}: {error}");
            tokio::time::sleep(ANSWER_WAIT).await;
        }
    }
}
