//! Finds damage in WAL that nobody reads, while another copy can still repair it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use flint_pg::Lsn;
use flint_pg::wal::SEGMENT_SIZE;
use flint_proto::BranchId;
use tokio::time::sleep;

use crate::archive::Removed;
use crate::handle::BranchHandle;
use crate::member::Member;
use crate::offload::check_tail;
use crate::segments::by_segment;

const PASS_PAUSE: Duration = Duration::from_secs(6 * 3600);
/// This pause follows each segment or tail, so a pass reads at most 16 MB a second.
const STEP_PAUSE: Duration = Duration::from_secs(1);

pub async fn run(member: Arc<Member>) {
    loop {
        sleep(PASS_PAUSE).await;
        if let Err(error) = pass(&member, STEP_PAUSE).await {
            tracing::warn!("cannot scrub the offloaded WAL: {error:#}");
        }
    }
}

/// Fails only if the object store is away, and has checked this member's disk by then.
pub async fn pass(member: &Member, pause: Duration) -> anyhow::Result<()> {
    for (id, handle) in member.handles.all() {
        let first = handle.sums.lock().first();
        let end = handle.position.borrow().end;
        for part in by_segment(first..end) {
            // The reader repairs what it finds damaged.
            let read = member.sources.reader(id, handle.clone()).read_all(part).await;
            note(member, id, read.map(drop));
            sleep(pause).await;
        }
    }
    for (id, handle) in member.handles.all() {
        if member.leads() {
            check_offloaded(member, id, &handle, pause).await?;
        }
    }
    Ok(())
}

async fn check_offloaded(
    member: &Member,
    id: BranchId,
    handle: &Arc<BranchHandle>,
    pause: Duration,
) -> anyhow::Result<()> {
    let (archive, now) = (member.sources.archive(id), *handle.position.borrow());
    let mut reader = member.sources.reader(id, handle.clone());
    for start in archive.segments().await?.into_iter().map(Lsn::of_segment) {
        if start < now.end.segment_start()
            && let Err(error) = archive.get_segment(start).await
            && !error.is::<Removed>()
        {
            // This fails in an outage, which is not damage.
            archive.newest_tail().await?;
            let repair = async {
                let wal = reader.read_all(start..start + SEGMENT_SIZE as u64).await?;
                archive.put_segment(start, wal).await
            };
            let warn = |_: &()| tracing::warn!("{error:#}; repaired it from another copy");
            note(member, id, repair.await.inspect(warn));
        }
        sleep(pause).await;
    }
    let first = handle.sums.lock().first();
    let outcome = match archive.newest_tail().await?.filter(|tail| tail.end == now.end) {
        Some(tail) => check_tail(&member.sources, id, handle, now, tail).await,
        // The next tail is still to come, and it needs what is trimmed of its segment.
        None => reader.read_all(first.segment_start()..first).await.map(drop),
    };
    note(member, id, outcome);
    sleep(pause).await;
    Ok(())
}

fn note(member: &Member, id: BranchId, outcome: anyhow::Result<()>) {
    if let Err(error) = outcome
        && !error.is::<Removed>()
        && member.handles.get(id).is_some()
    {
        tracing::error!("cannot repair the WAL of branch {id}: {error:#}");
        member.unrepaired.fetch_add(1, Ordering::Relaxed);
    }
}
