//! What every redo routine is given: a record, and one of its blocks.

use super::page::Page;
use crate::wal::BlockRef;
use crate::{PAGE_SIZE, Record};

/// A record, and the block of it that is being rebuilt.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub record: &'a Record,
    pub block: &'a BlockRef,
}

impl<'a> Change<'a> {
    pub fn id(self) -> u32 {
        self.block.id.into()
    }

    pub fn data(self) -> &'a [u8] {
        self.record.block_data(self.block)
    }

    /// The main data, if it has at least this many bytes for `get!`.
    pub fn main(self, bytes: u32) -> Option<&'a [u8]> {
        Some(self.record.main_data()).filter(|data| data.len() >= bytes as usize)
    }

    pub fn block_number(self, id: u32) -> Option<u32> {
        let blocks = self.record.blocks();
        blocks.iter().find(|block| u32::from(block.id) == id).map(|block| block.tag.block)
    }

    /// The page to change: a new one with this much special space, or else the one that is there.
    pub fn open<'p>(self, page: &'p mut [u8; PAGE_SIZE], new: Option<usize>) -> Option<Page<'p>> {
        match (self.block.will_init, new) {
            (true, Some(special)) => Some(Page::init(page, special)),
            (false, None) => Page::open(page),
            _ => None,
        }
    }
}

/// Whether any of these bits is set. Postgres's constants are all `u32` to us.
pub fn has(flags: impl Into<u32>, bits: u32) -> bool {
    flags.into() & bits != 0
}
