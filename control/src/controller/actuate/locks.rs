//! Locks on names and ids, which take no room while they are free.

use std::collections::BTreeMap;
use std::time::Duration;

use flint_proto::agent_api::{ComputeKey, Name};
use flint_proto::{BranchId, TenantId};
use flint_service::{ApiError, ApiResult};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task;

const WAIT_MAX: Duration = Duration::from_secs(300);

/// A task may wait for a lock only while it holds none of a later kind. [`Locks::lock`] checks that.
/// The order among locks of one kind is not checked.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Lock {
    #[error("the nodes")]
    Nodes,
    #[error("the drain of {0}")]
    Drain(Name),
    #[error("the members of group {0}")]
    Group(Name),
    #[error("{0}")]
    Tenant(Name),
    /// Held while a tenant changes its page servers, or one of its branches its safekeepers.
    #[error("the placement of tenant {0}")]
    Move(TenantId),
    /// Held while a branch gains or loses replicas, and while it is suspended or woken.
    #[error("the replicas of branch {0}")]
    Replicas(BranchId),
    /// Held while a branch's replicas and readers get its settings or new programs, one after the other.
    #[error("the endpoints of branch {0}")]
    Rollout(BranchId),
    /// Held from reading an endpoint's row until its agent and the row agree again.
    #[error("{0}")]
    Endpoint(ComputeKey),
    /// Held while a branch is cut over from the stock primary that it follows.
    #[error("the source of branch {0}")]
    Source(BranchId),
    /// Held from checking that a branch has no primary until the new one is recorded.
    #[error("the primary of branch {0}")]
    Primary(BranchId),
    /// Held while a tenant or one of its branches is put into storage, or purged from it.
    #[error("the storage of tenant {0}")]
    Storage(TenantId),
    /// Held from recording an import's slot on its source until the branch has its row.
    #[error("the slot of branch {0}")]
    Slot(BranchId),
    /// Held from checking that a branch exists until the page server at an address has attached it.
    #[error("branch {0} on {1}")]
    Attach(BranchId, String),
    /// Held while a new endpoint that is not recorded yet has the port.
    #[error("port {0}")]
    Port(u16),
    /// Held from ordering a primary to set a password, or to make a role or a database, until that is recorded.
    #[error("a password of branch {0}")]
    Password(BranchId),
    /// Held from reading which URLs are revoked until the safekeepers have been told.
    #[error("the list of revoked URLs")]
    Revocations,
}

#[derive(Default)]
pub struct Locks {
    held: Mutex<BTreeMap<Lock, Option<task::Id>>>,
    released: Notify,
}

#[must_use]
pub struct Guard<'a>(&'a Locks, Lock);

impl Locks {
    pub fn try_lock(&self, lock: Lock) -> Option<Guard<'_>> {
        let mut held = self.held.lock();
        (!held.contains_key(&lock)).then(|| {
            held.insert(lock.clone(), task::try_id());
            Guard(self, lock)
        })
    }

    pub async fn lock(&self, lock: Lock) -> ApiResult<Guard<'_>> {
        let is_later = |(other, holder): &(&Lock, &Option<task::Id>)| {
            **holder == task::try_id()
                && std::mem::discriminant(*other) != std::mem::discriminant(&lock)
        };
        if let Some((later, _)) = self.held.lock().range(&lock..).find(is_later) {
            return Err(ApiError::internal(format!("{lock:?} must be locked before {later:?}")));
        }
        let wait = async {
            loop {
                // This is made before the attempt, so that no release in between is missed.
                let released = self.released.notified();
                match self.try_lock(lock.clone()) {
                    Some(guard) => return guard,
                    None => released.await,
                }
            }
        };
        let busy = |_| ApiError::unavailable(format!("another request is still changing {lock}"));
        tokio::time::timeout(WAIT_MAX, wait).await.map_err(busy)
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        self.0.held.lock().remove(&self.1);
        self.0.released.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_wait_that_could_deadlock_is_refused_even_if_the_lock_is_free() {
        let locks = std::sync::Arc::new(Locks::default());
        let _later =
            [locks.lock(Lock::Port(2)).await.unwrap(), locks.lock(Lock::Port(1)).await.unwrap()];
        let error = locks.lock(Lock::Nodes).await.err().unwrap();
        assert_eq!(error.message, "Nodes must be locked before Port(1)");
        let shared = locks.clone();
        assert!(tokio::spawn(async move { shared.lock(Lock::Nodes).await.is_ok() }).await.unwrap());
    }
}
