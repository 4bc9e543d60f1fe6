//! The HTTP API, which `flint_proto::safekeeper_api` describes, and a member's health and metrics.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::{DefaultBodyLimit, FromRequest, Path, Query, Request, State};
use axum::http::StatusCode;
use axum::routing::{get, post, put};
use axum::{Json, Router};
use bytes::Bytes;
use flint_pg::wal::{SEGMENT_SIZE, WAL_PAGE_SIZE};
use flint_pg::{Lsn, WalScanner};
use flint_proto::BranchId;
use flint_proto::credential::{Claims, Grant};
use flint_proto::push::APPEND_BYTES_MAX;
use flint_proto::safekeeper_api::{
    BranchMove, BranchStatus, ComputePort, CreateBranch, Handover, Identity, KeptWal, Members,
    NewEpoch, Offload, Refusals, Revocations, StatusQuery, WalRange, WalUsage,
};
use flint_service::http::{Caller, Service};
use flint_service::metrics::Scrape;
use flint_service::{ApiError, ApiResult, Token};
use tokio::sync::Semaphore;
use tokio::time::{Duration, timeout};

use crate::branch::{Action, Command, Rejection, WalOrigin};
use crate::handle::BranchHandle;
use crate::listen::log_client_event;
use crate::member::Member;
use crate::membership::is_voter;
use crate::membership::{Addresses, check_wanted};
use crate::offload::{OffloadScope, SharedOffloader};
use crate::slots::Slots;
use crate::{disk, moves};

/// A prefix has at most a segment, and the page into which its last record may run.
const PREFIX_BYTES_MAX: usize = SEGMENT_SIZE + WAL_PAGE_SIZE;
const PREFIX_WAIT: Duration = Duration::from_secs(30);
/// Where `xlp_sysid` is in a segment's first page.
const SYSTEM_ID_BYTES: std::ops::Range<usize> = 24..32;
/// A restore skips epochs, as a primary whose epoch the object store never saw may still run.
const EPOCHS_SKIPPED_BY_A_RESTORE: u64 = 1 << 32;
/// Each creation holds its prefix in memory, so only this many run at once.
static CREATIONS: Semaphore = Semaphore::const_new(2);

type AppState = State<Arc<Member>>;
type Reply = ApiResult<Json<BranchStatus>>;

impl Service for Member {
    fn authenticate(&self, token: &str) -> ApiResult<Caller> {
        Caller::of_storage(&self.token, token)
    }

    fn metrics_token(&self) -> Option<Token> {
        Some(self.token.for_metrics())
    }

    fn is_open_to(&self, claims: &Claims, request: &Request) -> bool {
        let own = format!("/v1/branches/{}", claims.branch);
        matches!(
            (claims.grant, request.method().as_str(), request.uri().path().strip_prefix(&own)),
            (Grant::Primary | Grant::Replica, "GET", Some(""))
                | (Grant::Primary, "POST", Some("/epochs"))
        )
    }

    fn outage(&self) -> Option<String> {
        Member::outage(self)
    }

    fn measure(&self, scrape: &mut Scrape) {
        scrape.flag("flint_safekeeper_leader", "Whether it leads a quorum", &[], self.leads());
        let stored = self.membership();
        if is_voter(stored.membership(), self.id) {
            let (help, count) =
                ("On each voter, how many its group has", stored.voter_ids().count());
            let group = &self.peers.own.group_name;
            scrape.gauge("flint_safekeeper_voters", help, &[("group", group)], count as f64);
        }
        let (help, count) = ("Damage that scrubbing left", self.unrepaired.load(Ordering::Relaxed));
        scrape.counter("flint_safekeeper_unrepaired_total", help, &[], count);
        for (id, handle) in self.handles.all() {
            let now = *handle.position.borrow();
            let mut gauge =
                |name, help, value: u64| scrape.gauge(name, help, &[("branch", &id)], value as f64);
            gauge("flint_safekeeper_end_lsn", "The end of the branch's WAL", now.end.get());
            gauge("flint_safekeeper_epoch", "Rises with each start of a primary", now.epoch);
            gauge("flint_safekeeper_wal_bytes", "WAL on its disk", handle.bytes_on_disk());
        }
    }
}

pub fn routes(member: Arc<Member>, offloader: SharedOffloader) -> Router {
    Router::new()
        .route("/v1/branches/{branch}", get(status_with_room).put(create).delete(delete))
        .route("/v1/branches/{branch}/wal", get(wal))
        .route("/v1/branches/{branch}/epochs", post(new_epoch))
        .route("/v1/branches/{branch}/restore", post(restore))
        .route("/v1/branches/{branch}/expire", post(expire))
        .route("/v1/branches/{branch}/slots", get(slots))
        .route("/v1/branches/{branch}/release", post(release))
        .route("/v1/branches/{branch}/adopt", post(adopt))
        .route("/v1/branches/{branch}/forget", post(forget))
        .route("/v1/statuses", post(statuses))
        .route("/v1/identity", get(identity))
        .route("/v1/members", get(members).put(set_members))
        .route("/v1/offload", post(offload).with_state((member.clone(), offloader)))
        .route("/v1/scrub", post(scrub))
        .route("/v1/stock-readers", get(stock_readers))
        .route("/v1/usage", get(usage))
        .route("/v1/refusals", put(refuse))
        .route("/v1/revocations", put(revoke))
        .route("/router/epochs", post(epochs))
        .layer(DefaultBodyLimit::max(PREFIX_BYTES_MAX))
        .with_state(member)
}

async fn propose(member: &Member, branch: BranchId, action: Action) -> Reply {
    let now = member.propose(Command { branch, action }).await.map_err(ApiError::unavailable)??;
    Ok(Json(BranchStatus { epoch: now.epoch, end_lsn: now.end, ..Default::default() }))
}

/// The branch on this member, with all that was acknowledged before the call.
async fn current_handle(member: &Member, branch: BranchId) -> ApiResult<Arc<BranchHandle>> {
    member.catch_up().await.map_err(ApiError::unavailable)?;
    Ok(member.handles.find(branch)?)
}

async fn status(member: AppState, Path(branch): Path<BranchId>) -> Reply {
    let mut all = member.statuses(vec![branch]).await.map_err(ApiError::unavailable)?;
    Ok(Json(all.remove(&branch).ok_or(Rejection::NoBranch(branch))??))
}

async fn statuses(
    member: AppState,
    Json(branches): Json<Vec<BranchId>>,
) -> ApiResult<Json<BTreeMap<BranchId, BranchStatus>>> {
    let all = member.statuses(branches).await.map_err(ApiError::unavailable)?;
    Ok(Json(all.into_iter().filter_map(|(id, status)| Some((id, status.ok()?))).collect()))
}

async fn identity(member: AppState) -> Json<Identity> {
    let (raft, group) = (member.peers.own.address.clone(), member.admission.group());
    Json(Identity { id: member.id, raft, group })
}

async fn members(member: AppState) -> ApiResult<Json<Members>> {
    member.members().await.map(Json).map_err(ApiError::unavailable)
}

async fn set_members(member: AppState, Json(wanted): Json<Addresses>) -> ApiResult<StatusCode> {
    check_wanted(&wanted).map_err(ApiError::bad_request)?;
    member.set_members(wanted).await.map_err(ApiError::unavailable)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn release(
    member: AppState,
    Path(branch): Path<BranchId>,
    Query(BranchMove { serial }): Query<BranchMove>,
) -> ApiResult<Json<Handover>> {
    moves::release(&member, branch, serial).await.map(Json)
}

async fn adopt(
    member: AppState,
    Path(branch): Path<BranchId>,
    Json(handover): Json<Handover>,
) -> ApiResult<StatusCode> {
    moves::adopt(&member, branch, &handover).await.map(|()| StatusCode::NO_CONTENT)
}

async fn forget(
    member: AppState,
    Path(branch): Path<BranchId>,
    Query(BranchMove { serial }): Query<BranchMove>,
) -> ApiResult<StatusCode> {
    propose(&member, branch, Action::Forget { serial }).await.map(|_| StatusCode::NO_CONTENT)
}

async fn status_with_room(
    member: AppState,
    Path(branch): Path<BranchId>,
    Query(StatusQuery { room_on }): Query<StatusQuery>,
) -> Reply {
    let status = status(member.clone(), Path(branch)).await?;
    let seats = match room_on {
        Some(ComputePort::Push) if !status.has_primary => &member.ports.primaries,
        Some(ComputePort::Replication) => &member.ports.readers,
        _ => return Ok(status),
    };
    let room = member.handles.get(branch).map_or(Ok(()), |it| seats.check(it.origin.tenant));
    room.map(|()| status).map_err(|limit| ApiError::new(StatusCode::TOO_MANY_REQUESTS, limit))
}

async fn epochs(
    member: AppState,
    Json(branches): Json<Vec<BranchId>>,
) -> ApiResult<Json<BTreeMap<BranchId, u64>>> {
    member.catch_up().await.map_err(ApiError::unavailable)?;
    let epoch = |id| Some((id, member.handles.get(id)?.position.borrow().epoch));
    Ok(Json(branches.into_iter().filter_map(epoch).collect()))
}

async fn usage(member: AppState) -> ApiResult<Json<BTreeMap<BranchId, WalUsage>>> {
    member.usage().await.map(Json).map_err(ApiError::unavailable)
}

async fn refuse(member: AppState, Json(refusals): Json<Refusals>) -> StatusCode {
    member.feedback.set_refusals(refusals);
    StatusCode::NO_CONTENT
}

async fn revoke(member: AppState, Json(all): Json<Revocations>) -> ApiResult<StatusCode> {
    member.revoked.replace(all).await.map_err(ApiError::unavailable)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn new_epoch(member: AppState, Path(branch): Path<BranchId>, new: Query<NewEpoch>) -> Reply {
    let after = match new.after {
        Some(after) => after,
        None => status(member.clone(), Path(branch)).await?.epoch,
    };
    let claim = new.claim.unwrap_or_else(flint_host::random_number);
    let status = propose(&member, branch, Action::NewEpoch { after, claim }).await?;
    log_client_event(format_args!(
        "branch {branch} begins epoch {} at {}",
        status.epoch, status.end_lsn
    ));
    Ok(status)
}

async fn delete(member: AppState, Path(branch): Path<BranchId>) -> ApiResult<StatusCode> {
    let outcome = member.propose(Command { branch, action: Action::Delete }).await;
    outcome.map(drop).map_err(ApiError::unavailable)?;
    // The leader removes what it was uploading meanwhile.
    member.sources.archive(branch).delete().await.map_err(ApiError::unavailable)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn expire(
    member: AppState,
    Path(branch): Path<BranchId>,
    Json(kept): Json<KeptWal>,
) -> ApiResult<StatusCode> {
    let handle = current_handle(&member, branch).await?;
    let end = handle.position.borrow().end;
    if kept.from > end.segment_number() {
        return Err(ApiError::conflict(format!("the branch ends at {end}, before that segment")));
    }
    let expired = member.sources.archive(branch).expire(handle.origin.first, &kept).await;
    let bytes = expired.map_err(ApiError::unavailable)?;
    member.note_expired(branch, bytes).await.map_err(ApiError::unavailable)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn slots(
    member: AppState,
    Path(branch): Path<BranchId>,
) -> ApiResult<Json<BTreeMap<String, Lsn>>> {
    let slots = Slots::of(&member.sources.objects, branch);
    let mut all = slots.restart_lsns().await.map_err(ApiError::unavailable)?;
    let temporary = member.standbys.temporary_slots(branch).into_iter();
    all.extend(temporary.filter_map(|(name, slot)| Some((name, slot.restart_lsn?))));
    Ok(Json(all))
}

async fn stock_readers(member: AppState) -> Json<HashSet<BranchId>> {
    Json(member.feedback.with_stock_readers())
}

async fn offload(
    State((member, offloader)): State<(Arc<Member>, SharedOffloader)>,
    Query(Offload { at_rest }): Query<Offload>,
) -> ApiResult<StatusCode> {
    member.catch_up().await.map_err(ApiError::unavailable)?;
    let mut offloader = offloader.lock().await;
    offloader.offload(OffloadScope::Everything { at_rest }).await.map_err(ApiError::unavailable)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn scrub(member: AppState) -> ApiResult<StatusCode> {
    crate::scrub::pass(&member, Duration::ZERO).await.map_err(ApiError::unavailable)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Continues a branch from the object store. The caller promises that nobody saw it go further.
async fn restore(member: AppState, Path(branch): Path<BranchId>) -> Reply {
    let _turn = CREATIONS.acquire().await;
    match status(member.clone(), Path(branch)).await {
        Err(error) if error.status == StatusCode::NOT_FOUND => {}
        known => return known,
    }
    let archive = member.sources.archive(branch);
    let missing = || ApiError::not_found(format!("the object store has no WAL of branch {branch}"));
    let tail = archive.newest_tail().await.map_err(ApiError::unavailable)?.ok_or_else(missing)?;
    let (mut origin, prefix) = archive.get_tail(tail).await.map_err(ApiError::unavailable)?;
    origin.epoch += EPOCHS_SKIPPED_BY_A_RESTORE;
    tracing::info!("restoring branch {branch} from the object store, up to {}", origin.start);
    fill(&member, branch, origin, prefix).await
}

async fn wal(
    member: AppState,
    Path(branch): Path<BranchId>,
    Query(WalRange { start, end }): Query<WalRange>,
) -> ApiResult<Bytes> {
    let handle = current_handle(&member, branch).await?;
    let (first, last) = (handle.origin.first, handle.position.borrow().end);
    if start < first || end < start || last < end || end - start > SEGMENT_SIZE as u64 {
        return Err(ApiError::bad_request(format!(
            "cannot read from {start} to {end}: ask for a segment at most, from {first} to {last}"
        )));
    }
    member.sources.reader(branch, handle).read_all(start..end).await.map_err(ApiError::unavailable)
}

async fn create(
    member: AppState,
    Path(branch): Path<BranchId>,
    Query(values): Query<CreateBranch>,
    request: Request,
) -> Reply {
    let _turn = CREATIONS.acquire().await;
    let prefix = timeout(PREFIX_WAIT, Bytes::from_request(request, &()))
        .await
        .map_err(|_| ApiError::bad_request("the body did not arrive in time"))?
        .map_err(|rejection| ApiError::new(rejection.status(), rejection.body_text()))?;
    let origin = disk::run_sized(prefix.len(), || check_origin(&values, &prefix));
    fill(&member, branch, origin.map_err(ApiError::bad_request)?, prefix).await
}

async fn fill(member: &Member, branch: BranchId, origin: WalOrigin, mut prefix: Bytes) -> Reply {
    let mut start = origin.prefix;
    loop {
        // The piece is copied, so that an entry kept in memory does not keep the whole prefix.
        let wal = Bytes::copy_from_slice(&prefix.split_to(prefix.len().min(APPEND_BYTES_MAX)));
        let end = start + wal.len() as u64;
        let action = Action::Create { origin, start, wal };
        let status = propose(member, branch, action).await?;
        // The branch may exist before the last piece, if this call is a repetition.
        if status.end_lsn >= origin.start {
            return Ok(status);
        }
        start = end;
    }
}

fn check_origin(values: &CreateBranch, prefix: &[u8]) -> Result<WalOrigin, String> {
    let &CreateBranch { tenant, system_id, last_record, start_lsn: start } = values;
    if !start.can_end_record() || start.checked_add(2 * SEGMENT_SIZE as u64).is_none() {
        return Err(format!("no record can end at start_lsn {start}"));
    }
    if last_record >= start {
        return Err(format!("last_record {last_record} is not before start_lsn {start}"));
    }
    let first = start.get().checked_sub(prefix.len() as u64).map(Lsn::new);
    let first = first.filter(|first| first.segment_offset() == 0).ok_or_else(|| {
        format!("{} bytes do not reach from the start of a segment to {start}", prefix.len())
    })?;
    if prefix.get(SYSTEM_ID_BYTES).is_some_and(|found| found != system_id.to_le_bytes()) {
        return Err(format!("the body is not WAL of database system {system_id}"));
    }
    // What comes before the last record is served as it is: it can begin inside another.
    if last_record.canonical() >= first {
        let mut scanner = WalScanner::new(last_record.canonical(), None, Some(system_id));
        let record = &prefix[(scanner.position() - first) as usize..];
        scanner.feed(record).map_err(|error| error.to_string())?;
        if (scanner.last_record(), scanner.end()) != (Some(last_record), start) {
            return Err(format!("the body has no record from {last_record} to {start}"));
        }
    }
    let (prefix_checksum, prefix, epoch) = (crc32c::crc32c(prefix), first, 0);
    Ok(WalOrigin { tenant, system_id, first, prefix, epoch, last_record, start, prefix_checksum })
}
