//! Rebuilding the pages of relations.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::{Bytes, BytesMut};
use flint_pg::{BlockNumber, BlockTag, Fork, FullXid, Lsn, PAGE_SIZE, RelFileLocator, page};

use crate::branch::Branch;
use crate::error::{ReadError, ReadResult};
use crate::fair_cache::FairCache;
use crate::heap_hints::HeapHints;
use crate::redo::{RedoError, RedoJob, RedoPool};
use crate::state::Relation;
use crate::store::{Chain, Key, StoreError, StoreView, Version, Wanted};

/// A page is stored whole once it costs this much to rebuild it from the store. A record that
/// is applied natively costs 1. A page that was filled row by row usually stays below this, or
/// the first scan after a load would write the table a second time.
const IMAGE_COST_MIN: usize = 96;
/// A read of several pages caches only those that cost this much. It can get the others again as
/// fast as a compute can take them, and they would push out the pages that are in use.
const SCAN_COST_MIN: usize = 16;
/// A scan has this many blocks ahead of it fetched from the object store, anew at every step.
const AHEAD_BLOCKS: BlockNumber = 16_384;
const AHEAD_STEP: BlockNumber = 512;
/// The cost of each run of versions, and of each record that goes to Postgres.
const STEP_COST: usize = 3;
const RELATIONS_MAX: usize = 16_384;
/// A read goes to the redo pool in one piece, unless its records come to more than this.
const REDO_BYTES_MAX: usize = 2 << 20;
/// A page with more records than this is rebuilt in several steps.
const CHAIN_BYTES_MAX: usize = 2 << 20;
const CACHE_ENTRY_BYTES: usize = PAGE_SIZE + 256;

pub fn zero_page() -> Bytes {
    static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];
    Bytes::from_static(&ZEROS)
}

/// A page as it is from `lsn` to `through`. That stays true, so nothing has to invalidate it. A
/// read beyond `through` still asks for later versions, and a drop or truncation is one.
#[derive(Clone)]
struct CachedPage {
    /// The LSN of the newest version in `page`.
    lsn: Lsn,
    /// The page has no later version up to this LSN.
    through: Lsn,
    /// The page, without hint bits or a checksum.
    page: Bytes,
    /// The cost of rebuilding the page from its newest whole version in the store.
    cost: usize,
}

/// What to do with the result of a redo job.
struct Pending {
    index: usize,
    lsn: Lsn,
    /// The cost so far, without the job's own records.
    cost: usize,
    may_store: bool,
}

pub struct Pages {
    redo: RedoPool,
    cache: FairCache<BlockTag, CachedPage>,
    /// The relations that were recently looked up, each as of an LSN.
    relations: FairCache<RelFileLocator, (Lsn, Relation)>,
    heap_hints: HeapHints,
    pub records_applied: AtomicU64,
    pub records_sent_to_postgres: AtomicU64,
}

/// Reads one branch's pages through one view of the store.
pub struct PageReader<'a> {
    pages: &'a Pages,
    pub branch: &'a Branch,
    pub view: StoreView<'a>,
}

impl Pages {
    pub fn new(redo: RedoPool, cache_bytes: usize) -> Pages {
        let (records_applied, records_sent_to_postgres) = Default::default();
        let cache = FairCache::new(cache_bytes, |_| CACHE_ENTRY_BYTES);
        let (relations, heap_hints) = (FairCache::new(RELATIONS_MAX, |_| 1), HeapHints::default());
        Pages { redo, cache, relations, heap_hints, records_applied, records_sent_to_postgres }
    }

    pub fn reader<'a>(&'a self, branch: &'a Branch, view: StoreView<'a>) -> PageReader<'a> {
        PageReader { pages: self, branch, view }
    }

    /// Opens a reader at an LSN that has been ingested, if that LSN is retained.
    pub fn reader_at<'a>(&'a self, branch: &'a Branch, lsn: Lsn) -> ReadResult<PageReader<'a>> {
        Ok(self.reader(branch, branch.view(lsn)?))
    }
}

impl PageReader<'_> {
    pub fn relation(&mut self, rel: RelFileLocator) -> ReadResult<Relation> {
        let branch = self.branch.attachment;
        if let Some((lsn, relation)) = self.pages.relations.get(branch, rel)
            && self.view.is_same_at(Key::Relation(rel), lsn)
        {
            return Ok(relation);
        }
        let relation = Relation::load(&mut self.view, rel)?;
        self.pages.relations.put(branch, rel, (self.view.lsn(), relation), |_| false);
        Ok(relation)
    }

    /// Returns blocks, which must ascend, one after the other and as a compute takes them. A heap's
    /// pages get hint bits for the transactions before `oldest_running`.
    pub fn read_to_send(
        &mut self,
        rel: RelFileLocator,
        fork: Fork,
        blocks: &[BlockNumber],
        oldest_running: Option<FullXid>,
    ) -> ReadResult<Bytes> {
        let relation = self.relation(rel)?;
        let pages = self.read_of((rel, relation), fork, blocks);
        if let [first, _, .., last] = *blocks
            && (first / AHEAD_STEP != last.saturating_add(1) / AHEAD_STEP
                || matches!(pages, Err(ReadError::Store(StoreError::Fetching(_)))))
        {
            let key = |block| Key::Page(BlockTag { rel, fork, block });
            self.view.read_ahead(key(first)..=key(last.saturating_add(AHEAD_BLOCKS)));
        }
        let oldest_running = oldest_running.filter(|_| fork == Fork::Main && relation.is_heap());
        let hints = &self.pages.heap_hints;
        let mut hinter =
            oldest_running.map(|it| hints.hinter(self.branch.attachment, &mut self.view, it));
        let mut out = BytesMut::with_capacity(blocks.len() * PAGE_SIZE);
        for (page, block) in pages?.into_iter().zip(blocks) {
            let start = out.len();
            out.extend_from_slice(&page);
            hinter.as_mut().map(|hinter| hinter.set(&mut out[start..])).transpose()?;
            page::set_checksum(&mut out[start..], *block);
        }
        Ok(out.freeze())
    }

    /// Returns the blocks as of the view, without checksums.
    pub fn read(
        &mut self,
        rel: RelFileLocator,
        fork: Fork,
        blocks: Range<BlockNumber>,
    ) -> ReadResult<Vec<Bytes>> {
        let relation = self.relation(rel)?;
        self.read_of((rel, relation), fork, &Vec::from_iter(blocks))
    }

    fn read_of(
        &mut self,
        (rel, relation): (RelFileLocator, Relation),
        fork: Fork,
        blocks: &[BlockNumber],
    ) -> ReadResult<Vec<Bytes>> {
        if !relation.exists() {
            return Err(ReadError::NoRelation { rel, lsn: self.view.lsn() });
        }
        let (at, mut pages, mut missing) =
            (self.view.lsn(), vec![zero_page(); blocks.len()], Vec::new());
        let existing = blocks.iter().take_while(|block| Some(**block) < relation.size(fork));
        let tags = existing.map(|&block| BlockTag { rel, fork, block });
        let cached = self.pages.cache.get_all(self.branch.attachment, tags.clone());
        for (index, (tag, cached)) in tags.zip(cached).enumerate() {
            match cached {
                Some(it)
                    if (it.lsn..=it.through).contains(&at)
                        || self.view.is_same_at(Key::Page(tag), it.through) =>
                {
                    pages[index] = it.page
                }
                _ => missing.push((index, tag, cached)),
            }
        }
        if missing.is_empty() {
            return Ok(pages);
        }

        let wanted = missing.iter().map(|(_, tag, cached)| -> Wanted {
            (Key::Page(*tag), cached.as_ref().map(|it| (it.lsn, &it.page)))
        });
        let chains = self.view.chains(&Vec::from_iter(wanted), CHAIN_BYTES_MAX / missing.len())?;
        let (cost_min, last) =
            (if blocks.len() > 1 { SCAN_COST_MIN } else { 0 }, missing[missing.len() - 1].0);
        let (mut jobs, mut pending, mut job_bytes) = (Vec::new(), Vec::new(), 0);
        for ((index, tag, cached), chain) in missing.into_iter().zip(chains) {
            let known = cached.as_ref().map(|it| (it.lsn, &it.page));
            let alone = || self.view.chain_within((Key::Page(tag), known), CHAIN_BYTES_MAX);
            let chain = chain.map_or_else(alone, Ok)?;
            let earlier = cached.filter(|_| chain.from_known).map_or(0, |it| it.cost);
            let chain = self.complete(tag, chain)?;
            let (lsn, cost) = (chain.newest, earlier + STEP_COST * chain.runs);
            if !chain.changes.is_empty() {
                pending.push(Pending { index, lsn, cost, may_store: chain.ends_run });
                let job = RedoJob { block: tag, base: chain.base, records: chain.changes };
                job_bytes += job.bytes();
                jobs.push(job);
            } else if let Some(page) = chain.base {
                pages[index] = if chain.from_known { page } else { self.finish(tag, page.into())? };
                if cost >= cost_min {
                    self.keep(
                        tag,
                        CachedPage { lsn, through: at, page: pages[index].clone(), cost },
                        false,
                    );
                }
            }
            if !jobs.is_empty() && (job_bytes > REDO_BYTES_MAX || index == last) {
                let what = || {
                    format!(
                        "blocks {} to {} of fork {fork} of relation {rel}",
                        blocks[0], tag.block
                    )
                };
                let rebuilt = self.apply(&jobs, at, what)?.into_iter().zip(pending.drain(..));
                for (job, ((page, cost), pending)) in jobs.drain(..).zip(rebuilt) {
                    let (page, cost) = (self.finish(job.block, page)?, pending.cost + cost);
                    if cost >= cost_min {
                        let cached =
                            CachedPage { lsn: pending.lsn, through: at, page: page.clone(), cost };
                        self.keep(job.block, cached, pending.may_store);
                    }
                    pages[pending.index] = page;
                }
                job_bytes = 0;
            }
        }
        Ok(pages)
    }

    /// Rebuilds a page for an extent, and returns it with the LSN of its newest version.
    pub fn rebuild(&mut self, tag: BlockTag, chain: Option<Chain>) -> ReadResult<(Lsn, Bytes)> {
        let read = || self.view.chain_within((Key::Page(tag), None), CHAIN_BYTES_MAX);
        let chain = chain.map_or_else(read, Ok)?;
        let chain = self.complete(tag, chain)?;
        Ok((chain.newest, self.apply_chain(tag, chain)?))
    }

    /// Applies the records of a chain that was too long to hold, until the rest of it fits.
    fn complete(&mut self, tag: BlockTag, mut chain: Chain) -> ReadResult<Chain> {
        while chain.is_partial {
            self.branch.check_open()?;
            let (lsn, page) = (chain.newest, self.apply_chain(tag, chain)?);
            chain =
                self.view.chain_within((Key::Page(tag), Some((lsn, &page))), CHAIN_BYTES_MAX)?;
            // The result is worth an image, whatever the last step costs.
            (chain.from_known, chain.runs) = (false, IMAGE_COST_MIN);
        }
        Ok(chain)
    }

    fn apply_chain(&self, tag: BlockTag, chain: Chain) -> ReadResult<Bytes> {
        let job = RedoJob { block: tag, base: chain.base, records: chain.changes };
        Ok(self.apply(&[job], chain.newest, || tag.to_string())?.remove(0).0.freeze())
    }

    /// Runs the jobs, and returns each page with the cost of its records.
    fn apply(
        &self,
        jobs: &[RedoJob],
        lsn: Lsn,
        what: impl FnOnce() -> String,
    ) -> ReadResult<Vec<(BytesMut, usize)>> {
        let native: Vec<_> = jobs.iter().map(RedoJob::apply_natively).collect();
        let declined = jobs.iter().zip(&native).filter(|(_, page)| page.is_none());
        let declined: Vec<_> = declined.map(|(job, _)| job.clone()).collect();
        let records = |jobs: &[RedoJob]| jobs.iter().map(|it| it.records.len() as u64).sum::<u64>();
        self.pages.records_applied.fetch_add(records(jobs), Relaxed);
        self.pages.records_sent_to_postgres.fetch_add(records(&declined), Relaxed);

        let rest = self.pages.redo.apply(self.branch.origin.tenant, &declined);
        let rest = rest.map_err(|error| match error {
            RedoError::Busy(_) | RedoError::Displaced => ReadError::Busy(error.to_string()),
            RedoError::Failed(reason) => ReadError::Rebuild { what: what(), lsn, reason },
        })?;
        let mut rest = rest.iter().map(|page| BytesMut::from(&page[..]));
        let pages = native.into_iter().zip(jobs).map(|(page, job)| match page {
            Some(page) => Some((page, job.records.len())),
            None => Some((rest.next()?, STEP_COST * job.records.len())),
        });
        Ok(pages.collect::<Option<_>>().expect("the pool answers every job"))
    }

    /// Clears the standby-safe flag, as the last step of every rebuild.
    fn finish(&mut self, tag: BlockTag, mut page: BytesMut) -> ReadResult<Bytes> {
        page::clear_standby_safe_flag(&mut page, tag.block, || {
            self.read(tag.rel, tag.fork, 0..1).map(|mut first| first.remove(0))
        })?;
        Ok(page.freeze())
    }

    fn keep(&self, tag: BlockTag, mut new: CachedPage, may_store: bool) {
        let is_due = may_store && new.cost >= IMAGE_COST_MIN;
        if is_due && self.view.offer_image(Key::Page(tag), new.lsn, new.page.clone()) {
            new.cost = 0;
        }
        let through = new.through;
        self.pages.cache.put(self.branch.attachment, tag, new, |old| old.through >= through);
    }
}

/// Turns a page into a version of its key. A page of zeros takes no room.
pub fn version_of(page: Bytes) -> Version {
    if page == zero_page() { Version::Absent } else { Version::Whole(page) }
}
