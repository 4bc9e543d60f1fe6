//! The protocol between members.
//!
//! It has the push protocol's frames and errors. After the hello each frame is a
//! postcard-encoded message, and a connection serves the one purpose that its hello named.

pub mod appends;
mod client;
mod set;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::frame::{ErrorCode, Protocol, TAG_ERROR, put_frame};
use flint_proto::safekeeper_api::{BranchStatus, Members, WalUsage};
use flint_service::tls;
use futures_util::{FutureExt, StreamExt};
use openraft::errors::{RPCError, Unreachable};
use openraft::raft::{TransferLeaderRequest, VoteRequest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

pub use self::client::{OwnIdentity, Peer};
pub use self::set::Peers;
use crate::branch::{Command, Outcome, Rejection};
use crate::feedback::FeedbackReport;
use crate::listen::flush;
use crate::membership::Addresses;
use crate::raft::{MemberId, Types};
use crate::standbys::StandbyReport;

pub const PROTOCOL: Protocol = Protocol { name: "peer", magic: *b"FLRP", version: 6 };
const TAG_MESSAGE: u8 = b'M';
/// This limit bounds a snapshot, which has 20 kB of checksums for each untrimmed gigabyte.
const FRAME_BYTES_MAX: usize = 64 << 20;
/// How long a member may take to read a message, or to answer it. An answer can need a sync.
pub const ANSWER_WAIT: Duration = Duration::from_secs(10);
/// A server closes a connection that is unused for this long.
pub const IDLE_WAIT: Duration = Duration::from_secs(60);

/// What follows the magic and the version in the hello. The token follows it.
#[derive(Serialize, Deserialize)]
pub struct PeerHello {
    pub from: MemberId,
    /// The address that the sender advertises.
    pub address: String,
    pub to: MemberId,
    pub purpose: Purpose,
    /// A member that has not joined yet has no group, and may only ask for a `Report`.
    pub group: Option<u64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Purpose {
    /// The client pipelines `AppendEntriesRequest`s, and gets each one's result, until one fails.
    Appends,
    /// The client sends `Request`s, one at a time.
    Requests,
    /// The client sends one snapshot with its WAL.
    Snapshot,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The flag says that the candidate is not a voter in its own newest membership.
    PreVote(VoteRequest<Types>, bool),
    Vote(VoteRequest<Types>, bool),
    TransferLeader(TransferLeaderRequest<Types>),
    /// Says that the leader's process is running. It gets no answer.
    Pulse,
    Call(Call),
    Feedback(Box<FeedbackReport>, Option<StandbyReport>),
    Report,
    /// Asks for the member's own copy of a chunk of WAL, which it does not check.
    Chunk(BranchId, Range<Lsn>),
}

/// A request that only the leader can answer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Call {
    Propose(Command),
    Statuses(Vec<BranchId>),
    /// Asks for an index at or after that of every entry acknowledged so far.
    ReadIndex,
    Usage,
    /// Says how many bytes of the branch's WAL have left the object store in all.
    Expired(BranchId, u64),
    Members,
    /// Takes the steps towards these voters that are possible now.
    SetMembers {
        wanted: Addresses,
        is_new: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Outcome(Outcome),
    Statuses(BTreeMap<BranchId, Result<BranchStatus, Rejection>>),
    Index(u64),
    /// Every branch's usage, or why the object store could not say what it has.
    Usage(Result<BTreeMap<BranchId, WalUsage>, String>),
    Noted,
    Members(Members),
    /// The change is complete, or this is in its way.
    Changed(Result<(), String>),
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Unavailable {
    /// The call had no effect.
    #[error("this safekeeper has no leader with a quorum")]
    NoLeader,
    /// The call may have had its effect, or may yet have it.
    #[error("the leading safekeeper did not answer: {0}")]
    NoAnswer(String),
    #[error("this safekeeper has been removed from its group")]
    Removed,
    #[error("this safekeeper has not joined a group yet")]
    NotJoined,
}

/// The WAL that a follower needs with a snapshot.
pub type MissingWal = Vec<(BranchId, Range<Lsn>)>;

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
    /// The token, the version or the message is wrong, and will be wrong the next time too.
    #[error("{0}")]
    Refused(String),
}

impl PeerError {
    /// Stands for the error of a call to Raft, which fails only once it has stopped.
    pub fn stopping(_: impl std::error::Error) -> PeerError {
        PeerError::Busy("the member is stopping".into())
    }
}

impl From<PeerError> for RPCError<Types> {
    fn from(error: PeerError) -> RPCError<Types> {
        Unreachable::new(&error).into()
    }
}

pub struct Connection {
    pub frames: FramedRead<tls::Stream, LengthDelimitedCodec>,
    pub out: BytesMut,
}

impl Connection {
    pub fn new(socket: tls::Stream) -> Connection {
        let mut codec = LengthDelimitedCodec::builder();
        let frames = codec.little_endian().max_frame_length(FRAME_BYTES_MAX).new_read(socket);
        Connection { frames, out: BytesMut::new() }
    }

    async fn flush(&mut self) -> Result<(), PeerError> {
        Ok(flush(self.frames.get_mut(), &mut self.out, ANSWER_WAIT).await?)
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), PeerError> {
        put_frame(&mut self.out, TAG_MESSAGE, |out| {
            postcard::to_io(message, out.writer()).expect("writing to memory cannot fail");
        });
        self.flush().await
    }

    /// Waits for the next message. The call is safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&mut self, wait: Duration) -> Result<T, PeerError> {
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

    /// Whether the other side has kept open a connection on which no answer is expected.
    fn is_usable(&mut self) -> bool {
        self.frames.next().now_or_never().is_none()
    }
}

pub fn decode_as_every_message(bytes: &[u8]) {
    fn decode<T: DeserializeOwned>(bytes: &[u8]) {
        postcard::from_bytes::<T>(bytes).ok();
    }
    decode::<PeerHello>(bytes);
    decode::<Request>(bytes);
    decode::<Result<Answer, Unavailable>>(bytes);
    decode::<openraft::raft::VoteResponse<Types>>(bytes);
    decode::<openraft::raft::AppendEntriesRequest<Types>>(bytes);
    decode::<openraft::raft::StreamAppendResult<Types>>(bytes);
    decode::<(crate::raft::Vote, crate::snapshot::Manifest)>(bytes);
    decode::<MissingWal>(bytes);
    decode::<crate::admission::Report>(bytes);
}
