//! Locks on values, which take no room while they are free.

use std::collections::HashSet;
use std::hash::Hash;
use std::time::Duration;

use flint_service::ApiError;
use parking_lot::Mutex;
use tokio::sync::Notify;

const CLAIM_WAIT: Duration = Duration::from_secs(300);

pub struct Claims<K> {
    held: Mutex<HashSet<K>>,
    released: Notify,
}

impl<K> Default for Claims<K> {
    fn default() -> Self {
        Claims { held: Mutex::default(), released: Notify::new() }
    }
}

#[must_use]
pub struct Claim<'a, K: Hash + Eq> {
    claims: &'a Claims<K>,
    key: K,
}

impl<K: Hash + Eq + Clone + std::fmt::Display> Claims<K> {
    pub fn try_claim(&self, key: &K) -> Option<Claim<'_, K>> {
        let was_free = self.held.lock().insert(key.clone());
        was_free.then(|| Claim { claims: self, key: key.clone() })
    }

    pub async fn claim(&self, key: &K) -> Result<Claim<'_, K>, ApiError> {
        let claim = async {
            loop {
                // Made before the attempt, so that no release in between is missed.
                let released = self.released.notified();
                match self.try_claim(key) {
                    Some(claim) => return claim,
                    None => released.await,
                }
            }
        };
        let busy = |_| ApiError::unavailable(format!("another request is still changing {key}"));
        tokio::time::timeout(CLAIM_WAIT, claim).await.map_err(busy)
    }
}

impl<K: Hash + Eq> Drop for Claim<'_, K> {
    fn drop(&mut self) {
        self.claims.held.lock().remove(&self.key);
        self.claims.released.notify_waiters();
    }
}
