//! Moves a branch from one group to another, through the object store that they share.
//!
//! The old group releases the branch with an entry in its log, after which it accepts and answers
//! nothing for it. It then uploads the rest of the WAL. The new group takes the branch up as it
//! would keep an idle one, with all its WAL trimmed, and is then given the partial record at its end.
//! So no two groups serve a branch at once, and the primary continues where it was acknowledged.

use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::Bytes;
use flint_objects::stamp::Format;
use flint_pg::Lsn;
use flint_proto::{BranchId, safekeeper_api as api};
use flint_service::{ApiError, ApiResult};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::block_in_place;

use crate::branch::{Action, Branch, Command, Handover, Rejection, Stage, WalPosition};
use crate::checksums::{CHUNK_BYTES, Verdict, chunk_start};
use crate::handle::BranchHandle;
use crate::member::Member;
use crate::{lull, offload};

const HANDOVER: Format = Format::new("branch's handover", *b"FLHO");
/// A piece of a partial record is stored with its start.
const PIECE: Format = Format::new("piece of a partial record", *b"FLWU");
const PIECES_AT_ONCE: usize = 16;

pub async fn release(member: &Member, id: BranchId, serial: u64) -> ApiResult<api::Handover> {
    // The primary writes on meanwhile, so the pause is short, and none begins in an outage.
    member.catch_up().await.map_err(ApiError::unavailable)?;
    if let Some(handle) = member.handles.get(id).filter(|handle| handle.serial < serial) {
        offload::upload_all(&member.sources, id, &handle).await.map_err(ApiError::unavailable)?;
    }
    commit(member, id, Action::Release { serial }).await?;
    tokio::time::sleep(lull::PROMISES_END).await;
    let branch = current(member, id).await?.ok_or(Rejection::NoBranch(id))?;
    let handover = branch.handover(id, serial)?;
    if branch.last_move.stage == Stage::Released {
        let handle = Arc::new(BranchHandle::new(&branch));
        let rest = async {
            let tail = offload::upload_all(&member.sources, id, &handle).await?;
            // The tail is about to be the only copy of its WAL.
            let at = handover.position;
            match (tail.epoch, tail.end) == (at.epoch, at.end) {
                true => offload::check_tail(&member.sources, id, &handle, at, tail).await,
                false => Ok(()),
            }
        };
        tokio::try_join!(rest, upload_partial_record(member, &branch, &handover))
            .map_err(ApiError::unavailable)?;
        tracing::info!("released branch {id} at {} for move {serial}", handover.position.accepted);
    }
    Ok(api::Handover(hex::encode(HANDOVER.encode(&handover))))
}

pub async fn adopt(member: &Member, id: BranchId, text: &api::Handover) -> ApiResult<()> {
    let decode = || HANDOVER.decode::<Handover>(&hex::decode(&text.0)?);
    let (handover, _) = decode().map_err(|error| {
        ApiError::bad_request(format!("the body is not what a release returned: {error:#}"))
    })?;
    let Handover { branch, serial, position: WalPosition { epoch, end, accepted, .. }, .. } =
        handover;
    if branch != id {
        return Err(ApiError::bad_request(format!("the handover is that of branch {branch}")));
    }
    let known = current(member, id).await?.map(|branch| branch.last_move);
    if known.is_none_or(|last| last.serial < serial && last.stage != Stage::Serving) {
        let tail = member.sources.archive(id).newest_tail().await.map_err(ApiError::unavailable)?;
        if tail.map(|tail| (tail.epoch, tail.end)) != Some((epoch, end)) {
            return Err(ApiError::conflict(format!(
                "the branch does not end at {end} in this group's object store: either the groups \
                 do not share one, or the branch has gone on elsewhere"
            )));
        }
    }
    let now = commit(member, id, Action::Adopt(Box::new(handover))).await?;
    if now.epoch == epoch {
        let rest = piece_starts(end, accepted).filter(|start| *start >= now.accepted);
        let download = |start| download_piece(member, &handover, start);
        let mut pieces = stream::iter(rest).map(download).buffered(PIECES_AT_ONCE);
        while let Some((start, wal)) = pieces.try_next().await.map_err(ApiError::unavailable)? {
            // This fails if another call for the same move is ahead, and the caller then repeats.
            let append = commit(member, id, Action::Append { epoch, start, wal }).await;
            append.map_err(ApiError::unavailable)?;
        }
    }
    if end < accepted {
        let (objects, folder) = (member.sources.objects.clone(), piece_folder(&handover));
        // The primary is waiting for the answer. What a failure leaves goes with the branch.
        tokio::spawn(async move { objects.delete_folder(&folder).await.ok() });
    }
    tracing::info!("adopted branch {id} at {accepted} in move {serial}");
    Ok(())
}

async fn commit(member: &Member, branch: BranchId, action: Action) -> ApiResult<WalPosition> {
    Ok(member.propose(Command { branch, action }).await.map_err(ApiError::unavailable)??)
}

/// The branch's state, with all that was acknowledged before the call.
async fn current(member: &Member, id: BranchId) -> ApiResult<Option<Branch>> {
    member.catch_up().await.map_err(ApiError::unavailable)?;
    let branch = member.raft.with_state_machine(move |own| {
        Box::pin(async move { own.state.branches.existing(id).cloned() })
    });
    branch.await.map_err(ApiError::unavailable)
}

fn piece_folder(handover: &Handover) -> String {
    format!("v1/wal/{}/partial/{}", handover.branch, handover.serial)
}

fn piece_path(handover: &Handover, start: Lsn) -> String {
    format!("{}/{:016X}", piece_folder(handover), start.get())
}

/// A partial record is cut into pieces where the chunks end.
fn piece_starts(end: Lsn, accepted: Lsn) -> impl Iterator<Item = Lsn> {
    let starts = std::iter::successors(Some(end), |start| Some(chunk_start(*start) + CHUNK_BYTES));
    starts.take_while(move |start| *start < accepted)
}

async fn upload_partial_record(
    member: &Member,
    branch: &Branch,
    handover: &Handover,
) -> anyhow::Result<()> {
    let WalPosition { end, accepted, .. } = handover.position;
    let upload = |start| async move {
        let first = chunk_start(start).max(branch.sums().first());
        let mut wal = vec![0; (accepted.min(chunk_start(start) + CHUNK_BYTES) - first) as usize];
        block_in_place(|| member.sources.segments.reader(handover.branch).read(first, &mut wal))?;
        let is_sound = branch.sums().verify(first, &wal) == Verdict::Sound;
        ensure!(is_sound, "this member's WAL at {first} is damaged, so ask another member");
        let piece = PIECE.encode(&(start, Bytes::from(wal).slice((start - first) as usize..)));
        member.sources.objects.put(&piece_path(handover, start), piece).await
    };
    let uploads = stream::iter(piece_starts(end, accepted)).map(upload);
    uploads.buffer_unordered(PIECES_AT_ONCE).try_collect().await
}

async fn download_piece(
    member: &Member,
    handover: &Handover,
    start: Lsn,
) -> anyhow::Result<(Lsn, Bytes)> {
    let path = piece_path(handover, start);
    let bytes = member.sources.objects.get(&path).await?;
    let bytes = bytes.with_context(|| format!("{path} is missing; release the branch again"))?;
    Ok(PIECE.decode(&bytes).context(path)?.0)
}
