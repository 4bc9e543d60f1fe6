//! How far each branch's history may move forwards, and what storage must then keep of a tenant.
//!
//! The start of the history moves only on evidence that nobody needs it. So a replica's lease needs
//! no renewing: across any crash or silence the start stays where it was, until the lease ends.

use std::collections::{BTreeMap, HashMap};

use flint_control::api::{Hold, Holder};
use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::agent_api::{DEFAULT_SLOT_WAL, Name, Role, Settings};
use flint_proto::pageserver_api::{History, Micros, Position, Retention};
use flint_proto::safekeeper_api::KeptWal;

use crate::model::settings::{SLOT_WAL, slot_bytes};
use crate::model::{BranchRow, EndpointRow, Policy, Survey};

/// The time at which the history window begins, and the earlier one at which replicas' leases end.
pub fn cutoffs(policy: &Policy, now: Micros) -> (Micros, Micros) {
    let window = now - Micros::from(policy.history_seconds) * 1_000_000;
    (window, window - Micros::from(policy.replica_lease_seconds) * 1_000_000)
}

/// What is known of those who may need a branch's history.
pub struct Evidence<'a> {
    /// The LSNs at the two [`cutoffs`].
    pub window_start: Lsn,
    pub lease_end: Lsn,
    /// What each of the tenant's page servers has of the branch, or `None` if it has not said.
    pub pageservers: Vec<(Name, Option<&'a History>)>,
    pub physical_slots: BTreeMap<String, Lsn>,
    /// The tenant's limit on the WAL that a slot holds.
    pub slot_wal_bytes: u64,
    /// The tenant's endpoints, of which those that should run count.
    pub endpoints: &'a [EndpointRow],
    pub survey: &'a Survey,
}

/// Returns where the branch's history may begin, and who keeps that from the window's start.
pub fn next_start(branch: &BranchRow, evidence: Evidence) -> (Lsn, Vec<Hold>) {
    let Evidence {
        window_start,
        lease_end,
        pageservers,
        mut physical_slots,
        endpoints,
        survey,
        ..
    } = evidence;
    let start = branch.start.lsn;
    let newest = pageservers.iter().filter_map(|it| it.1).max_by_key(|it| it.ingested_lsn);
    let Some(newest) = newest else { return (start, Vec::new()) };

    // The primary gives up its own slots at the same limit.
    let limit = slot_bytes_max(&branch.settings.values()).min(evidence.slot_wal_bytes);
    physical_slots.retain(|_, lsn| newest.ingested_lsn.saturating_sub(*lsn) <= limit);
    // It does that only at a checkpoint, so they get a margin. But a superuser can lift the
    // primary's limit, or never let it checkpoint.
    let mut slots = newest.slots.clone();
    slots.retain(|_, lsn| newest.ingested_lsn.saturating_sub(*lsn) / 2 <= evidence.slot_wal_bytes);
    let slots = slots.into_iter().chain(physical_slots);
    let mut holds = Vec::from_iter(slots.map(|(name, lsn)| Hold { kind: Holder::Slot, name, lsn }));

    // A page server that loses its disk needs the WAL since its last upload.
    holds.extend(pageservers.iter().map(|(name, history)| Hold {
        kind: Holder::Pageserver,
        name: name.to_string(),
        lsn: history.map_or(start, |it| it.uploaded_lsn.max(start)),
    }));

    // A replica that has been told to stop may still be draining. One that should run and has not
    // reported may read anywhere.
    let seen = survey.computes().map(|(_, compute)| compute);
    let seen = seen.filter(|it| it.spec.role == Role::Replica && it.spec.branch == branch.id);
    let mut replicas = BTreeMap::new();
    for compute in seen {
        let oldest = replicas.entry(&compute.key.endpoint).or_insert(compute.reads_at());
        *oldest = compute.reads_at().min(*oldest);
    }
    for row in endpoints.iter().filter(|it| it.branch.id == branch.id && it.runs_as(Role::Replica))
    {
        let compute = survey.compute_of(row).filter(|it| it.spec.branch == branch.id);
        replicas.insert(&row.name, compute.and_then(|it| it.reads_at()));
    }
    holds.extend(replicas.into_iter().map(|(name, reads_at)| Hold {
        kind: Holder::Replica,
        name: name.to_string(),
        lsn: reads_at.unwrap_or(start).max(start).max(lease_end),
    }));
    holds.retain(|hold| hold.lsn < window_start);
    (holds.iter().map(|hold| hold.lsn).min().unwrap_or(window_start).max(start), holds)
}

/// The start of a deleted branch that ends at `end`, from which on it keeps only others' points.
/// It is `None` until no page server could need the branch's WAL again.
pub fn last_start(
    branch: &BranchRow,
    end: Lsn,
    pageservers: &[(Name, Option<&History>)],
) -> Option<Position> {
    let is_uploaded =
        |(_, it): &(Name, Option<&History>)| it.is_some_and(|it| it.uploaded_lsn >= end);
    let start =
        Position { lsn: Lsn::MAX, export_points: [Lsn::MAX; 2], export_wal: end, ..branch.start };
    (!pageservers.is_empty() && pageservers.iter().all(is_uploaded)).then_some(start)
}

/// The readers and child branches that keep one LSN from before their branch's history.
pub fn point_holds(
    branches: &[BranchRow],
    readers: &[(Name, BranchId, Lsn)],
) -> Vec<(BranchId, Hold)> {
    let starts: HashMap<_, _> = branches.iter().map(|it| (it.id, it.start.lsn)).collect();
    let forks = branches
        .iter()
        .filter_map(|it| Some((Holder::Branch, it.name.as_str(), it.base?, it.origin.lsn)));
    let points = readers
        .iter()
        .map(|(name, id, lsn)| (Holder::Reader, name.as_str(), *id, *lsn))
        .chain(forks);
    let old = points.filter(|(.., id, lsn)| starts.get(id).is_some_and(|start| lsn < start));
    old.map(|(kind, name, id, lsn)| (id, Hold { kind, name: name.to_string(), lsn })).collect()
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Kept {
    pub pages: Retention,
    pub wal: KeptWal,
}

/// What storage must keep of each branch. `readers` are the points at which readers stay.
pub fn kept(branches: &[BranchRow], readers: &[(BranchId, Lsn)]) -> HashMap<BranchId, Kept> {
    let by_id: HashMap<_, _> = branches.iter().map(|branch| (branch.id, branch)).collect();
    let lineage = |id| std::iter::successors(by_id.get(&id), |branch| by_id.get(&branch.base?));
    let mut all: HashMap<_, _> = branches.iter().map(|branch| (branch.id, own(branch))).collect();

    let exports = branches.iter().flat_map(|it| it.start.export_points.map(|lsn| (it.id, lsn)));
    let forks = branches.iter().filter_map(BranchRow::branch_point).map(|it| (it.branch, it.lsn));
    for (id, lsn) in exports.chain(forks).chain(readers.iter().copied()) {
        // A branch's first LSN is also its base's, which keeps it.
        let owner = lineage(id).find(|it| lsn > it.origin.lsn || it.base.is_none());
        if let Some(Kept { pages, .. }) = owner.and_then(|it| all.get_mut(&it.id))
            && lsn < pages.from
        {
            pages.points.insert(lsn);
        }
    }

    // A base's WAL is needed to export a young branch, and to wake a dormant one.
    for branch in branches {
        let from = branch.start.export_wal;
        let points =
            lineage(branch.id).map_while(|it| it.branch_point().filter(|it| from <= it.lsn));
        for point in points {
            if let Some(Kept { wal, .. }) = all.get_mut(&point.branch) {
                let needed = from.segment_number()..wal.from.min(point.lsn.segment_number() + 1);
                wal.earlier.extend(needed);
            }
        }
    }
    all
}

fn own(branch: &BranchRow) -> Kept {
    Kept {
        pages: Retention { from: branch.start.lsn, ..Retention::default() },
        wal: KeptWal { from: branch.start.export_wal.segment_number(), ..KeptWal::default() },
    }
}

/// How much WAL a slot may keep on a branch with these settings.
fn slot_bytes_max(settings: &Settings) -> u64 {
    let chosen = settings.get(SLOT_WAL).and_then(|text| slot_bytes(text));
    chosen.or(slot_bytes(DEFAULT_SLOT_WAL)).expect("the default is a size")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::{at, position, root_branch};

    fn branch(id: u8, base: Option<u8>, origin: (u64, u64), start: (u64, u64)) -> BranchRow {
        let [id, base] = [Some(id), base].map(|it| it.map(|it| BranchId::from_bytes([it; 16])));
        let (origin, start) = (position(origin), position(start));
        BranchRow { id: id.unwrap(), base, origin, start, ..root_branch() }
    }

    #[test]
    fn a_slots_limit_is_read_as_postgres_reads_it() {
        let limit =
            |text: &str| slot_bytes_max(&[("max_slot_wal_keep_size".into(), text.into())].into());
        assert_eq!([limit("64"), limit(" 64 MB "), limit("65536kB")], [64 << 20; 3]);
        assert_eq!([limit("1.5GB"), limit("-1")], [3 << 29, u64::MAX]);
        assert_eq!(slot_bytes_max(&Settings::new()), 32 << 30);
    }

    #[test]
    fn each_point_is_kept_by_the_ancestor_that_has_it() {
        let branches = [
            branch(1, None, (1, 1), (50, 48)),
            // It has moved on, so it needs no WAL of the root's.
            branch(2, Some(1), (10, 8), (30, 29)),
            // This one's checkpoint is from before its base began.
            branch(3, Some(2), (11, 9), (11, 9)),
            branch(4, Some(1), (60, 48), (60, 48)),
        ];
        let readers = [(branches[1].id, at(20)), (branches[0].id, at(55))];
        let all = kept(&branches, &readers);
        let summary = |index: usize| {
            let Kept { pages, wal } = &all[&branches[index].id];
            let points: Vec<_> = pages.points.iter().map(|it| it.segment_number()).collect();
            (points, wal.from, wal.earlier.iter().copied().collect::<Vec<_>>())
        };
        assert_eq!(summary(0), (vec![9, 10, 48], 48, vec![9, 10]));
        assert_eq!(summary(1), (vec![11, 20, 29], 29, vec![9, 10, 11]));
        assert_eq!(summary(2), (vec![], 9, vec![]));
    }
}
