//! The unit of redo: one page, and the records to apply to it.

use bytes::{Bytes, BytesMut};
use flint_pg::{BlockTag, Lsn, PAGE_SIZE};

#[derive(Debug, Clone)]
pub struct RedoJob {
    pub block: BlockTag,
    /// `None` is a page of zeros: the first record has to initialise it, unless it is a map's.
    pub base: Option<Bytes>,
    /// Oldest first: the end of each record, and the whole record.
    pub records: Vec<(Lsn, Bytes)>,
}

impl RedoJob {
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
