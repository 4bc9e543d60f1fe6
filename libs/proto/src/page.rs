//! The page protocol, as the server speaks it. The client is in the extension.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flint_pg::{BlockNumber, BlockTag, Fork, FullXid, Lsn, Oid, PAGE_SIZE, RelFileLocator};

use crate::frame::{Frame, FrameError, Protocol, put_frame};
use crate::kept::get_relation;

pub const PROTOCOL: Protocol = Protocol { name: "page", magic: *b"FLPG", version: 3 };

pub const READ_BLOCKS_MAX: u16 = 128;
/// The longest frame that the server reads after the hello. Every request is shorter.
pub const REQUEST_BYTES_MAX: usize = 64 + 4 * READ_BLOCKS_MAX as usize;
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

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    pub lsn: Lsn,
    /// The client's promise: the answer is the same at every LSN from here to `lsn`.
    pub unchanged_since: Lsn,
    pub query: Query,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Query {
    /// Asks for the size of each fork.
    Sizes(RelFileLocator),
    /// There are 1 to [`READ_BLOCKS_MAX`] blocks, in ascending order.
    Read {
        rel: RelFileLocator,
        fork: Fork,
        blocks: Vec<BlockNumber>,
        /// The reader sees no older transaction as running. 0 asks for no heap hints.
        oldest_running_xid: FullXid,
        /// No snapshot on the reader's server is older. 0 asks for no standby-safe flags.
        oldest_snapshot: Lsn,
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
                let oldest_running_xid = FullXid::new(body.try_get_u64_le()?);
                let oldest_snapshot = Lsn::new(body.try_get_u64_le()?);
                let blocks = Vec::from_iter(std::iter::from_fn(|| body.try_get_u32_le().ok()));
                let count = blocks.len();
                if !(1..=READ_BLOCKS_MAX.into()).contains(&count) {
                    return malformed(format!(
                        "a read is 1 to {READ_BLOCKS_MAX} blocks, not {count}"
                    ));
                }
                if !blocks.is_sorted_by(|earlier, later| earlier < later) {
                    return malformed("the blocks of a read must ascend".into());
                }
                Query::Read { rel, fork, blocks, oldest_running_xid, oldest_snapshot }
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
    /// The pages one after the other. Each is its version at `lsn`, perhaps with more hint bits.
    Pages { lsn: Lsn, pages: Bytes },
    /// The page, or `None` if it does not exist.
    SlruPage(Option<Bytes>),
    /// `blocks` counts all forks.
    DatabaseSize { blocks: u64, relations: u64 },
    /// The chunk as the primary logged it, or no bytes if there is none.
    UnloggedChunk(Bytes),
}

impl Reply {
    /// Returns the pages that must be sent after `out`, if it did not copy them there.
    pub fn encode(self, out: &mut BytesMut) -> Bytes {
        match self {
            Reply::Ready => put_frame(out, b'K', |_| {}),
            Reply::Sizes(sizes) => put_frame(out, b's', |out| {
                sizes.iter().for_each(|size| out.put_u32_le(size.unwrap_or(FORK_MISSING)));
            }),
            Reply::Pages { lsn, pages } => {
                let body_bytes = size_of::<u64>() + pages.len();
                out.put_u32_le(1 + body_bytes as u32);
                out.put_u8(b'r');
                out.put_u64_le(lsn.get());
                // A single page is copied, because under TLS each part that is written is a packet.
                if pages.len() > PAGE_SIZE {
                    return pages;
                }
                out.put_slice(&pages);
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
        Bytes::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(fork: u8, blocks: &[u32], extra: &[u8]) -> Result<Request, String> {
        let mut body = BytesMut::new();
        [9, 8].into_iter().for_each(|lsn| body.put_u64_le(lsn));
        [1663, 5, 16384].into_iter().for_each(|oid| body.put_u32_le(oid));
        body.put_u8(fork);
        [700, 6].into_iter().for_each(|limit| body.put_u64_le(limit));
        blocks.iter().for_each(|block| body.put_u32_le(*block));
        body.put_slice(extra);
        Request::decode(Frame { tag: b'R', body: body.freeze() }).map_err(|error| error.to_string())
    }

    #[test]
    fn a_read_is_checked_once_at_the_entrance() {
        let rel = RelFileLocator::new(1663, 5, 16384);
        let (oldest_running_xid, oldest_snapshot) = (FullXid::new(700), Lsn::new(6));
        let (fork, blocks) = (Fork::Vm, vec![7, 9]);
        let query = Query::Read { rel, fork, blocks, oldest_running_xid, oldest_snapshot };
        let expected = Request { lsn: Lsn::new(9), unchanged_since: Lsn::new(8), query };
        assert_eq!(read(2, &[7, 9], &[]), Ok(expected));
        assert!(read(4, &[7], &[]).unwrap_err().contains("no fork 4"));
        assert!(read(0, &[], &[]).unwrap_err().contains("not 0"));
        assert!(read(0, &Vec::from_iter(0..129), &[]).unwrap_err().contains("not 129"));
        assert!(read(0, &[7, 7], &[]).unwrap_err().contains("must ascend"));
        assert!(read(0, &[7], &[0]).unwrap_err().contains("1 bytes too many"));
    }
}
