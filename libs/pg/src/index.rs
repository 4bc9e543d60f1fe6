//! The `LP_DEAD` marks on the leaf pages of B-tree, GiST and hash indexes, and the standby-safe flag.
//!
//! Pages and records come from a tenant, so no contents may cause a panic. Every function takes
//! exactly [`PAGE_SIZE`] bytes, and leaves the checksum stale.

use crate::layout::{Scalar, get, offset, set};
use crate::page::{self, CONTENTS};
use crate::wal::read_locator;
use crate::{BlockTag, Fork, PAGE_SIZE, Record, sys};

/// Where the flags and the page id are in the special space of all three kinds of page.
const SPECIAL: usize = PAGE_SIZE - size_of::<sys::BTPageOpaqueData>();
const _: () = assert!(
    size_of::<sys::GISTPageOpaqueData>() == PAGE_SIZE - SPECIAL
        && size_of::<sys::HashPageOpaqueData>() == PAGE_SIZE - SPECIAL
        && offset!(GISTPageOpaqueData.flags) == offset!(BTPageOpaqueData.btpo_flags)
        && offset!(HashPageOpaqueData.hasho_flag) == offset!(BTPageOpaqueData.btpo_flags)
        && offset!(HashPageOpaqueData.hasho_page_id) == offset!(GISTPageOpaqueData.gist_page_id)
);

/// A line pointer's state is in bits 15 and 16. This one turns `LP_NORMAL` into `LP_DEAD`.
const DEAD_BIT: u32 = (sys::LP_DEAD ^ sys::LP_NORMAL) << 15;

/// GiST and hash pages have a page id. A B-tree's have none, and an extension's page can look like
/// one, so only [`is_btree_metapage`] of the fork's block 0 settles that.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    LikeBtree,
    Gist,
    Hash,
}

impl Kind {
    pub fn of(page: &[u8]) -> Option<Kind> {
        let kind = match u32::from(get!(page[SPECIAL..], GISTPageOpaqueData.gist_page_id)) {
            sys::GIST_PAGE_ID => Kind::Gist,
            sys::HASHO_PAGE_ID => Kind::Hash,
            _ => Kind::LikeBtree,
        };
        (usize::from(get!(page, PageHeaderData.pd_special)) == SPECIAL).then_some(kind)
    }

    /// Our patch defines these flags, so they are not in `sys`.
    fn standby_safe_flag(self) -> u32 {
        match self {
            Kind::LikeBtree => 1 << 9,
            Kind::Gist => 1 << 5,
            Kind::Hash => 1 << 8,
        }
    }

    pub fn is_standby_safe(self, page: &[u8]) -> bool {
        flags(page) & self.standby_safe_flag() != 0
    }

    pub fn set_standby_safe(self, page: &mut [u8], on: bool) {
        set_flag(page, self.standby_safe_flag(), on);
    }

    /// The bytes of the line pointers. Only a leaf that is not deleted has any that can be marked.
    fn leaf_pointers(self, page: &[u8]) -> std::ops::Range<usize> {
        let is_leaf = match self {
            Kind::LikeBtree => flags(page) & (sys::BTP_LEAF | sys::BTP_DELETED) == sys::BTP_LEAF,
            Kind::Gist => flags(page) & (sys::F_LEAF | sys::F_DELETED) == sys::F_LEAF,
            Kind::Hash => flags(page) & (sys::LH_BUCKET_PAGE | sys::LH_OVERFLOW_PAGE) != 0,
        };
        let (start, end) = (sys::FLINT_PAGE_HEADER as usize, page::hole(page).start);
        start..if is_leaf { end.clamp(start, SPECIAL) } else { start }
    }

    pub fn has_marks(self, page: &[u8]) -> bool {
        page[self.leaf_pointers(page)].as_chunks().0.iter().any(|it| state(it) == sys::LP_DEAD)
    }

    pub fn remove_marks(self, page: &mut [u8]) {
        self.change_marks(page, sys::LP_DEAD, |_| true);
    }

    /// Marks or unmarks those entries in the state `from` that `is_chosen` picks by their index.
    fn change_marks(self, page: &mut [u8], from: u32, is_chosen: impl Fn(usize) -> bool) {
        let pointers = self.leaf_pointers(page);
        for (index, pointer) in page[pointers].as_chunks_mut().0.iter_mut().enumerate() {
            if state(pointer) == from && is_chosen(index) {
                *pointer = (u32::from_le_bytes(*pointer) ^ DEAD_BIT).to_le_bytes();
            }
        }
    }
}

fn state(pointer: &[u8; 4]) -> u32 {
    u32::from_le_bytes(*pointer) >> 15 & 3
}

fn flags(page: &[u8]) -> u32 {
    get!(page[SPECIAL..], BTPageOpaqueData.btpo_flags).into()
}

fn set_flag(page: &mut [u8], flag: u32, on: bool) {
    let flags = if on { flags(page) | flag } else { flags(page) & !flag };
    set!(page[SPECIAL..], BTPageOpaqueData.btpo_flags, flags as u16);
}

pub fn is_btree_metapage(page: &[u8]) -> bool {
    Kind::of(page).is_some()
        && flags(page) & sys::BTP_META != 0
        && get!(page[CONTENTS..], BTMetaPageData.btm_magic) == sys::BTREE_MAGIC
}

/// The marks of one version of a page, as a primary logs them: `IndexPageHints` in our patch.
pub struct Hints<'a> {
    pub tag: BlockTag,
    page_lsn: &'a [u8],
    /// One bit for each line pointer, without the zeros at the end.
    dead: &'a [u8],
}

impl Hints<'_> {
    const MAGIC: &'static [u8] = b"LPD1";
    const DEAD_BYTES_MAX: usize = 52;

    /// Every other `NOOP` record means nothing, since hints are safe to lose.
    pub fn of(record: &Record) -> Option<Hints<'_>> {
        if !record.is_xlog(sys::XLOG_NOOP) || !record.blocks().is_empty() {
            return None;
        }
        let (head, dead) = record.main_data().strip_prefix(Self::MAGIC)?.split_at_checked(24)?;
        let (rel, block) = (read_locator(head), u32::read(&head[12..]));
        let tag = BlockTag { rel, fork: Fork::Main, block };
        (dead.len() <= Self::DEAD_BYTES_MAX).then_some(Hints { tag, page_lsn: &head[16..], dead })
    }

    /// Adds the marks, unless the page is another version. Its LSN stays, as it does on the primary.
    pub fn apply(&self, page: &mut [u8]) {
        let Some(kind) = Kind::of(page).filter(|_| page.starts_with(self.page_lsn)) else { return };
        let is_dead = |at: usize| self.dead.get(at / 8).is_some_and(|it| it >> (at % 8) & 1 != 0);
        kind.change_marks(page, sys::LP_NORMAL, is_dead);
        // Without these flags, an insert into a full page would not look for marked entries.
        match kind {
            Kind::Gist if kind.has_marks(page) => set_flag(page, sys::F_HAS_GARBAGE, true),
            Kind::Hash if kind.has_marks(page) => {
                set_flag(page, sys::LH_PAGE_HAS_DEAD_TUPLES, true)
            }
            _ => {}
        }
    }
}
