//! The log's files: reading them at start, and writing groups of records to the newest.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use flint_host::files::write_durably;

use super::file::{self, Group, Header, Record};
use super::index::{Index, Location, LogFile};
use crate::disk::{self, failed, when_space_allows};
use crate::raft::MemberId;

/// A small group that reaches the file's end writes this many zeros after itself. The
/// next groups then overwrite allocated blocks, and their syncs touch no metadata.
const ZEROS_AHEAD_BYTES: u32 = 512 << 10;
/// Linux caches a file in pieces as large as the writes that filled it. A group makes its whole
/// piece dirty, and is charged for that, so the zeros are written a page at a time.
const ZEROS: [u8; 4 << 10] = [0; _];
/// For a larger group, writing the blocks twice would cost more than it saves.
pub const SMALL_GROUP_BYTES_MAX: usize = 64 << 10;
/// The file leaves the page cache in steps of this size, as the newest entries are in memory.
const UNCACHE_BYTES: u32 = 2 << 20;
/// A purge that reaches into the newest file closes it if it has this much, so that it can go too.
const PURGED_FILE_BYTES_MIN: u32 = 256 << 10;

#[derive(Default)]
pub struct Journal {
    folder: PathBuf,
    /// A file that has reached this length gets no more groups.
    file_bytes: u32,
    /// The newest file's header, with the vote and the purge point kept current.
    header: Header,
    /// The files, oldest first, each with its highest entry's index plus one. There is always one.
    files: VecDeque<(Arc<LogFile>, u64)>,
    /// Invariant: synced <= end. Both are offsets in the newest file.
    synced: u32,
    end: u32,
    zeroed_end: u32,
}

impl Journal {
    /// Reads the log in `folder`, or starts an empty one. Cuts off a torn tail.
    pub fn open(folder: &Path, member: MemberId, file_bytes: u32) -> anyhow::Result<(Self, Index)> {
        disk::create_folder(folder)?;
        let mut sequences = Vec::new();
        for found in fs::read_dir(folder).map_err(failed("list", folder))? {
            sequences.extend(found?.file_name().to_str().and_then(file::parse_name));
        }
        sequences.sort_unstable();

        let header = Header { member, ..Header::default() };
        let mut journal = Journal { folder: folder.into(), file_bytes, header, ..Self::default() };
        let (mut index, mut is_current) = (Index::default(), false);
        for &sequence in &sequences {
            let path = folder.join(file::name(sequence));
            is_current =
                journal.replay(&path, &mut index).with_context(|| path.display().to_string())?;
        }
        if let Some(hole) = index.first_hole() {
            bail!("the Raft log in {} lacks entry {hole}; a file is missing", folder.display());
        }
        (journal.header.vote, journal.header.purged) = (index.vote, index.purged());
        // What a killed process left in the page cache must be durable before it is relied on.
        if !sequences.is_empty() {
            journal.trim()?;
        }
        if !is_current {
            journal.start_file()?;
        }
        Ok((journal, index))
    }

    /// Returns whether the file is of the version that this build writes.
    fn replay(&mut self, path: &Path, index: &mut Index) -> anyhow::Result<bool> {
        let bytes = fs::read(path)?;
        let (header, start) = Header::decode(&bytes)?;
        let (owner, id) = (header.member, self.header.member);
        ensure!(owner == id, "this log belongs to member {owner}, and --id is {id}");
        if let Some((previous, _)) = self.files.back() {
            ensure!(header.sequence == self.header.sequence + 1, "the file before it is missing");
            let (previous, end) = (previous.path.display(), self.end);
            let is_whole = header.previous_length == end;
            ensure!(is_whole, "the file before it, {previous}, is damaged at byte {end}");
        }
        index.vote = header.vote;
        if let Some(purged) = header.purged {
            index.purge(purged);
        }
        let file = open_file(path, header.salt)?;
        let mut next_index = 0;
        self.end = file::scan(header.salt, &bytes, start, |record, offset, length| match record {
            Record::Entry(entry) => {
                next_index = next_index.max(entry.log_id.index + 1);
                index.insert(&entry, Some(Location { file: file.clone(), offset, length }));
            }
            Record::EntryV1(..) => unreachable!("it is read as an entry"),
            Record::Vote(vote) => index.vote = Some(vote),
            Record::Truncate(first_gone) => index.truncate(first_gone),
            Record::Purge(last_gone) => index.purge(last_gone),
        })?;
        self.files.push_back((file, next_index));
        self.header = header;
        Ok(bytes.starts_with(&self.header.encode()))
    }

    fn newest(&mut self) -> &mut (Arc<LogFile>, u64) {
        self.files.back_mut().expect("an open journal has a file")
    }

    /// Makes the newest file end with its last record, durably.
    fn trim(&mut self) -> io::Result<()> {
        let end = self.end;
        let LogFile { path, handle, .. } = &*self.newest().0;
        handle.set_len(end.into()).map_err(failed("sync", path))?;
        handle.sync_all().map_err(failed("sync", path))?;
        (self.synced, self.zeroed_end) = (end, end);
        Ok(())
    }

    fn start_file(&mut self) -> io::Result<()> {
        self.header.sequence += 1;
        self.header.previous_length = self.end;
        self.header.salt = flint_host::random_number();
        let (path, bytes) =
            (self.folder.join(file::name(self.header.sequence)), self.header.encode());
        when_space_allows(|| write_durably(&path, &bytes)).map_err(failed("create", &path))?;
        self.files.push_back((open_file(&path, self.header.salt)?, 0));
        self.end = bytes.len() as u32;
        (self.synced, self.zeroed_end) = (self.end, self.end);
        Ok(())
    }

    fn group(&self) -> Group {
        Group { salt: self.header.salt, offset: self.end, synced: self.synced, bytes: Vec::new() }
    }

    /// Makes the records durable with one write and one sync. Returns where each entry is.
    pub fn commit<'a>(
        &mut self,
        records: impl Iterator<Item = &'a Record>,
    ) -> io::Result<Vec<(u64, Location)>> {
        if self.end >= self.file_bytes {
            self.trim()?;
            self.start_file()?;
        }
        let (file, mut group, mut locations) = (self.newest().0.clone(), self.group(), Vec::new());
        for record in records {
            let offset = group.end();
            group.push(Some(record));
            match record {
                Record::Entry(entry) => {
                    let (index, length) = (entry.log_id.index, group.end() - offset);
                    locations.push((index, Location { file: file.clone(), offset, length }));
                    self.newest().1 = self.newest().1.max(index + 1);
                }
                Record::Vote(vote) => self.header.vote = Some(*vote),
                Record::Purge(last) => self.header.purged = self.header.purged.max(Some(*last)),
                Record::Truncate(_) | Record::EntryV1(..) => {}
            }
        }
        let (end, LogFile { path, handle, .. }) = (group.end(), &*file);
        let write = |bytes: &[u8], at: u32| {
            when_space_allows(|| handle.write_all_at(bytes, at.into()))
                .map_err(failed("write", path))
        };
        write(&group.bytes, group.offset)?;
        if end > self.zeroed_end && group.bytes.len() <= SMALL_GROUP_BYTES_MAX {
            let start = end.next_multiple_of(ZEROS.len() as u32);
            self.zeroed_end = start + ZEROS_AHEAD_BYTES;
            (start..self.zeroed_end).step_by(ZEROS.len()).try_for_each(|at| write(&ZEROS, at))?;
        }
        handle.sync_data().map_err(failed("sync", path))?;
        if end / UNCACHE_BYTES > self.synced / UNCACHE_BYTES {
            disk::uncache(handle, (end - end % UNCACHE_BYTES) as usize);
        }
        (self.synced, self.end) = (end, end);
        Ok(locations)
    }

    /// Notes that the last group was synced, so that damage to it is not taken for a torn write.
    /// The note itself is not synced: losing it loses no data.
    pub fn seal(&mut self) -> io::Result<()> {
        let mut group = self.group();
        group.push(None);
        self.end = group.end();
        let LogFile { path, handle, .. } = &*self.newest().0;
        when_space_allows(|| handle.write_all_at(&group.bytes, group.offset.into()))
            .map_err(failed("write", path))
    }

    /// Follows a purge. Without it, a quiet log would keep its newest file until that was full.
    pub fn close_purged_file(&mut self) -> io::Result<()> {
        let first_kept = self.header.purged.map_or(0, |purged| purged.index + 1);
        let mut older = self.files.iter().rev().skip(1);
        if self.end >= PURGED_FILE_BYTES_MIN && older.all(|(_, next)| *next <= first_kept) {
            self.trim()?;
            self.start_file()?;
        }
        Ok(())
    }

    /// Takes out the files that hold only purged entries. The caller deletes them in this order.
    pub fn take_purged_files(&mut self) -> Vec<Arc<LogFile>> {
        let Some(purged) = self.header.purged else { return Vec::new() };
        let older = self.files.iter().take(self.files.len() - 1);
        let count = older.take_while(|(_, next_index)| *next_index <= purged.index + 1).count();
        self.files.drain(..count).map(|(file, _)| file).collect()
    }
}

fn open_file(path: &Path, salt: u64) -> io::Result<Arc<LogFile>> {
    let handle = File::options().read(true).write(true).open(path).map_err(failed("open", path))?;
    Ok(Arc::new(LogFile { path: path.to_owned(), salt, handle }))
}
