//! The Raft state machine: applies the rules of `branch` to the segment files.
//!
//! Applying syncs nothing. After a crash the state is the snapshot's, and the
//! log writes everything since into the segment files again.

#[cfg(test)]
mod tests;

use std::io;
use std::path::Path;
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, StoredMembership};
use tokio::sync::Notify;

use crate::branch::{Accepted, Action, Branches, Command, Outcome};
use crate::disk;
use crate::handle::BranchHandles;
use crate::raft::{LogId, SnapshotMeta, Types, weight};
use crate::segments::{SegmentWriter, Segments};
use crate::snapshot::{IncomingWal, Manifest, SnapshotStore};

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
    snapshots: Arc<SnapshotStore>,
}

impl StateMachine {
    pub fn open(dir: &Path, snapshot_bytes: usize) -> anyhow::Result<StateMachine> {
        let segments = Segments { root: dir.join("wal") };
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
        };
        machine.publish_all();
        Ok(machine)
    }

    fn publish_all(&self) {
        self.state.branches.iter().for_each(|(id, branch)| self.handles.publish(id, branch));
        self.state.branches.deleted().iter().for_each(|id| self.handles.remove(*id));
    }

    /// A rejection is an outcome that every member shares. An I/O error stops only this member.
    fn execute(&mut self, command: &Command) -> io::Result<Outcome> {
        let before = self.state.branches.existing(command.branch).map(|it| it.position().accepted);
        let Accepted { branch, store_at } = match self.state.branches.apply(command) {
            Ok(accepted) => accepted,
            Err(rejection) => {
                if let Action::Delete = command.action {
                    self.handles.remove(command.branch);
                    self.writer.close(command.branch);
                    // The files can go only once no stored snapshot names them.
                    self.snapshot_due.notify_one();
                }
                return Ok(Err(rejection));
            }
        };
        if let Some(start) = store_at {
            self.writer.write(command.branch, start, command.wal())?;
        }
        // A partial record can have a gigabyte, which nothing would count once it is cut off.
        let now = branch.position().accepted;
        if let Some(before) = before.filter(|before| *before > now) {
            let discard = || self.segments.discard(command.branch, now..before);
            disk::run_sized((before - now) as usize, discard);
        }
        if let Action::Trim { .. } = command.action {
            self.snapshot_due.notify_one();
        }
        self.handles.publish(command.branch, branch);
        Ok(Ok(branch.position()))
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
        if let Some(incoming) = incoming {
            for (id, branch) in new.branches.iter() {
                let missing = branch.since(self.state.branches.existing(id));
                incoming.move_into(&self.segments, id, missing)?;
            }
        }
        self.snapshots.save(&new)?;
        (self.state, self.applied_bytes) = (new, 0);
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
                    Some(disk::run_sized(bytes, || self.execute(&command))?)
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
        SnapshotBuilder { manifest: self.state.clone(), snapshots: self.snapshots.clone() }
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
    manifest: Manifest,
    snapshots: Arc<SnapshotStore>,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let (manifest, snapshots) = (self.manifest.clone(), self.snapshots.clone());
        tokio::task::spawn_blocking(move || snapshots.save(&manifest)).await??;
        Ok(to_snapshot(self.manifest.clone(), None))
    }
}
