//! The page protocol, as the server speaks it. The client is in the extension.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flint_pg::{BlockNumber, BlockTag, Fork, FullXid, Lsn, Oid, RelFileLocator};

use crate::frame::{Frame, FrameError, Protocol, put_frame};
use crate::kept::get_relation;

pub const PROTOCOL: Protocol = Protocol { name: "page", magic: *b"FLPG", version: 1 };

pub const READ_BLOCKS_MAX: u16 = 128;
/// The longest frame that the server reads after the hello. Every request is shorter.
pub const REQUEST_BYTES_MAX: usize = 64;
const FORK_MISSING: u32 = u32::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum SlruKind {
    Xact = 0,
    MultiXactOffsets = 1,
    MultiXactMembers = 2,
    CommitTs = 3,
    Csn = 4,
}

impl SlruKind {
    pub fn from_number(number: u8) -> Option<SlruKind> {
        use SlruKind::*;
        [Xact, MultiXactOffsets, MultiXactMembers, CommitTs, Csn].get(usize::from(number)).copied()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Request {
    pub lsn: Lsn,
    /// The client's promise: the answer is the same at every LSN from here to `lsn`.
    pub unchanged_since: Lsn,
    pub query: Query,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Query {
    /// Asks for the size of each fork.
    Sizes(RelFileLocator),
    /// `count` is 1 to [`READ_BLOCKS_MAX`], and `first + count` does not overflow.
    Read {
        rel: RelFileLocator,
        fork: Fork,
        first: BlockNumber,
        count: u16,
        /// The reader sees no older transaction as running. 0 asks for no heap hints.
        oldest_running_xid: FullXid,
    },
    /// `page` is numbered as Postgres numbers it.
    SlruPage { kind: SlruKind, page: u64 },
    /// A filter that is `None` matches every database or tablespace.
    DatabaseSize { database: Option<Oid>, tablespace: Option<Oid> },
    /// The tag's block is the chunk's number.
    UnloggedChunk(BlockTag),
}

impl Request {
    pub fn decode(mut frame: Frame) -> Result<Request, FrameError> {
        let malformed = |text| Err(FrameError::Malformed(text));
        let body = &mut frame.body;
        let lsn = Lsn::new(body.try_get_u64_le()?);
        let unchanged_since = Lsn::new(body.try_get_u64_le()?);
        let query = match frame.tag {
            b'S' => Query::Sizes(get_relation(body)?),
            b'R' => {
                let (rel, fork) = (get_relation(body)?, get_fork(body)?);
                let (first, count) = (body.try_get_u32_le()?, body.try_get_u16_le()?);
                if !(1..=READ_BLOCKS_MAX).contains(&count) {
                    return malformed(format!(
                        "a read is 1 to {READ_BLOCKS_MAX} blocks, not {count}"
                    ));
                }
                if first.checked_add(count.into()).is_none() {
                    return malformed("the read goes past the highest block number".into());
                }
                let oldest_running_xid = FullXid::new(body.try_get_u64_le()?);
                Query::Read { rel, fork, first, count, oldest_running_xid }
            }
            b'L' => {
                let kind = body.try_get_u8()?;
                let Some(kind) = SlruKind::from_number(kind) else {
                    return malformed(format!("there is no SLRU of kind {kind}"));
                };
                Query::SlruPage { kind, page: body.try_get_u64_le()? }
            }
            b'D' => {
                let some = |oid| (oid != 0).then(|| Oid::new(oid));
                let database = some(body.try_get_u32_le()?);
                Query::DatabaseSize { database, tablespace: some(body.try_get_u32_le()?) }
            }
            b'U' => {
                let (rel, fork) = (get_relation(body)?, get_fork(body)?);
                Query::UnloggedChunk(BlockTag { rel, fork, block: body.try_get_u32_le()? })
            }
            tag => return malformed(format!("there is no request with the tag {tag:#04x}")),
        };
        frame.finish()?;
        Ok(Request { lsn, unchanged_since, query })
    }
}

fn get_fork(body: &mut Bytes) -> Result<Fork, FrameError> {
    let fork = body.try_get_u8()?;
    Fork::from_number(fork).ok_or_else(|| FrameError::Malformed(format!("there is no fork {fork}")))
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reply {
    /// The answer to a good hello.
    Ready,
    /// The size of each fork, by fork number, or `None` where the fork does not exist.
    Sizes([Option<BlockNumber>; 4]),
    /// Every page is its version at `lsn`, perhaps with more hint bits.
    Pages { lsn: Lsn, pages: Vec<Bytes> },
    /// The page, or `None` if it does not exist.
    SlruPage(Option<Bytes>),
    /// `blocks` counts all forks.
    DatabaseSize { blocks: u64, relations: u64 },
    /// The chunk as the primary logged it, or no bytes if there is none.
    UnloggedChunk(Bytes),
}

impl Reply {
    /// Returns the pages that must be sent after `out`, if it did not copy them there.
    pub fn encode(self, out: &mut BytesMut) -> Vec<Bytes> {
        match self {
            Reply::Ready => put_frame(out, b'K', |_| {}),
            Reply::Sizes(sizes) => put_frame(out, b's', |out| {
                sizes.iter().for_each(|size| out.put_u32_le(size.unwrap_or(FORK_MISSING)));
            }),
            Reply::Pages { lsn, pages } => {
                let body_bytes = size_of::<u64>() + pages.iter().map(Bytes::len).sum::<usize>();
                out.put_u32_le(1 + body_bytes as u32);
                out.put_u8(b'r');
                out.put_u64_le(lsn.get());
                // A single page is copied, because under TLS each part that is written is a packet.
                let [page] = &pages[..] else { return pages };
                out.put_slice(page);
            }
            Reply::SlruPage(page) => {
                put_frame(out, b'l', |out| out.put_slice(page.as_deref().unwrap_or_default()));
            }
            Reply::DatabaseSize { blocks, relations } => put_frame(out, b'd', |out| {
                out.put_u64_le(blocks);
                out.put_u64_le(relations);
            }),
            Reply::UnloggedChunk(chunk) => put_frame(out, b'u', |out| out.put_slice(&chunk)),
        }
        Vec::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(fork: u8, first: u32, count: u16, extra: &[u8]) -> Result<Request, String> {
        let mut body = BytesMut::new();
        [9, 8].into_iter().for_each(|lsn| body.put_u64_le(lsn));
        [1663, 5, 16384].into_iter().for_each(|oid| body.put_u32_le(oid));
        body.put_u8(fork);
        body.put_u32_le(first);
        body.put_u16_le(count);
        body.put_u64_le(700);
        body.put_slice(extra);
        Request::decode(Frame { tag: b'R', body: body.freeze() }).map_err(|error| error.to_string())
    }

    #[test]
    fn a_read_is_checked_once_at_the_entrance() {
        let rel = RelFileLocator::new(1663, 5, 16384);
        let oldest_running_xid = FullXid::new(700);
        let query = Query::Read { rel, fork: Fork::Vm, first: 7, count: 128, oldest_running_xid };
        let expected = Request { lsn: Lsn::new(9), unchanged_since: Lsn::new(8), query };
        assert_eq!(read(2, 7, 128, &[]), Ok(expected));
        assert!(read(4, 7, 1, &[]).unwrap_err().contains("no fork 4"));
        assert!(read(0, 7, 0, &[]).unwrap_err().contains("not 0"));
        assert!(read(0, 7, 129, &[]).unwrap_err().contains("not 129"));
        assert!(read(0, u32::MAX, 1, &[]).unwrap_err().contains("highest block"));
        assert!(read(0, 7, 1, &[0]).unwrap_err().contains("1 bytes too many"));
    }
}
