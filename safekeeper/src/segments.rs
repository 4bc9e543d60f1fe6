//! Applied WAL: a folder for each branch, with files named as Postgres names its segments.
//!
//! A file may go on past its branch's end, with bytes that an epoch cut off.
//! They are never served, and later appends overwrite them. A branch's first file may begin with a
//! hole, where WAL was trimmed while the branch was idle. Other holes stand for `deferred` WAL.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use bytes::Bytes;
use flint_host::files::missing_is_fine;
use flint_pg::Lsn;
use flint_pg::wal::{SEGMENT_SIZE, segment_file_name};
use flint_proto::BranchId;
use nix::fcntl::{FallocateFlags, fallocate};

use crate::deferred::{Deferred, Piece};
use crate::disk::{self, failed};

/// Readers are seldom further behind than this, so older WAL leaves the page cache once synced.
const CACHED_BYTES: u64 = 2 * SEGMENT_SIZE as u64;

const OPEN_FILES_MAX: usize = 64;

/// The parts of a range that lie in one segment each.
pub fn by_segment(range: Range<Lsn>) -> impl Iterator<Item = Range<Lsn>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let end = range.end.min(Lsn::of_segment(start.segment_number() + 1));
        (start < end).then(|| std::mem::replace(&mut start, end)..end)
    })
}

#[derive(Clone)]
pub struct Segments {
    pub root: PathBuf,
    pub deferred: Deferred,
}

impl Segments {
    pub fn folder(&self, branch: BranchId) -> PathBuf {
        self.root.join(branch.to_string())
    }

    /// The file that has the byte at `lsn`.
    pub fn path(&self, branch: BranchId, lsn: Lsn) -> PathBuf {
        self.folder(branch).join(segment_file_name(lsn.segment_number()))
    }

    /// Makes these bytes durable, with the names that lead to them.
    pub fn sync(&self, branch: BranchId, range: Range<Lsn>) -> io::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        self.sync_contents(branch, range)?;
        disk::sync(&self.folder(branch))?;
        disk::sync(&self.root)
    }

    pub fn sync_contents(&self, branch: BranchId, range: Range<Lsn>) -> io::Result<()> {
        for part in by_segment(range) {
            disk::sync(&self.path(branch, part.start))?;
            let older = part.start.get().checked_sub(CACHED_BYTES).map(Lsn::new);
            if let Some(Ok(file)) = older.map(|at| File::open(self.path(branch, at))) {
                disk::uncache(&file, SEGMENT_SIZE);
            }
        }
        Ok(())
    }

    /// Fails if a file that should have these bytes is missing or too short.
    pub fn check(&self, branch: BranchId, range: Range<Lsn>) -> io::Result<()> {
        for part in by_segment(range) {
            let path = self.path(branch, part.start);
            let length = fs::metadata(&path).map_err(failed("find", &path))?.len();
            if length < part.end - part.start.segment_start() {
                let message = format!("{} ends before {}", path.display(), part.end);
                return Err(io::Error::other(message));
            }
        }
        Ok(())
    }

    pub fn remove(&self, branch: BranchId) -> io::Result<()> {
        let folder = self.folder(branch);
        missing_is_fine(fs::remove_dir_all(&folder)).map_err(failed("delete", &folder))
    }

    /// Removes the files that end at or before `first`, and frees the bytes before it in the next.
    pub fn trim(&self, branch: BranchId, first: Lsn) -> io::Result<()> {
        self.discard(branch, first.segment_start()..first);
        self.remove_files(branch, Some(segment_file_name(first.segment_number())))
    }

    /// Removes the files whose names come before `kept`, or else all of the branch's files.
    pub fn remove_files(&self, branch: BranchId, kept: Option<String>) -> io::Result<()> {
        let folder = self.folder(branch);
        let trim = || {
            for entry in fs::read_dir(&folder)? {
                let entry = entry?;
                if kept.as_ref().is_none_or(|kept| entry.file_name() < **kept) {
                    fs::remove_file(entry.path())?;
                }
            }
            Ok(())
        };
        missing_is_fine(trim()).map_err(failed("trim", &folder))
    }

    /// Gives back the space of bytes that are cut off or trimmed. The files keep their lengths, which
    /// a stored snapshot may count on. A file system that cannot do so keeps the bytes.
    pub fn discard(&self, branch: BranchId, range: Range<Lsn>) {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        for part in by_segment(range) {
            let (offset, length) = (part.start.segment_offset(), part.end - part.start);
            if let Ok(file) = File::options().write(true).open(self.path(branch, part.start)) {
                fallocate(&file, mode, offset as i64, length as i64).ok();
            }
        }
    }

    pub fn writer(&self) -> SegmentWriter {
        SegmentWriter { segments: self.clone(), open: HashMap::new() }
    }

    pub fn reader(&self, branch: BranchId) -> SegmentReader {
        SegmentReader { segments: self.clone(), branch, loaded: None }
    }
}

pub struct SegmentWriter {
    segments: Segments,
    /// The last segment that each recently written branch used.
    open: HashMap<BranchId, (u64, File)>,
}

impl SegmentWriter {
    /// Writes to the page cache.
    pub fn write(&mut self, branch: BranchId, start: Lsn, wal: &[u8]) -> io::Result<()> {
        for part in by_segment(start..start + wal.len() as u64) {
            let bytes = &wal[(part.start - start) as usize..(part.end - start) as usize];
            let offset = part.start.segment_offset() as u64;
            disk::when_space_allows(|| self.file(branch, part.start)?.write_all_at(bytes, offset))
                .map_err(|error| failed("write", &self.segments.path(branch, part.start))(error))?;
        }
        Ok(())
    }

    /// Leaves the piece in the log. The files get their lengths, as if it had been written.
    pub fn defer(&mut self, piece: Piece) -> io::Result<()> {
        for part in by_segment(piece.start..piece.end) {
            let length = part.end - part.start.segment_start();
            disk::when_space_allows(|| {
                let file = self.file(piece.branch, part.start)?;
                if file.metadata()?.len() < length { file.set_len(length) } else { Ok(()) }
            })
            .map_err(failed("write", &self.segments.path(piece.branch, part.start)))?;
        }
        self.segments.deferred.add(piece);
        Ok(())
    }

    pub fn close(&mut self, branch: BranchId) {
        self.open.remove(&branch);
    }

    fn file(&mut self, branch: BranchId, lsn: Lsn) -> io::Result<&File> {
        if self.open.get(&branch).is_none_or(|(number, _)| *number != lsn.segment_number()) {
            if self.open.len() >= OPEN_FILES_MAX {
                self.open.extract_if(|_, _| true).next();
            }
            let mut options = File::options();
            options.write(true).create(true).truncate(false).mode(0o600);
            let open = || options.open(self.segments.path(branch, lsn));
            let file = open().or_else(|_| {
                fs::create_dir_all(self.segments.folder(branch)).and_then(|()| open())
            })?;
            self.open.insert(branch, (lsn.segment_number(), file));
        }
        Ok(&self.open[&branch].1)
    }
}

pub struct SegmentReader {
    segments: Segments,
    branch: BranchId,
    /// A piece that the last read ended in, and the next is likely to go on with.
    loaded: Option<(Piece, Bytes)>,
}

impl SegmentReader {
    pub fn read(&mut self, start: Lsn, wal: &mut [u8]) -> io::Result<()> {
        let (end, mut done) = (start + wal.len() as u64, start);
        let within = |range: Range<Lsn>, base: Lsn| {
            (range.start - base) as usize..(range.end - base) as usize
        };
        for piece in self.segments.deferred.overlapping(self.branch, start..end) {
            let loaded = self.loaded.take().filter(|loaded| loaded.0 == piece);
            // A piece that has left the log since is in the file. So is one that has been repaired.
            let loaded = loaded.map(|it| it.1).or_else(|| self.segments.deferred.load(piece).ok());
            let Some(bytes) = loaded else { continue };
            let part = piece.start.max(start)..piece.end.min(end);
            self.read_files(done, &mut wal[within(done..part.start, start)])?;
            done = part.end;
            wal[within(part.clone(), start)].copy_from_slice(&bytes[within(part, piece.start)]);
            self.loaded = (end < piece.end).then_some((piece, bytes));
        }
        self.read_files(done, &mut wal[within(done..end, start)])
    }

    /// No file stays open between reads, so thousands of readers need no more than their sockets.
    fn read_files(&self, start: Lsn, wal: &mut [u8]) -> io::Result<()> {
        for part in by_segment(start..start + wal.len() as u64) {
            let bytes = &mut wal[(part.start - start) as usize..(part.end - start) as usize];
            let path = self.segments.path(self.branch, part.start);
            File::open(&path)
                .and_then(|file| file.read_exact_at(bytes, part.start.segment_offset() as u64))
                .map_err(failed("read", &path))?;
        }
        Ok(())
    }
}
