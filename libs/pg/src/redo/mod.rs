//! Redo of the common heap and B-tree records, one page at a time.
//!
//! The result is, byte for byte, what Postgres's routines make of the same page. Anything else
//! is declined and left to them: other kinds of record, images, consistency checks, and any
//! record that does not fit its page. This runs in the page server, which all tenants share,
//! so no input may make it panic.

mod btree;
mod heap;
mod page;
mod prune;
mod tuple;
mod visibility;

use bytes::Bytes;

use self::page::Page;
use crate::wal::BlockRef;
use crate::{BlockTag, Fork, Lsn, PAGE_SIZE, Record, sys};

/// Applies the record that ends at `end` to one of its blocks, and leaves the checksum stale.
/// After `None` the page may be half changed.
pub fn apply(page: &mut [u8; PAGE_SIZE], tag: BlockTag, end: Lsn, record: &Bytes) -> Option<()> {
    let record = &Record::from_stored(end, record.clone())?;
    let mut targets = record.blocks().iter().filter(|block| block.tag == tag);
    let block = targets.next()?;
    if targets.next().is_some() || block.image.is_some() || record.checks_consistency() {
        return None;
    }
    let is_new = crate::page::is_new(page);
    if !block.will_init && !is_new && crate::page::lsn(page) >= end {
        return None;
    }
    let change = Change { record, block };
    match (u32::from(record.rmgr_id()), tag.fork) {
        (sys::RM_HEAP_ID | sys::RM_HEAP2_ID, Fork::Main) => heap::apply(change, page)?,
        (sys::RM_HEAP_ID | sys::RM_HEAP2_ID, Fork::Vm) => return visibility::apply(change, page),
        (sys::RM_BTREE_ID, Fork::Main) => btree::apply(change, page)?,
        _ => return None,
    }
    crate::page::set_lsn(page, end);
    Some(())
}

/// A record, and the block of it that is being rebuilt.
#[derive(Clone, Copy)]
struct Change<'a> {
    record: &'a Record,
    block: &'a BlockRef,
}

impl<'a> Change<'a> {
    fn id(self) -> u32 {
        self.block.id.into()
    }

    fn data(self) -> &'a [u8] {
        self.record.block_data(self.block)
    }

    /// The main data, if it has at least this many bytes for `get!`.
    fn main(self, bytes: u32) -> Option<&'a [u8]> {
        Some(self.record.main_data()).filter(|data| data.len() >= bytes as usize)
    }

    fn block_number(self, id: u32) -> Option<u32> {
        let blocks = self.record.blocks();
        blocks.iter().find(|block| u32::from(block.id) == id).map(|block| block.tag.block)
    }

    /// The page to change: a new one with this much special space, or else the one that is there.
    fn open<'p>(self, page: &'p mut [u8; PAGE_SIZE], new: Option<usize>) -> Option<Page<'p>> {
        match (self.block.will_init, new) {
            (true, Some(special)) => Some(Page::init(page, special)),
            (false, None) => Page::open(page),
            _ => None,
        }
    }
}

/// Whether any of these bits is set. Postgres's constants are all `u32` to us.
fn has(flags: impl Into<u32>, bits: u32) -> bool {
    flags.into() & bits != 0
}
