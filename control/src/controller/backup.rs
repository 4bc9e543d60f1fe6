//! Copies of the controller's database in the object store: one after every change.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use flint_control::backups::FOLDER;
use flint_proto::agent_api::Name;
use flint_service::files::{missing_is_fine, write_durably};
use flint_service::stamp::Format;
use flint_service::{Objects, Shutdown, Trouble};

use crate::Controller;
use crate::store::{Stage, Store};

const FORMAT: Format = Format { name: "controller's backup", magic: *b"FLCB", version: 1 };
/// The older ones are for an operator to go back to.
const COPIES_KEPT: usize = 10;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const LAST_BACKUP_WAIT: Duration = Duration::from_secs(10);

/// Waits for the object store, since only that can tell a new Flint from one that lost its disk.
pub async fn restore_if_missing(
    objects: &Objects,
    path: &Path,
    agents: &[Name],
) -> anyhow::Result<()> {
    if path.try_exists()? {
        return Ok(());
    }
    let mut trouble = Trouble::new("look for a backup of the database");
    let newest = async || match objects.list(FOLDER).await?.pop() {
        Some(name) => {
            objects.get(&format!("{FOLDER}/{name}")).await?.context("it is gone").map(Some)
        }
        None => Ok(None),
    };
    let backup = loop {
        match trouble.note(newest().await) {
            Some(Some(backup)) => break backup,
            Some(None) => return Ok(()),
            None => tokio::time::sleep(RETRY_PAUSE).await,
        }
    };
    let (database, _): (bytes::Bytes, _) = FORMAT
        .decode(&backup)
        .with_context(|| format!("cannot use the newest object in {FOLDER}"))?;
    let draft = path.with_extension("restoring");
    for (file, suffix) in [path, &draft].into_iter().flat_map(|it| [(it, "-wal"), (it, "-shm")]) {
        missing_is_fine(std::fs::remove_file(format!("{}{suffix}", file.display())))?;
    }
    write_durably(&draft, &database)?;
    let store = Store::open(&draft)?;
    store.adapt_backup(agents)?;
    // One that was woken after the backup must not be begun a second time.
    let with_wal = objects.list("v1/wal").await?;
    for branch in [store.branches_in(Stage::Dormant)?, store.branches_in(Stage::Waking)?].concat() {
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

/// Returns after `stopped`, once the last change is backed up or that has failed.
pub async fn follow_changes(controller: &Controller, stopped: &Shutdown) {
    let (mut trouble, mut changes) =
        (Trouble::new("back up the database"), controller.store.changes());
    // A write goes on when its future is dropped, and would take the next one's name.
    let follow = async {
        let mut saved = None;
        loop {
            let is_last = stopped.is_cancelled();
            let now = *changes.borrow_and_update();
            if saved != Some(now) && trouble.note(back_up(controller).await).is_some() {
                saved = Some(now);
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
        () = too_late => tracing::warn!("stopping without a backup of the database's last changes"),
    }
}

async fn back_up(Controller { objects, store, .. }: &Controller) -> anyhow::Result<()> {
    let names = objects.list(FOLDER).await?;
    let last = names.iter().filter_map(|name| u64::from_str_radix(name, 16).ok()).max();
    let path = format!("{FOLDER}/{:016X}", last.unwrap_or(0) + 1);
    let backup = FORMAT.encode(&bytes::Bytes::from(store.serialize()?));
    ensure!(objects.create(&path, backup).await?, "{path} has just been written by someone else");
    for name in names.iter().rev().skip(COPIES_KEPT - 1) {
        objects.delete(&format!("{FOLDER}/{name}")).await?;
    }
    Ok(())
}
