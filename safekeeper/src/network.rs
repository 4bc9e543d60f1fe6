//! The other members as openraft sees them: an adapter from its network traits to [`Peer`].

use std::sync::Arc;

use futures_util::Stream;
use openraft::base::{BoxFuture, BoxStream};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetworkFactory};
use tokio::sync::Notify;

use crate::machine::{Snapshot, SnapshotData};
use crate::peer::{Connection, Peer, Purpose, Request, appends};
use crate::raft::{MemberId, Types, Vote};
use crate::reader::WalSources;
use crate::{lull, transfer};

type RpcResult<T> = Result<T, RPCError<Types>>;
type VoteResult = RpcResult<VoteResponse<Types>>;

#[derive(Clone)]
pub struct Network {
    pub sources: WalSources,
    pub snapshot_due: Arc<Notify>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, target: MemberId, node: &BasicNode) -> Link {
        let peer = self.sources.peers.get_at(target, &node.addr);
        Link { peer, appends: None, network: self.clone() }
    }
}

/// A link to one member. openraft takes one for replication, one for heartbeats and one for
/// snapshots, so that none of them queues behind another.
pub struct Link {
    peer: Arc<Peer>,
    appends: Option<Connection>,
    network: Network,
}

impl Link {
    fn is_outgoing(&self) -> bool {
        let peers = &self.network.sources.peers;
        !peers.is_voter(peers.own.id)
    }
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = SnapshotData;

    /// Only the default `stream_append` would call this.
    async fn append_entries(
        &mut self,
        _: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<AppendResult<Types>> {
        Err(Unreachable::from_string("entries are sent only in streams").into())
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, RpcResult<BoxStream<'s, RpcResult<AppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let Link { peer, appends: kept, network } = self;
        Box::pin(async move { Ok(appends::send(peer, &network.sources.peers, kept, requests)) })
    }

    async fn vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> VoteResult {
        Ok(self.peer.request(Request::Vote(request, self.is_outgoing())).await?)
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> VoteResult {
        Ok(self.peer.request(Request::PreVote(request, self.is_outgoing())).await?)
    }

    /// This frees the followers from their lease. openraft has stopped answering from it by now.
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<TransferLeaderResponse<Types>> {
        tokio::time::sleep(lull::PROMISES_END).await;
        Ok(self.peer.request(Request::TransferLeader(request)).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let (peer, Network { sources, snapshot_due }) = (&self.peer, &self.network);
        let sending = async {
            let connection = peer.connect(Purpose::Snapshot).await?;
            let result = transfer::send(connection, peer.id, sources, vote, snapshot).await;
            // The follower may have found the snapshot outdated. If so, a later entry was applied.
            result.inspect_err(|_| snapshot_due.notify_one())
        };
        tokio::select! {
            closed = cancel => Err(closed.into()),
            result = sending => result.map_err(|error| Unreachable::new(&error).into()),
        }
    }
}
