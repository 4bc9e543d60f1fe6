//! What the heap's records do to the visibility map. A page's LSN moves only if a bit does.

use super::change::{Change, has};
use super::heap;
use super::page::Page;
use crate::layout::get;
use crate::page::{self, CONTENTS};
use crate::truncate::{VM_BITS, VM_ENTRIES};
use crate::{PAGE_SIZE, sys};

const BOTH: u8 = sys::VISIBILITYMAP_VALID_BITS as u8;

pub fn apply(change: Change, page: &mut [u8; PAGE_SIZE]) -> Option<()> {
    use sys::{RM_HEAP_ID as HEAP, RM_HEAP2_ID as HEAP2};
    let kind = heap::kind(change);
    if kind == (HEAP2, sys::XLOG_HEAP2_VISIBLE) && page::is_new(page) {
        Page::init(page, 0);
    }
    change.open(page, None)?;
    let mut clear = |flags: u8, flag, id| {
        has(flags, flag).then_some(())?;
        edit(change, page, id, |bits| (bits != 0).then_some(0))
    };
    match (kind, change.id()) {
        ((HEAP, sys::XLOG_HEAP_INSERT), 1) => {
            let flags = get!(change.main(sys::FLINT_HEAP_INSERT)?, xl_heap_insert.flags);
            clear(flags, sys::XLH_INSERT_ALL_VISIBLE_CLEARED, 0)
        }
        ((HEAP2, sys::XLOG_HEAP2_MULTI_INSERT), 1) => {
            let flags = get!(change.main(1)?, xl_heap_multi_insert.flags);
            clear(flags, sys::XLH_INSERT_ALL_VISIBLE_CLEARED, 0)
        }
        ((HEAP, sys::XLOG_HEAP_DELETE), 1) => {
            let flags = get!(change.main(sys::FLINT_HEAP_DELETE)?, xl_heap_delete.flags);
            clear(flags, sys::XLH_DELETE_ALL_VISIBLE_CLEARED, 0)
        }
        ((HEAP, sys::XLOG_HEAP_UPDATE | sys::XLOG_HEAP_HOT_UPDATE), id @ (2 | 3)) => {
            let flags = get!(change.main(sys::FLINT_HEAP_UPDATE)?, xl_heap_update.flags);
            let old = u32::from(change.block_number(1).is_some());
            let cleared_old = clear(flags, sys::XLH_UPDATE_OLD_ALL_VISIBLE_CLEARED, old);
            match id {
                // The new tuple's page of the map need not cover the old tuple.
                2 => clear(flags, sys::XLH_UPDATE_NEW_ALL_VISIBLE_CLEARED, 0),
                _ => cleared_old,
            }
        }
        ((HEAP2, sys::XLOG_HEAP2_VISIBLE), 0) => {
            let wanted = get!(change.main(sys::FLINT_HEAP_VISIBLE)?, xl_heap_visible.flags) & BOTH;
            edit(change, page, 1, |bits| (bits != wanted).then_some(bits | wanted))
        }
        _ => None,
    }
}

/// Changes the bits of the record's block `id`, which this page of the map must cover.
fn edit(change: Change, page: &mut [u8], id: u32, update: impl Fn(u8) -> Option<u8>) -> Option<()> {
    let block = change.block_number(id).filter(|it| it / VM_ENTRIES == change.block.tag.block)?;
    let position = (block % VM_ENTRIES) as usize * VM_BITS;
    let (byte, shift) = (&mut page[CONTENTS + position / 8], position % 8);
    if let Some(bits) = update(*byte >> shift & BOTH) {
        *byte = *byte & !(BOTH << shift) | bits << shift;
        page::set_lsn(page, change.record.end());
    }
    Some(())
}
