//! Asking the loop that measures usage for a round at once.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use flint_proto::TenantId;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

const ROUND_WAIT: Duration = Duration::from_secs(10);

/// Only the loop asks storage, so that no older reading can be recorded after a newer one.
#[derive(Default)]
pub struct Meter {
    /// What each tenant's pages took in the last round.
    pub page_bytes: Mutex<HashMap<TenantId, u64>>,
    asked: AtomicU64,
    wanted: Notify,
    answered: watch::Sender<u64>,
}

impl Meter {
    /// Returns when a whole round that began after this call has ended.
    pub async fn refresh(&self) {
        let (ticket, mut answered) =
            (self.asked.fetch_add(1, Ordering::SeqCst) + 1, self.answered.subscribe());
        self.wanted.notify_one();
        tokio::time::timeout(ROUND_WAIT, answered.wait_for(|last| *last >= ticket)).await.ok();
    }

    /// Waits for up to `time`. If somebody asks for a round, returns the ticket to answer with.
    pub async fn next_request(&self, time: Duration) -> Option<u64> {
        tokio::time::timeout(time, self.wanted.notified()).await.ok()?;
        Some(self.asked.load(Ordering::SeqCst))
    }

    pub fn answer(&self, ticket: u64) {
        self.answered.send_replace(ticket);
    }
}
