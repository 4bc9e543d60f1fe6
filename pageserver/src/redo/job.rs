//! The unit of redo: one page, and the records to apply to it.

use bytes::{Bytes, BytesMut};
use flint_pg::{BlockTag, Lsn, PAGE_SIZE};

#[derive(Debug, Clone)]
pub struct RedoJob {
    pub block: BlockTag,
    /// The page before the records, or `None` for zeros. Unless it is a map's page, the first
    /// record must then initialise it.
    pub base: Option<Bytes>,
    /// Each record's end and its bytes, oldest first.
    pub records: Vec<(Lsn, Bytes)>,
}

impl RedoJob {
    /// The memory that the records take.
    pub fn bytes(&self) -> usize {
        self.records.iter().map(|record| size_of_val(record) + record.1.len()).sum()
    }

    /// The page as the pool would give it, if every record is one that needs no Postgres.
    pub fn apply_natively(&self) -> Option<BytesMut> {
        let mut page = self.base.as_deref().map_or_else(|| BytesMut::zeroed(PAGE_SIZE), From::from);
        let bytes: &mut [u8; PAGE_SIZE] = (&mut page[..]).try_into().ok()?;
        for (end, record) in &self.records {
            flint_pg::redo::apply(bytes, self.block, *end, record)?;
        }
        Some(page)
    }
}
