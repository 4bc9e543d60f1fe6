//! Rebuilding the pages of relations.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::{Bytes, BytesMut};
use flint_pg::index::{self, Kind};
use flint_pg::{BlockNumber, BlockTag, Fork, FullXid, Lsn, PAGE_SIZE, RelFileLocator, page};
use flint_proto::TenantId;

use crate::branch::Branch;
use crate::error::{ReadError, ReadResult};
use crate::fair_cache::FairCache;
use crate::heap_hints::HeapHints;
use crate::redo::{RedoError, RedoJob, RedoPool};
use crate::state::{Relation, zero_page};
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

/// A page of a read that is not yet finished.
struct Pending {
    index: usize,
    tag: BlockTag,
    lsn: Lsn,
    cost: usize,
    may_store: bool,
}

/// Who gets the pages of a read, which decides what hints they carry.
#[derive(Clone, Copy)]
pub enum Recipient {
    /// A heap's pages get hint bits for the transactions before `oldest_running`. An index page gets
    /// the standby-safe flag if it has no version after `oldest_snapshot`.
    Compute { oldest_running: Option<FullXid>, oldest_snapshot: Option<Lsn> },
    /// Index pages lose their marks. The WAL that stock goes on to replay may be from a primary that
    /// never had one of them, and may put a live row into that posting list.
    Stock,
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

    /// Frees what is cached of a tenant.
    pub fn forget(&self, tenant: TenantId) {
        self.cache.forget(tenant);
        self.relations.forget(tenant);
        self.heap_hints.forget(tenant);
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

    /// Returns blocks, which must ascend, one after the other and with their hints and checksums.
    pub fn read_to_send(
        &mut self,
        rel: RelFileLocator,
        fork: Fork,
        blocks: &[BlockNumber],
        to: Recipient,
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
        let (mut pages, versions) = pages?;
        if fork == Fork::Main {
            self.vouch_for_marks(rel, &mut pages, &versions, to)?;
        }
        let oldest_running = match to {
            Recipient::Compute { oldest_running, .. } => oldest_running,
            Recipient::Stock => None,
        };
        let oldest_running = oldest_running.filter(|_| fork == Fork::Main && relation.is_heap());
        let hints = &self.pages.heap_hints;
        let mut hinter =
            oldest_running.map(|it| hints.hinter(self.branch.attachment, &mut self.view, it));
        for (page, block) in pages.chunks_mut(PAGE_SIZE).zip(blocks) {
            hinter.as_mut().map(|hinter| hinter.set(page)).transpose()?;
            page::set_checksum(page, *block);
        }
        Ok(pages.freeze())
    }

    /// An entry was marked before the record that brought the mark here, whether that is an image or
    /// a hint, and its row's deletion had committed by then. So a page's marks are true for every
    /// snapshot from its newest version on.
    fn vouch_for_marks(
        &mut self,
        rel: RelFileLocator,
        pages: &mut [u8],
        versions: &[Lsn],
        to: Recipient,
    ) -> ReadResult<()> {
        let mut known = None;
        for (page, version) in pages.chunks_mut(PAGE_SIZE).zip(versions) {
            if let Recipient::Compute { oldest_snapshot, .. } = to
                && oldest_snapshot < Some(*version)
            {
                continue;
            }
            if let Some(kind) = Kind::of(page).filter(|kind| kind.has_marks(page))
                && (known == Some(kind) || self.is_of_kind(rel, Fork::Main, kind)?)
            {
                known = Some(kind);
                match to {
                    Recipient::Compute { .. } => kind.set_standby_safe(page, true),
                    Recipient::Stock => kind.remove_marks(page),
                }
            }
        }
        Ok(())
    }

    fn is_of_kind(&mut self, rel: RelFileLocator, fork: Fork, kind: Kind) -> ReadResult<bool> {
        Ok(kind != Kind::LikeBtree || index::is_btree_metapage(&self.read(rel, fork, 0..1)?[0]))
    }

    /// Returns the blocks as of the view, without checksums.
    pub fn read(
        &mut self,
        rel: RelFileLocator,
        fork: Fork,
        blocks: Range<BlockNumber>,
    ) -> ReadResult<Vec<Bytes>> {
        let relation = self.relation(rel)?;
        let pages = self.read_of((rel, relation), fork, &Vec::from_iter(blocks))?.0.freeze();
        Ok(pages.chunks(PAGE_SIZE).map(|page| pages.slice_ref(page)).collect())
    }

    /// Each page is rebuilt in its place in the result, since copies are most of a scan's work.
    /// It also gives the LSN of each existing page's newest version.
    fn read_of(
        &mut self,
        (rel, relation): (RelFileLocator, Relation),
        fork: Fork,
        blocks: &[BlockNumber],
    ) -> ReadResult<(BytesMut, Vec<Lsn>)> {
        let at = self.view.lsn();
        if !relation.exists() {
            return Err(ReadError::NoRelation { rel, lsn: at });
        }
        let existing = blocks.iter().take_while(|block| Some(**block) < relation.size(fork));
        let tags = existing.map(|&block| BlockTag { rel, fork, block });
        let cached = self.pages.cache.get_all(self.branch.attachment, tags.clone());
        let look = |(tag, cached): (_, Option<CachedPage>)| {
            let is_current = cached.as_ref().is_some_and(|it| {
                (it.lsn..=it.through).contains(&at)
                    || self.view.is_same_at(Key::Page(tag), it.through)
            });
            (tag, cached, is_current)
        };
        let found = Vec::from_iter(tags.zip(cached).map(look));
        let missing = found.iter().filter(|(.., is_current)| !is_current);
        let wanted = Vec::from_iter(missing.map(|(tag, cached, _)| wanted(*tag, cached)));
        let mut chains = match wanted.len() {
            0 => Vec::new().into_iter(),
            count => self.view.chains(&wanted, CHAIN_BYTES_MAX / count)?.into_iter(),
        };

        let mut out = BytesMut::with_capacity(blocks.len() * PAGE_SIZE);
        let mut versions = Vec::with_capacity(found.len());
        let (mut jobs, mut pending, mut job_bytes) = (Vec::new(), Vec::new(), 0);
        let cost_min = if blocks.len() > 1 { SCAN_COST_MIN } else { 0 };
        for (index, (tag, cached, is_current)) in found.iter().enumerate() {
            if let Some(cached) = cached.as_ref().filter(|_| *is_current) {
                out.extend_from_slice(&cached.page);
                versions.push(cached.lsn);
            } else {
                let alone = || self.view.chain_within(self::wanted(*tag, cached), CHAIN_BYTES_MAX);
                let chain = chains.next().flatten().map_or_else(alone, Ok)?;
                let chain = self.complete(*tag, chain)?;
                versions.push(chain.newest);
                let earlier = cached.as_ref().filter(|_| chain.from_known).map_or(0, |it| it.cost);
                let cost = earlier + STEP_COST * chain.runs + chain.changes.len();
                let page = Pending {
                    index,
                    tag: *tag,
                    lsn: chain.newest,
                    cost,
                    may_store: chain.ends_run,
                };
                let job = RedoJob { block: *tag, base: chain.base, records: chain.changes };
                if self.apply_natively(&job, &mut out) {
                    self.finish(page, &mut out, cost_min)?;
                } else {
                    pending
                        .push(Pending { cost: cost + (STEP_COST - 1) * job.records.len(), ..page });
                    job_bytes += job.bytes();
                    jobs.push(job);
                }
            }
            if !jobs.is_empty() && (job_bytes > REDO_BYTES_MAX || index + 1 == found.len()) {
                let what = || {
                    format!(
                        "blocks {} to {} of fork {fork} of relation {rel}",
                        blocks[0], tag.block
                    )
                };
                for (rebuilt, page) in
                    self.apply_in_pool(&jobs, at, what)?.iter().zip(pending.drain(..))
                {
                    out[page.index * PAGE_SIZE..][..PAGE_SIZE].copy_from_slice(rebuilt);
                    self.finish(page, &mut out, cost_min)?;
                }
                (jobs, job_bytes) = (Vec::new(), 0);
            }
        }
        out.resize(blocks.len() * PAGE_SIZE, 0);
        Ok((out, versions))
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
        let mut page = BytesMut::with_capacity(PAGE_SIZE);
        match self.apply_natively(&job, &mut page) {
            true => Ok(page.freeze()),
            false => Ok(self.apply_in_pool(&[job], chain.newest, || tag.to_string())?.remove(0)),
        }
    }

    fn apply_natively(&self, job: &RedoJob, out: &mut BytesMut) -> bool {
        self.pages.records_applied.fetch_add(job.records.len() as u64, Relaxed);
        job.apply_natively(out)
    }

    fn apply_in_pool(
        &self,
        jobs: &[RedoJob],
        lsn: Lsn,
        what: impl FnOnce() -> String,
    ) -> ReadResult<Vec<Bytes>> {
        let records = jobs.iter().map(|it| it.records.len() as u64).sum();
        self.pages.records_sent_to_postgres.fetch_add(records, Relaxed);
        self.pages.redo.apply(self.branch.origin.tenant, jobs).map_err(|error| match error {
            RedoError::Busy(_) | RedoError::Displaced => ReadError::Busy(error.to_string()),
            RedoError::Failed(reason) => ReadError::Rebuild { what: what(), lsn, reason },
        })
    }

    /// Clears the standby-safe flag, as the last step of every rebuild. It then caches the page if
    /// that has cost at least `cost_min`, and stores an image if it has cost much.
    fn finish(&mut self, pending: Pending, out: &mut [u8], cost_min: usize) -> ReadResult<()> {
        let Pending { index, tag, lsn, mut cost, may_store } = pending;
        let page = &mut out[index * PAGE_SIZE..][..PAGE_SIZE];
        if let Some(kind) = Kind::of(page).filter(|kind| kind.is_standby_safe(page))
            && (kind != Kind::LikeBtree || tag.block != 0)
            && self.is_of_kind(tag.rel, tag.fork, kind)?
        {
            kind.set_standby_safe(page, false);
        }
        if cost >= cost_min && !page::is_new(page) {
            let (page, through) = (Bytes::copy_from_slice(page), self.view.lsn());
            if may_store
                && cost >= IMAGE_COST_MIN
                && self.view.offer_image(Key::Page(tag), lsn, page.clone())
            {
                cost = 0;
            }
            let new = CachedPage { lsn, through, page, cost };
            self.pages.cache.put(self.branch.attachment, tag, new, |old| old.through >= through);
        }
        Ok(())
    }
}

fn wanted(tag: BlockTag, cached: &Option<CachedPage>) -> Wanted<'_> {
    (Key::Page(tag), cached.as_ref().map(|it| (it.lsn, &it.page)))
}

/// Turns a page into a version of its key. A page of zeros takes no room.
pub fn version_of(page: Bytes) -> Version {
    if page == zero_page() { Version::Absent } else { Version::Whole(page) }
}
