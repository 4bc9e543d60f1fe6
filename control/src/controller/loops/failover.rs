//! Watching the primaries, and replacing those that [`Detector`] gives up on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_client::Pageserver;
use flint_proto::BranchId;
use flint_proto::pageserver_api::ReadPoint;
use flint_service::RepeatedErrorLog;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use crate::actuate::Fleet;
use crate::actuate::locks::Lock;
use crate::clients::Storage;
use crate::model::{ADMIN, EndpointRow};
use crate::ops::promotion;
use crate::plan::failover::{Detector, Remedy};

const INTERVAL: Duration = Duration::from_millis(500);
const ANSWER_WAIT: Duration = Duration::from_secs(1);
const CONCURRENT_CALLS_MAX: usize = 16;

pub async fn forever(fleet: Arc<Fleet>, patience: Duration) {
    let Fleet { store, agents, storage, locks, retries, .. } = &*fleet;
    let mut error_log = RepeatedErrorLog::new("watch the primaries");
    let mut detector = Detector::default();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(active) = error_log.note(store.active()) else { continue };
        let has_failed = |key: &_| retries.last_error(key).is_some();
        let suspects =
            detector.suspects(&active, &agents.last_survey(), has_failed, Instant::now());
        let answers = stream::iter(suspects).map(|mut suspect| async move {
            let branch = suspect.primary.branch.id;
            let status = tokio::time::timeout(ANSWER_WAIT, storage.branch_status(branch));
            let status = status.await.ok()?.ok()??;
            suspect.may_try_a_move = suspect.may_try_a_move && is_readable(storage, branch).await;
            Some((suspect, status))
        });
        let answers: Vec<_> = answers.buffer_unordered(CONCURRENT_CALLS_MAX).collect().await;
        let is_locked = |key: &_| locks.try_lock(Lock::Endpoint(Clone::clone(key))).is_none();
        let answers = answers.into_iter().flatten();
        for (primary, remedy) in detector.verdicts(answers, is_locked, (Instant::now(), patience)) {
            tokio::spawn(replace(fleet.clone(), primary, remedy));
        }
    }
}

/// Whether a page server that the controller reaches could serve a new primary.
async fn is_readable(storage: &Storage, branch: BranchId) -> bool {
    let points = [ReadPoint { branch, lsn: None }];
    let ask = |it: &Pageserver| it.readable(&points).timeout(ANSWER_WAIT).into_future();
    let calls = storage.pageservers.iter().map(ask);
    join_all(calls).await.into_iter().flatten().flatten().any(|answer| answer.follows())
}

async fn replace(fleet: Arc<Fleet>, primary: EndpointRow, remedy: Remedy) {
    let old = primary.key();
    let outcome = match remedy {
        Remedy::Promote(new) => (promotion::promote(&fleet, &ADMIN, &new, Some(&old)).await)
            .map(|_| format!("{new} is the primary now")),
        _ => (promotion::restart_primary(&fleet, &primary, remedy == Remedy::Move).await)
            .map(|row| format!("it has been started again on {}", row.agent)),
    };
    match outcome {
        Ok(outcome) => tracing::warn!("{old} has stayed away or unready, so {outcome}"),
        Err(error) => tracing::info!("cannot replace {old}: {error}"),
    }
}
