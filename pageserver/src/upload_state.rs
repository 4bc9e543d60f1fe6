//! What the server remembers of one tenant's uploads.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use flint_pg::Lsn;
use flint_proto::{BranchId, TenantId};

use crate::store::{Extent, Manifest};

const READ_MEMORY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct UploadState {
    pub next_look: Option<Instant>,
    pub used_at: Option<Instant>,
    /// When a manifest of another server's was last taken over.
    pub followed_at: Option<Instant>,
    /// How many rounds in a row have failed.
    pub failures: u32,
    /// The extents of a manifest that may or may not have been published.
    pub unsure: Vec<Extent>,
    /// The tenant's count of pages read, and when it was last seen to have risen.
    reads: (u64, Option<Instant>),
    /// Oldest first.
    pub leftovers: VecDeque<Leftover>,
}

/// What is left to do once nothing reads an old manifest, or any before it.
pub struct Leftover {
    manifest: Weak<Manifest>,
    since: Instant,
    pub extents: Vec<Extent>,
    /// With those extents deleted, these branches have no needless history before these LSNs.
    pub collected: Vec<(BranchId, Lsn)>,
}

impl UploadState {
    pub fn note_manifest(&mut self, tenant: TenantId, old: &Arc<Manifest>, new: &Manifest) {
        let named = HashSet::<_>::from_iter(new.extents().map(|extent| extent.id));
        let decided = self.unsure.extract_if(.., |extent| extent.number <= new.number);
        let mut extents = Vec::from_iter(old.extents().copied().chain(decided));
        extents.retain(|extent| extent.owner == tenant && !named.contains(&extent.id));
        let (manifest, since) = (Arc::downgrade(old), Instant::now());
        self.leftovers.push_back(Leftover { manifest, since, extents, collected: Vec::new() });
    }

    /// Whether computes have lately read the tenant from this server.
    pub fn is_read(&mut self, pages_read: u64) -> bool {
        if pages_read != self.reads.0 {
            self.reads = (pages_read, Some(Instant::now()));
        }
        self.reads.1.is_some_and(|at| at.elapsed() < READ_MEMORY)
    }

    pub fn note_collected(&mut self, collected: Vec<(BranchId, Lsn)>) {
        let (manifest, since) = (Weak::new(), Instant::now());
        self.leftovers.push_back(Leftover { manifest, since, extents: Vec::new(), collected });
    }

    /// Other servers get the time `grace` to learn that extents have been replaced.
    pub fn next_leftover(&mut self, grace: Duration) -> Option<Leftover> {
        let first = self.leftovers.front()?;
        let is_due = first.extents.is_empty() || first.since.elapsed() >= grace;
        (is_due && first.manifest.strong_count() == 0).then(|| self.leftovers.pop_front())?
    }
}
