//! Redo of the common heap and B-tree records and of index hints, one page at a time.
//!
//! The result is, byte for byte, what Postgres's routines make of the same page. Anything else
//! is declined and left to them: other kinds of record, images, consistency checks, and any
//! record that does not fit its page. This runs in the page server, which all tenants share,
//! so no input may make it panic.

mod btree;
mod change;
mod heap;
mod page;
mod prune;
mod tuple;
mod visibility;

use bytes::Bytes;

use self::change::Change;
use crate::index::Hints;
use crate::{BlockTag, Fork, Lsn, PAGE_SIZE, Record, sys};

/// Applies the record that ends at `end` to one of its blocks, and leaves the checksum stale.
/// After `None` the page may be half changed.
pub fn apply(page: &mut [u8; PAGE_SIZE], tag: BlockTag, end: Lsn, record: &Bytes) -> Option<()> {
    let record = &Record::from_stored(end, record.clone())?;
    if let Some(hints) = Hints::of(record) {
        hints.apply(page);
        return Some(());
    }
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
