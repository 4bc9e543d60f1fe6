//! Pipelined replication of log entries, from both sides.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use openraft::base::BoxStream;
use openraft::errors::RPCError;
use openraft::raft::{AppendEntriesRequest, AppendResult, StreamAppendResult};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

use super::{ANSWER_WAIT, Connection, IDLE_WAIT, Peer, PeerError, Peers, Purpose};
use crate::machine::Raft;
use crate::raft::{LogId, Types, weight};

const UNANSWERED_BYTES_MAX: usize = 8 << 20;
/// The follower takes this many requests without having answered one, and their answers
/// fit in a socket's buffer. So neither side has to read while it writes.
const UNANSWERED_REQUESTS_MAX: usize = 32;
/// How long the news of a commit may wait for an entry to travel with.
const NOTICE_WAIT: Duration = Duration::from_millis(10);
/// A follower whose answer the quorum did not need gets its next entries after this pause, together.
/// If another member stalls, one commit waits that much longer, and then this follower is needed.
const SPARE_PAUSE: Duration = Duration::from_millis(4);
/// After a larger request the follower may have a backlog, and is not paused.
const PAUSED_BYTES_MAX: usize = 64 << 10;

type Request = AppendEntriesRequest<Types>;
type Answer = AppendResult<Types>;
/// The form of an answer that can be serialised.
type SentAnswer = StreamAppendResult<Types>;

struct Pipeline<'a, S> {
    peer: &'a Peer,
    peers: &'a Peers,
    /// This slot gets the connection back only if every request on it succeeded.
    kept: &'a mut Option<Connection>,
    connection: Option<Connection>,
    /// The stream of requests, or `None` once it has ended.
    requests: Option<S>,
    /// The size of each unanswered request, when its answer is due, and its last entry.
    unanswered: VecDeque<(usize, Instant, Option<LogId>)>,
    paused_until: Option<Instant>,
}

/// Sends the requests as they come and yields their answers, up to the first failure.
pub fn send<'a>(
    peer: &'a Peer,
    peers: &'a Peers,
    kept: &'a mut Option<Connection>,
    requests: impl Stream<Item = Request> + Send + Unpin + 'static,
) -> BoxStream<'a, Result<Answer, RPCError<Types>>> {
    let (requests, unanswered) = (Some(with_fewer_notices(peer, requests)), VecDeque::new());
    let pipeline =
        Pipeline { peer, peers, kept, connection: None, requests, unanswered, paused_until: None };
    Box::pin(stream::unfold(Some(pipeline), |pipeline| async {
        let mut pipeline = pipeline?;
        let answer = pipeline.next_answer().await.map_err(Into::into).transpose()?;
        let rest = matches!(answer, Ok(Ok(_))).then_some(pipeline);
        Some((answer, rest))
    }))
}

/// Every commit is followed by a request with no entries, which wakes both sides once more. A
/// member that has no readers can do without it if another follows soon, because that one names
/// the same entry as its previous, and a commit at least as late. A stream's first is never held.
fn with_fewer_notices<'a>(
    peer: &'a Peer,
    requests: impl Stream<Item = Request> + Send + Unpin + 'a,
) -> BoxStream<'a, Request> {
    Box::pin(stream::unfold((requests.fuse(), true), move |(mut requests, is_first)| async move {
        let mut request = requests.next().await?;
        if request.entries.is_empty()
            && !is_first
            && !peer.has_readers.load(Ordering::Relaxed)
            && let Ok(Some(next)) = timeout(NOTICE_WAIT, requests.next()).await
        {
            request = next;
        }
        Some((request, (requests, false)))
    }))
}

/// Notes that `peer` has synced the entries up to `last`, and returns when its pause ends, if it is
/// spare: nobody reads from it, and the followers that were quicker make a quorum with the leader.
fn note_synced(peer: &Peer, peers: &Peers, last: Option<LogId>) -> Option<Instant> {
    *peer.synced.lock() = last;
    let is_spare = peers.is_synced_without(peer.id, last);
    (is_spare && !peer.has_readers.load(Ordering::Relaxed)).then(|| Instant::now() + SPARE_PAUSE)
}

impl<S: Stream<Item = Request> + Unpin> Pipeline<'_, S> {
    async fn next_answer(&mut self) -> Result<Option<Answer>, PeerError> {
        loop {
            let (requests, paused_until) = (self.requests.as_mut(), self.paused_until);
            let next_request = async {
                if let Some(end) = paused_until {
                    sleep_until(end).await;
                }
                Some(requests?.next().await)
            };
            let request = match (self.unanswered.front(), &mut self.connection) {
                (Some(&(size, due, last)), Some(connection)) => {
                    let bytes: usize = self.unanswered.iter().map(|(bytes, ..)| bytes).sum();
                    let room = bytes < UNANSWERED_BYTES_MAX
                        && self.unanswered.len() < UNANSWERED_REQUESTS_MAX;
                    tokio::select! {
                        biased;
                        answer = connection.receive::<SentAnswer>(due - Instant::now()) => {
                            self.unanswered.pop_front();
                            let answer = answer?;
                            if answer.is_ok() && last.is_some() {
                                let keeps_up = size < PAUSED_BYTES_MAX && self.unanswered.is_empty();
                                self.paused_until = note_synced(self.peer, self.peers, last).filter(|_| keeps_up);
                            }
                            return Ok(Some(answer.map_err(Into::into)));
                        }
                        Some(request) = next_request, if room => request,
                    }
                }
                _ => match next_request.await {
                    Some(request) => request,
                    None => {
                        *self.kept = self.connection.take().or(self.kept.take());
                        return Ok(None);
                    }
                },
            };
            self.paused_until = None;
            match request {
                Some(request) => self.send(request).await?,
                None => self.requests = None,
            }
        }
    }

    /// Connects only once there is a request, because openraft pauses after a failure
    /// while it makes the next one.
    async fn send(&mut self, request: Request) -> Result<(), PeerError> {
        let mut connection = self.connection.take().or(self.kept.take());
        if self.unanswered.is_empty() {
            connection.take_if(|idle| !idle.is_usable());
        }
        let connection = match connection {
            Some(connection) => connection,
            None => self.peer.connect(Purpose::Appends).await?,
        };
        self.connection.insert(connection).send(&request).await?;
        let bytes = request.entries.iter().map(weight).sum();
        let last = request.entries.last().map(|entry| entry.log_id);
        self.unanswered.push_back((bytes, Instant::now() + ANSWER_WAIT, last));
        Ok(())
    }
}

/// Answers each request once its entries are durable, up to the first that fails.
pub async fn receive(raft: &Raft, connection: &mut Connection) -> Result<(), PeerError> {
    let (requests, mut queue) = mpsc::channel::<Request>(UNANSWERED_REQUESTS_MAX);
    let mut answers = pin!(raft.stream_append(stream::poll_fn(move |cx| queue.poll_recv(cx))));
    loop {
        tokio::select! {
            biased;
            answer = answers.next() => {
                let Some(Ok(answer)) = answer else { return Ok(()) };
                let answer: SentAnswer = answer.map_err(Into::into);
                connection.send(&answer).await?;
                if answer.is_err() {
                    return Ok(());
                }
            }
            request = connection.receive(IDLE_WAIT) => {
                if let Err(mpsc::error::TrySendError::Full(_)) = requests.try_send(request?) {
                    return Err(PeerError::Refused("too many appends are unanswered".into()));
                }
            }
        }
    }
}
