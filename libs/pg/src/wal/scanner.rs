//! Finds and checks record boundaries in a stream of WAL, in constant memory.

use serde::{Deserialize, Serialize};

use super::{
    LONG_PAGE_HEADER_SIZE, RECORD_BYTES_MAX, RECORD_HEADER_SIZE, SEGMENT_SIZE, TIMELINE,
    WAL_PAGE_SIZE, WalError,
};
use crate::layout::{get, offset};
use crate::{Lsn, sys};

/// Checks page headers, record lengths, `xl_prev` and CRCs. It does not look
/// inside records, so it accepts any resource manager's.
///
/// A record is whole once every byte up to its end has been fed, padding
/// included. For a segment switch that is the rest of the segment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WalScanner {
    /// The next byte to be fed. Invariant: `end <= position`.
    position: Lsn,
    end: Lsn,
    last_record: Option<Lsn>,
    system_id: Option<u64>,
    /// The bytes so far of the current page header. They are in rows, as serde stops at 32 items.
    page_header: [[u8; 8]; LONG_PAGE_HEADER_SIZE / 8],
    /// The record after `end`.
    partial: Partial,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Partial {
    header: [u8; RECORD_HEADER_SIZE],
    /// How many bytes of the record have been seen, header included.
    seen: u32,
    /// The CRC of the bytes seen after the header.
    crc: u32,
    /// The record's end, which is set once the record has been checked and only padding is left.
    end: Option<Lsn>,
}

impl Partial {
    /// The record's length, known after four bytes. Those never cross a page boundary.
    fn length(&self) -> u32 {
        get!(self.header, XLogRecord.xl_tot_len)
    }
}

/// What one step consumed.
pub(super) struct Step<'a> {
    /// The bytes of the current record that were consumed. Page headers and padding give none.
    pub record_bytes: &'a [u8],
    /// The start and end of the record that became whole.
    pub completed: Option<(Lsn, Lsn)>,
}

impl WalScanner {
    /// Starts at `end`, the end of the record that starts at `last_record`.
    /// Without `last_record` the first `xl_prev` need only point backwards, and
    /// without `system_id` the first one seen is expected from then on.
    pub fn new(end: Lsn, last_record: Option<Lsn>, system_id: Option<u64>) -> WalScanner {
        let (page_header, partial) = Default::default();
        WalScanner { position: end, end, last_record, system_id, page_header, partial }
    }

    /// The end of the bytes fed, which may be inside a record.
    pub fn position(&self) -> Lsn {
        self.position
    }

    /// The end of the last whole record.
    pub fn end(&self) -> Lsn {
        self.end
    }

    /// The start of the last whole record.
    pub fn last_record(&self) -> Option<Lsn> {
        self.last_record
    }

    /// Forgets the bytes after the last whole record, so that others can take their place.
    pub fn rewind(&mut self) {
        *self = WalScanner::new(self.end, self.last_record, self.system_id);
    }

    /// Takes the bytes at `position`. On an error it takes none of them.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<(), WalError> {
        let mut next = self.clone();
        while !bytes.is_empty() {
            next.step(&mut bytes)?;
        }
        *self = next;
        Ok(())
    }

    /// Consumes at least one byte of `input`. An error leaves the state undefined.
    pub(super) fn step<'a>(&mut self, input: &mut &'a [u8]) -> Result<Step<'a>, WalError> {
        if !self.end.can_end_record()
            || self.position.checked_add(2 * SEGMENT_SIZE as u64).is_none()
        {
            return Err(WalError::new(self.end, "no record can end at this position"));
        }
        let offset = self.position.page_offset();
        let mut record_bytes: &[u8] = &[];
        if let Some(end) = self.partial.end {
            // The pages after a segment switch have no headers.
            self.take(input, (end - self.position) as usize);
        } else if offset < self.position.page_header_size() {
            self.step_page_header(input)?;
        } else {
            record_bytes = self.step_record(input, WAL_PAGE_SIZE - offset)?;
        }

        let mut completed = None;
        if self.partial.end == Some(self.position) {
            let start = self.end.next_record_start();
            completed = Some((start, self.position));
            self.last_record = Some(start);
            self.end = self.position;
            self.partial = Partial::default();
        }
        Ok(Step { record_bytes, completed })
    }

    fn take<'a>(&mut self, input: &mut &'a [u8], limit: usize) -> &'a [u8] {
        let (taken, rest) = input.split_at(limit.min(input.len()));
        *input = rest;
        self.position += taken.len() as u64;
        taken
    }

    fn step_page_header(&mut self, input: &mut &[u8]) -> Result<(), WalError> {
        let (page, offset) = (self.position.page_start(), self.position.page_offset());
        let missing = page.page_header_size() - offset;
        let taken = self.take(input, missing);
        self.page_header.as_flattened_mut()[offset..][..taken.len()].copy_from_slice(taken);
        if taken.len() == missing {
            let header = std::mem::take(&mut self.page_header);
            self.check_page_header(page, header.as_flattened())
                .map_err(|reason| WalError::new(page, reason))?;
        }
        Ok(())
    }

    fn check_page_header(&mut self, page: Lsn, header: &[u8]) -> Result<(), String> {
        let magic = u32::from(get!(header, XLogPageHeaderData.xlp_magic));
        if magic != sys::XLOG_PAGE_MAGIC {
            return Err(format!("page has magic {magic:04X}, not {:04X}", sys::XLOG_PAGE_MAGIC));
        }
        let address = Lsn::new(get!(header, XLogPageHeaderData.xlp_pageaddr));
        if address != page {
            return Err(format!("page has the address {address}"));
        }
        let timeline = get!(header, XLogPageHeaderData.xlp_tli);
        if timeline != TIMELINE {
            return Err(format!("page is on timeline {timeline}, not {TIMELINE}"));
        }
        let info = u32::from(get!(header, XLogPageHeaderData.xlp_info));
        let long = info & sys::XLP_LONG_HEADER != 0;
        if info & !sys::XLP_ALL_FLAGS != 0 || long != (page.segment_offset() == 0) {
            return Err(format!("page has invalid flags {info:04X}"));
        }
        // Crash recovery writes this after a record that it found cut short. An
        // epoch begins at a record boundary, so no compute ever finds one.
        if info & sys::XLP_FIRST_IS_OVERWRITE_CONTRECORD != 0 {
            return Err("page overwrites an unfinished record, which is not supported".into());
        }
        if long {
            let segment = get!(header, XLogLongPageHeaderData.xlp_seg_size) as usize;
            let block = get!(header, XLogLongPageHeaderData.xlp_xlog_blcksz) as usize;
            if (segment, block) != (SEGMENT_SIZE, WAL_PAGE_SIZE) {
                return Err(format!(
                    "segments and pages are of {segment} and {block} bytes, \
                     not {SEGMENT_SIZE} and {WAL_PAGE_SIZE}"
                ));
            }
            let found = get!(header, XLogLongPageHeaderData.xlp_sysid);
            let expected = *self.system_id.get_or_insert(found);
            if found != expected {
                return Err(format!("segment is from database system {found}, not {expected}"));
            }
        }

        let continues = info & sys::XLP_FIRST_IS_CONTRECORD != 0;
        let found = if continues { get!(header, XLogPageHeaderData.xlp_rem_len) } else { 0 };
        let expected = self.partial.length() - self.partial.seen;
        if found != expected || continues != (expected > 0) {
            return Err(format!("page continues a record for {found} bytes, not {expected}"));
        }
        Ok(())
    }

    fn step_record<'a>(&mut self, input: &mut &'a [u8], room: usize) -> Result<&'a [u8], WalError> {
        let start = self.end.next_record_start();
        let invalid = |reason| WalError::new(start, reason);
        let seen = self.partial.seen as usize;
        let taken;
        if seen < RECORD_HEADER_SIZE {
            taken = self.take(input, room.min(RECORD_HEADER_SIZE - seen));
            self.partial.header[seen..][..taken.len()].copy_from_slice(taken);
            self.partial.seen += taken.len() as u32;
            self.check_record_header(start).map_err(invalid)?;
        } else {
            taken = self.take(input, room.min(self.partial.length() as usize - seen));
            self.partial.crc = crc32c::crc32c_append(self.partial.crc, taken);
            self.partial.seen += taken.len() as u32;
        }

        let Partial { header, seen, crc, .. } = &self.partial;
        if *seen as usize >= RECORD_HEADER_SIZE && *seen == self.partial.length() {
            let crc = crc32c::crc32c_append(*crc, &header[..offset!(XLogRecord.xl_crc)]);
            if crc != get!(header, XLogRecord.xl_crc) {
                return Err(invalid("record has a wrong checksum".into()));
            }
            let switch = u32::from(get!(header, XLogRecord.xl_rmid)) == sys::RM_XLOG_ID
                && u32::from(get!(header, XLogRecord.xl_info)) & sys::XLR_RMGR_INFO_MASK
                    == sys::XLOG_SWITCH;
            let unit = if switch { SEGMENT_SIZE as u64 } else { sys::MAXIMUM_ALIGNOF.into() };
            self.partial.end = Some(Lsn::new(self.position.get().next_multiple_of(unit)));
        }
        Ok(taken)
    }

    /// Checks as much of the header as has been seen.
    fn check_record_header(&self, start: Lsn) -> Result<(), String> {
        let (seen, length) = (self.partial.seen as usize, self.partial.length() as usize);
        if seen >= size_of::<u32>() && !(RECORD_HEADER_SIZE..=RECORD_BYTES_MAX).contains(&length) {
            return Err(format!("record has the impossible length {length}"));
        }
        if seen < RECORD_HEADER_SIZE {
            return Ok(());
        }
        let previous = Lsn::new(get!(self.partial.header, XLogRecord.xl_prev));
        match self.last_record {
            Some(last) if previous != last => Err(format!("record follows {previous}, not {last}")),
            None if previous >= start => Err(format!("record follows the later {previous}")),
            _ => Ok(()),
        }
    }
}
