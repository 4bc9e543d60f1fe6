//! Where each of a tenant's branches has its versions, at one moment.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;

use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::pageserver_api::BranchPoint;

use super::changes::ChangeTracker;
use super::extent::Extent;
use super::key::{self, KeyId};
use super::manifest::{Manifest, SealedBranch};
use super::recent::Generation;

#[derive(Clone, Default)]
pub struct Snapshot {
    pub manifest: Arc<Manifest>,
    /// Oldest first. Invariant: all but the last are frozen.
    pub generations: Vec<Arc<Generation>>,
    pub branches: HashMap<BranchId, Arc<BranchFiles>>,
}

pub struct BranchFiles {
    pub parent: Option<BranchPoint>,
    /// Only the versions after this LSN are read from the generations.
    pub sealed: Option<Lsn>,
    pub changes: Arc<ChangeTracker>,
    /// The extents by their segment. Those that are read up to the latest LSN come first.
    extents: BTreeMap<Option<KeyId>, Vec<Extent>>,
}

impl BranchFiles {
    pub fn new(
        parent: Option<BranchPoint>,
        sealed: Option<&SealedBranch>,
        changes: Arc<ChangeTracker>,
    ) -> BranchFiles {
        let mut extents = BTreeMap::<_, Vec<_>>::new();
        for extent in sealed.iter().flat_map(|it| &it.extents) {
            extents.entry(extent.segment).or_default().push(*extent);
        }
        extents.values_mut().for_each(|all| all.sort_by_key(|it| Reverse(it.until)));
        let sealed = sealed.map(|it| it.end).or(parent.map(|it| it.lsn));
        BranchFiles { parent, sealed, changes, extents }
    }

    /// The extents that a read of these keys at `lsn` looks in, by their newest version, descending.
    pub fn extents_at(&self, lsn: Lsn, keys: &RangeInclusive<KeyId>) -> Vec<&Extent> {
        let first = key::segment_of(*keys.start()).unwrap_or(*keys.start());
        let segments = self.extents.range(Some(first)..=Some(*keys.end())).map(|(_, all)| all);
        let mut found = Vec::<&Extent>::new();
        for all in self.extents.get(&None).into_iter().chain(segments) {
            let unexpired = all.iter().take_while(|it| it.is_current() || lsn < it.until);
            found.extend(unexpired.filter(|it| it.from <= lsn && it.overlaps(keys)));
        }
        found.sort_by_key(|it| Reverse(it.newest));
        found
    }
}

impl Snapshot {
    /// What a branch, or every branch, has written to the generations.
    pub fn recent_bytes(&self, branch: Option<BranchId>) -> u64 {
        self.generations.iter().map(|generation| generation.bytes(branch)).sum()
    }

    /// Lists the branch and then its ancestors, each with the LSN as of which it is read.
    pub fn lineage(
        &self,
        branch: BranchId,
        lsn: Lsn,
    ) -> impl Iterator<Item = (BranchId, &BranchFiles, Lsn)> {
        let find = |branch, lsn| Some((branch, &**self.branches.get(&branch)?, lsn));
        std::iter::successors(find(branch, lsn), move |(_, files, lsn)| {
            files.parent.and_then(|parent| find(parent.branch, parent.lsn.min(*lsn)))
        })
    }
}
