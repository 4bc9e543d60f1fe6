//! Copying WAL to the object store, and trimming what is there and no page server still needs.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use flint_pg::Lsn;
use flint_pg::wal::SEGMENT_SIZE;
use flint_proto::BranchId;
use flint_proto::safekeeper_api::Tail;
use flint_service::RepeatedErrorLog;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Mutex;

use crate::archive;
use crate::branch::{Action, Command, WalOrigin, WalPosition};
use crate::handle::BranchHandle;
use crate::member::Member;
use crate::reader::WalSources;

const ROUND_INTERVAL: Duration = Duration::from_secs(1);
/// A round uploads no more of one branch than this, so that a backlog delays no other's tail.
const ROUND_SEGMENTS_MAX: u64 = 8;
/// Most of the time for a branch that writes little is spent waiting for the object store.
const BRANCHES_AT_ONCE: usize = 16;
/// A round spends about this long on each kind of work for idle branches, which can be thousands.
const ROUND_IDLE_WORK_MAX: Duration = Duration::from_millis(200);
/// A branch that has been quiet for a round gets a tail if it has this much WAL beyond its last.
const QUIET_TAIL_BYTES_MIN: u64 = 1 << 20;
/// This wait is shorter than the time after which `flint down` and Compose kill a service.
const LAST_ROUND_WAIT: Duration = Duration::from_secs(20);

/// What the object store is known to have of a branch. It may have more.
struct Uploaded {
    /// The handle's serial. What was known before the branch went away no longer holds.
    serial: u64,
    /// The object store has every segment before this LSN.
    segments_end: Lsn,
    tail: Option<Tail>,
    tail_written: Instant,
    has_older_tails: bool,
    /// Whether the last round left whole segments for the next.
    has_backlog: bool,
    /// The branch's position in the last round, and since when the rounds have found it there.
    seen: (WalPosition, Instant),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OffloadSettings {
    /// This much of a branch's newest WAL stays on the disks until the branch is idle.
    pub keep_bytes: u64,
    pub tail_interval: Duration,
    /// A branch is idle once it has had neither a primary nor a change for this long.
    pub idle_wait: Duration,
}

/// The regular rounds, the API and the last round before a stop take turns with this.
pub type SharedOffloader = Arc<Mutex<Offloader>>;

pub struct Offloader {
    sources: WalSources,
    /// What has been uploaded of each branch, or `None` until the object store has been listed.
    stored: Option<HashMap<BranchId, Uploaded>>,
    /// Deleted branches of which the object store may have something.
    gone: HashSet<BranchId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OffloadScope {
    /// Whole segments, and the tails that are due. A tail can need a stem of 15 MB, so not all are.
    WhatIsDue(OffloadSettings),
    Everything {
        at_rest: bool,
    },
}

/// Offloads and trims every second, and when a segment is finished. Only the leader does, to save
/// the others the traffic.
pub async fn run(member: Arc<Member>, offloader: SharedOffloader, settings: OffloadSettings) {
    let (mut error_log, mut deletes) =
        (RepeatedErrorLog::new("offload WAL"), RepeatedErrorLog::new("delete old WAL"));
    let (mut idle_trims, mut has_backlog) = (RepeatedErrorLog::new("trim idle WAL"), false);
    loop {
        if !std::mem::take(&mut has_backlog) {
            tokio::time::timeout(ROUND_INTERVAL, member.handles.segment_finished()).await.ok();
        }
        let mut offloader = offloader.lock().await;
        if member.leads() && *member.in_touch.borrow() {
            let outcome = offloader.offload(OffloadScope::WhatIsDue(settings)).await;
            if error_log.note(outcome).is_some() {
                deletes.note(offloader.delete_leftovers().await);
                has_backlog = offloader.stored.iter().flatten().any(|(_, it)| it.has_backlog);
            }
            offloader.trim(&member, settings, &mut idle_trims).await;
        } else {
            offloader.stored = None;
        }
    }
}

/// Uploads the rest once the member has stopped taking WAL. That needs no quorum, since the others
/// may have stopped already: what a member has applied is committed, and a leader has applied all
/// that it acknowledged.
pub async fn last_round(offloader: &SharedOffloader) {
    let round =
        async { offloader.lock().await.offload(OffloadScope::Everything { at_rest: false }).await };
    let outcome = tokio::time::timeout(LAST_ROUND_WAIT, round).await;
    if let Err(error) = outcome.unwrap_or_else(|_| Err(anyhow::anyhow!("it takes too long"))) {
        tracing::warn!("stopping before the object store has the newest WAL: {error:#}");
    }
}

impl Offloader {
    pub fn new(sources: WalSources) -> SharedOffloader {
        Arc::new(Mutex::new(Offloader { sources, stored: None, gone: HashSet::new() }))
    }

    /// Deletes are apart from uploads, so that one which fails neither delays nor repeats any.
    async fn delete_leftovers(&mut self) -> anyhow::Result<()> {
        let sources = &self.sources;
        let due = self.stored.iter_mut().flatten().filter(|(_, stored)| stored.has_older_tails);
        let deletes = due.map(|(id, stored)| async move {
            if let Some(tail) = stored.tail {
                sources.archive(*id).delete_tails_before(tail).await?;
                stored.has_older_tails = false;
            }
            anyhow::Ok(())
        });
        let deletes = stream::iter(Vec::from_iter(deletes)).buffer_unordered(BRANCHES_AT_ONCE);
        deletes.try_collect::<()>().await?;
        for id in self.gone.clone() {
            self.sources.archive(id).delete().await?;
            self.gone.remove(&id);
        }
        Ok(())
    }

    /// One branch's failure does not hold up the next, unless the object store is away.
    pub async fn offload(&mut self, scope: OffloadScope) -> anyhow::Result<()> {
        let WalSources { objects, handles, .. } = &self.sources;
        let (known, all): (Vec<_>, _) = match &mut self.stored {
            Some(all) => (all.keys().copied().collect(), all),
            unknown => (archive::branches(objects).await?, unknown.insert(HashMap::new())),
        };
        self.gone.extend(known.into_iter().filter(|id| handles.is_deleted(*id)));
        all.retain(|id, known| handles.get(*id).is_some_and(|it| it.serial == known.serial));

        // A new leader must not list every idle branch before it serves the busy ones.
        let (sources, started) = (&self.sources, Instant::now());
        let mut unknown = handles.all();
        unknown.retain(|(id, _)| !all.contains_key(id));
        let can_wait = |handle: &BranchHandle| {
            matches!(scope, OffloadScope::WhatIsDue(_))
                && started.elapsed() > ROUND_IDLE_WORK_MAX
                && handle.bytes_on_disk() == 0
        };
        let listings = unknown.into_iter().map(|(id, handle)| async move {
            anyhow::Ok(match can_wait(&handle) {
                true => None,
                false => Some((id, Uploaded::list(sources, id, &handle).await?)),
            })
        });
        let mut listings =
            stream::iter(Vec::from_iter(listings)).buffer_unordered(BRANCHES_AT_ONCE);
        while let Some(listed) = listings.try_next().await? {
            all.extend(listed);
        }

        // The inner error is the branch's own, and the outer one an outage.
        let uploads = all.iter_mut().map(|(&id, stored)| async move {
            let handle = handles.get(id).filter(|it| it.serial == stored.serial);
            let Some(handle) = handle else { return Ok(Ok(())) };
            match stored.extend(sources, id, &handle, scope).await {
                Err(_) if handle.is_withdrawn() => Ok(Ok(())),
                Err(error) if sources.archive(id).newest_tail().await.is_err() => Err(error),
                outcome => Ok(outcome),
            }
        });
        let uploads = stream::iter(Vec::from_iter(uploads)).buffer_unordered(BRANCHES_AT_ONCE);
        uploads.try_collect::<Vec<_>>().await?.into_iter().collect()
    }

    /// Trims the WAL that both the object store and every page server's disk have. Otherwise a page
    /// server that restarted during an outage of the object store could not catch up. A disk
    /// that is crowded comes first, and then the object store alone is enough. It is enough for
    /// an idle branch too, whose page servers have hung up or soon will.
    async fn trim(
        &mut self,
        member: &Member,
        settings: OffloadSettings,
        log: &mut RepeatedErrorLog,
    ) {
        let started = Instant::now();
        for (&branch, stored) in self.stored.iter_mut().flatten() {
            let handle = member.handles.get(branch).filter(|handle| handle.bytes_on_disk() > 0);
            let Some(handle) = handle.filter(|it| it.serial == stored.serial) else { continue };
            let needs = member.feedback.needs(handle.origin.tenant, branch);
            let (now, kept) = (stored.seen.0, handle.sums.lock().first());
            let is_idle = stored.is_idle(&handle, settings)
                && (needs.durable.is_none() || needs.ingested >= now.end);
            let recent = Lsn::new(now.end.get().saturating_sub(settings.keep_bytes));
            let wanted = match needs.durable {
                _ if needs.is_crowded || is_idle => Lsn::MAX,
                Some(durable) => durable.min(recent),
                None => continue,
            };
            let mut first = stored.segments_end.min(wanted).segment_start();
            let has_all = |tail: &Tail| (tail.epoch, tail.end) == (now.epoch, now.accepted);
            if let Some(tail) = stored.tail.filter(has_all).filter(|_| is_idle) {
                if started.elapsed() > ROUND_IDLE_WORK_MAX {
                    continue;
                }
                // The tail becomes the only copy of its WAL, so it is read back first.
                match log.note(check_tail(&self.sources, branch, &handle, now, tail).await) {
                    Some(()) => first = tail.end,
                    None => stored.seen.1 = Instant::now(),
                }
            }
            let action = Action::Trim { first };
            // Without a quorum the next round, or the next leader, tries again.
            if first > kept && member.propose(Command { branch, action }).await.is_err() {
                return;
            }
        }
    }
}

/// Uploads all that the object store lacks of one branch, beside the rounds. Returns its newest tail.
pub async fn upload_all(
    sources: &WalSources,
    id: BranchId,
    handle: &Arc<BranchHandle>,
) -> anyhow::Result<Tail> {
    let mut stored = Uploaded::list(sources, id, handle).await?;
    stored.extend(sources, id, handle, OffloadScope::Everything { at_rest: false }).await?;
    Ok(stored.tail.expect("a branch that had no tail has been given one"))
}

impl Uploaded {
    async fn list(
        sources: &WalSources,
        id: BranchId,
        handle: &BranchHandle,
    ) -> anyhow::Result<Self> {
        let (started, tail) = (Instant::now(), sources.archive(id).newest_tail().await?);
        let kept = handle.sums.lock().first();
        Ok(Uploaded {
            serial: handle.serial,
            segments_end: tail.map_or(kept, |tail| tail.end.max(kept)).segment_start(),
            tail,
            tail_written: started,
            has_older_tails: true,
            has_backlog: false,
            seen: (*handle.position.borrow(), started),
        })
    }

    fn is_idle(&self, handle: &BranchHandle, settings: OffloadSettings) -> bool {
        let heard = handle.heard.lock().map_or(self.seen.1, |(_, at)| at);
        heard.max(self.seen.1).elapsed() >= settings.idle_wait
    }

    async fn extend(
        &mut self,
        sources: &WalSources,
        id: BranchId,
        handle: &Arc<BranchHandle>,
        scope: OffloadScope,
    ) -> anyhow::Result<()> {
        // The ended epoch is read first, so that the position is then the last of that epoch.
        let ended_epoch = handle.ended_epoch.load(Ordering::Acquire);
        let mut now = *handle.position.borrow();
        if self.seen.0 != now {
            self.seen = (now, Instant::now());
        }
        let mut round_end = now.end.segment_start();
        if let OffloadScope::WhatIsDue(_) = scope {
            round_end = round_end.min(self.segments_end + ROUND_SEGMENTS_MAX * SEGMENT_SIZE as u64);
        }
        self.has_backlog = false;
        while self.segments_end < round_end {
            let segment = self.segments_end..self.segments_end + SEGMENT_SIZE as u64;
            put_segment(sources, id, handle, segment.clone()).await?;
            self.segments_end = segment.end;
        }
        self.has_backlog = round_end < now.end.segment_start();
        if self.has_backlog {
            let is_covered = |it: &&WalPosition| it.end.segment_start() <= round_end;
            let crossing = handle.crossings.lock().iter().rfind(is_covered).copied();
            let Some(crossing) = crossing else { return Ok(()) };
            now = crossing;
        }

        // No primary has written in a branch's first epoch.
        let at_rest = scope == OffloadScope::Everything { at_rest: true }
            || !self.has_backlog && [handle.origin.epoch, ended_epoch].contains(&now.epoch);
        let tail = Tail { epoch: now.epoch, end: now.end, at_rest };
        if Some(tail) > self.tail && self.is_due(tail, handle, scope) {
            put_tail(sources, id, handle, now, tail, self.tail).await?;
            (self.tail, self.tail_written, self.has_older_tails) =
                (Some(tail), Instant::now(), true);
        }
        Ok(())
    }

    fn is_due(&self, new: Tail, handle: &BranchHandle, scope: OffloadScope) -> bool {
        let (OffloadScope::WhatIsDue(settings), Some(old)) = (scope, self.tail) else {
            return true;
        };
        let is_quiet = self.seen.1.elapsed() >= ROUND_INTERVAL;
        old.epoch < new.epoch
            || old.at_rest
            || new.at_rest
            || old.end < new.end.segment_start()
            || is_quiet && old.end + QUIET_TAIL_BYTES_MIN <= new.end
            || self.is_idle(handle, settings)
            || self.tail_written.elapsed() >= settings.tail_interval
    }
}

/// Uploads a segment or a stem. They take turns, because each is held in memory twice.
async fn put_segment(
    sources: &WalSources,
    id: BranchId,
    handle: &Arc<BranchHandle>,
    range: Range<Lsn>,
) -> anyhow::Result<()> {
    static TURN: Mutex<()> = Mutex::const_new(());
    let _turn = TURN.lock().await;
    let wal = sources.reader(id, handle.clone()).read_all(range.clone()).await?;
    sources.archive(id).put_segment(range.start, wal).await
}

/// `earlier` is a stored tail whose stem may do for this one too.
async fn put_tail(
    sources: &WalSources,
    id: BranchId,
    handle: &Arc<BranchHandle>,
    at: WalPosition,
    tail: Tail,
    earlier: Option<Tail>,
) -> anyhow::Result<()> {
    assert_eq!(tail.end, at.end);
    let stem = at.end.segment_start()..archive::stem_end(at.end);
    let has_stem = match earlier {
        _ if stem.is_empty() => true,
        Some(earlier) => sources.archive(id).shares_stem(earlier, at.end).await,
        None => false,
    };
    if !has_stem {
        put_segment(sources, id, handle, stem.clone()).await?;
    }
    let wal = sources.reader(id, handle.clone()).read_all(stem.end..at.end).await?;
    let origin = WalOrigin {
        prefix: at.end.segment_start(),
        epoch: tail.epoch,
        last_record: at.last_record,
        start: at.end,
        // It is worked out when the tail is read with its stem.
        prefix_checksum: 0,
        ..handle.origin
    };
    sources.archive(id).put_tail(tail, origin, wal).await
}

/// Reads a tail that ends at the position `at`, and uploads it again if that fails.
pub async fn check_tail(
    sources: &WalSources,
    id: BranchId,
    handle: &Arc<BranchHandle>,
    at: WalPosition,
    tail: Tail,
) -> anyhow::Result<()> {
    if let Err(error) = sources.archive(id).get_tail(tail).await
        && !handle.is_withdrawn()
        && !sources.handles.is_deleted(id)
    {
        put_tail(sources, id, handle, at, tail, None).await?;
        if !error.is::<archive::Removed>() {
            tracing::warn!("{error:#}; repaired it from another copy");
        }
    }
    Ok(())
}
