//! How much WAL each branch has written, and how much of it is still stored.
//!
//! Both follow from a branch's position, but for the segments that have expired. The leader counts
//! those once in each term, and the member that expires more tells it the new count.

use std::collections::{BTreeMap, HashMap};

use flint_proto::BranchId;
use flint_proto::safekeeper_api::WalUsage;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use crate::branch::{WalOrigin, WalPosition};
use crate::reader::WalSources;

const LISTINGS_AT_ONCE: usize = 16;

#[derive(Default)]
pub struct Usage {
    /// A Raft term, and the bytes of each branch that have expired. A count only rises in a term.
    expired: Mutex<(u64, HashMap<BranchId, u64>)>,
}

fn usage_of(origin: &WalOrigin, now: WalPosition, expired_bytes: u64) -> WalUsage {
    // A restored branch knows only the segment in which it began.
    let began = if origin.epoch == 0 { origin.start } else { origin.first };
    let stored_bytes = (now.accepted - origin.first).saturating_sub(expired_bytes);
    WalUsage { stored_bytes, written_bytes: now.end - began }
}

impl Usage {
    pub fn note_expired(&self, term: u64, branch: BranchId, bytes: u64) {
        let mut expired = self.expired.lock();
        if expired.0 < term {
            *expired = (term, HashMap::new());
        }
        if expired.0 == term {
            let known = expired.1.entry(branch).or_default();
            *known = bytes.max(*known);
        }
    }

    fn expired(&self, term: u64, branch: BranchId) -> Option<u64> {
        let expired = self.expired.lock();
        expired.1.get(&branch).copied().filter(|_| expired.0 == term)
    }

    /// The object store is asked only about a branch that is new in this term. If the call is
    /// cancelled, the next one goes on with the branches that remain.
    pub async fn of_all(
        &self,
        term: u64,
        sources: &WalSources,
    ) -> anyhow::Result<BTreeMap<BranchId, WalUsage>> {
        self.expired.lock().1.retain(|id, _| sources.handles.get(*id).is_some());
        let each = sources.handles.all().into_iter().map(|(id, handle)| async move {
            let (origin, now) = (handle.origin, *handle.position.borrow());
            if self.expired(term, id).is_none() {
                let bytes = match now.end.segment_start() > origin.first {
                    true => sources.archive(id).expire(origin.first, &Default::default()).await?,
                    false => 0,
                };
                self.note_expired(term, id, bytes);
            }
            anyhow::Ok((id, usage_of(&origin, now, self.expired(term, id).unwrap_or_default())))
        });
        stream::iter(Vec::from_iter(each)).buffer_unordered(LISTINGS_AT_ONCE).try_collect().await
    }
}
