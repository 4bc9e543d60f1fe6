//! Hint bits on the tuples of heap pages.

use crate::layout::{Scalar, get, set};
use crate::slru::XactStatus;
use crate::{PAGE_SIZE, Xid, page, sys};

const LINE_POINTERS: usize = sys::FLINT_PAGE_HEADER as usize;
const TUPLE_HEADER: usize = sys::FLINT_TUPLE_HEADER as usize;
const XMIN: usize = sys::FLINT_TUPLE_XMIN as usize;
const XMAX: usize = sys::FLINT_TUPLE_XMAX as usize;

/// Returns a copy of a heap page with the hint bits that a scan would set, or `None` if
/// there are none to set. The checksum is left stale.
///
/// `status` must say "in progress" of a transaction that any reader might see as running.
pub fn with_hints<E>(
    page: &[u8],
    mut status: impl FnMut(Xid) -> Result<XactStatus, E>,
) -> Result<Option<Vec<u8>>, E> {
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
    let mut copy = None;
    for at in tuples(page) {
        let tuple = &page[at..];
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
        if hints != 0 {
            let copy: &mut Vec<u8> = copy.get_or_insert_with(|| page.to_vec());
            set!(copy[at..], HeapTupleHeaderData.t_infomask, (mask | hints) as u16);
        }
    }
    Ok(copy)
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

/// Lists the offsets of the page's tuples. A page that is not laid out as a heap page has none.
fn tuples(page: &[u8]) -> impl Iterator<Item = usize> {
    let is_heap = usize::from(get!(page, PageHeaderData.pd_special)) == PAGE_SIZE
        && page::is_well_formed(page);
    let end = if is_heap { usize::from(get!(page, PageHeaderData.pd_lower)) } else { 0 };
    let upper = usize::from(get!(page, PageHeaderData.pd_upper));
    let (pointers, _) = page.get(LINE_POINTERS..end).unwrap_or_default().as_chunks();
    pointers.iter().filter_map(move |pointer| {
        // A line pointer has bit fields of 15, 2 and 15 bits.
        let pointer = u32::from_le_bytes(*pointer);
        let (at, flags) = (pointer as usize & 0x7FFF, pointer >> 15 & 3);
        (flags == sys::LP_NORMAL && at >= upper && at + TUPLE_HEADER <= PAGE_SIZE).then_some(at)
    })
}
