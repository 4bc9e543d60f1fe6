//! Hint bits on the outgoing copy of a heap page, so that a cold compute's first
//! scan need not ask the commit log about every row.

use std::sync::Arc;

use flint_pg::slru::{Slru, XactStatus};
use flint_pg::{FullXid, Lsn, Xid, heap};
use flint_proto::TenantId;

use crate::fair_cache::{AttachmentId, FairCache};
use crate::slru;
use crate::store::{Result, StoreView};

/// This many pages take 8 MB, and cover 33 million transactions.
const PAGES_MAX: usize = 1024;
const XIDS_PER_PAGE: u64 = Slru::Xact.entries_per_page() as u64;

/// Recently used pages of the commit log, numbered by full xid.
///
/// An outcome never changes. So a page as of one LSN is right at every later one
/// about the transactions that had ended, and nothing has to invalidate it.
pub struct HeapHints(FairCache<u64, Arc<slru::Page>>);

/// The state of one request's look-ups in the commit log.
pub struct Hinter<'a, 'view> {
    hints: &'a HeapHints,
    branch: AttachmentId,
    view: &'a mut StoreView<'view>,
    oldest_running: FullXid,
    /// The few pages that this request has used, and whether each is as of its view.
    used: Vec<(u64, Arc<slru::Page>, bool)>,
}

impl Default for HeapHints {
    fn default() -> HeapHints {
        HeapHints(FairCache::new(PAGES_MAX, |_| 1))
    }
}

impl HeapHints {
    pub fn forget(&self, tenant: TenantId) {
        self.0.forget(tenant);
    }

    /// Hints are for the transactions before `oldest_running` that have a commit or an abort record
    /// as of the view.
    pub fn hinter<'a, 'view>(
        &'a self,
        branch: AttachmentId,
        view: &'a mut StoreView<'view>,
        oldest_running: FullXid,
    ) -> Hinter<'a, 'view> {
        Hinter { hints: self, branch, view, oldest_running, used: Vec::new() }
    }

    fn cached(&self, branch: AttachmentId, number: u64, lsn: Lsn) -> Option<Arc<slru::Page>> {
        self.0.get(branch, number).filter(|page| page.lsn() <= lsn)
    }
}

impl Hinter<'_, '_> {
    const USED_MAX: usize = 16;

    pub fn set(&mut self, page: &mut [u8]) -> Result<()> {
        heap::set_hints(page, |xid| self.status(xid))
    }

    fn status(&mut self, xid: Xid) -> Result<XactStatus> {
        let full = self.oldest_running.widen(xid);
        if full >= self.oldest_running {
            return Ok(XactStatus::InProgress);
        }
        let number = full.get() / XIDS_PER_PAGE;
        let known = self.used.iter().rposition(|(used, ..)| *used == number).or_else(|| {
            let page = self.hints.cached(self.branch, number, self.view.lsn())?;
            Some(self.remember(number, page, false))
        });
        if let Some((_, page, is_current)) = known.map(|index| &self.used[index]) {
            let status = page.status(xid);
            if *is_current || status != XactStatus::InProgress {
                return Ok(status);
            }
        }

        let page = Arc::new(slru::Page::load(self.view, slru::key_of(Slru::Xact, xid.get()))?);
        self.hints.0.put(self.branch, number, page.clone(), |_| false);
        let status = page.status(xid);
        self.remember(number, page, true);
        Ok(status)
    }

    fn remember(&mut self, number: u64, page: Arc<slru::Page>, is_current: bool) -> usize {
        if self.used.len() == Self::USED_MAX {
            self.used.remove(0);
        }
        self.used.push((number, page, is_current));
        self.used.len() - 1
    }
}
