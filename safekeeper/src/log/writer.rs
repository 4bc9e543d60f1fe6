//! Does the log's I/O, in order. What queues up during one sync shares the next.
//!
//! A thread does that, unless the sync is expected to take less time than waking the thread and
//! being woken by it adds.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::file::Record;
use super::index::{Index, LogFile};
use super::journal::{Journal, SMALL_GROUP_BYTES_MAX};
use crate::disk::{self, failed};
use crate::raft::Flushed;

/// A job waits while this much is waiting for the disk.
const UNSYNCED_BYTES_MAX: usize = 48 << 20;
const JOBS_MAX: usize = 16 << 10;
/// A group takes no more jobs once it has this much.
const GROUP_BYTES_MAX: usize = 8 << 20;
/// After a slower group, the next is left to the thread.
const QUICK_GROUP_MAX: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub enum Place {
    Thread,
    RuntimeIfQuick,
}

struct Job {
    records: Vec<Record>,
    /// The job's share of the bytes that may wait for the disk.
    permit: OwnedSemaphorePermit,
    done: Flushed,
}

struct Shared {
    writer: Mutex<Writer>,
    unsynced: Arc<Semaphore>,
    for_runtime: Notify,
    is_closed: AtomicBool,
}

/// Dropping the queue waits for its jobs.
pub struct Queue {
    jobs: mpsc::Sender<Job>,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    _task: AbortOnDropHandle<()>,
}

impl Queue {
    pub fn start(journal: Journal, index: Arc<Mutex<Index>>) -> io::Result<Queue> {
        let (jobs, queue) = mpsc::channel(JOBS_MAX);
        let writer =
            Writer { journal, index, queue, health: Ok(()), is_quick: true, deleter: None };
        let shared = Arc::new(Shared {
            writer: Mutex::new(writer),
            unsynced: Arc::new(Semaphore::new(UNSYNCED_BYTES_MAX)),
            for_runtime: Notify::new(),
            is_closed: false.into(),
        });
        let own = shared.clone();
        let thread = std::thread::Builder::new().name("raft-log".into());
        let thread = thread.spawn(move || own.run_thread())?;
        let task = tokio::spawn(shared.clone().run_task(thread.thread().clone()));
        Ok(Queue { jobs, shared, thread: Some(thread), _task: AbortOnDropHandle::new(task) })
    }

    pub async fn submit(
        &self,
        records: Vec<Record>,
        bytes: usize,
        done: Flushed,
        place: Place,
    ) -> io::Result<()> {
        let share = bytes.min(UNSYNCED_BYTES_MAX) as u32;
        let permit = self.shared.unsynced.clone().acquire_many_owned(share).await;
        let job = Job { records, permit: permit.map_err(io::Error::other)?, done };
        self.jobs.send(job).await.map_err(|_| io::Error::other("the log's writer has stopped"))?;
        match place {
            Place::Thread => self.thread.iter().for_each(|it| it.thread().unpark()),
            Place::RuntimeIfQuick => self.shared.for_runtime.notify_one(),
        }
        Ok(())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Ordering::Release);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            thread.join().ok();
        }
    }
}

impl Shared {
    fn run_thread(&self) {
        loop {
            let is_last = self.is_closed.load(Ordering::Acquire);
            let mut writer = self.writer.lock();
            while writer.run_group() {}
            if is_last {
                // The next start finds the files that remain, and deletes them.
                return drop(writer.join_deleter());
            }
            drop(writer);
            std::thread::park();
        }
    }

    async fn run_task(self: Arc<Self>, thread: Thread) {
        loop {
            self.for_runtime.notified().await;
            // The requests that have arrived already join the group.
            tokio::task::yield_now().await;
            let bytes = UNSYNCED_BYTES_MAX - self.unsynced.available_permits();
            match self.writer.try_lock() {
                Some(mut writer) if writer.is_quick && bytes <= SMALL_GROUP_BYTES_MAX => {
                    writer.run_group();
                }
                _ => thread.unpark(),
            }
        }
    }
}

struct Writer {
    journal: Journal,
    index: Arc<Mutex<Index>>,
    queue: mpsc::Receiver<Job>,
    /// After one failure every job fails, because nothing is known about a file whose sync has failed.
    health: Result<(), String>,
    is_quick: bool,
    /// This thread deletes purged files. That takes milliseconds, which commits do not wait for.
    deleter: Option<JoinHandle<io::Result<()>>>,
}

impl Writer {
    /// Returns whether there was any job.
    fn run_group(&mut self) -> bool {
        let (mut jobs, mut bytes, started) = (Vec::new(), 0, Instant::now());
        while bytes < GROUP_BYTES_MAX
            && let Ok(job) = self.queue.try_recv()
        {
            bytes += job.permit.num_permits();
            jobs.push(job);
        }
        if jobs.is_empty() {
            return false;
        }
        self.if_healthy(|own| own.commit(&jobs));
        self.is_quick = started.elapsed() < QUICK_GROUP_MAX;
        let has_purged = jobs.iter().any(|job| matches!(job.records[..], [Record::Purge(_)]));
        for job in jobs {
            job.done.io_completed(self.health.clone().map_err(io::Error::other));
        }
        if has_purged {
            self.if_healthy(|own| own.journal.close_purged_file());
        }
        self.if_healthy(Self::delete_purged);
        true
    }

    fn if_healthy(&mut self, work: impl FnOnce(&mut Self) -> io::Result<()>) {
        if self.health.is_ok() {
            self.health = work(self).map_err(|error| error.to_string());
        }
    }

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
