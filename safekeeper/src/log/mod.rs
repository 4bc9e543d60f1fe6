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
use std::thread::JoinHandle;

use futures_util::{Stream, TryStreamExt, stream};
use openraft::storage::RaftLogStorage;
use openraft::type_config::TypeConfigExt;
use openraft::{LogState, RaftLogReader};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use self::file::Record;
use self::index::{Found, Index};
use self::journal::Journal;
use self::writer::Job;
use crate::raft::{Entry, Flushed, LogId, MemberId, Types, Vote, weight};

/// A read for replication or for applying stops after the entry that reaches this.
pub const READ_BYTES_MAX: usize = 1 << 20;
/// `append` waits while this much is waiting for the disk.
const UNSYNCED_BYTES_MAX: usize = 48 << 20;
const JOBS_MAX: usize = 16 << 10;

pub struct LogStore {
    reader: LogReader,
    unsynced: Arc<Semaphore>,
    // Fields drop in order: closing the queue ends the thread, which is then joined.
    queue: mpsc::Sender<Job>,
    _thread: Joined,
}

struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        self.0.take().map(JoinHandle::join);
    }
}

impl LogStore {
    pub fn open(folder: &Path, member: MemberId, file_bytes: u32) -> anyhow::Result<LogStore> {
        let (journal, index) = Journal::open(folder, member, file_bytes)?;
        let reader = LogReader { index: Arc::new(Mutex::new(index)) };
        let (queue, jobs) = mpsc::channel(JOBS_MAX);
        let index = reader.index.clone();
        let thread = std::thread::Builder::new()
            .name("raft-log".into())
            .spawn(move || writer::run(journal, index, jobs))?;
        let unsynced = Arc::new(Semaphore::new(UNSYNCED_BYTES_MAX));
        Ok(LogStore { reader, unsynced, queue, _thread: Joined(Some(thread)) })
    }

    pub fn reader(&self) -> LogReader {
        self.reader.clone()
    }

    async fn submit(&self, records: Vec<Record>, bytes: usize, done: Flushed) -> io::Result<()> {
        let share = bytes.min(UNSYNCED_BYTES_MAX) as u32;
        let permit = self.unsynced.clone().acquire_many_owned(share).await;
        let job = Job { records, permit: permit.map_err(io::Error::other)?, done };
        self.queue.send(job).await.map_err(|_| io::Error::other("the log's writer has stopped"))
    }

    /// Returns when this record, and so everything before it, is durable.
    async fn write_and_wait(&self, record: Record) -> io::Result<()> {
        let (done, result) = Types::oneshot();
        self.submit(vec![record], 0, Flushed::signal(done)).await?;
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
            self.reader.index.lock().insert(&entry, None);
            bytes += weight(&entry);
            records.push(Record::Entry(entry));
        }
        self.submit(records, bytes, done).await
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
        self.submit(vec![Record::Purge(last_gone)], 0, Flushed::noop()).await
    }
}

#[derive(Clone)]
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

    async fn read(&self, range: impl RangeBounds<u64>, bytes_max: usize) -> io::Result<Vec<Entry>> {
        let found = self.index.lock().find(range, bytes_max);
        let in_memory = found.iter().all(|found| matches!(found, Found::InMemory(_)));
        let load = move || {
            let entries = found.into_iter().map(|found| match found {
                Found::InMemory(entry) => Ok(entry),
                Found::OnDisk(location) => location.read(),
            });
            entries.collect()
        };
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
