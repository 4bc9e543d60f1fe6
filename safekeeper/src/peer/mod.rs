//! The protocol between members.
//!
//! It has the push protocol's frames and errors. After the hello each frame is a
//! postcard-encoded message, and a connection serves the one purpose that its hello named.

mod appends;
mod client;
mod server;
mod transfer;

use std::io;
use std::ops::Range;
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::frame::{ErrorCode, Protocol, TAG_ERROR, put_frame};
use flint_service::tls;
use futures_util::{FutureExt, StreamExt};
use openraft::raft::VoteRequest;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

pub use self::client::{Peer, Peers};
pub use self::server::serve;
pub use self::transfer::Source;
use crate::feedback::Report;
use crate::listen::flush;
use crate::member::Call;
use crate::raft::{MemberId, Types};
use crate::standbys::Streams;

const PROTOCOL: Protocol = Protocol { name: "peer", magic: *b"FLRP", version: 2 };
const TAG_MESSAGE: u8 = b'M';
/// Bounds a snapshot, which has 20 kB of checksums for each gigabyte that is not trimmed.
const FRAME_BYTES_MAX: usize = 64 << 20;
/// How long a member may take to read a message, or to answer it. An answer can need a sync.
const ANSWER_WAIT: Duration = Duration::from_secs(10);
/// A server closes a connection that is unused for this long.
const IDLE_WAIT: Duration = Duration::from_secs(60);

/// What follows the magic and the version in the hello. The token follows it.
#[derive(Serialize, Deserialize)]
struct Introduction {
    from: MemberId,
    to: MemberId,
    purpose: Purpose,
    /// `None` from a member that has not joined yet, which may only ask for standings.
    group: Option<u64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Purpose {
    /// Pipelined `AppendEntriesRequest`s, each with its result, until one fails.
    Appends,
    /// `Request`s, one at a time.
    Requests,
    /// One snapshot with its WAL.
    Snapshot,
}

#[derive(Serialize, Deserialize)]
enum Request {
    PreVote(VoteRequest<Types>),
    Vote(VoteRequest<Types>),
    Call(Call),
    Feedback(Report, Streams),
    Standing,
    /// The member's own copy, unchecked.
    Chunk(BranchId, Range<Lsn>),
}

#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the connection was closed")]
    Closed,
    #[error("nothing came within {0:?}")]
    Silent(Duration),
    #[error("{0}")]
    Busy(String),
    /// It will be the same the next time: a wrong token, version or message.
    #[error("{0}")]
    Refused(String),
}

fn not_admitted() -> PeerError {
    PeerError::Busy("a member with an empty disk cannot take part in that yet".into())
}

struct Connection {
    frames: FramedRead<tls::Stream, LengthDelimitedCodec>,
    out: BytesMut,
}

impl Connection {
    fn new(socket: tls::Stream) -> Connection {
        let mut codec = LengthDelimitedCodec::builder();
        let frames = codec.little_endian().max_frame_length(FRAME_BYTES_MAX).new_read(socket);
        Connection { frames, out: BytesMut::new() }
    }

    async fn flush(&mut self) -> Result<(), PeerError> {
        Ok(flush(self.frames.get_mut(), &mut self.out, ANSWER_WAIT).await?)
    }

    async fn send(&mut self, message: &impl Serialize) -> Result<(), PeerError> {
        put_frame(&mut self.out, TAG_MESSAGE, |out| {
            postcard::to_io(message, out.writer()).expect("writing to memory cannot fail");
        });
        self.flush().await
    }

    /// Safe to cancel.
    async fn receive<T: DeserializeOwned>(&mut self, wait: Duration) -> Result<T, PeerError> {
        let next = timeout(wait, self.frames.next()).await.map_err(|_| PeerError::Silent(wait))?;
        let mut frame = next.ok_or(PeerError::Closed)??;
        let malformed = || PeerError::Refused("the message is not of the peer protocol".into());
        match frame.try_get_u8() {
            Ok(TAG_MESSAGE) => postcard::from_bytes(&frame).map_err(|_| malformed()),
            Ok(TAG_ERROR) => {
                let code = frame.try_get_u8().map_err(|_| malformed())?;
                let text = String::from_utf8_lossy(&frame).into_owned();
                let busy = code == ErrorCode::Retry as u8;
                Err(if busy { PeerError::Busy(text) } else { PeerError::Refused(text) })
            }
            _ => Err(malformed()),
        }
    }

    /// For a connection that expects nothing: whether the other side has kept it open.
    fn is_usable(&mut self) -> bool {
        self.frames.next().now_or_never().is_none()
    }
}

pub fn decode_as_every_message(bytes: &[u8]) {
    fn decode<T: DeserializeOwned>(bytes: &[u8]) {
        postcard::from_bytes::<T>(bytes).ok();
    }
    decode::<Introduction>(bytes);
    decode::<Request>(bytes);
    decode::<Result<crate::member::Answer, crate::member::Unavailable>>(bytes);
    decode::<openraft::raft::VoteResponse<Types>>(bytes);
    decode::<openraft::raft::AppendEntriesRequest<Types>>(bytes);
    decode::<openraft::raft::StreamAppendResult<Types>>(bytes);
    decode::<(crate::raft::Vote, crate::snapshot::Manifest)>(bytes);
    decode::<transfer::Wanted>(bytes);
    decode::<crate::admission::Standing>(bytes);
}
