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

    /// Appends the page to `out`. Returns whether it is as the pool would give it, which it is if
    /// every record is one that needs no Postgres.
    pub fn apply_natively(&self, out: &mut BytesMut) -> bool {
        let start = out.len();
        out.extend_from_slice(self.base.as_deref().unwrap_or_default());
        let fits = self.base.is_none() || out.len() == start + PAGE_SIZE;
        out.resize(start + PAGE_SIZE, 0);
        let page = out.last_chunk_mut().expect("it has just been added");
        let apply =
            |(end, record): &(Lsn, _)| flint_pg::redo::apply(page, self.block, *end, record);
        fits && self.records.iter().map(apply).all(|applied| applied.is_some())
    }
}
