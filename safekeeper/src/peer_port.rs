//! The port on which a member hears from the others.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::{Bytes, BytesMut};
use flint_proto::frame::{ErrorCode, Frame, HELLO_BYTES_MAX, put_error, read_frame};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::block_in_place;
use tokio::time::timeout;

use crate::admission::may_vote;
use crate::checksums::CHUNK_BYTES;
use crate::listen::{HANDSHAKE_WAIT, Port, log_client_event, say_goodbye, secure};
use crate::lobby::Visitor;
use crate::member::{LEADER_WAIT, Member};
use crate::peer::{
    Answer, Connection, IDLE_WAIT, PROTOCOL, PeerError, PeerHello, Purpose, Request, Unavailable,
    appends,
};
use crate::transfer;

const CONNECTIONS_MAX: u32 = 256;

pub async fn serve(member: Arc<Member>, listener: TcpListener) -> anyhow::Result<()> {
    let handle = |socket, visitor| handle(member.clone(), socket, visitor);
    Port::new(PROTOCOL.name, CONNECTIONS_MAX, 1)
        .serve(listener, member.shutdown.clone(), handle)
        .await
}

async fn handle(member: Arc<Member>, socket: TcpStream, visitor: Visitor) {
    let Some((socket, client)) = secure(socket).await else { return };
    let mut connection = Connection::new(socket);
    let session = converse(&member, &mut connection, &visitor);
    let Some(result) = member.shutdown.run_until_cancelled(session).await else { return };
    let mut out: BytesMut = connection.out;
    match result {
        Ok(()) => {}
        Err(PeerError::Closed | PeerError::Silent(_)) => return,
        Err(error) => {
            log_client_event(format_args!("closing the peer connection from {client}: {error}"));
            let refused = matches!(error, PeerError::Refused(_));
            let code = if refused { ErrorCode::Refused } else { ErrorCode::Retry };
            put_error(&mut out, code, &error.to_string());
        }
    }
    say_goodbye(connection.frames.get_mut(), &out).await;
}

async fn converse(
    member: &Member,
    connection: &mut Connection,
    visitor: &Visitor,
) -> Result<(), PeerError> {
    let hello = read_frame(connection.frames.get_mut(), HELLO_BYTES_MAX);
    let hello = tokio::select! {
        hello = timeout(HANDSHAKE_WAIT, hello) => hello,
        limit = visitor.eviction() => return Err(PeerError::Busy(limit)),
    };
    let hello = hello.map_err(|_| PeerError::Busy("no hello came in time".into()))?;
    let hello = hello.map_err(|error| PeerError::Refused(error.to_string()))?;
    let hello = check_hello(member, hello.ok_or(PeerError::Closed)?).map_err(PeerError::Refused)?;
    visitor.leave();
    // This is how a member that waits to be added learns whom to ask.
    if hello.group.is_some() {
        member.peers.get_at(hello.from, &hello.address);
    }
    connection.send(&()).await?;
    match hello.purpose {
        Purpose::Appends | Purpose::Snapshot if !is_own(member, hello.group) => Err(not_admitted()),
        Purpose::Appends => appends::receive(&member.raft, connection).await,
        Purpose::Requests => answer_requests(member, hello, connection).await,
        Purpose::Snapshot => {
            transfer::receive(&member.raft, member.incoming.clone(), connection).await
        }
    }
}

fn check_hello(member: &Member, frame: Frame) -> Result<PeerHello, String> {
    let stranger = || "this port speaks Flint's peer protocol".to_owned();
    let body = PROTOCOL.check_hello(frame).map_err(|error| error.to_string())?;
    let (hello, token) = postcard::take_from_bytes(&body).map_err(|_| stranger())?;
    let PeerHello { from, to, group, .. } = hello;
    if !member.token.matches(token) {
        Err("the token is wrong".into())
    } else if to != member.id {
        Err(format!("this is member {}, not member {to}", member.id))
    } else if from == member.id {
        Err(format!("both have the id {from}"))
    } else if group.zip(member.admission.group()).is_some_and(|(theirs, ours)| theirs != ours) {
        Err("the two have disks of different groups; empty the one that is out of date".into())
    } else {
        Ok(hello)
    }
}

fn is_own(member: &Member, group: Option<u64>) -> bool {
    group.is_some() && group == member.admission.group()
}

async fn answer_requests(
    member: &Member,
    PeerHello { from, group, .. }: PeerHello,
    connection: &mut Connection,
) -> Result<(), PeerError> {
    loop {
        match connection.receive(IDLE_WAIT).await? {
            Request::Report => connection.send(&member.report().await).await?,
            _ if !is_own(member, group) => return Err(not_admitted()),
            Request::PreVote(request, is_outgoing) | Request::Vote(request, is_outgoing)
                if !may_vote(
                    member.admission.floor(),
                    member.membership().membership(),
                    (&request, is_outgoing),
                ) =>
            {
                return Err(not_admitted());
            }
            Request::Pulse => *member.pulse_from.lock() = Some(from),
            Request::TransferLeader(request) => {
                let answer = member.raft.handle_transfer_leader(request).await;
                connection.send(&answer.map_err(PeerError::stopping)?).await?;
            }
            // A member that has been removed must serve nobody, and its disk must stop no writes.
            Request::Call(_) if !member.peers.is_member(from) => {
                connection.send(&Err::<Answer, _>(Unavailable::NoLeader)).await?;
            }
            Request::Feedback(..) if !member.peers.is_member(from) => connection.send(&()).await?,
            Request::Chunk(branch, range) => {
                let mut wal =
                    vec![0; range.end.saturating_sub(range.start).min(CHUNK_BYTES) as usize];
                let known = match member.handles.find(branch) {
                    Ok(handle) => range.start < handle.position.borrow().end,
                    Err(_) => member.handles.is_moving(branch),
                };
                let mut files = member.sources.segments.reader(branch);
                let found = known && block_in_place(|| files.read(range.start, &mut wal)).is_ok();
                connection.send(&found.then(|| Bytes::from(wal))).await?;
            }
            Request::PreVote(request, _) => {
                let answer = member.raft.pre_vote(request).await.map_err(PeerError::stopping)?;
                connection.send(&answer).await?;
            }
            Request::Vote(request, _) => {
                let answer = member.raft.vote(request).await.map_err(PeerError::stopping)?;
                connection.send(&answer).await?;
            }
            Request::Call(call) => {
                let late = || Unavailable::NoAnswer("it has no quorum".into());
                let answer = timeout(LEADER_WAIT, member.answer(call)).await;
                connection.send(&answer.unwrap_or_else(|_| Err(late()))).await?;
            }
            Request::Feedback(report, streams) => {
                if let Some(peer) = member.peers.get(from) {
                    peer.has_readers.store(report.streams > 0, Ordering::Relaxed);
                }
                member.feedback.receive(*report);
                if let Some(streams) = streams {
                    member.standbys.receive(from, streams);
                }
                connection.send(&()).await?;
            }
        }
    }
}

fn not_admitted() -> PeerError {
    PeerError::Busy("a member with an empty disk cannot take part in that yet".into())
}
