//! Finding the session that a cancel request is for.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::dial::Dialer;

pub const WAIT: Duration = Duration::from_secs(5);

/// A session on a server.
pub struct Target {
    pub address: String,
    pub key: Vec<u8>,
}

/// Where one client's cancel requests go.
#[derive(Default)]
pub struct Slot {
    /// A request holds this until the server has acted on it. So it cannot hit the next client of
    /// a pooled session, which is given back only after this has been emptied.
    pub target: tokio::sync::Mutex<Option<Arc<Target>>>,
    /// A request has been given up, and may still arrive. So the session gets no other client.
    pub has_stray: AtomicBool,
    /// Wakes a pooled client that is waiting for a session.
    pub while_waiting: Notify,
}

/// The slots by the keys that their clients were given.
#[derive(Default)]
pub struct Cancels(Mutex<HashMap<Vec<u8>, Arc<Slot>>>);

pub struct Entry<'a> {
    all: &'a Cancels,
    key: Vec<u8>,
    pub slot: Arc<Slot>,
}

impl Cancels {
    /// A server chooses its keys, so it must not be able to displace another's.
    pub fn add(&self, key: Vec<u8>, target: Option<Arc<Target>>) -> Entry<'_> {
        let slot = Arc::new(Slot { target: target.into(), ..Slot::default() });
        self.0.lock().entry(key.clone()).or_insert_with(|| slot.clone());
        Entry { all: self, key, slot }
    }

    /// Returns false if no client of this router has the key.
    pub async fn cancel(&self, dialer: &Dialer, key: &[u8]) -> bool {
        let Some(slot) = self.0.lock().get(key).cloned() else { return false };
        let send = async {
            match &*slot.target.lock().await {
                Some(target) => {
                    let had_stray = slot.has_stray.swap(true, SeqCst);
                    let has_failed = dialer.cancel(&target.address, &target.key).await.is_err();
                    slot.has_stray.store(had_stray || has_failed, SeqCst);
                }
                None => slot.while_waiting.notify_waiters(),
            }
        };
        tokio::time::timeout(WAIT, send).await.ok();
        true
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        let mut all = self.all.0.lock();
        if all.get(&self.key).is_some_and(|it| Arc::ptr_eq(it, &self.slot)) {
            all.remove(&self.key);
        }
    }
}
