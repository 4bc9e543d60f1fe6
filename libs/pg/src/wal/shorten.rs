//! Cutting off the end of a large record where replay does not read it.
//!
//! Any role can write a record of up to a gigabyte: a logical message, or the old row that an
//! update or a delete logs for logical decoding. Both are at the end of the record's main data.

use super::RECORD_HEADER_SIZE;
use super::record::{BlockRef, parse_block, seal};
use crate::layout::{Reader, Scalar, get, set};
use crate::sys;

/// Records up to this length are left as they are.
pub const WHOLE_BYTES_MAX: usize = 64 << 10;
/// This much of a record has all its headers, and the fixed part of a logical message.
pub const HEAD_BYTES: usize = 2 << 10;
/// The main data that stays. It covers the fixed part of every record that is cut.
const MAIN_DATA_BYTES: usize = 64;

/// Where one record is cut.
#[derive(Debug, Clone, Copy)]
pub struct Cut {
    /// The length of the record that remains.
    pub length: usize,
    /// The offset of the field that has the length of the main data.
    length_field: usize,
}

impl Cut {
    /// Decides from the first [`HEAD_BYTES`] of a record. One that is malformed is not cut, so
    /// that parsing it names the flaw.
    pub fn of(head: &[u8]) -> Option<Cut> {
        let total = get!(head, XLogRecord.xl_tot_len) as usize;
        if total <= WHOLE_BYTES_MAX {
            return None;
        }
        let mut reader = Reader(&head[RECORD_HEADER_SIZE..HEAD_BYTES]);
        let mut last: Option<BlockRef> = None;
        let payload = |last: &Option<BlockRef>| last.as_ref().map_or(0, BlockRef::payload_end);
        loop {
            match u32::from(reader.scalar::<u8>().ok()?) {
                sys::XLR_BLOCK_ID_DATA_LONG => break,
                sys::XLR_BLOCK_ID_ORIGIN => drop(reader.scalar::<u16>().ok()?),
                sys::XLR_BLOCK_ID_TOPLEVEL_XID => drop(reader.scalar::<u32>().ok()?),
                id @ ..=sys::XLR_MAX_BLOCK_ID => {
                    let block = parse_block(&mut reader, id as u8, last.as_ref(), payload(&last));
                    last = Some(block.ok()?);
                }
                _ => return None,
            }
        }
        let length_field = HEAD_BYTES - reader.0.len();
        let main_data_bytes = reader.scalar::<u32>().ok()? as usize;
        let main_data_start = length_field + size_of::<u32>() + payload(&last);
        let main_data = head.get(main_data_start..HEAD_BYTES).unwrap_or_default();
        let is_cut = main_data_start + main_data_bytes == total
            && main_data_bytes > MAIN_DATA_BYTES
            && has_unread_tail(head, main_data);
        is_cut.then_some(Cut { length: main_data_start + MAIN_DATA_BYTES, length_field })
    }

    /// Makes the first `length` bytes of the record a valid record of their own.
    pub fn seal(self, record: &mut [u8]) {
        (MAIN_DATA_BYTES as u32).write(&mut record[self.length_field..]);
        set!(record, XLogRecord.xl_tot_len, self.length as u32);
        seal(record);
    }
}

/// `main_data` is as much of it as the head has.
fn has_unread_tail(header: &[u8], main_data: &[u8]) -> bool {
    let info = u32::from(get!(header, XLogRecord.xl_info)) & sys::XLR_RMGR_INFO_MASK;
    match u32::from(get!(header, XLogRecord.xl_rmid)) {
        // A message that belongs to no database is the server's own, and is kept.
        sys::RM_LOGICALMSG_ID => {
            main_data.len() >= MAIN_DATA_BYTES && get!(main_data, xl_logical_message.dbId) != 0
        }
        sys::RM_HEAP_ID => matches!(
            info & sys::XLOG_HEAP_OPMASK,
            sys::XLOG_HEAP_DELETE
                | sys::XLOG_HEAP_UPDATE
                | sys::XLOG_HEAP_HOT_UPDATE
                | sys::XLOG_HEAP_TRUNCATE
        ),
        sys::RM_XACT_ID => info & sys::XLOG_XACT_OPMASK == sys::XLOG_XACT_INVALIDATIONS,
        sys::RM_STANDBY_ID => info == sys::XLOG_INVALIDATIONS,
        sys::RM_XLOG_ID => info == sys::XLOG_NOOP,
        _ => false,
    }
}
