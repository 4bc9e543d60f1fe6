//! Writing snapshots to the object store, and removing what they make needless.

use std::time::Duration;

use anyhow::Result;
use flint_control::backups::{self, Backup, FOLDER};
use flint_objects::Objects;
use flint_service::{RepeatedErrorLog, Shutdown};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::store::Store;

pub const LOG_FOLDER: &str = "v1/controller/log";
/// The older snapshots are for an operator to go back to.
const SNAPSHOTS_KEPT: usize = 10;
/// A standby that is no further than this behind a snapshot need not load it.
const ENTRIES_KEPT: u64 = 64;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const PRUNE_RETRY_PAUSE: Duration = Duration::from_secs(10);

/// The newest snapshot that is not written yet, with its number.
pub type Unsaved = watch::Sender<Option<(u64, Backup)>>;

/// Returns after `finished`, once the last snapshot is written or that has failed.
pub async fn keep_saving(objects: &Objects, store: &Store, unsaved: &Unsaved, finished: &Shutdown) {
    let written = watch::Sender::new(0);
    let save = async {
        let (mut error_log, mut queue) =
            (RepeatedErrorLog::new("back up the database"), unsaved.subscribe());
        loop {
            let (is_last, next) = (finished.is_cancelled(), queue.borrow_and_update().clone());
            if let Some((number, backup)) = next
                && error_log.note(write(objects, number, backup).await).is_some()
            {
                unsaved.send_if_modified(|it| it.take_if(|it| it.0 == number).is_some());
                written.send_replace(number);
            }
            if is_last {
                return;
            }
            finished.run_until_cancelled(timeout(RETRY_PAUSE, queue.changed())).await;
        }
    };
    // Pruning runs apart from the writing, so that a delete which fails holds up no snapshot.
    let mut numbers = written.subscribe();
    let keep_pruning = async {
        let mut error_log = RepeatedErrorLog::new("delete old backups of the database");
        while numbers.changed().await.is_ok() {
            let number = *numbers.borrow_and_update();
            while error_log.note(prune(objects, store, number).await).is_none() {
                sleep(PRUNE_RETRY_PAUSE).await;
            }
        }
    };
    tokio::select! {
        () = save => {}
        () = keep_pruning => {}
    }
}

async fn write(objects: &Objects, number: u64, backup: Backup) -> Result<()> {
    let object = tokio::task::spawn_blocking(|| backup.encode()).await?;
    objects.put(&backups::path(FOLDER, number), object).await
}

/// This process has written snapshot `newest`.
async fn prune(objects: &Objects, store: &Store, newest: u64) -> Result<()> {
    let has_clear_backups = store.has_clear_backups()?;
    let mut old = backups::numbers(objects, FOLDER).await?;
    old.retain(|number| *number <= newest);
    old.truncate(old.len().saturating_sub(if has_clear_backups { 1 } else { SNAPSHOTS_KEPT }));
    for number in old {
        objects.delete(&backups::path(FOLDER, number)).await?;
    }
    let mut old = backups::numbers(objects, LOG_FOLDER).await?;
    old.retain(|number| number + ENTRIES_KEPT < newest);
    objects.delete_all(old.into_iter().map(|it| backups::path(LOG_FOLDER, it)).collect()).await?;
    if has_clear_backups { store.note_no_clear_backups() } else { Ok(()) }
}
