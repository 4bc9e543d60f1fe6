//! The real surroundings of the election's rules.

use std::cell::{Cell, OnceCell, RefCell};
use std::future::pending;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::http::StatusCode;
use bytes::Bytes;
use flint_control::backups::{self, Backup, Shape};
use flint_control::versioned_json;
use flint_host::files::write_durably;
use flint_objects::Objects;
use flint_objects::stamp::Format;
use flint_service::{RepeatedErrorLog, Shutdown};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::gate::Gate;
use super::log::Head;
use super::snapshots::{LOG_FOLDER, Unsaved};
use super::standby::Peer;
use super::world::{Authority, Cut, Folder, News, Outage, Source, Standing, World};
use crate::api::Api;
use crate::model::ControllerRow;
use crate::store::{Replica, Taken};

pub const DATABASE_FILE: &str = "controller.db";
const REPLICA_FILE: &str = "standby.db";
const STANDING_FILE: &str = "standing";
const STANDING_VERSION: u64 = 1;
const CHANGES: Format = Format::new("list of changes in the controllers' log", *b"FLCR");

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u64,
    standing: Standing,
}

/// A database without the file is a lone controller's, from before there could be others.
pub fn standing_in(dir: &Path) -> Result<Standing> {
    let file = dir.join(STANDING_FILE);
    let standing = match file.try_exists()? {
        true => versioned_json::read::<Saved>(&file, STANDING_VERSION)?.standing,
        false => Standing::Alone { term: 0 },
    };
    if standing != Standing::Member && !dir.join(DATABASE_FILE).try_exists()? {
        // This is on disk before any database is.
        return save_standing(dir, Standing::Outsider).map(|()| Standing::Outsider);
    }
    Ok(standing)
}

fn save_standing(dir: &Path, standing: Standing) -> Result<()> {
    let (file, saved) = (dir.join(STANDING_FILE), Saved { version: STANDING_VERSION, standing });
    write_durably(&file, &serde_json::to_vec(&saved)?)
        .with_context(|| format!("cannot write {}", file.display()))
}

pub struct Host {
    pub dir: PathBuf,
    pub restore: bool,
    pub objects: Objects,
    pub peer: Arc<Peer>,
    pub gate: Arc<Gate>,
    /// Ends the leader's loops and the HTTP server.
    pub work: Shutdown,
    /// They have ended.
    pub drained: Shutdown,
    /// This is set when the controller begins to lead, and `api` when its database is open.
    pub source: watch::Sender<Option<Source>>,
    pub api: OnceCell<Arc<Api>>,
    pub unsaved: Unsaved,
    pub replica: RefCell<Option<Replica>>,
    /// The shape in the last snapshot that was loaded or taken.
    pub last_shape: Cell<Option<Shape>>,
    pub has_cut: Cell<bool>,
    pub last_count: Cell<u64>,
    pub error_log: RefCell<RepeatedErrorLog>,
}

impl Host {
    fn present_shape(&self, api: &Api) -> Shape {
        let controllers = self.peer.view.borrow().as_ref().map_or(1, |it| it.0.members.len());
        Shape { controllers, ..crate::lead::shape(api) }
    }
}

fn folder_of(folder: Folder) -> &'static str {
    match folder {
        Folder::Entries => LOG_FOLDER,
        Folder::Snapshots => backups::FOLDER,
    }
}

impl World for Host {
    const SNAPSHOT_ENTRIES: u64 = 256;

    fn own(&self) -> &ControllerRow {
        &self.peer.own
    }

    fn replaces_all(&self) -> bool {
        self.restore
    }

    fn now(&self) -> Duration {
        self.gate.now()
    }

    async fn pause(&self, time: Duration) {
        let changed = async {
            let Some(api) = self.api.get() else { return pending().await };
            api.fleet.store.changes().wait_for(|count| *count != self.last_count.get()).await.ok();
        };
        tokio::select! {
            () = tokio::time::sleep(time) => {}
            () = changed => {}
            () = self.gate.news.notified() => {}
        }
    }

    fn random(&self) -> u64 {
        flint_host::random_number()
    }

    fn is_stopping(&self) -> bool {
        self.drained.is_cancelled()
    }

    fn remember(&self, standing: Standing) -> Result<()> {
        save_standing(&self.dir, standing)
    }

    async fn newest(&self, folder: Folder) -> Result<u64, Outage> {
        let numbers = backups::numbers(&self.objects, folder_of(folder)).await;
        Ok(numbers.map_err(Outage)?.pop().unwrap_or(0))
    }

    async fn get(&self, folder: Folder, number: u64) -> Result<Option<Bytes>, Outage> {
        self.objects.get(&backups::path(folder_of(folder), number)).await.map_err(Outage)
    }

    async fn create(&self, number: u64, entry: Bytes) -> Result<bool, Outage> {
        self.objects.create(&backups::path(LOG_FOLDER, number), entry).await.map_err(Outage)
    }

    fn report(&self, outage: Option<&Outage>) {
        self.error_log.borrow_mut().note(outage.map_or(Ok(()), Err));
    }

    fn load(&self, snapshot: Option<&[u8]>) -> Result<()> {
        let backup = snapshot.map(Backup::decode).transpose()?;
        self.last_shape.set(backup.as_ref().and_then(|it| it.shape));
        drop(self.replica.take());
        let file = backup.map(|it| it.database).unwrap_or_default();
        self.replica.replace(Some(Replica::new(self.dir.join(REPLICA_FILE), &file)?));
        Ok(())
    }

    fn apply(&self, changes: &[u8]) -> Result<()> {
        let (changes, _) = CHANGES.decode(&zstd::decode_all(changes)?)?;
        let replica = self.replica.take().expect("it has been loaded").apply(changes);
        self.replica.replace(Some(replica.context("cannot apply the controllers' log")?));
        Ok(())
    }

    fn show(&self, head: &Head) {
        let last = self.peer.view.send_replace(Some((head.clone(), Instant::now())));
        if last.is_none_or(|(last, _)| last.term != head.term) {
            tracing::info!("{} leads, in term {}", head.leader.name, head.term);
        }
        if self.api.get().is_some() && head.member(&self.own().name).is_none() {
            self.work.cancel();
        }
    }

    async fn is_running(&self, leader: &ControllerRow) -> bool {
        let answer = self.peer.controllers.join(&leader.address, self.own()).await;
        // It may refuse a controller that has other secrets. Only the operator can know that it is
        // another program which does so.
        let is_own = |status| status == StatusCode::CONFLICT || !self.restore;
        answer.err().is_none_or(|error| error.status().is_some_and(is_own))
    }

    fn lead(&self, source: Source) {
        self.error_log.replace(RepeatedErrorLog::new("back up the database"));
        self.source.send_replace(Some(source));
    }

    fn news(&self) -> News {
        let refused_by = self.gate.state.borrow().refused_by;
        let Some(api) = self.api.get() else { return News { refused_by, ..News::default() } };
        self.last_count.set(self.gate.count());
        News {
            count: self.last_count.get(),
            has_deferred: api.fleet.store.has_deferred_changes(),
            // `flint up` reads the shape from the newest snapshot.
            wants_snapshot: self.last_shape.get() != Some(self.present_shape(api)),
            refused_by,
        }
    }

    fn cut(&self, whole: bool, with_snapshot: bool) -> Result<Option<Cut>> {
        let Some(api) = self.api.get() else { return Ok(None) };
        let store = &api.fleet.store;
        let whole = whole || !self.has_cut.get() && store.was_rewritten()?;
        let Some(taken) = store.take_changes(whole, with_snapshot)? else { return Ok(None) };
        self.has_cut.set(true);
        let Taken { count, changes, controllers, snapshot } = taken;
        let encode = || backups::compressed(&CHANGES.encode(&changes));
        let changes = if changes.is_empty() { Bytes::new() } else { block_in_place(encode) };
        Ok(Some(Cut { count, changes, controllers, snapshot }))
    }

    fn save_snapshot(&self, number: u64, database: Bytes) {
        self.last_shape.set(self.api.get().map(|api| self.present_shape(api)));
        self.unsaved
            .send_replace(Some((number, Backup { shape: self.last_shape.get(), database })));
    }

    fn publish(&self, authority: Authority) {
        self.gate.state.send_modify(|it| it.authority = authority);
    }
}
