//! Turns a stream of WAL into records.

use bytes::BytesMut;

use super::{Record, WalError, WalScanner};
use crate::Lsn;

/// Small records share allocations of this size.
const BUFFER_BYTES: usize = 32 << 10;

/// A [`WalScanner`] that keeps each record's bytes. It holds no more than it has
/// been fed of one record, whatever length that record claims.
#[derive(Debug)]
pub struct WalDecoder {
    scanner: WalScanner,
    record: BytesMut,
    failure: Option<WalError>,
}

impl WalDecoder {
    /// The arguments are those of [`WalScanner::new`].
    pub fn new(end: Lsn, last_record: Option<Lsn>, system_id: Option<u64>) -> WalDecoder {
        let scanner = WalScanner::new(end, last_record, system_id);
        WalDecoder { scanner, record: BytesMut::with_capacity(BUFFER_BYTES), failure: None }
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
            self.record.extend_from_slice(step.record_bytes);
            if let Some((start, end)) = step.completed {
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
}
