//! Turns the WAL of a stock primary into WAL that a branch can have, with the same LSNs.
//!
//! Three things in stock's WAL never occur in a branch's: a timeline other than the first, the path
//! of a tablespace, and a record that a crash left unfinished.

use bytes::{BufMut, BytesMut};

use super::record::seal;
use super::segment::page_header;
use super::{
    RECORD_HEADER_SIZE, Record, SHORT_PAGE_HEADER_SIZE, TIMELINE, WAL_PAGE_SIZE, WalDecoder,
    WalError,
};
use crate::layout::{get, offset, set};
use crate::{Lsn, sys};

/// Decodes a stock primary's WAL, and gives each record as a branch must have it.
#[derive(Debug)]
pub struct ForeignDecoder {
    decoder: WalDecoder,
    system_id: u64,
    /// The start of a page, which is held back until its header can be changed.
    header: Vec<u8>,
    /// The end and the start of the last record that was given.
    end: Lsn,
    last_record: Option<Lsn>,
}

impl ForeignDecoder {
    /// `end` is the end of a record that this decoder has given, and `last_record` its start.
    pub fn new(end: Lsn, last_record: Option<Lsn>, system_id: u64) -> ForeignDecoder {
        let decoder = WalDecoder::new(end, None, Some(system_id));
        ForeignDecoder { decoder, system_id, header: Vec::new(), end, last_record }
    }

    /// The end of the bytes consumed.
    pub fn position(&self) -> Lsn {
        self.decoder.position() + self.header.len() as u64
    }

    /// Works like [`WalDecoder::next_record`]. Do not call it again after an error.
    pub fn next_record(&mut self, input: &mut &[u8]) -> Result<Option<Record>, WalError> {
        while !input.is_empty() {
            let offset = self.position().page_offset();
            let record = if offset < SHORT_PAGE_HEADER_SIZE {
                let bytes = input.len().min(SHORT_PAGE_HEADER_SIZE - offset);
                self.header.extend(input.split_off(..bytes).unwrap_or_default());
                self.pass_header().map(|()| None)
            } else {
                let mut page = &input[..input.len().min(WAL_PAGE_SIZE - offset)];
                let (offered, record) = (page.len(), self.decoder.next_record(&mut page));
                *input = &input[offered - page.len()..];
                record
            };
            if let Some(record) = record? {
                return self.adapt(record).map(Some);
            }
        }
        Ok(None)
    }

    /// The pages after a segment switch have no headers, but the decoder does not look at those.
    fn pass_header(&mut self) -> Result<(), WalError> {
        if self.header.len() < SHORT_PAGE_HEADER_SIZE {
            return Ok(());
        }
        let mut header = std::mem::take(&mut self.header);
        let info = get!(header, XLogPageHeaderData.xlp_info);
        let overwrites = sys::XLP_FIRST_IS_OVERWRITE_CONTRECORD as u16;
        if info & overwrites != 0 {
            self.decoder = WalDecoder::new(self.decoder.position(), None, Some(self.system_id));
        }
        set!(header, XLogPageHeaderData.xlp_info, info & !overwrites);
        set!(header, XLogPageHeaderData.xlp_tli, TIMELINE);
        self.decoder.next_record(&mut &header[..]).map(drop)
    }

    fn adapt(&mut self, record: Record) -> Result<Record, WalError> {
        let (start, previous) = (self.end.next_record_start(), record.previous());
        let overwrites = record.is_xlog(sys::XLOG_OVERWRITE_CONTRECORD);
        // If our last record is a filler, the source's last record lies inside it.
        let follows = self.last_record.is_none_or(|last| (last..self.end).contains(&previous));
        if !follows || !overwrites && record.start() != start {
            let reason = format!("the record does not continue the WAL that ends at {}", self.end);
            return Err(WalError::new(record.start(), reason));
        }
        let previous = self.last_record.replace(start).unwrap_or(previous);
        self.end = record.end();

        let is_checkpoint = record.is_xlog(sys::XLOG_CHECKPOINT_SHUTDOWN)
            || record.is_xlog(sys::XLOG_CHECKPOINT_ONLINE);
        let has_path = (u32::from(record.rmgr_id()), u32::from(record.info()))
            == (sys::RM_TBLSPC_ID, sys::XLOG_TBLSPC_CREATE);
        let mut bytes = if overwrites {
            filler(start, record.end())
        } else if is_checkpoint || has_path || previous != record.previous() {
            // This also shows that the fields below are there.
            record.effect()?;
            BytesMut::from(&record.bytes()[..])
        } else {
            return Ok(record);
        };
        let main_data = bytes.len() - record.main_data().len();
        if is_checkpoint {
            set!(bytes[main_data..], CheckPoint.ThisTimeLineID, TIMELINE);
            set!(bytes[main_data..], CheckPoint.PrevTimeLineID, TIMELINE);
        } else if has_path {
            // An empty path makes the tablespace an in-place one.
            bytes[main_data + offset!(xl_tblspc_create_rec.ts_path)..].fill(0);
        }
        set!(bytes, XLogRecord.xl_prev, previous.get());
        seal(&mut bytes);
        Record::parse(start, self.end, bytes.freeze())
    }
}

/// A record that does nothing, in place of an unfinished one and of the record that disowns that.
fn filler(start: Lsn, end: Lsn) -> BytesMut {
    let pages = (start.page_start().get()..end.get()).step_by(WAL_PAGE_SIZE).skip(1);
    let headers: usize = pages.map(|page| Lsn::new(page).page_header_size()).sum();
    let length = (end - start) as usize - headers;
    let mut bytes = BytesMut::zeroed(RECORD_HEADER_SIZE);
    set!(bytes, XLogRecord.xl_tot_len, length as u32);
    set!(bytes, XLogRecord.xl_rmid, sys::RM_XLOG_ID as u8);
    set!(bytes, XLogRecord.xl_info, sys::XLOG_NOOP as u8);
    bytes.put_u8(sys::XLR_BLOCK_ID_DATA_LONG as u8);
    bytes.put_u32_ne((length - bytes.len() - size_of::<u32>()) as u32);
    bytes.resize(length, 0);
    bytes
}

impl Record {
    /// Appends the WAL from the end of the record before to this one's end.
    pub fn encode(&self, system_id: u64, out: &mut BytesMut) {
        let (mut at, mut rest) = (self.start().canonical(), &self.bytes()[..]);
        while !rest.is_empty() {
            if at.page_offset() == 0 {
                let continued = if at < self.start() { 0 } else { rest.len() as u32 };
                out.put_slice(&page_header(at, system_id, continued));
                at = at.next_record_start();
            }
            let bytes = rest.len().min(WAL_PAGE_SIZE - at.page_offset());
            out.put_slice(rest.split_off(..bytes).unwrap_or_default());
            at += bytes as u64;
        }
        out.put_bytes(0, (self.end() - at) as usize);
    }

    /// If this record ends a base backup, the LSN at which that backup began.
    pub fn ended_backup(&self) -> Option<Lsn> {
        let start = self.main_data().try_into().ok().filter(|_| self.is_xlog(sys::XLOG_BACKUP_END));
        start.map(u64::from_ne_bytes).map(Lsn::new)
    }
}
