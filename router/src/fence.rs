//! Keeping a fenced primary's answers from clients. The README says why this is enough.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::{Duration, Instant};

use flint_proto::router_api::LEASE;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::wire::{Failure, Result, sqlstate};

/// How long an answer waits while neither the controller nor the safekeepers can be asked.
const DOUBT_WAIT: Duration = Duration::from_secs(60);
const DOUBT_POLL_INTERVAL: Duration = Duration::from_millis(5);

static START: LazyLock<Instant> = LazyLock::new(Instant::now);
/// The lease that the controller gives, which covers every branch.
pub static CONTROLLER: Lease = Lease(AtomicU64::new(0));
/// Says that an answer is waiting for a lease.
pub static LEASE_WANTED: Notify = Notify::const_new();

/// Until its end, no successor of an epoch that we take for current can have committed.
#[derive(Default)]
pub struct Lease(AtomicU64);

impl Lease {
    /// Call this after the answer to a question that was sent at `asked` has been applied.
    pub fn renew(&self, asked: Instant) {
        let end = (asked + LEASE).saturating_duration_since(*START);
        self.0.fetch_max(end.as_micros() as u64, SeqCst);
    }

    pub fn lasts(&self, time: Duration) -> bool {
        ((START.elapsed() + time).as_micros() as u64) < self.0.load(SeqCst)
    }
}

/// What is known of one branch's epoch.
#[derive(Default)]
pub struct Epochs {
    current: AtomicU64,
    /// The address of the current primary, if it is known.
    primary: Mutex<Option<String>>,
    /// This counts the changes of those two, and `changed` is notified after it.
    changes: AtomicU64,
    changed: Notify,
    /// The lease that the safekeepers give.
    pub lease: Lease,
}

impl Epochs {
    pub fn note(&self, epoch: u64) {
        if self.current.fetch_max(epoch, SeqCst) < epoch {
            self.set_primary(None);
        }
    }

    pub fn note_primary(&self, address: Option<&String>) {
        if self.primary.lock().as_ref() != address {
            self.set_primary(address);
        }
    }

    fn set_primary(&self, address: Option<&String>) {
        // With the lock held, whoever sees the new count begins to wait after the notification.
        let mut primary = self.primary.lock();
        *primary = address.cloned();
        self.changes.fetch_add(1, SeqCst);
        self.changed.notify_waiters();
    }

    /// Ends every session of the branch.
    pub fn end(&self) {
        self.note(u64::MAX);
    }

    pub fn check_end(&self) -> Result<()> {
        match self.current.load(SeqCst) {
            u64::MAX => Err(Failure::said(
                sqlstate::ADMIN_SHUTDOWN,
                "the branch has been restored or deleted",
            )),
            _ => Ok(()),
        }
    }
}

/// Stands between one session and its client.
pub struct Fence<'a> {
    epochs: &'a Epochs,
    address: &'a str,
    /// This is 0 while the server is a replica, which may lag anyway.
    epoch: AtomicU64,
}

impl<'a> Fence<'a> {
    pub fn new(epochs: &'a Epochs, address: &'a str, epoch: u64) -> Fence<'a> {
        Fence { epochs, address, epoch: epoch.into() }
    }

    pub fn check(&self) -> Result<()> {
        self.epochs.check_end()?;
        let (own, current) = (self.epoch.load(SeqCst), self.epochs.current.load(SeqCst));
        match (1..current).contains(&own) {
            true => Err(Failure::said(sqlstate::ADMIN_SHUTDOWN, "the branch has a new primary")),
            false => Ok(()),
        }
    }

    fn is_leased(&self) -> bool {
        self.epoch.load(SeqCst) == 0
            || CONTROLLER.lasts(Duration::ZERO)
            || self.epochs.lease.lasts(Duration::ZERO)
    }

    /// Returns when what the server has sent so far may go to the client. The lease is read before
    /// the epoch, because it is renewed after it.
    pub async fn pass(&self) -> Result<()> {
        if !self.is_leased() {
            Box::pin(self.await_lease()).await?;
        }
        self.check()
    }

    async fn await_lease(&self) -> Result<()> {
        let started = Instant::now();
        while !self.is_leased() {
            if started.elapsed() > DOUBT_WAIT {
                let text = "the router reaches neither the controller nor the safekeepers, so it \
                            cannot tell whether this is still the primary";
                return Err(Failure::said(sqlstate::CONNECTION_FAILURE, text));
            }
            LEASE_WANTED.notify_one();
            tokio::time::sleep(DOUBT_POLL_INTERVAL.max(started.elapsed() / 8)).await;
        }
        Ok(())
    }

    /// Returns an error when the server is known to be fenced, and otherwise what `work` returns.
    pub async fn guard(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let (mut work, mut change, mut seen) =
            (pin!(work), pin!(self.epochs.changed.notified()), None);
        poll_fn(|context| {
            if let Poll::Ready(outcome) = work.as_mut().poll(context) {
                return Poll::Ready(outcome);
            }
            // This runs for every message, so it takes no lock unless something has changed.
            if seen != Some(self.epochs.changes.load(SeqCst)) {
                let primary = self.epochs.primary.lock();
                seen = Some(self.epochs.changes.load(SeqCst));
                change.set(self.epochs.changed.notified());
                let _is_pending = change.as_mut().poll(context);
                if self.epoch.load(SeqCst) == 0 && primary.as_deref() == Some(self.address) {
                    // The replica has been promoted.
                    self.epoch.store(self.epochs.current.load(SeqCst), SeqCst);
                }
                self.check()?;
            }
            Poll::Pending
        })
        .await
    }
}
