//! All that the election's rules ask of their surroundings, and the steps that both roles take.

use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::log::{Entry, Head, Tail};
use crate::model::ControllerRow;

/// A failure of the object store, which is waited out. Any other error ends the process.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct Outage(pub anyhow::Error);

#[derive(Clone, Copy)]
pub enum Folder {
    Entries,
    /// Each is the database after the entry with its number. Only entries before the newest
    /// snapshot's are ever removed.
    Snapshots,
}

/// What a controller keeps on its own disk about its place among the others.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// It has not worked with the log that is there.
    Outsider,
    /// The log has named it, and has every change that anyone acknowledged.
    Member,
    /// It leads without standbys, so its database may have more than the log.
    Alone { term: u64 },
}

/// Where a new leader's database comes from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Source {
    OwnDisk,
    Takeover,
    /// It comes from the log of a Flint that is not running, whose keys and agents may be gone.
    Restore {
        may_lack_changes: bool,
    },
}

/// What a leader may do now.
#[derive(Debug, Clone, Copy, Default)]
pub struct Authority {
    pub term: u64,
    pub is_alone: bool,
    pub lease_end: Duration,
    /// The count of changes up to which the log has them.
    pub logged: u64,
}

impl Authority {
    /// Whether an order or an answer that may rest on `count` changes can leave. `refused_by` is the
    /// highest term for which a service has refused an order.
    pub fn allows(&self, count: u64, refused_by: u64, now: Duration) -> bool {
        refused_by <= self.term && (self.is_alone || count <= self.logged && now < self.lease_end)
    }
}

/// What may call for an entry.
#[derive(Default)]
pub struct News {
    pub count: u64,
    /// There are changes that `count` leaves out, because they can wait.
    pub has_deferred: bool,
    pub wants_snapshot: bool,
    pub refused_by: u64,
}

/// The changes since the last cut, and the database after them.
pub struct Cut {
    pub count: u64,
    pub changes: Bytes,
    pub controllers: Vec<ControllerRow>,
    pub snapshot: Option<Bytes>,
}

pub trait World {
    /// A snapshot is taken after this many entries, which a controller that starts has to read.
    const SNAPSHOT_ENTRIES: u64;

    fn own(&self) -> &ControllerRow;
    /// Whether the operator has said that the controllers which the log names are gone.
    fn replaces_all(&self) -> bool;
    fn now(&self) -> Duration;
    /// This may end early, and does so if there is [`News`].
    async fn pause(&self, time: Duration);
    fn random(&self) -> u64;
    fn is_stopping(&self) -> bool;
    fn remember(&self, standing: Standing) -> Result<()>;

    /// Returns 0 for an empty folder.
    async fn newest(&self, folder: Folder) -> Result<u64, Outage>;
    async fn get(&self, folder: Folder, number: u64) -> Result<Option<Bytes>, Outage>;
    /// Returns false if the entry exists. After a failure it may exist, or come to exist.
    async fn create(&self, number: u64, entry: Bytes) -> Result<bool, Outage>;
    fn report(&self, outage: Option<&Outage>);

    /// Begins a standby's copy of the database anew.
    fn load(&self, snapshot: Option<&[u8]>) -> Result<()>;
    fn apply(&self, changes: &[u8]) -> Result<()>;
    /// This is the head of the last entry, just now.
    fn show(&self, head: &Head);
    /// Whether a leader answers at its address.
    async fn is_running(&self, leader: &ControllerRow) -> bool;

    /// Opens the database and starts the leader's work, without waiting for either.
    fn lead(&self, source: Source);
    fn news(&self) -> News;
    /// Returns `None` while the database is busy or not open yet. `whole` asks for changes that
    /// replace the database.
    fn cut(&self, whole: bool, with_snapshot: bool) -> Result<Option<Cut>>;
    fn save_snapshot(&self, number: u64, database: Bytes);
    fn publish(&self, authority: Authority);
}

pub async fn tail_at(world: &impl World, number: u64) -> Result<Tail> {
    let entry = world.get(Folder::Entries, number).await?;
    let entry = entry.map(|it| Entry::decode(number, &it)).transpose()?;
    Ok(Tail { number, head: entry.map(|it| it.head) })
}

/// Returns whether the entry is in the log. After an outage, call it again with the same entry.
pub async fn append(
    world: &impl World,
    number: u64,
    entry: &Bytes,
    lease_end: Duration,
) -> Result<bool, Outage> {
    if !world.create(number, entry.clone()).await? {
        match world.get(Folder::Entries, number).await? {
            Some(found) if found == entry => {}
            Some(_) => return Ok(false),
            None => return Err(Outage(anyhow!("entry {number:016X} is being written or removed"))),
        }
    }
    // The number may have been free only because others wrote that entry and removed it long ago.
    // Within a lease nobody else has written.
    Ok(world.now() < lease_end || world.newest(Folder::Snapshots).await? < number)
}
