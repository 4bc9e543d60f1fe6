//! Working out a tenant's next manifest, and writing the extents for it.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use flint_pg::{BlockNumber, BlockTag, Fork, Lsn, RelFileLocator};
use flint_proto::BranchId;
use flint_proto::page::SlruKind;
use flint_proto::safekeeper_api::Tail;

use crate::branch::Branch;
use crate::error::{ReadError, ReadResult};
use crate::fairness::Tenant;
use crate::pages::{PageReader, Pages};
use crate::state::{Relation, relation_keys};
use crate::store::{
    Chain, Extent, Generation, Key, KeyId, Manifest, Meaning, Result, Rewrite, SealedBranch,
    Snapshot, StoreError, decode, encode, plan, unless_damaged,
};
use crate::stored_branch::StoredBranch;

/// One round begins no more merges once it has read this much, so that the next seal gets its turn.
const ROUND_BYTES_MAX: u64 = 128 << 20;

pub struct Draft {
    /// The store's manifest with the changes, and still with its old number.
    pub manifest: Manifest,
    pub written: Vec<Extent>,
    /// What the object store must have of the branches' WAL before this is published.
    pub wal_needed: HashMap<BranchId, Tail>,
    pub is_changed: bool,
    /// No further merge is due.
    pub is_complete: bool,
}

pub struct Drafting<'a> {
    tenant: &'a Tenant,
    branches: &'a [Arc<Branch>],
    pages: &'a Pages,
    is_interrupted: &'a dyn Fn() -> bool,
    snapshot: Arc<Snapshot>,
    draft: Draft,
}

pub fn make(
    tenant: &Tenant,
    branches: Vec<Arc<Branch>>,
    pages: &Pages,
    is_interrupted: &dyn Fn() -> bool,
    work: impl FnOnce(&mut Drafting<'_>) -> ReadResult<()>,
) -> ReadResult<Draft> {
    let (snapshot, branches) = (tenant.store.snapshot()?, &branches[..]);
    let (manifest, (written, wal_needed)) = ((*snapshot.manifest).clone(), Default::default());
    let draft = Draft { manifest, written, wal_needed, is_changed: false, is_complete: true };
    let mut drafting = Drafting { tenant, branches, pages, is_interrupted, snapshot, draft };
    let outcome = work(&mut drafting).and_then(|()| drafting.note_attachments());
    outcome.inspect_err(|_| drop(tenant.store.files.discard(drafting.draft.written.clone())))?;
    Ok(drafting.draft)
}

impl<'a> Drafting<'a> {
    fn rewrite(&self, branch: &'a Branch) -> ReadResult<Rewrite<'a, PageMeaning<'a>>> {
        let reader = self.pages.reader(branch, self.tenant.store.view(branch.id, Lsn::MAX)?);
        let (is_interrupted, relations) = (self.is_interrupted, Vec::new());
        let meaning = PageMeaning { reader, is_interrupted, relations, makes_images: true };
        Ok(Rewrite {
            files: &self.tenant.store.files,
            number: self.draft.manifest.number + 1,
            meaning,
        })
    }

    /// Moves the oldest generation's versions into extents.
    pub fn seal(&mut self, generation: &Generation) -> ReadResult<()> {
        for branch in self.branches {
            let sealed = self.snapshot.branches[&branch.id].sealed;
            let new = SealedBranch { end: branch.origin.start_lsn, ..SealedBranch::default() };
            let mut entry = self.draft.manifest.branches.remove(&branch.id).unwrap_or(new);
            if let Some(reach) = generation.reach(branch.id)?.filter(|it| Some(*it) > sealed) {
                entry.end =
                    entry.end.max(generation.newest(branch.id, Key::Progress)?.unwrap_or_default());
                let mut rewrite = self.rewrite(branch)?;
                let new = branch.contain("seal", || {
                    branch.wait_for_ancestors()?;
                    self.note_drops(generation, &mut rewrite.meaning, &mut entry)?;
                    ReadResult::Ok(rewrite.seal((generation, branch.id), sealed, entry.end)?)
                })?;
                entry.extents.extend(&new);
                self.draft.written.extend(new);
                self.draft
                    .wal_needed
                    .insert(branch.id, Tail { epoch: 0, end: reach, at_rest: false });
            }
            self.draft.manifest.branches.insert(branch.id, entry);
        }
        Ok(())
    }

    /// Finds the older extents with pages or unlogged chunks that the generation has dropped. One
    /// with nothing else ends at the drop, and is not read. The others add up what they have lost.
    fn note_drops(
        &self,
        generation: &Generation,
        meaning: &mut PageMeaning<'_>,
        entry: &mut SealedBranch,
    ) -> Result<()> {
        let (id, files) = (meaning.reader.branch.id, &self.tenant.store.files);
        let mut extents =
            HashMap::<_, _>::from_iter(entry.extents.iter_mut().map(|it| (it.id, it)));
        let mut note = |gone: RangeInclusive<KeyId>, lsn: Lsn| -> Result<()> {
            for found in self.snapshot.branches[&id].extents_at(entry.end, &gone) {
                let extent = extents.get_mut(&found.id).expect("the draft has every extent");
                if extent.owner != self.tenant.id || !extent.is_current() {
                    continue;
                }
                if gone.contains(&extent.first)
                    && gone.contains(&extent.last)
                    && extent.newest < lsn
                {
                    extent.until = lsn;
                    continue;
                }
                let index = unless_damaged(files.patiently(|| files.index(extent)))?;
                let index = index.unwrap_or_default();
                let blocks = &index[index.partition_point(|it| it.first < *gone.start())..];
                let blocks = blocks.iter().take_while(|it| gone.contains(&it.first));
                extent.dropped_bytes +=
                    blocks.map(|it| it.stored.end - it.stored.start).sum::<u64>();
            }
            Ok(())
        };
        let chunk = |end| {
            Key::Unlogged(BlockTag {
                rel: RelFileLocator::new(end, end, end),
                fork: Fork::Main,
                block: 0,
            })
        };
        let slrus_and_relations = Key::Slru(SlruKind::Xact, 0)..=*relation_keys(None, None).end();
        for keys in [slrus_and_relations, chunk(0)..=chunk(u32::MAX)] {
            for key in generation.keys(id, &(keys.start().id()..=keys.end().id()), usize::MAX)? {
                let key = Key::parse(&key)?;
                let chain = unless_damaged(meaning.reader.view.move_to(entry.end).chain(key))?;
                let Some(Chain { base, base_lsn, newest, .. }) = chain else { continue };
                match key {
                    Key::Relation(rel) => {
                        let relation = base.map(|it| decode(&it)).transpose()?.unwrap_or_default();
                        let mut gone =
                            Fork::ALL.into_iter().filter_map(|it| dropped_keys(rel, relation, it));
                        gone.try_for_each(|keys| note(keys, newest))?;
                    }
                    Key::Slru(..) if base.is_some() => {}
                    _ => base_lsn.map_or(Ok(()), |lsn| note(key.id()..=key.id(), lsn))?,
                }
            }
        }
        Ok(())
    }

    /// Removes the extents that no retained LSN needs, and merges and trims others. Without
    /// `may_write`, it only finds out whether any of that is due.
    pub fn merge(&mut self, may_write: bool) -> ReadResult<()> {
        let mut bytes = if may_write { 0 } else { ROUND_BYTES_MAX };
        for branch in self.branches {
            let Some(mut entry) = self.draft.manifest.branches.remove(&branch.id) else { continue };
            branch.contain("merge", || self.merge_branch(branch, &mut entry, &mut bytes))?;
            self.draft.manifest.branches.insert(branch.id, entry);
        }
        self.draft.is_changed = self.draft.manifest != *self.snapshot.manifest;
        Ok(())
    }

    fn merge_branch(
        &mut self,
        branch: &'a Branch,
        entry: &mut SealedBranch,
        bytes: &mut u64,
    ) -> ReadResult<()> {
        let (retention, mut rewrite, mut new) =
            (branch.retention(), self.rewrite(branch)?, Vec::new());
        let Draft { is_complete, written, .. } = &mut self.draft;
        let mut may_read = |inputs: &[Extent]| {
            *is_complete &= *bytes < ROUND_BYTES_MAX;
            *bytes += inputs.iter().map(|it| it.bytes).sum::<u64>();
            *is_complete
        };
        if retention.has_only_points() {
            // Only an extent that has an end is trimmed.
            let own = entry.extents.iter_mut().filter(|it| it.owner == self.tenant.id);
            own.for_each(|extent| extent.until = extent.until.min(entry.end + 1));
        }
        entry.extents.retain(|extent| plan::is_retained(extent, &retention));
        let is_sound = |it: &Extent| !self.tenant.store.files.damaged.lock().contains(&it.id);

        let is_at_rest = branch.facts().is_ok_and(|it| it.last_commit <= retention.from);
        let mut view = rewrite.meaning.reader.view.clone();
        for extent in &mut entry.extents {
            if let Some((points, cutoff)) = plan::trim(extent, &retention, is_at_rest)
                && is_sound(extent)
                && may_read(&[*extent])
            {
                let trimmed = rewrite.trim(&mut view, extent, (&points, cutoff))?;
                written.extend(&trimmed);
                new.extend(
                    trimmed.iter().map(|it| Extent { trimmed_for: (cutoff, points.len()), ..*it }),
                );
                extent.until = extent.from;
            }
        }
        let own = entry.extents.iter().filter(|it| it.owner == self.tenant.id && is_sound(it));
        for inputs in plan::merges(own).into_iter().filter(|inputs| may_read(inputs)) {
            let merged = rewrite.merge(&inputs, entry.end)?;
            written.extend(&merged);
            new.extend(merged);
            let replaced =
                entry.extents.iter_mut().filter(|it| inputs.iter().any(|input| input.id == it.id));
            replaced.for_each(|extent| extent.until = entry.end);
        }
        // What is new may have to be merged in its turn, and what it replaces to be trimmed.
        *is_complete &= new.is_empty();
        entry.extents.extend(new);
        entry.extents.retain(|extent| plan::is_retained(extent, &retention));
        Ok(())
    }

    /// This comes last, so that the manifest claims no LSN that the work has given up.
    fn note_attachments(&mut self) -> ReadResult<()> {
        for branch in self.branches {
            let Some(entry) = self.draft.manifest.branches.get_mut(&branch.id) else { continue };
            let stored = branch.stored();
            let old = Some(&entry.attachment).filter(|it| !it.is_empty());
            let old = old.map(|it| decode::<StoredBranch>(it)).transpose()?;
            // A later epoch than the offloaded WAL's would fence the primary after a restore.
            let needed = self.draft.wal_needed.get(&branch.id).map(|tail| tail.end);
            if needed.is_some() || stored.epoch > old.map_or(0, |it| it.epoch) {
                let tail =
                    Tail { epoch: stored.epoch, end: needed.unwrap_or_default(), at_rest: false };
                self.draft.wal_needed.insert(branch.id, tail);
            }
            entry.attachment = encode(&stored);
        }
        Ok(())
    }
}

/// The pages beyond a fork's end, if it has ever had any there.
fn dropped_keys(
    rel: RelFileLocator,
    relation: Relation,
    fork: Fork,
) -> Option<RangeInclusive<KeyId>> {
    let (size, id) =
        (relation.size(fork).unwrap_or(0), |block| Key::Page(BlockTag { rel, fork, block }).id());
    (size < relation.high_water(fork)).then(|| id(size)..=id(BlockNumber::MAX))
}

struct PageMeaning<'a> {
    reader: PageReader<'a>,
    is_interrupted: &'a dyn Fn() -> bool,
    /// The last relation that was looked at, as of each LSN that it was looked at.
    relations: Vec<(RelFileLocator, Lsn, Relation)>,
    makes_images: bool,
}

impl Meaning for PageMeaning<'_> {
    /// A block beyond its fork's end is never read, and gets a base when the fork grows.
    fn needed_from(&mut self, key: Key, lsn: Lsn) -> Result<Lsn> {
        if (self.is_interrupted)() {
            return Err(StoreError::unavailable("a shutdown or a deletion has interrupted it"));
        }
        let BlockTag { rel, fork, block } = match key {
            Key::Page(tag) => tag,
            // What hides these may never be merged with them, since it takes next to no room.
            Key::Slru(..) | Key::Unlogged(_) => {
                return Ok(self.reader.view.move_to(lsn).chain(key)?.base_lsn.unwrap_or_default());
            }
            _ => return Ok(Lsn::ZERO),
        };
        self.relations.retain(|(known, ..)| *known == rel);
        let relation = match self.relations.iter().find(|(_, at, _)| *at == lsn) {
            Some((.., relation)) => *relation,
            None => {
                let relation = Relation::load(self.reader.view.move_to(lsn), rel)?;
                self.relations.push((rel, lsn, relation));
                relation
            }
        };
        Ok(if Some(block) < relation.size(fork) { Lsn::ZERO } else { Lsn::MAX })
    }

    fn image(&mut self, key: Key, lsn: Lsn, chain: Option<Chain>) -> Result<Option<(Lsn, Bytes)>> {
        let (Key::Page(tag), true) = (key, self.makes_images) else { return Ok(None) };
        self.reader.view.move_to(lsn);
        match self.reader.rebuild(tag, chain) {
            Ok(image) => Ok(Some(image)),
            Err(ReadError::Store(error)) => Err(error),
            // The pages keep their records, and a read of one reports what is wrong with it.
            Err(error) => {
                tracing::info!(branch = %self.reader.branch.id, "some pages get no image: {error}");
                self.makes_images = false;
                Ok(None)
            }
        }
    }
}
