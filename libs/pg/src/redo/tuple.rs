//! The header of a heap tuple.

use super::change::has;
use super::page::Page;
use crate::layout::{Scalar, get, offset, set};
use crate::{BlockNumber, Xid, sys};

pub const HEADER: usize = sys::FLINT_TUPLE_HEADER as usize;
/// The part of the header that WAL carries.
pub const LOGGED_HEADER: usize = sys::FLINT_HEAP_HEADER as usize;
const XMIN: usize = sys::FLINT_TUPLE_XMIN as usize;
const XMAX: usize = sys::FLINT_TUPLE_XMAX as usize;
const COMMAND: usize = sys::FLINT_TUPLE_COMMAND as usize;

/// The bytes of a heap tuple, which are at least as long as its header.
pub struct Tuple<'a>(&'a mut [u8]);

impl<'a> Tuple<'a> {
    pub fn at(page: &'a mut Page<'_>, number: u16) -> Option<Tuple<'a>> {
        let is_normal = page.pointer(number)?.state() == sys::LP_NORMAL;
        page.item(number).filter(|item| is_normal && item.len() >= HEADER).map(Tuple)
    }

    /// Adds a tuple that points to itself. What follows its header is the parts, joined.
    pub fn add(
        page: &'a mut Page<'_>,
        (block, number): (BlockNumber, u16),
        xmin: Xid,
        logged: &[u8; LOGGED_HEADER],
        parts: &[&[u8]],
    ) -> Option<Tuple<'a>> {
        let room = page.place(number, HEADER + parts.iter().map(|it| it.len()).sum::<usize>())?;
        let mut rest = &mut room[HEADER..];
        for part in parts {
            rest.split_off_mut(..part.len())?.copy_from_slice(part);
        }
        room[..HEADER].fill(0);
        set!(room, HeapTupleHeaderData.t_hoff, get!(logged, xl_heap_header.t_hoff));
        let mut tuple = Tuple(room);
        let mask = get!(logged, xl_heap_header.t_infomask);
        tuple.set_masks(mask, get!(logged, xl_heap_header.t_infomask2));
        tuple.set_xmin(xmin.get());
        tuple.reset_command();
        tuple.point_to(block, number);
        Some(tuple)
    }

    /// The tuple's data, which follows the header and the null bitmap.
    pub fn values(self) -> Option<&'a mut [u8]> {
        let start = get!(self.0, HeapTupleHeaderData.t_hoff);
        self.0.get_mut(start.into()..)
    }

    pub fn set_xmin(&mut self, xid: u32) {
        xid.write(&mut self.0[XMIN..]);
    }

    pub fn set_xmax(&mut self, xid: u32) {
        xid.write(&mut self.0[XMAX..]);
    }

    /// Resets the tuple's command id, because WAL does not carry one.
    pub fn reset_command(&mut self) {
        0u32.write(&mut self.0[COMMAND..]);
        let (mask, mask2) = self.masks();
        self.set_masks(mask & !(sys::HEAP_COMBOCID as u16), mask2);
    }

    pub fn point_to(&mut self, block: BlockNumber, number: u16) {
        let tid = &mut self.0[offset!(HeapTupleHeaderData.t_ctid)..];
        set!(tid, ItemPointerData.ip_blkid.bi_hi, (block >> 16) as u16);
        set!(tid, ItemPointerData.ip_blkid.bi_lo, block as u16);
        set!(tid, ItemPointerData.ip_posid, number);
    }

    fn masks(&self) -> (u16, u16) {
        let mask = get!(self.0, HeapTupleHeaderData.t_infomask);
        (mask, get!(self.0, HeapTupleHeaderData.t_infomask2))
    }

    pub fn set_masks(&mut self, mask: u16, mask2: u16) {
        set!(self.0, HeapTupleHeaderData.t_infomask, mask);
        set!(self.0, HeapTupleHeaderData.t_infomask2, mask2);
    }

    pub fn set_hot_updated(&mut self, on: bool) {
        let ((mask, mask2), flag) = (self.masks(), sys::HEAP_HOT_UPDATED as u16);
        self.set_masks(mask, if on { mask2 | flag } else { mask2 & !flag });
    }

    /// Replaces what the masks say of xmax with a record's "info bits".
    pub fn describe_xmax(&mut self, bits: u8) {
        let translate = |logged, flag| if has(bits, logged) { flag } else { 0 };
        let xmax = translate(sys::XLHL_XMAX_IS_MULTI, sys::HEAP_XMAX_IS_MULTI)
            | translate(sys::XLHL_XMAX_LOCK_ONLY, sys::HEAP_XMAX_LOCK_ONLY)
            | translate(sys::XLHL_XMAX_EXCL_LOCK, sys::HEAP_XMAX_EXCL_LOCK)
            | translate(sys::XLHL_XMAX_KEYSHR_LOCK, sys::HEAP_XMAX_KEYSHR_LOCK);
        let keys = translate(sys::XLHL_KEYS_UPDATED, sys::HEAP_KEYS_UPDATED);
        let (mask, mask2) = self.masks();
        self.set_masks(
            mask & !((sys::HEAP_XMAX_BITS | sys::HEAP_MOVED) as u16) | xmax as u16,
            mask2 & !(sys::HEAP_KEYS_UPDATED as u16) | keys as u16,
        );
    }

    pub fn is_only_locked(&self) -> bool {
        let mask = u32::from(self.masks().0);
        has(mask, sys::HEAP_XMAX_LOCK_ONLY)
            || mask & (sys::HEAP_XMAX_IS_MULTI | sys::HEAP_LOCK_MASK) == sys::HEAP_XMAX_EXCL_LOCK
    }
}
