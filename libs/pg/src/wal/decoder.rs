//! Turns a stream of WAL into records.

use bytes::BytesMut;

use super::shorten::{Cut, HEAD_BYTES};
use super::{Record, WalError, WalScanner};
use crate::Lsn;
use crate::layout::get;

/// Small records share allocations of this size.
const BUFFER_BYTES: usize = 32 << 10;

/// A [`WalScanner`] that keeps each record's bytes. It holds no more than it has
/// been fed of one record, whatever length that record claims.
#[derive(Debug)]
pub struct WalDecoder {
    scanner: WalScanner,
    record: BytesMut,
    shortens: bool,
    /// Where the record in progress is cut.
    cut: Option<Cut>,
    failure: Option<WalError>,
}

impl WalDecoder {
    /// The arguments are those of [`WalScanner::new`].
    pub fn new(end: Lsn, last_record: Option<Lsn>, system_id: Option<u64>) -> WalDecoder {
        let scanner = WalScanner::new(end, last_record, system_id);
        let record = BytesMut::with_capacity(BUFFER_BYTES);
        WalDecoder { scanner, record, shortens: false, cut: None, failure: None }
    }

    /// Makes the decoder drop the end of a large record where replay does not read it. That end is
    /// still checked against the CRC. What remains is a valid record with the same LSNs and effect.
    pub fn shortening(self) -> WalDecoder {
        WalDecoder { shortens: true, ..self }
    }

    /// How long the record in progress will be once it is whole, as far as its head tells.
    pub fn record_bytes(&self) -> usize {
        match self.cut {
            Some(cut) => cut.length,
            None if self.record.len() <= HEAD_BYTES => self.record.len(),
            None => get!(self.record, XLogRecord.xl_tot_len) as usize,
        }
    }

    /// The end of the bytes consumed, which may be inside a record.
    pub fn position(&self) -> Lsn {
        self.scanner.position()
    }

    /// Consumes `input`, the bytes at `position`, up to the end of the next
    /// record. `None` means that all of it is consumed and more is needed. After
    /// an error, every call gives that error.
    pub fn next_record(&mut self, input: &mut &[u8]) -> Result<Option<Record>, WalError> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.advance(input).inspect_err(|error| self.failure = Some(error.clone()))
    }

    fn advance(&mut self, input: &mut &[u8]) -> Result<Option<Record>, WalError> {
        while !input.is_empty() {
            let step = self.scanner.step(input)?;
            self.keep(step.record_bytes);
            if let Some((start, end)) = step.completed {
                if let Some(cut) = self.cut.take() {
                    cut.seal(&mut self.record);
                }
                let bytes = self.record.split().freeze();
                if bytes.len() > BUFFER_BYTES {
                    // Let go of the large allocation together with its record.
                    self.record = BytesMut::with_capacity(BUFFER_BYTES);
                }
                return Record::parse(start, end, bytes).map(Some);
            }
        }
        Ok(None)
    }

    fn keep(&mut self, bytes: &[u8]) {
        let before = self.record.len();
        self.record.extend_from_slice(bytes);
        if self.shortens && (before..self.record.len()).contains(&HEAD_BYTES) && self.cut.is_none()
        {
            self.cut = Cut::of(&self.record);
        }
        if let Some(cut) = self.cut {
            self.record.truncate(cut.length);
        }
    }
}
