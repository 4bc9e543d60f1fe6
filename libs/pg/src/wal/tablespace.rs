//! Changing the records that create tablespaces, so that replay creates them in place.
//!
//! This reads the WAL of PostgreSQL 14 to 18, with any segment size. It follows no chain of
//! records, because a page's header says where the first record on that page begins.

use super::record::{crc, seal};
use super::{LONG_PAGE_HEADER_SIZE, RECORD_HEADER_SIZE, SHORT_PAGE_HEADER_SIZE, WAL_PAGE_SIZE};
use crate::layout::{Scalar, get, max_align, offset};
use crate::{Lsn, Oid, sys};

/// A record that creates a tablespace.
pub struct TablespaceCreation {
    pub lsn: Lsn,
    pub tablespace: Oid,
    /// The new bytes, each with its offset from the start of the record's page. They empty the
    /// path, and keep the record's length.
    pub edits: Vec<(usize, u8)>,
}

/// Finds the records that begin on `page`. The last of them may end on `next`.
pub fn tablespace_creations(
    page: &[u8; WAL_PAGE_SIZE],
    next: &[u8; WAL_PAGE_SIZE],
) -> Vec<TablespaceCreation> {
    let has_flag =
        |page: &[u8], flag| u32::from(get!(page, XLogPageHeaderData.xlp_info)) & flag != 0;
    let header_size = |page: &[u8]| match has_flag(page, sys::XLP_LONG_HEADER) {
        true => LONG_PAGE_HEADER_SIZE,
        false => SHORT_PAGE_HEADER_SIZE,
    };
    let (mut start, mut found) = (header_size(page), Vec::new());
    if has_flag(page, sys::XLP_FIRST_IS_CONTRECORD) {
        start += max_align(get!(page, XLogPageHeaderData.xlp_rem_len) as usize);
    }
    let byte = |at: usize| *page.get(at).unwrap_or_else(|| &next[at - WAL_PAGE_SIZE]);
    while start < WAL_PAGE_SIZE
        && let length @ RECORD_HEADER_SIZE.. = u32::read(&page[start..]) as usize
    {
        let offsets =
            (start..WAL_PAGE_SIZE).chain(WAL_PAGE_SIZE + header_size(next)..2 * WAL_PAGE_SIZE);
        let offsets = offsets.take(length);
        if offsets.clone().nth(offset!(XLogRecord.xl_rmid)).map(byte)
            == Some(sys::RM_TBLSPC_ID as u8)
        {
            let mut record: Vec<_> = offsets.clone().map(byte).collect();
            if let Some(tablespace) = empty_path(&mut record) {
                let lsn = get!(page, XLogPageHeaderData.xlp_pageaddr).saturating_add(start as u64);
                let edits = offsets.zip(record).filter(|(at, new)| byte(*at) != *new).collect();
                found.push(TablespaceCreation { lsn: Lsn::new(lsn), tablespace, edits });
            }
        }
        start += max_align(length);
    }
    found
}

/// Returns `None` unless this is a valid record of a creation.
fn empty_path(record: &mut [u8]) -> Option<Oid> {
    let kind = u32::from(get!(record, XLogRecord.xl_info)) & sys::XLR_RMGR_INFO_MASK;
    if kind != sys::XLOG_TBLSPC_CREATE || crc(record) != get!(record, XLogRecord.xl_crc) {
        return None;
    }
    // The record has no blocks, so the header of its main data is the last one.
    let mut at = RECORD_HEADER_SIZE;
    let data = loop {
        match u32::from(*record.get(at)?) {
            sys::XLR_BLOCK_ID_ORIGIN => at += 1 + size_of::<u16>(),
            sys::XLR_BLOCK_ID_TOPLEVEL_XID => at += 1 + size_of::<u32>(),
            sys::XLR_BLOCK_ID_DATA_SHORT => break at + 1 + size_of::<u8>(),
            sys::XLR_BLOCK_ID_DATA_LONG => break at + 1 + size_of::<u32>(),
            _ => return None,
        }
    };
    *record.get_mut(data + offset!(xl_tblspc_create_rec.ts_path))? = 0;
    seal(record);
    Some(Oid::new(u32::read(&record[data..])))
}

#[cfg(test)]
mod tests {
    use super::super::segment::page_header;
    use super::*;
    use crate::layout::set;

    #[test]
    fn a_record_is_found_and_changed_wherever_the_page_ends() {
        let data = [&77u32.to_ne_bytes()[..], b"/somewhere\0"].concat();
        let head = [sys::XLR_BLOCK_ID_DATA_SHORT as u8, data.len() as u8];
        let mut record = [&[0; RECORD_HEADER_SIZE][..], &head, &data].concat();
        let length = record.len();
        set!(record, XLogRecord.xl_tot_len, length as u32);
        set!(record, XLogRecord.xl_rmid, sys::RM_TBLSPC_ID as u8);
        seal(&mut record);

        for next in [Lsn::of_segment(2), Lsn::of_segment(2) + 2 * WAL_PAGE_SIZE as u64] {
            for room in (8..64).step_by(8) {
                let first = Lsn::new(next.get() - WAL_PAGE_SIZE as u64);
                let before = WAL_PAGE_SIZE - room - SHORT_PAGE_HEADER_SIZE;
                let mut wal = page_header(first, 1, before as u32);
                wal.resize(WAL_PAGE_SIZE - room, 0xff);
                wal.extend(&record);
                wal.resize(2 * WAL_PAGE_SIZE, 0);
                let header = page_header(next, 1, length.saturating_sub(room) as u32);
                wal.splice(WAL_PAGE_SIZE..WAL_PAGE_SIZE, header);
                let find = |wal: &[u8]| {
                    let (pages, _) = wal.as_chunks();
                    <[_; 1]>::try_from(tablespace_creations(&pages[0], &pages[1])).ok().unwrap()
                };

                let [found] = find(&wal);
                assert_eq!((found.tablespace, next - found.lsn), (Oid::new(77), room as u64));
                assert!(found.edits.iter().any(|(at, new)| (wal[*at], *new) == (b'/', 0)));
                found.edits.iter().for_each(|(at, new)| wal[*at] = *new);
                assert!(
                    find(&wal)[0].edits.is_empty(),
                    "its checksum is right, and it has no path"
                );
            }
        }
    }
}
