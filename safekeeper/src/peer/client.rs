//! Connections to the other members, and openraft's view of them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytes::{BufMut, Bytes};
use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::frame::{TAG_HELLO, put_frame};
use flint_service::{Token, tls};
use futures_util::Stream;
use openraft::base::{BoxFuture, BoxStream};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
};
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{EmptyNode, RaftNetworkFactory};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::transfer::Source;
use super::{
    ANSWER_WAIT, Connection, Introduction, PROTOCOL, PeerError, Purpose, Request, appends, transfer,
};
use crate::admission::{Admission, Standing};
use crate::feedback::Report;
use crate::listen::HANDSHAKE_WAIT;
use crate::machine::{Snapshot, SnapshotData};
use crate::member::{Answer, Call, Unavailable};
use crate::raft::{MemberId, Types, Vote};
use crate::standbys::Streams;

const IDLE_CONNECTIONS_MAX: usize = 4;

pub struct Peer {
    pub id: MemberId,
    /// Whether anyone reads WAL from it, as far as it has told us.
    pub has_readers: AtomicBool,
    address: String,
    own_id: MemberId,
    token: Token,
    admission: Arc<Admission>,
    /// Connections for requests.
    idle: Mutex<Vec<Connection>>,
    /// Why the last attempt to connect failed, so that the log has only changes.
    trouble: Mutex<Option<String>>,
}

impl Peer {
    pub fn new(
        own_id: MemberId,
        id: MemberId,
        address: String,
        token: Token,
        admission: Arc<Admission>,
    ) -> Arc<Peer> {
        let (idle, trouble) = (Mutex::default(), Mutex::default());
        Arc::new(Peer {
            id,
            has_readers: true.into(),
            address,
            own_id,
            token,
            admission,
            idle,
            trouble,
        })
    }

    pub(super) async fn connect(&self, purpose: Purpose) -> Result<Connection, PeerError> {
        let result = timeout(HANDSHAKE_WAIT, self.greet(purpose)).await;
        let result = result.unwrap_or(Err(PeerError::Silent(HANDSHAKE_WAIT)));
        let trouble = result.as_ref().err().map(ToString::to_string);
        if std::mem::replace(&mut *self.trouble.lock(), trouble.clone()) != trouble {
            let Peer { id, address, .. } = self;
            match &result {
                Ok(_) => tracing::info!("reached member {id} at {address}"),
                Err(PeerError::Refused(why)) => {
                    tracing::warn!("member {id} at {address} refuses this one: {why}");
                }
                Err(error) => tracing::info!("cannot reach member {id} at {address}: {error}"),
            }
        }
        result
    }

    async fn greet(&self, purpose: Purpose) -> Result<Connection, PeerError> {
        let socket = TcpStream::connect(&self.address).await?;
        socket.set_nodelay(true)?;
        let mut connection = Connection::new(tls::connect(socket).await?);
        put_frame(&mut connection.out, TAG_HELLO, |out| {
            out.put_slice(&PROTOCOL.magic);
            out.put_u32_le(PROTOCOL.version);
            let group = self.admission.group();
            let introduction = Introduction { from: self.own_id, to: self.id, purpose, group };
            postcard::to_io(&introduction, out.writer()).expect("writing to memory cannot fail");
            out.put_slice(self.token.expose().as_bytes());
        });
        connection.flush().await?;
        connection.receive::<()>(HANDSHAKE_WAIT).await?;
        Ok(connection)
    }

    async fn borrow_connection(&self) -> Result<Connection, PeerError> {
        loop {
            let Some(mut connection) = self.idle.lock().pop() else { break };
            if connection.is_usable() {
                return Ok(connection);
            }
        }
        self.connect(Purpose::Requests).await
    }

    async fn exchange<T: DeserializeOwned>(
        &self,
        mut connection: Connection,
        request: Request,
    ) -> Result<T, PeerError> {
        connection.send(&request).await?;
        let answer = connection.receive(ANSWER_WAIT).await?;
        let mut idle = self.idle.lock();
        if idle.len() < IDLE_CONNECTIONS_MAX {
            idle.push(connection);
        }
        Ok(answer)
    }

    async fn request<T: DeserializeOwned>(&self, request: Request) -> Result<T, PeerError> {
        self.exchange(self.borrow_connection().await?, request).await
    }

    pub async fn call(&self, call: Call) -> Result<Answer, Unavailable> {
        let connection = self.borrow_connection().await.map_err(|_| Unavailable::NoLeader)?;
        let answer = self.exchange(connection, Request::Call(call)).await;
        answer.unwrap_or_else(|error| Err(Unavailable::NoAnswer(error.to_string())))
    }

    pub async fn standing(&self) -> Result<Standing, PeerError> {
        // Not on a connection that is kept, because its hello may have named no group.
        let mut connection = self.connect(Purpose::Requests).await?;
        connection.send(&Request::Standing).await?;
        connection.receive(ANSWER_WAIT).await
    }

    pub async fn chunk(&self, id: BranchId, range: Range<Lsn>) -> Result<Option<Bytes>, PeerError> {
        self.request(Request::Chunk(id, range)).await
    }

    pub async fn report_feedback(&self, report: Report, streams: Streams) -> Result<(), PeerError> {
        self.request(Request::Feedback(report, streams)).await
    }
}

/// The other members. Their addresses come from the settings, not from the log, so they can change.
#[derive(Clone)]
pub struct Peers {
    by_id: BTreeMap<MemberId, Arc<Peer>>,
    source: Source,
}

impl Peers {
    pub fn new(source: Source) -> Peers {
        let by_id = source.copies.peers.iter().map(|peer| (peer.id, peer.clone())).collect();
        Peers { by_id, source }
    }

    pub fn get(&self, id: MemberId) -> Option<&Arc<Peer>> {
        self.by_id.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.by_id.values()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }
}

impl RaftNetworkFactory<Types> for Peers {
    type Network = Link;

    async fn new_client(&mut self, target: MemberId, _: &EmptyNode) -> Link {
        let peer = self.get(target).expect("the start checked the members").clone();
        Link { peer, appends: None, source: self.source.clone() }
    }
}

/// openraft takes one for replication, one for heartbeats and one for snapshots,
/// so that none of them queues behind another.
pub struct Link {
    peer: Arc<Peer>,
    appends: Option<Connection>,
    source: Source,
}

pub(super) fn unreachable(error: PeerError) -> RPCError<Types> {
    Unreachable::new(&error).into()
}

impl NetStreamAppend<Types> for Link {
    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<
        's,
        Result<BoxStream<'s, Result<AppendResult<Types>, RPCError<Types>>>, RPCError<Types>>,
    >
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        Box::pin(async move { Ok(appends::send(&self.peer, &mut self.appends, requests)) })
    }
}

impl NetVote<Types> for Link {
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.peer.request(Request::Vote(request)).await.map_err(unreachable)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.peer.request(Request::PreVote(request)).await.map_err(unreachable)
    }
}

impl NetSnapshot<Types> for Link {
    type SnapshotData = SnapshotData;

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            closed = cancel => Err(closed.into()),
            result = transfer::send(&self.peer, &self.source, vote, snapshot) => {
                result.map_err(|error| Unreachable::new(&error).into())
            }
        }
    }
}

impl NetTransferLeader<Types> for Link {
    async fn transfer_leader(
        &mut self,
        _: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Err(Unreachable::from_string("leaders change only by election").into())
    }
}

impl NetBackoff<Types> for Link {
    fn backoff(&self) -> Option<Backoff> {
        None
    }
}
