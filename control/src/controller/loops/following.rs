//! Running a relay for each branch that follows a stock primary, and removing the slots of those
//! that follow no more.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use flint_control::events::EventKind;
use flint_proto::BranchId;
use flint_service::RepeatedErrorLog;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::actuate::locks::Lock;
use crate::actuate::{Fleet, relay};
use crate::clients::source;
use crate::model::{BranchRow, SourceLogin};

const INTERVAL: Duration = Duration::from_millis(200);
const PAUSE_MIN: Duration = Duration::from_millis(50);
const PAUSE_MAX: Duration = Duration::from_secs(2);
/// An outage that is shorter than this, such as an election, is no event.
const QUIET_TIME: Duration = Duration::from_secs(10);
const REMOVAL_PAUSE: Duration = Duration::from_secs(15);
/// After this long the controller forgets the login to a source that does not answer.
const REMOVAL_TIME: Duration = Duration::from_secs(24 * 3600);

type Tasks = HashMap<BranchId, AbortOnDropHandle<()>>;

pub async fn forever(fleet: Arc<Fleet>) {
    let (mut relays, mut removals) = (Tasks::new(), Tasks::new());
    loop {
        if let (Ok(active), Ok(unused)) = (fleet.store.active(), fleet.store.unused_source_logins())
        {
            let followers = active.awake().filter(|it| it.source.is_some());
            run_only(&mut relays, followers.map(|row| (row.id, keep(fleet.clone(), row.clone()))));
            run_only(
                &mut removals,
                unused.into_iter().map(|id| (id, remove_slot(fleet.clone(), id))),
            );
        }
        sleep(INTERVAL).await;
    }
}

/// Starts the wanted tasks that are not running, and ends the others.
fn run_only<F>(tasks: &mut Tasks, wanted: impl Iterator<Item = (BranchId, F)>)
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut before = std::mem::take(tasks);
    tasks.extend(wanted.map(|(id, work)| {
        let running = before.remove(&id).filter(|it| !it.is_finished());
        (id, running.unwrap_or_else(|| AbortOnDropHandle::new(tokio::spawn(work))))
    }));
}

async fn keep(fleet: Arc<Fleet>, row: BranchRow) {
    let mut pause = PAUSE_MIN;
    let mut unreported_since = Some(Instant::now());
    loop {
        let relayed =
            async { relay::run(&fleet, row.ids(), &fleet.store.source_login(row.id)?, true).await };
        let Err(error) = relayed.await;
        let cause = format!("{error:#}");
        if let Some(Ok(_)) = fleet.relays.lock().insert(row.id, Err(cause.clone())) {
            (pause, unreported_since) = (PAUSE_MIN, Some(Instant::now()));
        }
        if unreported_since.take_if(|since| since.elapsed() > QUIET_TIME).is_some() {
            tracing::info!("tenant {} gets no WAL from its source: {cause}", row.tenant);
            let message =
                format!("The branch gets no WAL from the primary that it follows: {cause}.");
            fleet.record_event(&row, EventKind::Source, &message);
        }
        sleep(pause).await;
        pause = PAUSE_MAX.min(2 * pause);
    }
}

async fn remove_slot(fleet: Arc<Fleet>, branch: BranchId) {
    let Fleet { store, locks, .. } = &*fleet;
    let Some(_lock) = locks.try_lock(Lock::Slot(branch)) else { return };
    // The import may have recorded the branch since the list was read.
    if !store.unused_source_logins().is_ok_and(|it| it.contains(&branch)) {
        return;
    }
    let (began, mut error_log) =
        (Instant::now(), RepeatedErrorLog::new("remove a slot from a source"));
    if let Some(SourceLogin { login, slot, .. }) = error_log.note(store.source_login(branch)) {
        while began.elapsed() < REMOVAL_TIME {
            let dropped = timeout(REMOVAL_PAUSE, source::drop_slot(&login, &slot)).await;
            let dropped = dropped.context("it is in use").and_then(|it| it);
            let Err(error) = dropped else { break };
            error_log.failed(format_args!("{slot} keeps WAL on {}: {error:#}", login.address));
            sleep(REMOVAL_PAUSE).await;
        }
    }
    fleet.relays.lock().remove(&branch);
    error_log.note(store.remove_source_login(branch));
}
