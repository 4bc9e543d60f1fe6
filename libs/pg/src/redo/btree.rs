//! Redo of B-tree inserts and splits, as in `nbtxlog.c`.

use super::change::{Change, has};
use super::page::{Page, Pointer};
use crate::layout::{Reader, get, max_align, set};
use crate::{PAGE_SIZE, sys};

const SPECIAL: usize = size_of::<sys::BTPageOpaqueData>();
const TID: usize = size_of::<sys::ItemPointerData>();

pub fn apply(change: Change, bytes: &mut [u8; PAGE_SIZE]) -> Option<()> {
    let kind = u32::from(change.record.info());
    if matches!(kind, sys::XLOG_BTREE_SPLIT_L | sys::XLOG_BTREE_SPLIT_R) {
        return split(change, bytes);
    }
    let page = &mut open(change, bytes)?;
    let main = change.main(size_of::<sys::xl_btree_insert>() as u32)?;
    let number = get!(main, xl_btree_insert.offnum);
    match (kind, change.id()) {
        (sys::XLOG_BTREE_INSERT_LEAF..=sys::XLOG_BTREE_INSERT_META, 0) => {
            page.insert(number, change.data().len())?.copy_from_slice(change.data());
        }
        (sys::XLOG_BTREE_INSERT_UPPER | sys::XLOG_BTREE_INSERT_META, 1) => finish_split(page),
        (sys::XLOG_BTREE_INSERT_POST, 0) => {
            let (position, item) = change.data().split_first_chunk()?;
            let (list, mut item) = (number.checked_sub(1)?, item.to_vec());
            swap_into_list(&mut item, page.item(list)?, u16::from_ne_bytes(*position))?;
            // The list now has a live row. Our patch does the same.
            let at = page.pointer(list)?.bytes();
            page.set_pointer(list, Pointer::new(at.start, sys::LP_NORMAL, at.len()))?;
            page.insert(number, item.len())?.copy_from_slice(&item);
        }
        _ => return None,
    }
    Some(())
}

fn open<'a>(change: Change, bytes: &'a mut [u8; PAGE_SIZE]) -> Option<Page<'a>> {
    let mut page = change.open(bytes, None)?;
    (page.special().len() == SPECIAL).then_some(page)
}

fn finish_split(page: &mut Page) {
    let flags = get!(page.special(), BTPageOpaqueData.btpo_flags);
    set!(page.special(), BTPageOpaqueData.btpo_flags, flags & !(sys::BTP_INCOMPLETE_SPLIT as u16));
}

/// Puts the item's row at `position` of a posting list, and gives the item the list's last.
fn swap_into_list(item: &mut [u8], list: &mut [u8], position: u16) -> Option<()> {
    let header = list.get(..size_of::<sys::IndexTupleData>())?;
    let count = get!(header, IndexTupleData.t_tid.ip_posid);
    if !has(count, sys::BT_IS_POSTING) || get!(header, IndexTupleData.t_tid.ip_blkid.bi_hi) != 0 {
        return None;
    }
    let start = usize::from(get!(header, IndexTupleData.t_tid.ip_blkid.bi_lo));
    let count = usize::from(count & sys::BT_OFFSET_MASK as u16);
    let moved = list.get_mut(start + TID * usize::from(position)..start + TID * count)?;
    if position == 0 || moved.is_empty() {
        return None;
    }
    moved.rotate_right(TID);
    moved[..TID].swap_with_slice(item.get_mut(..TID)?);
    Some(())
}

/// Takes the next index tuple, with its padding.
fn take_item<'a>(data: &mut Reader<'a>) -> Option<&'a [u8]> {
    let header = data.0.get(..size_of::<sys::IndexTupleData>())?;
    let length = usize::from(get!(header, IndexTupleData.t_info) & sys::INDEX_SIZE_MASK as u16);
    data.take(max_align(length)).ok().filter(|item| item.len() >= header.len())
}

/// The blocks are the left page, the new right one, the one after that, and the child.
fn split(change: Change, bytes: &mut [u8; PAGE_SIZE]) -> Option<()> {
    let main = change.main(sys::FLINT_BTREE_SPLIT)?;
    let (level, right) = (get!(main, xl_btree_split.level), change.block_number(1)?);
    let leaf_flag = if level == 0 { sys::BTP_LEAF as u16 } else { 0 };
    match change.id() {
        0 => {
            let mut before = *bytes;
            let mut old = open(change, &mut before)?;
            let mut page = Page::init(bytes, SPECIAL);
            fill_left(change, main, &mut old, &mut page)?;
            let special = page.special();
            special.copy_from_slice(old.special());
            set!(special, BTPageOpaqueData.btpo_next, right);
            let flags = leaf_flag | sys::BTP_INCOMPLETE_SPLIT as u16;
            set!(special, BTPageOpaqueData.btpo_flags, flags);
            set!(special, BTPageOpaqueData.btpo_cycleid, 0);
        }
        1 => {
            let mut page = change.open(bytes, Some(SPECIAL))?;
            let special = page.special();
            set!(special, BTPageOpaqueData.btpo_prev, change.block_number(0)?);
            set!(special, BTPageOpaqueData.btpo_next, change.block_number(2).unwrap_or(0));
            set!(special, BTPageOpaqueData.btpo_level, level);
            set!(special, BTPageOpaqueData.btpo_flags, leaf_flag);
            let (mut data, mut items) = (Reader(change.data()), Vec::new());
            while !data.0.is_empty() {
                items.push(take_item(&mut data)?);
            }
            items.into_iter().rev().try_for_each(|item| page.append(item))?;
        }
        2 => set!(open(change, bytes)?.special(), BTPageOpaqueData.btpo_prev, right),
        3 if level > 0 => finish_split(&mut open(change, bytes)?),
        _ => return None,
    }
    Some(())
}

fn fill_left(change: Change, main: &[u8], old: &mut Page, left: &mut Page) -> Option<()> {
    let is_new_on_left = u32::from(change.record.info()) == sys::XLOG_BTREE_SPLIT_L;
    let new_number = get!(main, xl_btree_split.newitemoff);
    let (end, position) =
        (get!(main, xl_btree_split.firstrightoff), get!(main, xl_btree_split.postingoff));
    let (mut data, mut new) = (Reader(change.data()), Vec::new());
    if is_new_on_left || position != 0 {
        new.extend(take_item(&mut data)?);
    }
    if position != 0 {
        swap_into_list(&mut new, old.item(new_number.checked_sub(1)?)?, position)?;
    }
    left.append(take_item(&mut data)?)?;
    let has_high_key = get!(old.special(), BTPageOpaqueData.btpo_next) != 0;
    for number in 1 + u16::from(has_high_key)..=end {
        if is_new_on_left && number == new_number {
            left.append(&new)?;
        }
        if number < end {
            left.append(old.item(number)?)?;
        }
    }
    data.finish().ok()
}
