//! The port to which primaries push their WAL.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::credential::Grant;
use flint_proto::frame::{ErrorCode, FrameError, HELLO_BYTES_MAX, Hello, put_error, read_frame};
use flint_proto::push::{
    Append, FRAME_BYTES_MAX, FeedbackNames, PROTOCOL, Push, PushProgress, Standby,
    UNACKED_BYTES_MAX,
};
use flint_service::tls;
use openraft::impls::ProgressResponder;
use openraft::raft::ClientWriteResult;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, oneshot};
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::branch::{Action, Command, Rejection};
use crate::feedback::ReaderNeeds;
use crate::handle::BranchHandle;
use crate::listen::{HANDSHAKE_WAIT, Port, encode_retry, flush, say_goodbye, secure};
use crate::member::{LEADER_WAIT, Member};
use crate::peer::{Answer, Call};
use crate::raft::{Types, command_weight};

const PORT: Port = Port { name: PROTOCOL.name, connections_max: 256, encode_busy: encode_retry };
/// With this much in flight over all primaries, appends wait in the order in which they came.
const IN_FLIGHT_BYTES_MAX: usize = 2 * UNACKED_BYTES_MAX;
const IN_FLIGHT_APPENDS_MAX: usize = 4096;
/// This interval is half of the silence that the protocol allows.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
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
            Rejection::WrongStart { .. } => ErrorCode::Retry,
            _ => ErrorCode::Refused,
        };
        Disconnect::Error(code, rejection.to_string())
    }
}

/// An append that is in the log or on its way there.
struct Proposal<'a> {
    result: oneshot::Receiver<ClientWriteResult<Types>>,
    _shares: [SemaphorePermit<'a>; 2],
}

struct Server {
    member: Arc<Member>,
    in_flight: Semaphore,
    /// The newest connection of each branch and epoch. Replacing one ends it.
    newest: Mutex<HashMap<(BranchId, u64), (CancellationToken, DropGuard)>>,
}

pub async fn serve(member: Arc<Member>, listener: TcpListener) -> anyhow::Result<()> {
    let shutdown = member.shutdown.clone();
    let in_flight = Semaphore::new(IN_FLIGHT_BYTES_MAX);
    let server = Arc::new(Server { member, in_flight, newest: Mutex::default() });
    PORT.serve(listener, shutdown, |socket| server.clone().handle(socket)).await
}

impl Server {
    async fn handle(self: Arc<Self>, socket: TcpStream) {
        let Some((mut socket, client)) = secure(socket).await else { return };
        let (mut out, ended) = (BytesMut::new(), CancellationToken::new());
        let end = tokio::select! {
            biased;
            () = self.member.shutdown.cancelled() => retry("the safekeeper is shutting down"),
            () = ended.cancelled() => retry("a newer connection has taken this one's place"),
            Err(end) = self.converse(&mut socket, &mut out, &ended) => end,
        };
        ended.cancel();
        match end {
            Disconnect::Gone(why) => {
                tracing::debug!("the push connection from {client} ended: {why}")
            }
            Disconnect::Error(code, text) => {
                match code {
                    ErrorCode::Retry => tracing::debug!("sending {client} away: {text}"),
                    _ => tracing::info!("closing the push connection from {client}: {text}"),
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
    ) -> Result<Infallible, Disconnect> {
        let (reader, writer) = tokio::io::split(socket);
        let mut reader = BufReader::with_capacity(32 << 10, reader);
        let frame = timeout(HANDSHAKE_WAIT, read_frame(&mut reader, HELLO_BYTES_MAX)).await;
        let frame = frame.map_err(|_| retry("no hello came in time"))??;
        let hello = Hello::decode(PROTOCOL, frame.ok_or_else(closed)?)?;
        let accepted = self.admit(&hello, ended).await?;
        tracing::info!("epoch {} of branch {} continues at {accepted}", hello.epoch, hello.branch);

        let handle =
            self.member.handles.get(hello.branch).ok_or(Rejection::NoBranch(hello.branch))?;
        note_heartbeat(&handle, &hello);
        let window = Semaphore::new(UNACKED_BYTES_MAX);
        let (proposals, pending) = mpsc::channel(IN_FLIGHT_APPENDS_MAX);
        tokio::select! {
            biased;
            end = self.acknowledge(&hello, &handle, accepted, pending, writer, out) => end,
            end = self.propose(&hello, &handle, reader, &window, proposals) => end,
        }
    }

    /// Checks the hello, and returns where the primary continues.
    async fn admit(&self, hello: &Hello, ended: &CancellationToken) -> Result<Lsn, Disconnect> {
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
            newest.retain(|_, (ended, _)| !ended.is_cancelled());
            newest.insert((branch, epoch), (ended.clone(), ended.clone().drop_guard()));
        }
        let greeting = Call::Propose(Command { branch, action: Action::Greet { tenant, epoch } });
        match timeout(LEADER_WAIT, self.member.answer(greeting)).await {
            Ok(Ok(Answer::Outcome(outcome))) => Ok(outcome?.accepted),
            _ => Err(not_leader()),
        }
    }

    async fn propose<'a>(
        &'a self,
        hello: &Hello,
        handle: &BranchHandle,
        mut reader: impl AsyncRead + Unpin,
        window: &'a Semaphore,
        proposals: mpsc::Sender<Proposal<'a>>,
    ) -> Result<Infallible, Disconnect> {
        loop {
            let frame = read_frame(&mut reader, FRAME_BYTES_MAX).await?.ok_or_else(closed)?;
            note_heartbeat(handle, hello);
            let Append { start, wal } = match Push::decode(frame)? {
                Push::Append(append) => append,
                Push::Keepalive => continue,
                Push::Goodbye => {
                    handle.ended_epoch.fetch_max(hello.epoch, Ordering::Release);
                    return Err(closed());
                }
            };
            let action = Action::Append { epoch: hello.epoch, start, wal };
            let command = Command { branch: hello.branch, action };
            let bytes = command_weight(&command) as u32;
            let own_share = window.acquire_many(bytes).await.expect("it is never closed");
            let share = self.in_flight.acquire_many(bytes).await.expect("it is never closed");
            let (responder, result) = ProgressResponder::complete_only();
            let proposed = self.member.raft.client_write_ff(command, Some(responder)).await;
            proposed.map_err(|_| not_leader())?;
            let proposal = Proposal { result, _shares: [own_share, share] };
            proposals.send(proposal).await.map_err(|_| closed())?;
        }
    }

    async fn acknowledge(
        &self,
        hello: &Hello,
        handle: &BranchHandle,
        mut accepted: Lsn,
        mut pending: mpsc::Receiver<Proposal<'_>>,
        mut writer: impl AsyncWrite + Unpin,
        out: &mut BytesMut,
    ) -> Result<Infallible, Disconnect> {
        let mut epoch = handle.epoch.subscribe();
        epoch.mark_changed();
        let mut feedback = self.member.feedback.watch(hello.branch);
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
                    let current = *epoch.borrow();
                    if current != hello.epoch {
                        return Err(Rejection::Fenced { offered: hello.epoch, current }.into());
                    }
                }
                Some(proposal) = pending.recv(), if oldest.is_none() => oldest = Some(proposal),
                Some(result) = async { Some((&mut oldest.as_mut()?.result).await) } => {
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
                    if oldest.is_some() {
                        note_heartbeat(handle, hello);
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

fn note_heartbeat(handle: &BranchHandle, hello: &Hello) {
    let mut heard = handle.heard.lock();
    *heard = (*heard).max(Some((hello.epoch, Instant::now())));
}

fn closed() -> Disconnect {
    Disconnect::Gone("the client closed it".into())
}

fn not_leader() -> Disconnect {
    retry("this safekeeper is not a leader with a quorum")
}
