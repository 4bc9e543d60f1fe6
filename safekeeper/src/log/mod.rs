//! The Raft log: an append-only journal of entries, votes, truncations and purges.

mod file;
mod index;
mod journal;
#[cfg(test)]
mod tests;
mod writer;

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt, stream};
use openraft::storage::RaftLogStorage;
use openraft::type_config::TypeConfigExt;
use openraft::{LogState, RaftLogReader};
use parking_lot::Mutex;

use self::file::Record;
use self::index::{Found, Index};
use self::journal::Journal;
use self::writer::{Place, Queue};
use crate::raft::{Entry, Flushed, LogId, MemberId, Types, Vote, weight};

/// A read for replication or for applying stops after the entry that reaches this.
pub const READ_BYTES_MAX: usize = 1 << 20;

pub struct LogStore {
    member: MemberId,
    reader: LogReader,
    queue: Queue,
}

impl LogStore {
    pub fn open(folder: &Path, member: MemberId, file_bytes: u32) -> anyhow::Result<LogStore> {
        let (journal, index) = Journal::open(folder, member, file_bytes)?;
        let reader = LogReader { index: Arc::new(Mutex::new(index)) };
        Ok(LogStore { member, queue: Queue::start(journal, reader.index.clone())?, reader })
    }

    pub fn reader(&self) -> LogReader {
        self.reader.clone()
    }

    /// Returns when this record, and so everything before it, is durable.
    async fn write_and_wait(&self, record: Record) -> io::Result<()> {
        let (done, result) = Types::oneshot();
        self.queue.submit(vec![record], 0, Flushed::signal(done), Place::Thread).await?;
        result.await.map_err(io::Error::other)?
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = LogReader;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        Ok(self.reader.state())
    }

    async fn get_log_reader(&mut self) -> LogReader {
        self.reader()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.write_and_wait(Record::Vote(*vote)).await?;
        self.reader.index.lock().vote = Some(*vote);
        Ok(())
    }

    /// Returns before the sync, so that the leader writes beside its followers.
    async fn append<I>(&mut self, entries: I, done: Flushed) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let (mut records, mut bytes) = (Vec::new(), 0);
        for entry in entries {
            self.reader.insert(&entry);
            bytes += weight(&entry);
            records.push(Record::Entry(entry));
        }
        // A leader's disk may stall without stopping its heartbeats, or the others' commits.
        let leads = self.reader.vote().is_some_and(|vote| vote.leader_id.voted_for == self.member);
        let place = if leads { Place::Thread } else { Place::RuntimeIfQuick };
        self.queue.submit(records, bytes, done, place).await
    }

    async fn truncate_after(&mut self, last_kept: Option<LogId>) -> io::Result<()> {
        let first_gone = last_kept.map_or(0, |log_id| log_id.index + 1);
        // Waiting also keeps the writer from giving an old entry's location to its replacement.
        self.write_and_wait(Record::Truncate(first_gone)).await?;
        self.reader.index.lock().truncate(first_gone);
        Ok(())
    }

    async fn purge(&mut self, last_gone: LogId) -> io::Result<()> {
        self.reader.index.lock().purge(last_gone);
        self.queue.submit(vec![Record::Purge(last_gone)], 0, Flushed::noop(), Place::Thread).await
    }
}

#[derive(Clone, Default)]
pub struct LogReader {
    index: Arc<Mutex<Index>>,
}

impl LogReader {
    pub fn state(&self) -> LogState<Types> {
        let index = self.index.lock();
        LogState { last_purged_log_id: index.purged(), last_log_id: index.last() }
    }

    pub fn vote(&self) -> Option<Vote> {
        self.index.lock().vote
    }

    /// The last index that can be purged so that at most `keep_bytes` remain up to `last`.
    pub fn purge_point(&self, last: u64, keep_bytes: usize) -> Option<u64> {
        self.index.lock().purge_point(last, keep_bytes)
    }

    /// Whether the log has an entry with this index that is not yet durable.
    pub fn is_unsynced(&self, index: u64) -> bool {
        self.index.lock().is_unsynced(index)
    }

    /// Reads one entry, and blocks if it is no longer in memory.
    pub fn entry(&self, index: u64) -> io::Result<Option<Entry>> {
        let found = self.index.lock().find(index..=index, usize::MAX).pop();
        found.map(Found::load).transpose()
    }

    /// Adds an entry that stays in memory.
    pub fn insert(&self, entry: &Entry) {
        self.index.lock().insert(entry, None);
    }

    async fn read(&self, range: impl RangeBounds<u64>, bytes_max: usize) -> io::Result<Vec<Entry>> {
        let found = self.index.lock().find(range, bytes_max);
        let in_memory = found.iter().all(|found| matches!(found, Found::InMemory(_)));
        let load = move || found.into_iter().map(Found::load).collect();
        if in_memory { load() } else { tokio::task::spawn_blocking(load).await? }
    }
}

impl RaftLogReader<Types> for LogReader {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.read(range, usize::MAX).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, READ_BYTES_MAX).await
    }

    /// Reads a little at a time: after a restart the range is everything since the snapshot.
    async fn entries_stream<R>(&mut self, range: R) -> impl Stream<Item = io::Result<Entry>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let reader = &*self;
        let (start, end) = (range.start_bound().cloned(), range.end_bound().cloned());
        let batches = stream::try_unfold(start, move |next| async move {
            let entries = reader.read((next, end), READ_BYTES_MAX).await?;
            let next = entries.last().map(|last| Bound::Excluded(last.log_id.index));
            io::Result::Ok(next.map(|next| (stream::iter(entries.into_iter().map(Ok)), next)))
        });
        batches.try_flatten()
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.vote())
    }
}
