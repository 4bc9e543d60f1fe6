//! The thread that does the log's I/O, in order. What queues up during one sync shares the next.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::file::Record;
use super::index::{Index, LogFile};
use super::journal::Journal;
use crate::disk::{self, failed};
use crate::raft::Flushed;

/// A group takes no more jobs once it has this much.
const GROUP_BYTES_MAX: usize = 8 << 20;

pub struct Job {
    pub records: Vec<Record>,
    /// The job's share of the bytes that may wait for the disk.
    pub permit: OwnedSemaphorePermit,
    pub done: Flushed,
}

struct Writer {
    journal: Journal,
    index: Arc<Mutex<Index>>,
    /// This thread deletes purged files. That takes milliseconds, which commits do not wait for.
    deleter: Option<JoinHandle<io::Result<()>>>,
}

/// Runs jobs until the queue is closed. After one failure every job fails, because
/// nothing is known about a file whose sync has failed.
pub fn run(journal: Journal, index: Arc<Mutex<Index>>, mut queue: mpsc::Receiver<Job>) {
    let mut writer = Writer { journal, index, deleter: None };
    let mut health = Ok(());
    while let Some(first) = queue.blocking_recv() {
        let mut bytes = first.permit.num_permits();
        let mut jobs = vec![first];
        while bytes < GROUP_BYTES_MAX
            && let Ok(job) = queue.try_recv()
        {
            bytes += job.permit.num_permits();
            jobs.push(job);
        }
        health = health.and_then(|()| writer.commit(&jobs));
        let has_purged = jobs.iter().any(|job| matches!(job.records[..], [Record::Purge(_)]));
        for job in jobs {
            let result = health.as_ref().map_err(|error| io::Error::other(error.to_string()));
            job.done.io_completed(result.copied());
        }
        if has_purged {
            health = health.and_then(|()| writer.journal.close_purged_file());
        }
        health = health.and_then(|()| writer.delete_purged());
    }
    // The next start finds the files that remain, and deletes them.
    writer.join_deleter().ok();
}

impl Writer {
    fn commit(&mut self, jobs: &[Job]) -> io::Result<()> {
        let locations = self.journal.commit(jobs.iter().flat_map(|job| &job.records))?;
        self.journal.seal()?;
        let mut index = self.index.lock();
        for (entry, location) in locations {
            index.set_location(entry, location);
        }
        Ok(())
    }

    fn delete_purged(&mut self) -> io::Result<()> {
        let files = self.journal.take_purged_files();
        if !files.is_empty() {
            self.join_deleter()?;
            self.deleter = Some(std::thread::Builder::new().spawn(|| delete(files))?);
        }
        Ok(())
    }

    fn join_deleter(&mut self) -> io::Result<()> {
        self.deleter.take().map_or(Ok(()), |thread| thread.join().expect("a panic aborts"))
    }
}

/// Each removal is durable before the next, so a crash leaves no gap between files.
fn delete(files: Vec<Arc<LogFile>>) -> io::Result<()> {
    for file in files {
        std::fs::remove_file(&file.path).map_err(failed("delete", &file.path))?;
        disk::sync(file.path.parent().expect("a log file is in a folder"))?;
    }
    Ok(())
}
