//! Watches the member's disk, and acts against the tenants that fill it before all have to stop.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use flint_host::DiskUsage;
use flint_proto::push::{FeedbackNames, FullDisk};
use flint_proto::{BranchId, TenantId};

use crate::feedback::{DiskReport, DiskRoom, ReaderNeeds};
use crate::member::Member;

const POLL_INTERVAL_MIN: Duration = Duration::from_millis(10);
const POLL_INTERVAL_MAX: Duration = Duration::from_millis(200);
/// This is several times the rate at which a member takes WAL.
const FILLING_BYTES_PER_MILLISECOND: u64 = 8 << 20;
/// A tenant is refused when it holds this many times the space that is left above the reserve.
/// One that is alone can then use four fifths of the disk, and leaves a fifth to the others.
const REFUSED_AT_TIMES_SPARE: u64 = 4;
/// The refusal lasts down to this, because the free space wavers as the Raft log is purged.
const RESUMED_AT_TIMES_SPARE: u64 = 2;
/// Trickles end when only this part of the reserve is left. What lies above it holds a primary's
/// backlog, which a `DROP` has to wait for.
const EXHAUSTED_AT_PART_OF_RESERVE: u64 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Pressure {
    None,
    /// The tenant's WAL is trimmed as soon as the object store has it.
    Trim,
    /// Its writes are refused too.
    Refuse,
}

/// `spare_bytes` is the free space above the reserve.
fn pressure(held_bytes: u64, spare_bytes: u64, was_refused: bool) -> Pressure {
    let times = if was_refused { RESUMED_AT_TIMES_SPARE } else { REFUSED_AT_TIMES_SPARE };
    if held_bytes > spare_bytes.saturating_mul(times) {
        Pressure::Refuse
    } else if held_bytes > spare_bytes {
        Pressure::Trim
    } else {
        Pressure::None
    }
}

fn refuses(report: &DiskReport, tenant: &TenantId) -> bool {
    report.tenants.get(tenant).is_some_and(|it| it.full.is_some())
}

/// `branches` has each branch with its tenant and its bytes of WAL on the disk.
fn judge(
    id: u32,
    disk: DiskUsage,
    reserve_bytes: u64,
    branches: &[(u64, BranchId, TenantId)],
    before: &DiskReport,
) -> DiskReport {
    let crowded = ReaderNeeds { is_crowded: true, ..ReaderNeeds::default() };
    let refused = |disk_user| ReaderNeeds {
        full: Some(FullDisk::Safekeeper(id)),
        names: FeedbackNames { disk_user, ..FeedbackNames::default() },
        ..crowded.clone()
    };
    let room = DiskRoom {
        // It is rounded, so that the report does not change with every commit.
        spare_bytes: (disk.free_bytes as i64 - reserve_bytes as i64) >> 20 << 20,
        is_exhausted: disk.free_bytes < reserve_bytes / EXHAUSTED_AT_PART_OF_RESERVE,
    };
    let mut report = DiskReport { room: Some(room), ..DiskReport::default() };
    let Some(spare_bytes) = disk.free_bytes.checked_sub(reserve_bytes) else {
        let largest = branches.iter().max().map(|(bytes, branch, tenant)| {
            disk.blame(format_args!("branch {branch} of tenant {tenant}"), *bytes) + " of WAL."
        });
        report.all = refused(largest.unwrap_or_default());
        return report;
    };
    let mut held = HashMap::<TenantId, u64>::new();
    branches.iter().for_each(|(bytes, _, tenant)| *held.entry(*tenant).or_default() += bytes);
    for (tenant, bytes) in held {
        let needs = match pressure(bytes, spare_bytes, refuses(before, &tenant)) {
            Pressure::None => continue,
            Pressure::Trim => crowded.clone(),
            Pressure::Refuse => refused(
                disk.blame("this tenant", bytes)
                    + " of WAL that the object store has yet to take. The rest of the disk is \
                       kept for other tenants.",
            ),
        };
        report.tenants.insert(tenant, needs);
    }
    report
}

/// A disk that filled up between two looks would stop Raft, and with it the trimming of WAL.
fn poll_interval(free_bytes: u64) -> Duration {
    let until_full = Duration::from_millis(free_bytes / FILLING_BYTES_PER_MILLISECOND);
    until_full.clamp(POLL_INTERVAL_MIN, POLL_INTERVAL_MAX)
}

/// Waits for the next round, but not while a burst eats the reserve. Deferred WAL does not count
/// here, because in a burst it would make the disk look full for moments, and refuse every tenant.
async fn pause(dir: &Path, reserve_bytes: u64, is_full: bool) {
    let mut left = POLL_INTERVAL_MAX;
    while !left.is_zero() {
        let disk = DiskUsage::of(dir).filter(|_| reserve_bytes > 0 && !is_full);
        let free_bytes = disk.map_or(u64::MAX, |it| it.free_bytes);
        if free_bytes < reserve_bytes {
            return;
        }
        let step = poll_interval(free_bytes).min(left);
        tokio::time::sleep(step).await;
        left -= step;
    }
}

/// A reserve of 0 turns the disk's refusals off.
pub async fn watch(member: Arc<Member>, dir: PathBuf, reserve_bytes: u64) {
    let mut before = DiskReport::default();
    loop {
        let handles = member.handles.all().into_iter();
        let branches =
            Vec::from_iter(handles.map(|(id, it)| (it.bytes_on_disk(), id, it.origin.tenant)));
        if let Some(mut disk) = DiskUsage::of(&dir).filter(|_| reserve_bytes > 0) {
            // Deferred WAL may yet have to be copied.
            disk.free_bytes =
                disk.free_bytes.saturating_sub(member.sources.segments.deferred.bytes());
            let now = judge(member.id as u32, disk, reserve_bytes, &branches, &before);
            if now != before {
                log_changes(&before, &now, &format!("the disk of {}", dir.display()));
                member.feedback.set_own_disk(now.clone());
                before = now;
            }
        }
        if !member.allowances.lock().is_empty() {
            let refused = branches.iter().map(|(_, branch, tenant)| (*tenant, *branch));
            let refused = refused.filter(|&(of, id)| member.feedback.needs(of, id).full.is_some());
            let refused: HashSet<_> = refused.map(|(tenant, _)| tenant).collect();
            member.allowances.lock().forgive_unless(|tenant| refused.contains(&tenant));
        }
        pause(&dir, reserve_bytes, before.all.full.is_some()).await;
    }
}

fn log_changes(before: &DiskReport, now: &DiskReport, disk: &str) {
    match (before.all.full, now.all.full) {
        (None, Some(_)) => {
            tracing::warn!("{disk} is full, so writes stop until it has its reserve")
        }
        (Some(_), None) => tracing::info!("{disk} has its reserve again, so writes resume"),
        _ => {}
    }
    for tenant in now.tenants.keys().filter(|it| refuses(now, it) && !refuses(before, it)) {
        tracing::warn!("{disk} is full for tenant {tenant}, whose WAL takes most of it");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gigabyte_a_second_takes_at_most_a_quarter_of_the_free_space_between_two_looks() {
        for megabytes in [40, 64, 160, 256, 1000, 100_000] {
            let written = poll_interval(megabytes << 20).as_millis() as u64;
            assert!(written <= megabytes / 4, "{written} of {megabytes} MB");
        }
    }

    #[test]
    fn a_tenant_with_many_branches_is_trimmed_and_then_refused_before_anyone_else() {
        let (hog, small) = (TenantId::random(), TenantId::random());
        let mut branches = vec![(30, BranchId::random(), small)];
        branches.extend([(); 40].map(|()| (10, BranchId::random(), hog)));
        let mut report = DiskReport::default();
        let mut verdicts = |free_bytes| {
            report = judge(1, DiskUsage { used_bytes: 430, free_bytes }, 256, &branches, &report);
            [hog, small].map(|tenant| {
                let needs = report.tenants.get(&tenant).unwrap_or(&report.all);
                (needs.is_crowded, needs.full.is_some())
            })
        };
        assert_eq!(verdicts(256 + 400), [(false, false); 2]);
        assert_eq!(verdicts(256 + 100), [(true, false), (false, false)]);
        assert_eq!(verdicts(256 + 99), [(true, true), (false, false)]);
        assert_eq!(verdicts(256 + 199), [(true, true), (false, false)]);
        assert_eq!(verdicts(256 + 200), [(true, false), (false, false)]);
        assert_eq!(verdicts(255), [(true, true); 2]);
    }
}
