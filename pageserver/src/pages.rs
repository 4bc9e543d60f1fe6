//! Rebuilding the pages of relations.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::{Bytes, BytesMut};
use flint_pg::{BlockNumber, BlockTag, Fork, Lsn, PAGE_SIZE, RelFileLocator, page};

use crate::branch::Branch;
use crate::error::{ReadError, ReadResult};
use crate::fairness::FairCache;
use crate::redo::{RedoError, RedoJob, RedoPool};
use crate::state::Relation;
use crate::store::{Chain, Key, Store, StoreView, Version};

/// A page is stored whole once it costs this much to rebuild it from the store. A record that
/// is applied natively costs 1. A page that was filled row by row usually stays below this, or
/// the first scan after a load would write the table a second time.
const IMAGE_COST_MIN: usize = 96;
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
    /// The page, ready to send.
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
    store: Arc<Store>,
    redo: RedoPool,
    cache: FairCache<BlockTag, CachedPage>,
    /// The relations that were recently looked up, each as of an LSN.
    relations: FairCache<RelFileLocator, (Lsn, Relation)>,
    pub records_applied: AtomicU64,
    pub records_sent_to_postgres: AtomicU64,
}

/// Reads one branch's pages through one view of the store.
pub struct PageReader<'a> {
    pages: &'a Pages,
    branch: &'a Branch,
    pub view: StoreView<'a>,
}

impl Pages {
    pub fn new(store: Arc<Store>, redo: RedoPool, cache_bytes: usize) -> Pages {
        let (records_applied, records_sent_to_postgres) = Default::default();
        let cache = FairCache::new(cache_bytes / CACHE_ENTRY_BYTES);
        let relations = FairCache::new(RELATIONS_MAX);
        Pages { store, redo, cache, relations, records_applied, records_sent_to_postgres }
    }

    pub fn reader<'a>(&'a self, branch: &'a Branch, view: StoreView<'a>) -> PageReader<'a> {
        PageReader { pages: self, branch, view }
    }

    /// Opens a reader at an LSN that has been ingested, if that LSN is retained.
    pub fn reader_at<'a>(&'a self, branch: &'a Branch, lsn: Lsn) -> ReadResult<PageReader<'a>> {
        Ok(self.reader(branch, branch.view(&self.store, lsn)?))
    }
}

impl PageReader<'_> {
    pub fn relation(&mut self, rel: RelFileLocator) -> ReadResult<Relation> {
        let branch = self.branch.attachment;
        if let Some((lsn, relation)) = self.pages.relations.get(branch, rel)
            && self.branch.changes.is_same(Key::Relation(rel), lsn, self.view.lsn())
        {
            return Ok(relation);
        }
        let relation = Relation::load(&mut self.view, rel)?;
        self.pages.relations.put(branch, rel, (self.view.lsn(), relation), |_| false);
        Ok(relation)
    }

    /// Returns the blocks as of the view, ready to send.
    pub fn read(
        &mut self,
        rel: RelFileLocator,
        fork: Fork,
        blocks: Range<BlockNumber>,
    ) -> ReadResult<Vec<Bytes>> {
        let relation = self.relation(rel)?;
        self.read_of((rel, relation), fork, blocks)
    }

    /// Works like [`read`](Self::read), for a caller that has loaded the relation from the view.
    pub fn read_of(
        &mut self,
        (rel, relation): (RelFileLocator, Relation),
        fork: Fork,
        blocks: Range<BlockNumber>,
    ) -> ReadResult<Vec<Bytes>> {
        if !relation.exists() {
            return Err(ReadError::NoRelation { rel, lsn: self.view.lsn() });
        }
        let mut pages = vec![zero_page(); blocks.len()];
        let (mut jobs, mut pending, mut job_bytes) = (Vec::new(), Vec::new(), 0);
        let end = blocks.end.min(relation.size(fork).unwrap_or(0));
        let at = self.view.lsn();
        for (index, block) in (blocks.start..end).enumerate() {
            let tag = BlockTag { rel, fork, block };
            let cached = self.pages.cache.get(self.branch.attachment, tag);
            let is_current = |it: &CachedPage| {
                (it.lsn..=it.through).contains(&at)
                    || self.branch.changes.is_same(Key::Page(tag), it.through, at)
            };
            match cached {
                Some(cached) if is_current(&cached) => pages[index] = cached.page,
                _ => {
                    let known = cached.as_ref().map(|it| (it.lsn, &it.page));
                    let chain = self.chain(tag, known)?;
                    let earlier = cached.filter(|_| chain.from_known).map_or(0, |it| it.cost);
                    let (lsn, cost) = (chain.newest, earlier + STEP_COST * chain.runs);
                    if !chain.changes.is_empty() {
                        pending.push(Pending { index, lsn, cost, may_store: !chain.inside_run });
                        let job = RedoJob { block: tag, base: chain.base, records: chain.changes };
                        job_bytes += job.bytes();
                        jobs.push(job);
                    } else if let Some(mut page) = chain.base {
                        if !chain.from_known {
                            page = self.finish(tag, page.into())?;
                        }
                        pages[index] = page.clone();
                        self.keep(tag, CachedPage { lsn, through: at, page, cost }, false);
                    }
                }
            }
            if !jobs.is_empty() && (job_bytes > REDO_BYTES_MAX || block + 1 == end) {
                let what = || format!("blocks {blocks:?} of fork {fork} of relation {rel}");
                let rebuilt = self.apply(&jobs, at, what)?.into_iter().zip(pending.drain(..));
                for (job, ((page, cost), pending)) in jobs.drain(..).zip(rebuilt) {
                    let page = self.finish(job.block, page)?;
                    pages[pending.index] = page.clone();
                    let (lsn, cost) = (pending.lsn, pending.cost + cost);
                    let cached = CachedPage { lsn, through: at, page, cost };
                    self.keep(job.block, cached, pending.may_store);
                }
                job_bytes = 0;
            }
        }
        Ok(pages)
    }

    /// Stores each page as of its LSN, which is the end of one of the branch's own runs.
    pub fn store_images(&mut self, pages: &[(BlockTag, Lsn)]) -> ReadResult<()> {
        let id = self.branch.id;
        let store = |tag, lsn, page| self.pages.store.write_image(id, Key::Page(tag), lsn, page);
        let (mut jobs, mut lsns, mut job_bytes) = (Vec::new(), Vec::new(), 0);
        for (index, &(tag, lsn)) in pages.iter().enumerate() {
            self.view.move_to(lsn);
            let chain = self.chain(tag, None)?;
            assert!(chain.newest == lsn && !chain.inside_run, "a run of {tag} ends at {lsn}");
            if chain.changes.is_empty() {
                store(tag, lsn, chain.base.unwrap_or_else(zero_page))?;
            } else {
                let job = RedoJob { block: tag, base: chain.base, records: chain.changes };
                job_bytes += job.bytes();
                jobs.push(job);
                lsns.push(lsn);
            }
            if !jobs.is_empty() && (job_bytes > REDO_BYTES_MAX || index + 1 == pages.len()) {
                let rebuilt = self.apply(&jobs, lsn, || format!("the pages up to {tag}"))?;
                for ((job, lsn), (page, _)) in jobs.drain(..).zip(lsns.drain(..)).zip(rebuilt) {
                    store(job.block, lsn, page.freeze())?;
                }
                job_bytes = 0;
            }
        }
        Ok(())
    }

    /// Returns a page's chain. Of one that is too long to hold, the older records are applied first.
    fn chain(&mut self, tag: BlockTag, known: Option<(Lsn, &Bytes)>) -> ReadResult<Chain> {
        let mut chain = self.view.chain_within(Key::Page(tag), known, CHAIN_BYTES_MAX)?;
        while chain.is_partial {
            self.branch.check_open()?;
            let job = RedoJob { block: tag, base: chain.base, records: chain.changes };
            let (page, _) = self.apply(&[job], chain.newest, || tag.to_string())?.remove(0);
            let known = Some((chain.newest, &page.freeze()));
            chain = self.view.chain_within(Key::Page(tag), known, CHAIN_BYTES_MAX)?;
            // The result is worth an image, whatever the last step costs.
            (chain.from_known, chain.runs) = (false, IMAGE_COST_MIN);
        }
        Ok(chain)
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

    /// Clears the standby-safe flag and sets the checksum, as the last step of every rebuild.
    fn finish(&mut self, tag: BlockTag, mut page: BytesMut) -> ReadResult<Bytes> {
        page::clear_standby_safe_flag(&mut page, tag.block, || {
            self.read(tag.rel, tag.fork, 0..1).map(|mut first| first.remove(0))
        })?;
        page::set_checksum(&mut page, tag.block);
        Ok(page.freeze())
    }

    fn keep(&self, tag: BlockTag, mut new: CachedPage, may_store: bool) {
        let (store, id) = (&self.pages.store, self.branch.id);
        let is_due = may_store && new.cost >= IMAGE_COST_MIN;
        if is_due && store.offer_image(id, Key::Page(tag), new.lsn, new.page.clone()) {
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
