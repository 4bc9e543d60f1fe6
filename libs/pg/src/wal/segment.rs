//! Segment files and page headers.

use super::{SEGMENT_SIZE, TIMELINE, WAL_PAGE_SIZE};
use crate::layout::set;
use crate::{Lsn, sys};

const SEGMENTS_PER_LOG: u64 = (1 << 32) / SEGMENT_SIZE as u64;

/// The name of the file of the segment with this number.
pub fn segment_file_name(number: u64) -> String {
    format!("{TIMELINE:08X}{:08X}{:08X}", number / SEGMENTS_PER_LOG, number % SEGMENTS_PER_LOG)
}

/// The segment number in a name that [`segment_file_name`] could have made.
pub fn parse_segment_file_name(name: &str) -> Option<u64> {
    let part = |range| u32::from_str_radix(name.get(range)?, 16).ok().map(u64::from);
    let number = part(8..16)? * SEGMENTS_PER_LOG + part(16..24)?;
    (segment_file_name(number) == name).then_some(number)
}

/// The header of the page at `page`, which begins with the last `continued` bytes of a record.
pub(crate) fn page_header(page: Lsn, system_id: u64, continued: u32) -> Vec<u8> {
    let mut header = vec![0; page.page_header_size()];
    let mut info = if continued > 0 { sys::XLP_FIRST_IS_CONTRECORD } else { 0 };
    if page.segment_offset() == 0 {
        info |= sys::XLP_LONG_HEADER;
        set!(header, XLogLongPageHeaderData.xlp_sysid, system_id);
        set!(header, XLogLongPageHeaderData.xlp_seg_size, SEGMENT_SIZE as u32);
        set!(header, XLogLongPageHeaderData.xlp_xlog_blcksz, WAL_PAGE_SIZE as u32);
    }
    set!(header, XLogPageHeaderData.xlp_magic, sys::XLOG_PAGE_MAGIC as u16);
    set!(header, XLogPageHeaderData.xlp_info, info as u16);
    set!(header, XLogPageHeaderData.xlp_tli, TIMELINE);
    set!(header, XLogPageHeaderData.xlp_pageaddr, page.get());
    set!(header, XLogPageHeaderData.xlp_rem_len, continued);
    header
}

/// The page headers, with their offsets, that let Postgres go on from the
/// record end `lsn` in a segment that is otherwise zero. The bytes of its page
/// before `lsn` pass as the tail of a record. A segment boundary needs none.
pub fn start_headers(lsn: Lsn, system_id: u64) -> Vec<(usize, Vec<u8>)> {
    let mut headers = Vec::new();
    let page = lsn.page_start();
    if page.segment_offset() != 0 {
        headers.push((0, page_header(lsn.segment_start(), system_id, 0)));
    }
    if lsn != page {
        let tail = lsn.page_offset().saturating_sub(lsn.page_header_size());
        headers.push((page.segment_offset(), page_header(page, system_id, tail as u32)));
    }
    headers
}

/// Gives WAL that begins at a segment's start to another cluster. No record's CRC covers the id.
pub fn set_system_id(wal: &mut [u8], system_id: u64) {
    for segment in wal.chunks_mut(SEGMENT_SIZE) {
        set!(segment, XLogLongPageHeaderData.xlp_sysid, system_id);
    }
}
