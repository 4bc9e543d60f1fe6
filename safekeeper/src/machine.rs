//! The Raft state machine: applies the rules of `branch` to the segment files.
//!
//! Applying syncs nothing. After a crash the state is the snapshot's, and the
//! log writes everything since into the segment files again. Large appends are `deferred`.

#[cfg(test)]
pub mod tests;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flint_pg::Lsn;
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, StoredMembership};
use tokio::sync::Notify;

use crate::branch::{Accepted, Action, Branches, Command, Outcome};
use crate::deferred::{Deferred, Piece};
use crate::disk;
use crate::handle::BranchHandles;
use crate::log::LogReader;
use crate::raft::{LogId, SnapshotMeta, Types, weight};
use crate::segments::{SegmentWriter, Segments};
use crate::shares::PIECE_BYTES_MIN;
use crate::snapshot::{IncomingWal, Manifest, SnapshotStore, Stored};

const SYNC_POLL_INTERVAL: Duration = Duration::from_millis(2);

pub type Raft = openraft::Raft<Types, StateMachine>;
pub type Snapshot = SnapshotOf<Types, SnapshotData>;

pub struct SnapshotData {
    pub branches: Branches,
    /// The WAL that arrived with the snapshot, if that came from the leader.
    pub incoming: Option<IncomingWal>,
}

pub fn to_snapshot(manifest: Manifest, incoming: Option<IncomingWal>) -> Snapshot {
    let Manifest { meta, branches } = manifest;
    Snapshot { meta, snapshot: SnapshotData { branches, incoming } }
}

pub struct StateMachine {
    pub state: Manifest,
    pub segments: Segments,
    pub handles: BranchHandles,
    /// This is notified while `snapshot_bytes` or more have been applied since the last snapshot.
    pub snapshot_due: Arc<Notify>,
    snapshot_bytes: usize,
    applied_bytes: usize,
    writer: SegmentWriter,
    pub snapshots: Arc<SnapshotStore>,
    /// A failure outside openraft's calls. The next snapshot reports it, which stops the member.
    pub failure: Option<io::Error>,
}

impl StateMachine {
    pub fn open(dir: &Path, log: LogReader, snapshot_bytes: usize) -> anyhow::Result<Self> {
        let segments = Segments { root: dir.join("wal"), deferred: Deferred::new(log) };
        disk::create_folder(&segments.root)?;
        let snapshots = Arc::new(SnapshotStore::open(&dir.join("snapshot"), segments.clone())?);
        let machine = StateMachine {
            state: snapshots.current().unwrap_or_default(),
            writer: segments.writer(),
            segments,
            handles: BranchHandles::default(),
            snapshot_due: Arc::default(),
            snapshot_bytes,
            applied_bytes: 0,
            snapshots,
            failure: None,
        };
        machine.publish_all();
        Ok(machine)
    }

    fn publish_all(&self) {
        self.state.branches.iter().for_each(|(id, branch)| self.handles.publish(id, branch));
        self.state.branches.deleted().iter().for_each(|id| self.handles.remove(*id));
    }

    /// A rejection is an outcome that every member shares. An I/O error stops only this member.
    fn execute(&mut self, index: u64, command: &Command) -> io::Result<Outcome> {
        let before = self.state.branches.existing(command.branch).map(|it| it.position().accepted);
        let Accepted { branch, store_at } = match self.state.branches.apply(command) {
            Ok(accepted) => accepted,
            Err(rejection) => {
                if let Action::Delete = command.action {
                    self.handles.remove(command.branch);
                    self.writer.close(command.branch);
                    self.segments.deferred.keep_only(command.branch, Lsn::ZERO..Lsn::ZERO);
                    // The files can go only once no stored snapshot names them.
                    self.snapshot_due.notify_one();
                }
                return Ok(Err(rejection));
            }
        };
        let now = branch.position().accepted;
        match (&command.action, store_at) {
            (Action::Append { wal, .. }, Some(start)) if wal.len() >= PIECE_BYTES_MIN => {
                self.writer.defer(Piece { index, branch: command.branch, start, end: now })?;
            }
            (_, Some(start)) => self.writer.write(command.branch, start, command.wal())?,
            (_, None) => {
                self.segments.deferred.keep_only(command.branch, branch.sums().first()..now)
            }
        }
        // A partial record can have a gigabyte, which nothing would count once it is cut off.
        if let Some(before) = before.filter(|before| *before > now) {
            let discard = || self.segments.discard(command.branch, now..before);
            disk::run_sized((before - now) as usize, discard);
        }
        if let Action::Trim { .. } | Action::Forget { .. } = command.action {
            self.snapshot_due.notify_one();
        }
        self.handles.publish(command.branch, branch);
        Ok(Ok(branch.position()))
    }

    /// Copies what is left of a piece to the files. It must be its branch's first. Only the state
    /// machine can do that, because a new epoch may have put other WAL in its place.
    pub fn copy_out(&mut self, piece: Piece, wal: io::Result<Bytes>) -> io::Result<()> {
        let Piece { index, branch, start, end } = piece;
        let left = self.segments.deferred.overlapping(branch, start..end);
        let Some(left) = left.first().filter(|left| left.index == index) else { return Ok(()) };
        match wal {
            Ok(wal) => {
                let wal = &wal[(left.start - start) as usize..(left.end - start) as usize];
                self.writer.write(branch, left.start, wal)?;
            }
            // The hole fails its checksum, so the next reader or the scrubber repairs it.
            Err(error) => {
                tracing::warn!("the WAL of branch {branch} at {start} is damaged: {error}")
            }
        }
        self.segments.deferred.keep_only(branch, left.end..Lsn::MAX);
        Ok(())
    }

    /// Removes the last files of the branches that keep no WAL. That takes little time, as their
    /// blocks are free already. Only the state machine can do it, because a branch may have been
    /// appended to since the snapshot, and the append is then in that same file.
    pub fn remove_emptied_files(&mut self) {
        let emptied = std::mem::take(&mut *self.snapshots.emptied.lock());
        for (id, stored) in emptied {
            if self.state.branches.existing(id) == Some(&stored) {
                self.writer.close(id);
                self.segments
                    .remove_files(id, None)
                    .unwrap_or_else(|error| tracing::warn!("{error}"));
            }
        }
    }

    fn install(&mut self, new: Manifest, incoming: Option<IncomingWal>) -> io::Result<()> {
        // openraft purges the whole log afterwards.
        for piece in self.segments.deferred.all() {
            self.copy_out(piece, self.segments.deferred.load(piece))?;
        }
        if let Some(incoming) = incoming {
            for (id, branch) in new.branches.iter() {
                let missing = branch.since(self.state.branches.existing(id));
                incoming.move_into(&self.segments, id, missing)?;
            }
        }
        let stored = Stored(new, Vec::new());
        self.snapshots.save(&stored)?;
        (self.state, self.applied_bytes) = (stored.0, 0);
        // The old writer may have a deleted branch's file open.
        self.writer = self.segments.writer();
        self.publish_all();
        Ok(())
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        Ok((self.state.meta.last_log_id, self.state.meta.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let (log_id, bytes) = (Some(entry.log_id), weight(&entry));
            let outcome = match entry.payload {
                EntryPayload::Blank => None,
                EntryPayload::Normal(command) => {
                    Some(disk::run_sized(bytes, || self.execute(entry.log_id.index, &command))?)
                }
                EntryPayload::Membership(members) => {
                    self.state.meta.last_membership = StoredMembership::new(log_id, members);
                    None
                }
            };
            self.state.meta.last_log_id = log_id;
            self.applied_bytes += bytes;
            if self.applied_bytes >= self.snapshot_bytes {
                self.snapshot_due.notify_one();
            }
            if let Some(responder) = responder {
                responder.send(outcome);
            }
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        self.applied_bytes = 0;
        SnapshotBuilder {
            stored: Stored(self.state.clone(), self.segments.deferred.all()),
            snapshots: self.snapshots.clone(),
            log: self.segments.deferred.log.clone(),
            failure: self.failure.take(),
        }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, new: SnapshotData) -> io::Result<()> {
        let manifest = Manifest { meta: meta.clone(), branches: new.branches };
        tokio::task::block_in_place(|| self.install(manifest, new.incoming))
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.snapshots.current().map(|manifest| to_snapshot(manifest, None)))
    }
}

pub struct SnapshotBuilder {
    stored: Stored,
    snapshots: Arc<SnapshotStore>,
    log: LogReader,
    failure: Option<io::Error>,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        self.failure.take().map_or(Ok(()), Err)?;
        let (stored, snapshots) = (self.stored.clone(), self.snapshots.clone());
        // An entry can be applied before this member has synced it. At a start, openraft purges a
        // log that ends before the snapshot, and the pieces would go with it.
        while stored.0.meta.last_log_id.is_some_and(|last| self.log.is_unsynced(last.index)) {
            tokio::time::sleep(SYNC_POLL_INTERVAL).await;
        }
        tokio::task::spawn_blocking(move || snapshots.save(&stored)).await??;
        Ok(to_snapshot(self.stored.0.clone(), None))
    }
}
