//! Copies of the controller's database in the object store: one after every change, except that
//! usage figures and the audit log wait some minutes for another change to go with.

use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use flint_control::backups::{self, Backup, Shape};
use flint_host::files::{missing_is_fine, write_durably};
use flint_objects::Objects;
use flint_proto::agent_api::Name;
use flint_service::{RepeatedErrorLog, Shutdown};
use tokio::sync::Notify;

use super::passwords::CLEAR_BACKUPS;
use super::{Keys, Store, branches};
use crate::model::{EndpointRow, Stage};

/// The older copies are for an operator to go back to.
const COPIES_KEPT: usize = 10;
const DEFERRAL_MAX: Duration = Duration::from_secs(600);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const PRUNE_RETRY_PAUSE: Duration = Duration::from_secs(10);
const LAST_BACKUP_WAIT: Duration = Duration::from_secs(10);
/// How long a start waits for a sign of life from the object store, if it can do without.
const ANSWER_WAIT: Duration = Duration::from_secs(2);

/// Refuses an object store that lacks what Flint needs, and restores the database if it is missing.
///
/// Only the store can tell a new Flint from one that lost its disk, so without a database this
/// waits for it. With one, a store that is away is probed when it is back.
pub async fn prepare(
    objects: &Objects,
    (path, keys): (&Path, &Keys),
    agents: &[Name],
    shape: Shape,
) -> Result<()> {
    if path.try_exists()? {
        return probe_now_or_later(objects).await;
    }
    until_it_answers(|| objects.probe()).await?;
    let Some(object) = until_it_answers(|| backups::newest(objects)).await else {
        return Ok(());
    };
    let Backup { shape: earlier, database } = Backup::decode(&object)?;
    if let Some(earlier) = earlier.filter(|earlier| shape.is_weaker_than(earlier)) {
        tracing::warn!("this Flint had {earlier}; its settings now give it {shape}");
    }
    let with_wal = until_it_answers(|| objects.list("v1/wal")).await;
    let draft = path.with_extension("restoring");
    for (file, suffix) in [path, &draft].into_iter().flat_map(|it| [(it, "-wal"), (it, "-shm")]) {
        missing_is_fine(std::fs::remove_file(format!("{}{suffix}", file.display())))?;
    }
    write_durably(&draft, &database)?;
    let store = Store::open_restored(&draft, keys)?;
    adapt(&store, agents)?;
    // A branch that was woken after the backup must not be begun a second time.
    for branch in store.with(|db| branches::load(db, "b.stage < ?", [Stage::Awake as u8]))? {
        if with_wal.contains(&branch.id.to_string()) {
            store.raise_stage(branch.id, Stage::Awake)?;
        }
    }
    write_durably(path, &store.serialize()?)?;
    drop(store);
    std::fs::remove_file(draft)?;
    tracing::info!("restored the database from the object store");
    Ok(())
}

async fn probe_now_or_later(objects: &Objects) -> Result<()> {
    let look = tokio::time::timeout(ANSWER_WAIT, backups::numbers(objects)).await;
    if matches!(look, Ok(Ok(_)))
        && let Ok(verdict) = objects.probe().await
    {
        return verdict;
    }
    let objects = objects.clone();
    tokio::spawn(async move {
        // The backups report the outage.
        let verdict = loop {
            match objects.probe().await {
                Ok(verdict) => break verdict,
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        };
        // To stop now would only take failover away as well.
        if let Err(error) = verdict {
            tracing::error!("{error:#}");
        }
    });
    Ok(())
}

async fn until_it_answers<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> T {
    let mut error_log = RepeatedErrorLog::new("look for a backup of the database");
    loop {
        match error_log.note(attempt().await) {
            Some(answer) => return answer,
            None => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}

/// Makes a database that came from a backup fit for use with the agents in the settings.
fn adapt(store: &Store, agents: &[Name]) -> Result<()> {
    // A tenant that was being made may have been finished since, and must not be purged.
    store.change("DELETE FROM discarded", [])?;
    // Where the settings list nodes, they replace those of the backup. Any others register again.
    store.change("UPDATE nodes SET node = json_set(node, '$.in_settings', json('true')) WHERE node ->> 'role' != 'agent'", [])?;
    let (mut rows, nodes) = (store.all_endpoints()?, store.nodes()?);
    rows.retain(|row| {
        !agents.contains(&row.agent)
            && nodes.iter().all(|it| it.name != row.agent || it.in_settings)
    });
    let moved = rows.into_iter().zip(agents.iter().cycle().cloned());
    store.save_endpoints(&Vec::from_iter(moved.map(|(row, agent)| EndpointRow { agent, ..row })))
}

/// Returns after `stopped`, once the last change is backed up or that has failed.
pub async fn follow_changes(store: &Store, objects: &Objects, shape: Shape, stopped: &Shutdown) {
    let (mut error_log, mut changes) =
        (RepeatedErrorLog::new("back up the database"), store.changes());
    let written = Notify::new();
    // A write goes on when its future is dropped, and would take the next one's name.
    let follow = async {
        let (mut saved, mut saved_at) = (None, Instant::now());
        loop {
            let is_last = stopped.is_cancelled();
            if (is_last || saved_at.elapsed() > DEFERRAL_MAX)
                && store.has_deferred_changes.swap(false, Ordering::SeqCst)
            {
                saved = None;
            }
            let now = *changes.borrow_and_update();
            if saved != Some(now) && error_log.note(back_up(store, objects, shape).await).is_some()
            {
                (saved, saved_at) = (Some(now), Instant::now());
                written.notify_one();
            }
            if is_last {
                return;
            }
            let changed = tokio::time::timeout(RETRY_PAUSE, changes.changed());
            stopped.run_until_cancelled(changed).await;
        }
    };
    let too_late = async {
        stopped.cancelled().await;
        tokio::time::sleep(LAST_BACKUP_WAIT).await;
    };
    tokio::select! {
        () = follow => {}
        () = keep_pruning(store, objects, &written) => {}
        () = too_late => tracing::warn!("stopping without a backup of the database's last changes"),
    }
}

async fn back_up(store: &Store, objects: &Objects, shape: Shape) -> Result<()> {
    let path = backups::path(backups::numbers(objects).await?.pop().unwrap_or(0) + 1);
    let backup = Backup { shape: Some(shape), database: store.serialize()?.into() }.encode();
    ensure!(objects.create(&path, backup).await?, "{path} has just been written by someone else");
    Ok(())
}

/// Pruning runs apart from the writing, so that a delete which fails neither repeats a backup nor
/// holds up the next.
async fn keep_pruning(store: &Store, objects: &Objects, written: &Notify) {
    let mut error_log = RepeatedErrorLog::new("delete old backups of the database");
    loop {
        written.notified().await;
        while error_log.note(prune(store, objects).await).is_none() {
            tokio::time::sleep(PRUNE_RETRY_PAUSE).await;
        }
    }
}

/// The newest backup is one that this process has written.
async fn prune(store: &Store, objects: &Objects) -> Result<()> {
    let kept = if store.is_done(CLEAR_BACKUPS)? { 1 } else { COPIES_KEPT };
    let numbers = backups::numbers(objects).await?;
    for &number in &numbers[..numbers.len().saturating_sub(kept)] {
        objects.delete(&backups::path(number)).await?;
    }
    store.change("DELETE FROM done WHERE deed = ?", [CLEAR_BACKUPS])
}
