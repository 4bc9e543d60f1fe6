//! Copying WAL to the object store, and trimming what is there and no page server still needs.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use flint_pg::Lsn;
use flint_pg::wal::SEGMENT_SIZE;
use flint_proto::BranchId;
use flint_proto::safekeeper_api::Tail;
use flint_service::RepeatedErrorLog;
use tokio::sync::Mutex;

use crate::archive;
use crate::branch::{Action, Command, WalOrigin};
use crate::handle::BranchHandle;
use crate::member::Member;
use crate::reader::WalSources;

const ROUND_INTERVAL: Duration = Duration::from_secs(1);
/// A round uploads no more of one branch than this, so that a backlog delays no other's tail.
const ROUND_SEGMENTS_MAX: u64 = 8;
/// This wait is shorter than the time after which `flint down` and Compose kill a service.
const LAST_ROUND_WAIT: Duration = Duration::from_secs(20);

/// What the object store is known to have of a branch. It may have more.
struct Uploaded {
    /// The object store has every segment before this LSN.
    segments_end: Lsn,
    tail: Option<Tail>,
    tail_written: Instant,
    has_older_tails: bool,
    /// Whether the last round left whole segments for the next.
    has_backlog: bool,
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
    /// Whole segments, and a tail if this long has passed since the last: each can be 16 MB.
    WhatIsDue(Duration),
    Everything {
        at_rest: bool,
    },
}

/// Offloads and trims every second. Only the leader does, to save the others the traffic.
pub async fn run(
    member: Arc<Member>,
    offloader: SharedOffloader,
    keep_bytes: u64,
    tail_interval: Duration,
) {
    let (mut error_log, mut deletes) =
        (RepeatedErrorLog::new("offload WAL"), RepeatedErrorLog::new("delete old WAL"));
    let mut has_backlog = false;
    loop {
        if !std::mem::take(&mut has_backlog) {
            tokio::time::sleep(ROUND_INTERVAL).await;
        }
        let mut offloader = offloader.lock().await;
        if member.leads() && *member.in_touch.borrow() {
            let outcome = offloader.offload(OffloadScope::WhatIsDue(tail_interval)).await;
            if error_log.note(outcome).is_some() {
                deletes.note(offloader.delete_leftovers().await);
                has_backlog = offloader.stored.iter().flatten().any(|(_, it)| it.has_backlog);
            }
            offloader.trim(&member, keep_bytes).await;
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
        for (id, stored) in self.stored.iter_mut().flatten() {
            if let Some(tail) = stored.tail.filter(|_| stored.has_older_tails) {
                self.sources.archive(*id).delete_tails_before(tail).await?;
                stored.has_older_tails = false;
            }
        }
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
        all.retain(|id, _| !self.gone.contains(id));

        let mut outcome = Ok(());
        for (id, handle) in handles.all() {
            let archive = self.sources.archive(id);
            let stored = match all.entry(id) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => {
                    let tail = archive.newest_tail().await?;
                    let kept = handle.sums.lock().first();
                    let segments_end = tail.map_or(kept, |tail| tail.end.max(kept)).segment_start();
                    let (tail_written, has_older_tails, has_backlog) =
                        (Instant::now(), true, false);
                    unknown.insert(Uploaded {
                        segments_end,
                        tail,
                        tail_written,
                        has_older_tails,
                        has_backlog,
                    })
                }
            };
            if let Err(error) = stored.extend(&self.sources, id, &handle, scope).await
                && !handles.is_deleted(id)
            {
                if archive.newest_tail().await.is_err() {
                    return Err(error);
                }
                outcome = Err(error);
            }
        }
        outcome
    }

    /// Trims the WAL that both the object store and every page server's disk have. Otherwise a page
    /// server that restarted during an outage of the object store could not catch up. A disk
    /// that is crowded comes first, and then the object store alone is enough.
    async fn trim(&self, member: &Member, keep_bytes: u64) {
        for (&branch, stored) in self.stored.iter().flatten() {
            let Some(handle) = member.handles.get(branch) else { continue };
            let needs = member.feedback.needs(handle.origin.tenant, branch);
            let recent = Lsn::new(handle.position.borrow().end.get().saturating_sub(keep_bytes));
            let wanted = match needs.durable {
                _ if needs.is_crowded => Lsn::MAX,
                Some(durable) => durable.min(recent),
                None => continue,
            };
            let first = stored.segments_end.min(wanted).segment_start();
            let (trim, kept) = (Action::Trim { first }, handle.sums.lock().first());
            // Without a quorum the next round, or the next leader, tries again.
            if first > kept && member.propose(Command { branch, action: trim }).await.is_err() {
                return;
            }
        }
    }
}

impl Uploaded {
    async fn extend(
        &mut self,
        sources: &WalSources,
        id: BranchId,
        handle: &Arc<BranchHandle>,
        scope: OffloadScope,
    ) -> anyhow::Result<()> {
        // The ended epoch is read first, so that the position is then the last of that epoch.
        let ended_epoch = handle.ended_epoch.load(Ordering::Acquire);
        let (archive, now) = (sources.archive(id), *handle.position.borrow());
        let reader = || sources.reader(id, handle.clone());
        let round_end = self.segments_end + ROUND_SEGMENTS_MAX * SEGMENT_SIZE as u64;
        self.has_backlog = false;
        while self.segments_end < now.end.segment_start() {
            if self.segments_end == round_end && matches!(scope, OffloadScope::WhatIsDue(_)) {
                self.has_backlog = true;
                return Ok(());
            }
            let segment = self.segments_end..self.segments_end + SEGMENT_SIZE as u64;
            archive.put_segment(segment.start, reader().read_all(segment.clone()).await?).await?;
            self.segments_end = segment.end;
        }

        // No primary has written in a branch's first epoch.
        let at_rest = scope == OffloadScope::Everything { at_rest: true }
            || [handle.origin.epoch, ended_epoch].contains(&now.epoch);
        let tail = Tail { epoch: now.epoch, end: now.end, at_rest };
        // A tail is due at once when an epoch begins, and when a branch stops or starts resting.
        let due = !matches!(scope, OffloadScope::WhatIsDue(wait) if self.tail_written.elapsed() < wait)
            || self.tail.is_none_or(|old| old.epoch < tail.epoch || old.at_rest || at_rest);
        if due && Some(tail) > self.tail {
            let wal = reader().read_all(now.end.segment_start()..now.end).await?;
            let origin = WalOrigin {
                prefix: now.end.segment_start(),
                epoch: now.epoch,
                last_record: now.last_record,
                start: now.end,
                prefix_checksum: tokio::task::block_in_place(|| crc32c::crc32c(&wal)),
                ..handle.origin
            };
            archive.put_tail(tail, origin, wal).await?;
            (self.tail, self.tail_written, self.has_older_tails) =
                (Some(tail), Instant::now(), true);
        }
        Ok(())
    }
}
