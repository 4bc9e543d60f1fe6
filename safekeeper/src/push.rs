//! The port to which primaries push their WAL.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::credential::Grant;
use flint_proto::frame::{ErrorCode, FrameError, HELLO_BYTES_MAX, Hello, put_error, read_frame};
use flint_proto::push::{
    Append, FRAME_BYTES_MAX, FeedbackNames, FullDisk, PROTOCOL, Push, PushProgress, Standby,
};
use flint_service::tls;
use openraft::raft::ClientWriteResult;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use crate::allowance::{LARGE_RECORD_BYTES, RecordTooLarge, Request, record_rest};
use crate::branch::{Action, Command, Rejection, WalPosition};
use crate::feedback::ReaderNeeds;
use crate::fresh;
use crate::handle::BranchHandle;
use crate::listen::{HANDSHAKE_WAIT, flush, log_client_event, say_goodbye, secure};
use crate::lobby::Visitor;
use crate::member::{LEADER_WAIT, Member, QUORUM_SILENCE_MAX};
use crate::peer::{Answer, Call};
use crate::raft::{Receipt, Types};
use crate::seats::Seat;
use crate::shares::Shares;
use crate::silence::SilenceClock;

const IN_FLIGHT_APPENDS_MAX: usize = 4096;
/// This interval is half of the silence that the protocol allows.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// How often a primary that has used up its allowance looks whether it may go on.
const TRICKLE_PAUSE: Duration = Duration::from_millis(20);
const WRITE_WAIT: Duration = Duration::from_secs(30);

/// Why a connection ends. The client hears of it unless it is gone.
enum Disconnect {
    Gone(String),
    Error(ErrorCode, String),
}

fn retry(text: &str) -> Disconnect {
    Disconnect::Error(ErrorCode::Retry, text.into())
}

impl From<io::Error> for Disconnect {
    fn from(error: io::Error) -> Disconnect {
        Disconnect::Gone(error.to_string())
    }
}

impl From<FrameError> for Disconnect {
    fn from(error: FrameError) -> Disconnect {
        match error {
            FrameError::Io(error) => error.into(),
            FrameError::Malformed(text) => Disconnect::Error(ErrorCode::Refused, text),
        }
    }
}

impl From<Rejection> for Disconnect {
    fn from(rejection: Rejection) -> Disconnect {
        let code = match rejection {
            Rejection::Fenced { .. } => ErrorCode::Fenced,
            Rejection::WrongStart { .. } | Rejection::Elsewhere(_) => ErrorCode::Retry,
            _ => ErrorCode::Refused,
        };
        Disconnect::Error(code, rejection.to_string())
    }
}

/// The outcome of an append that is in the log or on its way there.
type Proposal = oneshot::Receiver<ClientWriteResult<Types>>;

/// A primary that has been greeted.
struct Primary<'a> {
    hello: &'a Hello,
    handle: &'a BranchHandle,
    seat: &'a Seat,
    silence: &'a SilenceClock,
    needs: watch::Receiver<ReaderNeeds>,
    /// Whether an append waits for its turn, so that the keepalives behind it are not read.
    is_waiting: AtomicBool,
}

struct Server {
    member: Arc<Member>,
    shares: Shares,
    /// TLS handshakes run here, so that a flood of them delays no commit.
    readers: Handle,
    /// The newest connection of each branch and epoch. Replacing one ends it.
    newest: Mutex<HashMap<(BranchId, u64), (CancellationToken, DropGuard)>>,
}

pub async fn serve(
    member: Arc<Member>,
    listener: TcpListener,
    readers: Handle,
) -> anyhow::Result<()> {
    let (port, shutdown) = (member.ports.push, member.shutdown.clone());
    let server =
        Arc::new(Server { member, shares: Shares::default(), readers, newest: Mutex::default() });
    port.serve(listener, shutdown, |socket, visitor| server.clone().handle(socket, visitor)).await
}

impl Server {
    async fn handle(self: Arc<Self>, socket: TcpStream, visitor: Visitor) {
        let handshake = AbortOnDropHandle::new(self.readers.spawn(secure(socket)));
        let Ok(Some((mut socket, client))) = handshake.await else { return };
        let (mut out, ended) = (BytesMut::new(), CancellationToken::new());
        // The seat is kept until the socket is closed.
        let mut seat = None;
        let end = tokio::select! {
            biased;
            () = self.member.shutdown.cancelled() => retry("the safekeeper is shutting down"),
            () = ended.cancelled() => retry("a newer connection has taken this one's place"),
            limit = visitor.eviction() => retry(&limit),
            Err(end) = self.converse(&mut socket, &mut out, &ended, &visitor, &mut seat) => end,
        };
        ended.cancel();
        match end {
            Disconnect::Gone(why) => {
                tracing::debug!("the push connection from {client} ended: {why}")
            }
            Disconnect::Error(code, text) => {
                match code {
                    ErrorCode::Retry => tracing::debug!("sending {client} away: {text}"),
                    _ => log_client_event(format_args!(
                        "closing the push connection from {client}: {text}"
                    )),
                }
                put_error(&mut out, code, &text);
                say_goodbye(&mut socket, &out).await;
            }
        }
    }

    async fn converse(
        &self,
        socket: &mut tls::Stream,
        out: &mut BytesMut,
        ended: &CancellationToken,
        visitor: &Visitor,
        seat: &mut Option<Seat>,
    ) -> Result<Infallible, Disconnect> {
        let (reader, writer) = tokio::io::split(socket);
        let mut reader = BufReader::with_capacity(32 << 10, reader);
        let frame = timeout(HANDSHAKE_WAIT, read_frame(&mut reader, HELLO_BYTES_MAX)).await;
        let frame = frame.map_err(|_| retry("no hello came in time"))??.ok_or_else(closed)?;
        if frame.body.starts_with(&fresh::PROTOCOL.magic) {
            let (code, text) =
                fresh::serve(&self.member, frame, (reader, writer), out, visitor, seat).await?;
            return Err(Disconnect::Error(code, text));
        }
        let hello = Hello::decode(PROTOCOL, frame)?;
        let seat = &*seat.insert(self.admit(&hello, ended)?);
        visitor.leave();
        let accepted = self.greet(&hello).await?;
        let Hello { tenant, branch, epoch, .. } = hello;
        log_client_event(format_args!("epoch {epoch} of branch {branch} continues at {accepted}"));

        let handles = &self.member.handles;
        let handle = handles.get(branch).ok_or_else(|| handles.absence(branch))?;
        let needs = self.member.feedback.watch(tenant, branch);
        let silence = &handles.silence;
        let primary = Primary {
            hello: &hello,
            handle: &handle,
            seat,
            silence,
            needs,
            is_waiting: false.into(),
        };
        primary.note_heartbeat();
        let (proposals, pending) = mpsc::channel(IN_FLIGHT_APPENDS_MAX);
        tokio::select! {
            biased;
            end = self.acknowledge(&primary, accepted, pending, writer, out) => end,
            end = self.propose(&primary, reader, proposals) => end,
        }
    }

    /// Checks the hello, and ends the primary's earlier connection.
    fn admit(&self, hello: &Hello, ended: &CancellationToken) -> Result<Seat, Disconnect> {
        let &Hello { tenant, branch, epoch, .. } = hello;
        let refused = |text: String| Disconnect::Error(ErrorCode::Refused, text);
        let claims =
            self.member.token.verify(&hello.token).map_err(|it| refused(it.to_string()))?;
        if claims.is_some_and(|it| !it.is_for(tenant, branch) || it.grant != Grant::Primary) {
            return Err(refused("the credential is not that of this branch's primary".into()));
        }
        // The greeting checks this too, but only after the branch's own connection has been ended.
        if self.member.handles.get(branch).is_some_and(|handle| handle.origin.tenant != tenant) {
            return Err(Rejection::OtherTenant(tenant).into());
        }
        {
            // The earlier connection stops proposing, and the greeting follows its appends
            // through the log. So none of them can move the position after it is reported.
            let mut newest = self.newest.lock();
            if newest.len() == newest.capacity() {
                newest.retain(|_, (ended, _)| !ended.is_cancelled());
            }
            newest.insert((branch, epoch), (ended.clone(), ended.clone().drop_guard()));
        }
        self.member.ports.primaries.take(tenant).map_err(refused)
    }

    /// Returns where the primary continues.
    async fn greet(&self, &Hello { tenant, branch, epoch, .. }: &Hello) -> Result<Lsn, Disconnect> {
        let greeting = Call::Propose(Command { branch, action: Action::Greet { tenant, epoch } });
        self.member.await_election().await;
        match timeout(LEADER_WAIT, self.member.answer(greeting)).await {
            Ok(Ok(Answer::Outcome(Err(Rejection::NoBranch(_))))) => {
                Err(self.member.handles.absence(branch).into())
            }
            Ok(Ok(Answer::Outcome(outcome))) => Ok(outcome?.accepted),
            _ => Err(not_leader()),
        }
    }

    async fn propose(
        &self,
        primary: &Primary<'_>,
        mut reader: impl AsyncRead + Unpin,
        proposals: mpsc::Sender<Proposal>,
    ) -> Result<Infallible, Disconnect> {
        let Primary { hello, handle, .. } = primary;
        let share = self.shares.of(hello.tenant);
        loop {
            // A flood of keepalives must not keep the thread, although it is read from a buffer.
            tokio::task::consume_budget().await;
            let frame = read_frame(&mut reader, FRAME_BYTES_MAX).await?.ok_or_else(closed)?;
            primary.note_heartbeat();
            let Append { mut start, mut wal } = match Push::decode(frame)? {
                Push::Append(append) => append,
                Push::Keepalive => continue,
                Push::Goodbye => {
                    handle.ended_epoch.fetch_max(hello.epoch, Ordering::Release);
                    return Err(closed());
                }
            };
            if start.checked_add(wal.len() as u64).is_none() {
                return Err(Rejection::InvalidWal(format!("no WAL can start at {start}")).into());
            }
            primary.is_waiting.store(true, Ordering::Relaxed);
            fresh::keep_promise(handle, hello.epoch, start + wal.len() as u64).await;
            let (sent_bytes, mut allowed) = (wal.len(), 0);
            while !wal.is_empty() {
                if allowed == 0 {
                    allowed = self.await_allowance(primary, start, &wal).await?;
                }
                let room = proposals.reserve().await.map_err(|_| closed())?;
                let ticket = share.admit(allowed).await;
                self.member.await_lease(QUORUM_SILENCE_MAX).await;
                let mut piece = wal.split_to(ticket.bytes);
                // The log's bound on memory counts only the piece, so it must not keep the frame.
                if piece.len() < sent_bytes {
                    piece = Bytes::copy_from_slice(&piece);
                }
                let action = Action::Append { epoch: hello.epoch, start, wal: piece };
                (start, allowed) = (start + ticket.bytes as u64, allowed - ticket.bytes);
                let (command, (outcome, proposal)) =
                    (Command { branch: hello.branch, action }, oneshot::channel());
                let proposed =
                    self.member.raft.client_write_ff(command, Some(Receipt { outcome, ticket }));
                proposed.await.map_err(|_| not_leader())?;
                room.send(proposal);
            }
            primary.is_waiting.store(false, Ordering::Relaxed);
        }
    }

    /// Returns how many bytes of `wal` may be appended: all, unless writes are refused.
    async fn await_allowance(
        &self,
        primary: &Primary<'_>,
        start: Lsn,
        wal: &[u8],
    ) -> Result<usize, Disconnect> {
        let &Hello { tenant, branch, .. } = primary.hello;
        loop {
            let Some(why) = primary.needs.borrow().full else { return Ok(wal.len()) };
            if why == FullDisk::TenantLimit && self.member.feedback.is_lenient(tenant) {
                return Ok(wal.len());
            }
            let WalPosition { end, accepted, .. } = *primary.handle.position.borrow();
            let record_rest = record_rest(start, wal);
            let request = Request {
                tenant,
                branch,
                why,
                primaries: primary.seat.tenant_count(),
                wanted: wal.len(),
                record_stored: accepted - end,
                record_rest,
                room: self.member.feedback.room(),
                // This sum looks at every branch, and matters only for a large record.
                trimmable_bytes: match record_rest > LARGE_RECORD_BYTES {
                    true => self.member.handles.trimmable_bytes(tenant),
                    false => 0,
                },
            };
            let allowed = self.member.allowances.lock().take(request, Instant::now());
            match allowed {
                Ok(0) => sleep(TRICKLE_PAUSE).await,
                Ok(bytes) => return Ok(bytes),
                Err(RecordTooLarge) => {
                    let megabytes = (request.record_stored + request.record_rest) >> 20;
                    let text = format!(
                        "a safekeeper's disk has no room for a WAL record of {megabytes} MB"
                    );
                    return Err(Disconnect::Error(ErrorCode::Failed, text));
                }
            }
        }
    }

    async fn acknowledge(
        &self,
        primary: &Primary<'_>,
        mut accepted: Lsn,
        mut pending: mpsc::Receiver<Proposal>,
        mut writer: impl AsyncWrite + Unpin,
        out: &mut BytesMut,
    ) -> Result<Infallible, Disconnect> {
        let Primary { hello, handle, .. } = primary;
        let mut epoch = handle.epoch.subscribe();
        epoch.mark_changed();
        let mut feedback = primary.needs.clone();
        let mut ticks = interval(PROGRESS_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.reset();
        let mut oldest: Option<Proposal> = None;
        let (mut news, mut names, mut standbys) = (true, FeedbackNames::default(), Vec::new());
        loop {
            // Everything that is ready comes before the write, so one message covers a whole group.
            tokio::select! {
                           biased;
                           Ok(()) = epoch.changed() => {
                               if handle.is_withdrawn() {
            return Err(self.member.handles.absence(hello.branch).into());
            }
                               let current = *epoch.borrow();
                               if current != hello.epoch {
                                   return Err(Rejection::Fenced { offered: hello.epoch, current }.into());
                               }
                           }
                           Some(proposal) = pending.recv(), if oldest.is_none() => oldest = Some(proposal),
                           Some(result) = async { Some(oldest.as_mut()?.await) } => {
                               let Ok(Ok(applied)) = result else { return Err(not_leader()) };
                               accepted = applied.data.expect("a command has an outcome")?.accepted;
                               (oldest, news) = (None, true);
                           }
                           Ok(()) = feedback.changed() => news = true,
                           () = std::future::ready(()), if news => {
                               put_progress(out, accepted, &feedback.borrow_and_update(), &mut names);
                               flush(&mut writer, out, WRITE_WAIT).await?;
                               news = false;
                           }
                           _ = ticks.tick() => {
                               if !self.member.leads() {
                                   return Err(not_leader());
                               }
                               // The primary's keepalives may be stuck behind appends that are waiting.
                               if oldest.is_some() || primary.is_waiting.load(Ordering::Relaxed) {
                                   primary.note_heartbeat();
                               }
                               let now = self.member.standbys.of(hello.branch);
                               if now != standbys {
                                   Standby::encode_all(&now, out);
                               }
                               (standbys, news) = (now, true);
                           }
                       }
        }
    }
}

/// `told` is what the primary has heard on this connection.
fn put_progress(out: &mut BytesMut, accepted: Lsn, needs: &ReaderNeeds, told: &mut FeedbackNames) {
    if needs.names != *told {
        told.clone_from(&needs.names);
        told.encode(out);
    }
    PushProgress { accepted, feedback: needs.xids, ingested: needs.ingested, full: needs.full }
        .encode(out);
}

impl Primary<'_> {
    fn note_heartbeat(&self) {
        let mut heard = self.handle.heard.lock();
        *heard = (*heard).max(Some((self.hello.epoch, Instant::now())));
        if *self.handle.epoch.borrow() == self.hello.epoch {
            self.handle.silent_since.store(self.silence.now(), Ordering::Relaxed);
        }
    }
}

fn closed() -> Disconnect {
    Disconnect::Gone("the client closed it".into())
}

fn not_leader() -> Disconnect {
    retry("this safekeeper is not a leader with a quorum")
}
