//! The other members as openraft sees them: an adapter from its network traits to [`Peer`].

use std::sync::Arc;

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

use crate::machine::{Snapshot, SnapshotData};
use crate::peer::{Connection, Peer, Request, appends};
use crate::raft::{MemberId, Types, Vote};
use crate::transfer::{self, SnapshotSource};

pub struct Network(pub SnapshotSource);

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, target: MemberId, _: &EmptyNode) -> Link {
        let peer =
            self.0.sources.peers.get(&target).expect("the start checked the members").clone();
        Link { peer, appends: None, source: self.0.clone() }
    }
}

/// A link to one member. openraft takes one for replication, one for heartbeats and one for
/// snapshots, so that none of them queues behind another.
pub struct Link {
    peer: Arc<Peer>,
    appends: Option<Connection>,
    source: SnapshotSource,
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
        Ok(self.peer.request(Request::Vote(request)).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.peer.request(Request::PreVote(request)).await?)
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
