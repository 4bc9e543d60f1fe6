//! Redo of heap records on a table's pages, as in `heapam_xlog.c`.

use super::change::{Change, has};
use super::page::Page;
use super::prune;
use super::tuple::{self, LOGGED_HEADER, Tuple};
use crate::layout::{Reader, get, offset};
use crate::{PAGE_SIZE, sys};

/// A record's resource manager, and its kind without the flag for a new page.
pub fn kind(change: Change) -> (u32, u32) {
    (change.record.rmgr_id().into(), u32::from(change.record.info()) & sys::XLOG_HEAP_OPMASK)
}

pub fn apply(change: Change, page: &mut [u8; PAGE_SIZE]) -> Option<()> {
    use sys::{RM_HEAP_ID as HEAP, RM_HEAP2_ID as HEAP2};
    let is_new = change.id() == 0 && has(change.record.info(), sys::XLOG_HEAP_INIT_PAGE);
    let page = &mut change.open(page, is_new.then_some(0))?;
    match (kind(change), change.id()) {
        ((HEAP, sys::XLOG_HEAP_INSERT), 0) => insert(change, page),
        ((HEAP2, sys::XLOG_HEAP2_MULTI_INSERT), 0) => insert_many(change, page, is_new),
        ((HEAP, sys::XLOG_HEAP_UPDATE), 0 | 1) => update(change, page, false),
        _ if is_new => None,
        ((HEAP, sys::XLOG_HEAP_HOT_UPDATE), 0) => update(change, page, true),
        ((HEAP, sys::XLOG_HEAP_DELETE), 0) => delete(change, page),
        ((HEAP, sys::XLOG_HEAP_LOCK), 0) => lock(change, page),
        ((HEAP, sys::XLOG_HEAP_CONFIRM), 0) => confirm(change, page),
        ((HEAP, sys::XLOG_HEAP_INPLACE), 0) => overwrite(change, page),
        ((HEAP2, sys::XLOG_HEAP2_PRUNE_ON_ACCESS..=sys::XLOG_HEAP2_PRUNE_VACUUM_CLEANUP), 0) => {
            prune::apply(change, page)
        }
        ((HEAP2, sys::XLOG_HEAP2_VISIBLE), 1) => {
            page.set_flag(sys::PD_ALL_VISIBLE, true);
            Some(())
        }
        _ => None,
    }
}

fn clear_all_visible_if(page: &mut Page, flags: u8, flag: u32) {
    if has(flags, flag) {
        page.set_flag(sys::PD_ALL_VISIBLE, false);
    }
}

fn insert(change: Change, page: &mut Page) -> Option<()> {
    let main = change.main(sys::FLINT_HEAP_INSERT)?;
    let (logged, rest) = change.data().split_first_chunk()?;
    let tid = (change.block.tag.block, get!(main, xl_heap_insert.offnum));
    Tuple::add(page, tid, change.record.xid(), logged, &[rest])?;
    let flags = get!(main, xl_heap_insert.flags);
    clear_all_visible_if(page, flags, sys::XLH_INSERT_ALL_VISIBLE_CLEARED);
    Some(())
}

fn insert_many(change: Change, page: &mut Page, is_new: bool) -> Option<()> {
    const NUMBERS: usize = offset!(xl_heap_multi_insert.offsets);
    let main = change.main(NUMBERS as u32)?;
    let (mut numbers, mut data) = (Reader(&main[NUMBERS..]), Reader(change.data()));
    for index in 0..get!(main, xl_heap_multi_insert.ntuples) {
        let number = if is_new { index + 1 } else { numbers.scalar().ok()? };
        let padding = (change.data().len() - data.0.len()) % 2;
        data.take(padding).ok()?;
        let length: u16 = data.scalar().ok()?;
        let (logged, rest) =
            data.take(LOGGED_HEADER + usize::from(length)).ok()?.split_first_chunk()?;
        Tuple::add(page, (change.block.tag.block, number), change.record.xid(), logged, &[rest])?;
    }
    let flags = get!(main, xl_heap_multi_insert.flags);
    clear_all_visible_if(page, flags, sys::XLH_INSERT_ALL_VISIBLE_CLEARED);
    if has(flags, sys::XLH_INSERT_ALL_FROZEN_SET) {
        page.set_flag(sys::PD_ALL_VISIBLE, true);
    }
    data.finish().ok()
}

/// Block 0 has the new tuple, and the old one too unless there is a block 1.
fn update(change: Change, page: &mut Page, is_hot: bool) -> Option<()> {
    let main = change.main(sys::FLINT_HEAP_UPDATE)?;
    let flags = get!(main, xl_heap_update.flags);
    let old_number = get!(main, xl_heap_update.old_offnum);
    let new_tid = (change.block_number(0)?, get!(main, xl_heap_update.new_offnum));
    let has_old = change.id() == 1 || change.block_number(1).is_none();
    if has_old {
        let mut old = Tuple::at(page, old_number)?;
        old.describe_xmax(get!(main, xl_heap_update.old_infobits_set));
        old.set_hot_updated(is_hot);
        old.set_xmax(get!(main, xl_heap_update.old_xmax));
        old.reset_command();
        old.point_to(new_tid.0, new_tid.1);
        page.note_prunable(change.record.xid());
        clear_all_visible_if(page, flags, sys::XLH_UPDATE_OLD_ALL_VISIBLE_CLEARED);
    }
    if change.id() == 1 {
        return Some(());
    }

    let mut data = Reader(change.data());
    let mut shared = |flag| if has(flags, flag) { data.scalar::<u16>().ok() } else { Some(0) };
    let prefix = usize::from(shared(sys::XLH_UPDATE_PREFIX_FROM_OLD)?);
    let suffix = usize::from(shared(sys::XLH_UPDATE_SUFFIX_FROM_OLD)?);
    let (logged, rest) = data.0.split_first_chunk::<LOGGED_HEADER>()?;
    let old = match prefix + suffix {
        0 => Vec::new(),
        _ if has_old => Tuple::at(page, old_number)?.values()?.to_vec(),
        _ => return None,
    };
    let bitmap = usize::from(get!(logged, xl_heap_header.t_hoff)).checked_sub(tuple::HEADER)?;
    let (bitmap, middle) = rest.split_at_checked(bitmap)?;
    let parts = [bitmap, old.get(..prefix)?, middle, &old[old.len().checked_sub(suffix)?..]];
    let mut new = Tuple::add(page, new_tid, change.record.xid(), logged, &parts)?;
    new.set_xmax(get!(main, xl_heap_update.new_xmax));
    clear_all_visible_if(page, flags, sys::XLH_UPDATE_NEW_ALL_VISIBLE_CLEARED);
    Some(())
}

fn delete(change: Change, page: &mut Page) -> Option<()> {
    let main = change.main(sys::FLINT_HEAP_DELETE)?;
    let (flags, number) = (get!(main, xl_heap_delete.flags), get!(main, xl_heap_delete.offnum));
    let mut tuple = Tuple::at(page, number)?;
    tuple.describe_xmax(get!(main, xl_heap_delete.infobits_set));
    tuple.set_hot_updated(false);
    tuple.reset_command();
    match has(flags, sys::XLH_DELETE_IS_SUPER) {
        true => tuple.set_xmin(0),
        false => tuple.set_xmax(get!(main, xl_heap_delete.xmax)),
    }
    match has(flags, sys::XLH_DELETE_IS_PARTITION_MOVE) {
        true => tuple.point_to(u32::MAX, sys::MovedPartitionsOffsetNumber as u16),
        false => tuple.point_to(change.block.tag.block, number),
    }
    page.note_prunable(change.record.xid());
    clear_all_visible_if(page, flags, sys::XLH_DELETE_ALL_VISIBLE_CLEARED);
    Some(())
}

fn lock(change: Change, page: &mut Page) -> Option<()> {
    let main = change.main(sys::FLINT_HEAP_LOCK)?;
    let number = get!(main, xl_heap_lock.offnum);
    let mut tuple = Tuple::at(page, number)?;
    tuple.describe_xmax(get!(main, xl_heap_lock.infobits_set));
    if tuple.is_only_locked() {
        tuple.set_hot_updated(false);
        tuple.point_to(change.block.tag.block, number);
    }
    tuple.set_xmax(get!(main, xl_heap_lock.xmax));
    tuple.reset_command();
    Some(())
}

fn confirm(change: Change, page: &mut Page) -> Option<()> {
    let number =
        get!(change.main(size_of::<sys::xl_heap_confirm>() as u32)?, xl_heap_confirm.offnum);
    Tuple::at(page, number).map(|mut tuple| tuple.point_to(change.block.tag.block, number))
}

fn overwrite(change: Change, page: &mut Page) -> Option<()> {
    let number = get!(change.main(sys::FLINT_HEAP_INPLACE)?, xl_heap_inplace.offnum);
    let values = Tuple::at(page, number)?.values()?;
    (values.len() == change.data().len()).then(|| values.copy_from_slice(change.data()))
}
