//! Tells computes where their branch ends, for fresh reads. This protocol shares the push port.
//!
//! An answer must cover all that any leader had acknowledged when the question arrived. The leader
//! gives it from a lease. A follower that has answered it votes for nobody else for `VOTE_LEASE`,
//! even if it restarts or loses its disk. So no other leader can exist yet, if a quorum has
//! answered a message that was sent less than [`LEASE`] ago.
//!
//! That holds while the members change. openraft counts the quorum of the leader's newest
//! membership, both halves of a joint one, and no learner. Any membership that can still elect a
//! leader shares a majority with it. A leader that has been removed hands over, which frees the
//! followers early. It stops answering first, and `network` then waits out its last `lull`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, BytesMut};
use flint_pg::Lsn;
use flint_proto::credential::Grant;
use flint_proto::frame::{ErrorCode, Frame, FrameError, Hello, Protocol, put_frame, read_frame};
use openraft::LinearizerOption;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep_until, timeout};

use crate::branch::{Rejection, WalPosition};
use crate::handle::BranchHandle;
use crate::listen::flush;
use crate::lobby::Visitor;
use crate::member::{LEADER_WAIT, Member};
use crate::seats::Seat;

pub const PROTOCOL: Protocol = Protocol { name: "fresh read", magic: *b"FLFR", version: 1 };
const TAG_QUESTION: u8 = b'Q';
const TAG_ANSWER: u8 = b'q';

/// This outlasts the pause between heartbeats. It is a third of what the followers promise, so their
/// clocks may run nearly three times as fast as the leader's.
pub const LEASE: Duration = Duration::from_millis(80);
const _: () = assert!(3 * LEASE.as_millis() <= crate::raft::VOTE_LEASE.as_millis());
/// A leader whose quorum does not answer in this time may have been replaced.
const QUORUM_WAIT: Duration = Duration::from_millis(650);
/// A connection that is silent for this long gives up its seat.
const IDLE_WAIT: Duration = Duration::from_secs(10);

/// The error with which a connection ends.
type Farewell = (ErrorCode, String);

/// Answers each question in turn. `seat` is the caller's, to keep until the socket is closed.
pub async fn serve(
    member: &Member,
    hello: Frame,
    (mut reader, mut writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    out: &mut BytesMut,
    visitor: &Visitor,
    seat: &mut Option<Seat>,
) -> Result<Farewell, FrameError> {
    let hello = Hello::decode(PROTOCOL, hello)?;
    if let Err(text) = check_credential(member, &hello) {
        return Ok((ErrorCode::Refused, text));
    }
    *seat = member.ports.askers.take(hello.tenant).inspect(|_| visitor.leave()).ok();
    loop {
        let question = timeout(IDLE_WAIT, read_frame(&mut reader, 2)).await;
        let wants_promise = match question.unwrap_or(Ok(None))? {
            Some(Frame { tag: TAG_QUESTION, mut body }) => body.try_get_u8()? != 0,
            Some(_) => return Err(FrameError::Malformed("expected a question".into())),
            None => return Ok((ErrorCode::Retry, "no question came in time".into())),
        };
        let handle = match current_handle(member, &hello).await {
            Ok(handle) => handle,
            Err(farewell) => return Ok(farewell),
        };
        let WalPosition { epoch, end, accepted, .. } = *handle.position.borrow();
        let promise = match wants_promise {
            true => handle.lull.lock().promise((epoch, accepted), Instant::now()),
            false => Duration::ZERO,
        };
        put_frame(out, TAG_ANSWER, |out| {
            out.put_u64_le(epoch);
            out.put_u64_le(end.get());
            out.put_u64_le(promise.as_micros() as u64);
        });
        // Idle sessions may have all of a tenant's seats, and must not keep the others waiting.
        let Some(seat) = seat else {
            return Ok((ErrorCode::Retry, "the tenant has no seat for this connection".into()));
        };
        flush(&mut writer, out, IDLE_WAIT).await?;
        seat.wait_for_turn().await;
    }
}

/// Every append to a branch passes through here before it is proposed.
pub async fn keep_promise(handle: &BranchHandle, epoch: u64, end: Lsn) {
    let promised_until = handle.lull.lock().note_append((epoch, end), Instant::now());
    if let Some(until) = promised_until {
        sleep_until(until.into()).await;
    }
}

fn check_credential(member: &Member, hello: &Hello) -> Result<(), String> {
    let claims = member.token.verify(&hello.token).map_err(|it| it.to_string())?;
    let is_allowed = claims.is_none_or(|it| {
        it.is_for(hello.tenant, hello.branch) && matches!(it.grant, Grant::Primary | Grant::Replica)
    });
    match is_allowed {
        true => Ok(()),
        false => Err("the credential is not that of this branch's primary or replica".into()),
    }
}

/// Returns the branch once this member has applied all that any leader has acknowledged.
async fn current_handle(member: &Member, hello: &Hello) -> Result<Arc<BranchHandle>, Farewell> {
    let catch_up = async {
        // Once the lease has run out, this sends heartbeats and waits for a quorum's answers.
        let lease = LinearizerOption::new(Some(LEASE), true).with_wait_timeout(QUORUM_WAIT);
        let committed = member.raft.get_local_read_linearizer(lease).await.ok()?;
        committed.await_ready(&member.raft).await.ok()
    };
    if !matches!(timeout(LEADER_WAIT, catch_up).await, Ok(Some(_))) {
        return Err((ErrorCode::Retry, "this safekeeper is not a leader with a quorum".into()));
    }
    match member.handles.get(hello.branch) {
        Some(handle) if handle.origin.tenant == hello.tenant => Ok(handle),
        None if !member.handles.is_deleted(hello.branch) => {
            Err((ErrorCode::Retry, Rejection::Elsewhere(hello.branch).to_string()))
        }
        _ => Err((ErrorCode::Refused, Rejection::NoBranch(hello.branch).to_string())),
    }
}
