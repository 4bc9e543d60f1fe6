//! The parts that every record has: header, block references and main data.

use std::ops::Range;

use bytes::Bytes;

use super::{RECORD_HEADER_SIZE, WalError};
use crate::layout::{Reader, get, offset, set};
use crate::{BlockTag, Fork, Lsn, PAGE_SIZE, RelFileLocator, Xid, page, sys};

/// One whole record, checked against its CRC and split into its parts.
#[derive(Debug, Clone)]
pub struct Record {
    start: Lsn,
    end: Lsn,
    bytes: Bytes,
    blocks: Vec<BlockRef>,
    main_data_length: usize,
    origin: u16,
    top_xid: Xid,
}

/// A block that a record registers. A record can register one block twice.
#[derive(Debug, Clone)]
pub struct BlockRef {
    pub id: u8,
    pub tag: BlockTag,
    /// Whether redo builds the page from nothing.
    pub will_init: bool,
    pub image: Option<Image>,
    data: Range<usize>,
}

#[derive(Debug, Clone)]
pub struct Image {
    /// Whether redo restores the image. One that is only for `wal_consistency_checking` it ignores.
    pub apply: bool,
    pub compressed: bool,
    hole: Range<usize>,
    bytes: Range<usize>,
}

impl BlockRef {
    /// Whether redo of this record gives the same page whatever the page was before.
    pub fn determines_page(&self) -> bool {
        self.will_init || self.image.as_ref().is_some_and(|image| image.apply)
    }

    pub(super) fn payload_end(&self) -> usize {
        self.data.end
    }
}

impl Record {
    /// Splits a record whose length and CRC the scanner has checked.
    pub(super) fn parse(start: Lsn, end: Lsn, bytes: Bytes) -> Result<Record, WalError> {
        Record::split(start, end, bytes)
            .map_err(|reason| WalError::new(start, format!("record is malformed: {reason}")))
    }

    /// Checks and splits what [`bytes`](Self::bytes) once gave. Its start is not known.
    pub(crate) fn from_stored(end: Lsn, bytes: Bytes) -> Option<Record> {
        let header = bytes.get(..RECORD_HEADER_SIZE)?;
        let is_whole = get!(header, XLogRecord.xl_tot_len) as usize == bytes.len()
            && crc(&bytes) == get!(header, XLogRecord.xl_crc);
        is_whole.then(|| Record::parse(Lsn::ZERO, end, bytes).ok())?
    }

    /// Parses the block and data headers, as `DecodeXLogRecord` does.
    fn split(start: Lsn, end: Lsn, bytes: Bytes) -> Result<Record, String> {
        let mut reader = Reader(&bytes[RECORD_HEADER_SIZE..]);
        let (mut blocks, mut payload) = (Vec::new(), 0);
        let (mut main_data_length, mut origin, mut top_xid) = (0, 0, Xid::INVALID);
        while reader.0.len() > payload {
            match u32::from(reader.scalar::<u8>()?) {
                sys::XLR_BLOCK_ID_DATA_SHORT => {
                    main_data_length = reader.scalar::<u8>()?.into();
                    break;
                }
                sys::XLR_BLOCK_ID_DATA_LONG => {
                    main_data_length = reader.scalar::<u32>()? as usize;
                    break;
                }
                sys::XLR_BLOCK_ID_ORIGIN => origin = reader.scalar()?,
                sys::XLR_BLOCK_ID_TOPLEVEL_XID => top_xid = Xid::new(reader.scalar()?),
                id @ ..=sys::XLR_MAX_BLOCK_ID => {
                    let block = parse_block(&mut reader, id as u8, blocks.last(), payload)?;
                    payload = block.data.end;
                    blocks.push(block);
                }
                id => return Err(format!("it has the invalid block id {id}")),
            }
        }
        if reader.0.len() != payload + main_data_length {
            return Err("its parts do not add up to its length".into());
        }

        let headers = bytes.len() - reader.0.len();
        let shift = |range: &mut Range<usize>| *range = range.start + headers..range.end + headers;
        for block in &mut blocks {
            shift(&mut block.data);
            if let Some(image) = &mut block.image {
                shift(&mut image.bytes);
            }
        }
        Ok(Record { start, end, bytes, blocks, main_data_length, origin, top_xid })
    }

    pub fn start(&self) -> Lsn {
        self.start
    }

    /// Postgres's `EndRecPtr`: the LSN that redo puts on pages.
    pub fn end(&self) -> Lsn {
        self.end
    }

    /// The whole record with its header, and without page headers or padding.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn previous(&self) -> Lsn {
        Lsn::new(get!(self.bytes, XLogRecord.xl_prev))
    }

    /// The record's xid, which is invalid if the record belongs to no transaction.
    pub fn xid(&self) -> Xid {
        Xid::new(get!(self.bytes, XLogRecord.xl_xid))
    }

    /// With `wal_level = logical`, a subtransaction's first record names its top-level xid.
    pub fn top_xid(&self) -> Option<Xid> {
        self.top_xid.is_valid().then_some(self.top_xid)
    }

    /// The replication origin, or 0.
    pub fn origin(&self) -> u16 {
        self.origin
    }

    pub fn rmgr_id(&self) -> u8 {
        get!(self.bytes, XLogRecord.xl_rmid)
    }

    /// The resource manager's bits of `xl_info`.
    pub fn info(&self) -> u8 {
        get!(self.bytes, XLogRecord.xl_info) & sys::XLR_RMGR_INFO_MASK as u8
    }

    /// Whether `wal_consistency_checking` asks redo to compare its pages with the images.
    pub(crate) fn checks_consistency(&self) -> bool {
        u32::from(get!(self.bytes, XLogRecord.xl_info)) & sys::XLR_CHECK_CONSISTENCY != 0
    }

    pub fn blocks(&self) -> &[BlockRef] {
        &self.blocks
    }

    pub fn main_data(&self) -> &[u8] {
        &self.bytes[self.bytes.len() - self.main_data_length..]
    }

    /// The data of one of this record's blocks.
    pub fn block_data(&self, block: &BlockRef) -> &[u8] {
        &self.bytes[block.data.clone()]
    }

    /// The image of one of this record's blocks with its hole zeroed, unless it is compressed.
    pub fn restore_image(&self, block: &BlockRef) -> Option<Vec<u8>> {
        let image = block.image.as_ref().filter(|image| !image.compressed)?;
        let (before, after) = self.bytes[image.bytes.clone()].split_at(image.hole.start);
        let mut page = Vec::with_capacity(PAGE_SIZE);
        page.extend_from_slice(before);
        page.resize(image.hole.end, 0);
        page.extend_from_slice(after);
        Some(page)
    }

    /// The page as redo would leave it, if that takes no redo routine. Other
    /// records can go on to change a page after they restore its image.
    pub fn final_image(&self, block: &BlockRef) -> Option<Vec<u8>> {
        if !(self.is_xlog(sys::XLOG_FPI) || self.is_xlog(sys::XLOG_FPI_FOR_HINT)) {
            return None;
        }
        let mut page = self.restore_image(block)?;
        // A page that was never initialised is valid only while it is all zeros.
        if !page::is_new(&page) {
            page::set_lsn(&mut page, self.end);
        }
        Some(page)
    }

    /// Whether redo ignores this block: with `full_page_writes` off, a hint's record has no image.
    pub fn ignores(&self, block: &BlockRef) -> bool {
        self.is_xlog(sys::XLOG_FPI_FOR_HINT) && block.image.is_none()
    }

    /// Whether this is a heap record, which shows that its relations are heaps.
    pub fn is_heap(&self) -> bool {
        matches!(u32::from(self.rmgr_id()), sys::RM_HEAP_ID | sys::RM_HEAP2_ID)
    }

    pub(crate) fn is_xlog(&self, info: u32) -> bool {
        (u32::from(self.rmgr_id()), u32::from(self.info())) == (sys::RM_XLOG_ID, info)
    }
}

pub(super) fn crc(record: &[u8]) -> u32 {
    let body = crc32c::crc32c(&record[RECORD_HEADER_SIZE..]);
    crc32c::crc32c_append(body, &record[..offset!(XLogRecord.xl_crc)])
}

/// Gives a record that has been changed its new CRC.
pub(super) fn seal(record: &mut [u8]) {
    let sum = crc(record);
    set!(record, XLogRecord.xl_crc, sum);
}

/// The ranges count from the end of the record's headers; this block's begin at `payload`.
pub(super) fn parse_block(
    reader: &mut Reader,
    id: u8,
    previous: Option<&BlockRef>,
    payload: usize,
) -> Result<BlockRef, String> {
    if previous.is_some_and(|previous| previous.id >= id) {
        return Err(format!("block {id} is out of order"));
    }
    let flags = u32::from(reader.scalar::<u8>()?);
    let fork = (flags & sys::BKPBLOCK_FORK_MASK) as u8;
    let fork = Fork::from_number(fork).ok_or_else(|| format!("block {id} is in fork {fork}"))?;
    let length = usize::from(reader.scalar::<u16>()?);
    if (flags & sys::BKPBLOCK_HAS_DATA != 0) != (length > 0) {
        return Err(format!("the flags of block {id} contradict its {length} bytes of data"));
    }
    let image =
        (flags & sys::BKPBLOCK_HAS_IMAGE != 0).then(|| parse_image(reader, payload)).transpose()?;
    let rel = if flags & sys::BKPBLOCK_SAME_REL == 0 {
        read_locator(reader.take_struct::<sys::RelFileLocator>()?)
    } else {
        previous.ok_or_else(|| format!("block {id} has no relation"))?.tag.rel
    };
    let block = reader.scalar()?;
    if block == u32::MAX {
        return Err(format!("block {id} has an invalid number"));
    }
    let data = image.as_ref().map_or(payload, |image| image.bytes.end);
    Ok(BlockRef {
        id,
        tag: BlockTag { rel, fork, block },
        will_init: flags & sys::BKPBLOCK_WILL_INIT != 0,
        image,
        data: data..data + length,
    })
}

fn parse_image(reader: &mut Reader, payload: usize) -> Result<Image, String> {
    const COMPRESSED: u32 =
        sys::BKPIMAGE_COMPRESS_PGLZ | sys::BKPIMAGE_COMPRESS_LZ4 | sys::BKPIMAGE_COMPRESS_ZSTD;
    let length = usize::from(reader.scalar::<u16>()?);
    let hole_offset = usize::from(reader.scalar::<u16>()?);
    let info = u32::from(reader.scalar::<u8>()?);
    let (has_hole, compressed) = (info & sys::BKPIMAGE_HAS_HOLE != 0, info & COMPRESSED != 0);
    let hole_length = match (compressed, has_hole) {
        (true, true) => reader.scalar::<u16>()?.into(),
        (true, false) => 0,
        (false, _) => PAGE_SIZE.saturating_sub(length),
    };
    let hole = hole_offset..hole_offset + hole_length;
    let valid = length <= PAGE_SIZE - usize::from(compressed)
        && hole.end <= PAGE_SIZE
        && has_hole == (hole_offset > 0)
        && has_hole == (hole_length > 0);
    if !valid {
        return Err(format!("an image has flags {info:#x}, {length} bytes and the hole {hole:?}"));
    }
    let apply = info & sys::BKPIMAGE_APPLY != 0;
    Ok(Image { apply, compressed, hole, bytes: payload..payload + length })
}

pub(crate) fn read_locator(bytes: &[u8]) -> RelFileLocator {
    RelFileLocator::new(
        get!(bytes, RelFileLocator.spcOid),
        get!(bytes, RelFileLocator.dbOid),
        get!(bytes, RelFileLocator.relNumber),
    )
}
