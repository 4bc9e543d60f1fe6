//! Hint bits on the tuples of heap pages.

use crate::layout::{Scalar, get, set};
use crate::slru::XactStatus;
use crate::{PAGE_SIZE, Xid, page, sys};

const LINE_POINTERS: usize = sys::FLINT_PAGE_HEADER as usize;
const TUPLE_HEADER: usize = sys::FLINT_TUPLE_HEADER as usize;
const XMIN: usize = sys::FLINT_TUPLE_XMIN as usize;
const XMAX: usize = sys::FLINT_TUPLE_XMAX as usize;

/// Sets the hint bits on a heap page that a scan would set. The checksum is left stale.
///
/// `status` must say "in progress" of a transaction that any reader might see as running.
pub fn set_hints<E>(
    page: &mut [u8],
    mut status: impl FnMut(Xid) -> Result<XactStatus, E>,
) -> Result<(), E> {
    let mut last = (Xid::INVALID, XactStatus::InProgress);
    let mut hint = |xid: &[u8], committed: u32, aborted: u32| {
        let xid = Xid::new(u32::read(xid));
        if xid != last.0 {
            last = (xid, if xid.is_normal() { status(xid)? } else { XactStatus::InProgress });
        }
        Ok(match last.1 {
            XactStatus::Committed => committed,
            XactStatus::Aborted => aborted,
            _ => 0,
        })
    };
    for pointer in line_pointers(page) {
        let Some(at) = tuple_of(page, pointer) else { continue };
        let tuple = &mut page[at..];
        let mask = u32::from(get!(tuple, HeapTupleHeaderData.t_infomask));
        // The xids of a tuple that an ancient VACUUM FULL moved mean something else.
        if mask & sys::HEAP_MOVED != 0 {
            continue;
        }
        let mut hints = 0;
        if mask & sys::HEAP_XMIN_FROZEN == 0 {
            hints |= hint(&tuple[XMIN..], sys::HEAP_XMIN_COMMITTED, sys::HEAP_XMIN_INVALID)?;
        }
        if has_unhinted_deleter(mask) {
            hints |= hint(&tuple[XMAX..], sys::HEAP_XMAX_COMMITTED, sys::HEAP_XMAX_INVALID)?;
        }
        set!(tuple, HeapTupleHeaderData.t_infomask, (mask | hints) as u16);
    }
    Ok(())
}

/// Whether xmax is one transaction that did more than lock the tuple.
fn has_unhinted_deleter(mask: u32) -> bool {
    const OTHER: u32 = sys::HEAP_XMAX_COMMITTED
        | sys::HEAP_XMAX_INVALID
        | sys::HEAP_XMAX_IS_MULTI
        | sys::HEAP_XMAX_LOCK_ONLY;
    // Before version 9.3, an exclusive lock had no other mark.
    mask & OTHER == 0 && mask & sys::HEAP_LOCK_MASK != sys::HEAP_XMAX_EXCL_LOCK
}

/// Lists the offsets of the line pointers. A page that is not laid out as a heap page has none.
fn line_pointers(page: &[u8]) -> impl Iterator<Item = usize> + use<> {
    let is_heap = usize::from(get!(page, PageHeaderData.pd_special)) == PAGE_SIZE
        && page::is_well_formed(page);
    let end = if is_heap { usize::from(get!(page, PageHeaderData.pd_lower)) } else { 0 };
    (LINE_POINTERS..end.saturating_sub(size_of::<u32>() - 1)).step_by(size_of::<u32>())
}

fn tuple_of(page: &[u8], pointer_at: usize) -> Option<usize> {
    // A line pointer has bit fields of 15, 2 and 15 bits.
    let pointer = u32::read(&page[pointer_at..]);
    let (at, flags) = (pointer as usize & 0x7FFF, pointer >> 15 & 3);
    let upper = usize::from(get!(page, PageHeaderData.pd_upper));
    (flags == sys::LP_NORMAL && at >= upper && at + TUPLE_HEADER <= PAGE_SIZE).then_some(at)
}
