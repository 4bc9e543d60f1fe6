//! A snapshot is a manifest of the branches' states, stored once the WAL that it names is durable.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Context;
use flint_host::files::{missing_is_fine, write_durably};
use flint_objects::stamp::{Format, convert};
use flint_pg::wal::SEGMENT_SIZE;
use flint_pg::{Lsn, WalScanner};
use flint_proto::BranchId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use crate::branch::{Branch, Branches, Move, WalOrigin};
use crate::checksums::Checksums;
use crate::deferred::{Deferred, Piece};
use crate::disk::{self, failed};
use crate::raft::{LogId, MembershipV1, SnapshotMeta, upgrade_membership};
use crate::segments::{Segments, by_segment};

/// Version 2 is encoded as version 1 is, but a branch's kept WAL may begin inside a segment.
/// Version 3 adds the list of pieces, and an empty list is a zero byte.
/// Version 4 adds the members' addresses and each branch's last move.
pub const FORMAT: Format = Format::new("safekeeper snapshot", *b"FLSM").with_upgrades(&[
    |body| Ok(body.to_vec()),
    |body| Ok([body, &[0]].concat()),
    |body| convert(body, upgrade_version_3),
]);

type MetaV3 = (Option<LogId>, Option<LogId>, MembershipV1, String);
type BranchV3 = (WalOrigin, Lsn, u64, Option<u64>, WalScanner, Checksums);
type StoredV3 = (MetaV3, BTreeMap<BranchId, BranchV3>, Vec<BranchId>, Vec<Piece>);

fn upgrade_version_3((meta, live, deleted, pieces): StoredV3) -> impl Serialize {
    let live = BTreeMap::from_iter(live.into_iter().map(|(id, it)| (id, (it, Move::default()))));
    ((meta.0, meta.1, upgrade_membership(&meta.2), meta.3), live, deleted, pieces)
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub meta: SnapshotMeta,
    pub branches: Branches,
}

/// A manifest, and the pieces of its WAL that this member has only in its log, oldest first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Stored(pub Manifest, pub Vec<Piece>);

/// The stored snapshot.
pub struct SnapshotStore {
    path: PathBuf,
    segments: Segments,
    /// This lock is held through a whole `save`, so that building and installing take turns.
    saving: Mutex<()>,
    current: Mutex<Option<Stored>>,
    /// The branches that a stored snapshot has left without WAL, as that snapshot has them.
    pub emptied: Mutex<Vec<(BranchId, Branch)>>,
}

impl SnapshotStore {
    pub fn open(path: &Path, segments: Segments) -> anyhow::Result<SnapshotStore> {
        let current: Option<Stored> = match fs::read(path) {
            Ok(bytes) => Some(FORMAT.decode(&bytes).with_context(|| path.display().to_string())?.0),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(failed("read", path)(error).into()),
        };
        let Stored(manifest, pieces) = current.clone().unwrap_or_default();
        pieces.into_iter().for_each(|piece| segments.deferred.add(piece));
        for (id, branch) in manifest.branches.iter() {
            let named = branch.since(None);
            match branch.keeps_no_wal() {
                true => segments.remove_files(id, None)?,
                false => segments.trim(id, named.start)?,
            }
            segments.check(id, named).context("WAL that the snapshot names is missing")?;
        }
        for id in manifest.branches.deleted() {
            segments.remove(*id)?;
        }
        let (path, current) = (path.to_owned(), Mutex::new(current));
        Ok(SnapshotStore {
            path,
            segments,
            saving: Mutex::new(()),
            current,
            emptied: Mutex::default(),
        })
    }

    pub fn current(&self) -> Option<Manifest> {
        self.current.lock().as_ref().map(|stored| stored.0.clone())
    }

    /// The first log entry that has some of the stored snapshot's WAL.
    pub fn first_entry_needed(&self) -> Option<u64> {
        Some(self.current.lock().as_ref()?.1.first()?.index)
    }

    /// Syncs the WAL that `new` adds and then stores it, unless a later one is stored already.
    /// If it lists any piece, the log must be durable up to its last entry.
    pub fn save(&self, stored @ Stored(new, pieces): &Stored) -> io::Result<()> {
        let _turn = self.saving.lock();
        let Stored(old, old_pieces) = self.current.lock().clone().unwrap_or_default();
        // Of two snapshots at the same entry, the later has fewer pieces.
        if (new.meta.last_log_id, old_pieces.len()) < (old.meta.last_log_id, pieces.len()) {
            return Ok(());
        }
        let oldest_pieces = BTreeMap::from_iter(old_pieces.iter().rev().map(|it| (it.branch, it)));
        for (id, branch) in new.branches.iter() {
            let before = old.branches.existing(id);
            let mut added = branch.since(before);
            match oldest_pieces.get(&id) {
                // The old snapshot's pieces may have been copied to the files since.
                Some(piece) => {
                    added.start = piece.start.max(branch.sums().first()).min(added.start)
                }
                None if before == Some(branch) => continue,
                None => {}
            }
            // The names are durable already, if the branch is still in a file that the old one had.
            let had = before.map(|old| old.since(None)).filter(|had| !had.is_empty());
            let last_segment =
                |range: &Range<Lsn>| range.end.get().saturating_sub(1) / SEGMENT_SIZE as u64;
            let is_same_file = had.is_some_and(|had| {
                had.start == branch.sums().first() && last_segment(&had) == last_segment(&added)
            });
            match is_same_file {
                true => self.segments.sync_contents(id, added)?,
                false => self.segments.sync(id, added)?,
            }
        }
        let bytes = FORMAT.encode(stored);
        disk::when_space_allows(|| write_durably(&self.path, &bytes))
            .map_err(failed("write", &self.path))?;
        *self.current.lock() = Some(stored.clone());
        for (id, branch) in new.branches.iter() {
            let first = branch.sums().first();
            if old.branches.existing(id).is_none_or(|old| old.sums().first() < first) {
                self.segments.trim(id, first)?;
            }
            if branch.keeps_no_wal() && old.branches.existing(id) != Some(branch) {
                self.emptied.lock().push((id, branch.clone()));
            }
        }
        let mut deleted = new.branches.deleted().difference(old.branches.deleted());
        deleted.try_for_each(|id| self.segments.remove(*id))
    }
}

/// WAL that came with the leader's snapshot. It waits in a folder of its own, because until
/// the snapshot is installed this member may still apply older entries to the same positions.
pub struct IncomingWal {
    pub segments: Segments,
    _folder: OwnedMutexGuard<PathBuf>,
}

impl IncomingWal {
    pub fn begin(folder: OwnedMutexGuard<PathBuf>) -> io::Result<IncomingWal> {
        missing_is_fine(fs::remove_dir_all(&*folder)).map_err(failed("delete", &folder))?;
        disk::create_folder(&folder)?;
        let segments = Segments { root: folder.clone(), deferred: Deferred::default() };
        Ok(IncomingWal { segments, _folder: folder })
    }

    /// Moves a range of a branch's WAL into `target`.
    pub fn move_into(&self, target: &Segments, id: BranchId, range: Range<Lsn>) -> io::Result<()> {
        for part in by_segment(range) {
            let path = target.path(id, part.start);
            // A file is never replaced: readers may have it open, and until this snapshot
            // is stored, the one before it counts on the file's length.
            if !path.try_exists()? {
                fs::create_dir_all(target.folder(id))
                    .and_then(|()| fs::rename(self.segments.path(id, part.start), &path))
                    .map_err(failed("create", &path))?;
            } else {
                let mut wal = vec![0; (part.end - part.start) as usize];
                self.segments.reader(id).read(part.start, &mut wal)?;
                target.writer().write(id, part.start, &wal)?;
            }
        }
        Ok(())
    }
}

impl Drop for IncomingWal {
    fn drop(&mut self) {
        // What remains is deleted before the next transfer.
        fs::remove_dir_all(&self.segments.root).ok();
    }
}
