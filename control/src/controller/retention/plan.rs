//! What storage must keep of a tenant, given where each branch's history begins. No I/O.

use std::collections::HashMap;

use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::agent_api::{DEFAULT_SLOT_WAL, Settings};
use flint_proto::pageserver_api::Retention;
use flint_proto::safekeeper_api::KeptWal;

use crate::store::BranchRow;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Kept {
    pub pages: Retention,
    pub wal: KeptWal,
}

/// `readers` are points on the branches, by their ids.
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

    // For an export of a young branch, and for the segment that a dormant one will begin with.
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
pub fn slot_bytes_max(settings: &Settings) -> u64 {
    let bytes = |text: &str| {
        let number = text.trim_end_matches(|it: char| it.is_alphabetic() || it == ' ');
        let unit = Some(text[number.len()..].trim()).filter(|it| !it.is_empty()).unwrap_or("MB");
        let power = ["B", "kB", "MB", "GB", "TB"].iter().position(|it| *it == unit)?;
        let number: f64 = number.trim().parse().ok()?;
        Some(if number < 0.0 { u64::MAX } else { (number * 1024f64.powi(power as i32)) as u64 })
    };
    let chosen = settings.get("max_slot_wal_keep_size").and_then(|text| bytes(text));
    chosen.or(bytes(DEFAULT_SLOT_WAL)).expect("the default is a size")
}

#[cfg(test)]
mod tests {
    use flint_proto::TenantId;
    use flint_proto::pageserver_api::Position;

    use super::*;
    use crate::store::Stage;

    fn at(segment: u64) -> Lsn {
        Lsn::of_segment(segment) + 64
    }

    /// Each position is a segment, and that of its checkpoint's redo point.
    fn branch(id: u8, base: Option<u8>, origin: (u64, u64), start: (u64, u64)) -> BranchRow {
        let position = |(lsn, redo)| Position {
            system_id: 1,
            lsn: at(lsn),
            last_record: at(lsn),
            time: 0,
            export_points: [at(redo); 2],
            export_wal: at(redo),
        };
        BranchRow {
            tenant: "t".parse().unwrap(),
            tenant_id: TenantId::from_bytes([0; 16]),
            name: "b".parse().unwrap(),
            id: BranchId::from_bytes([id; 16]),
            parent: None,
            base: base.map(|base| BranchId::from_bytes([base; 16])),
            asked_at: None,
            stage: Stage::Awake,
            origin: position(origin),
            start: position(start),
            replicas: None,
            epoch: 0,
            stock_reader_seen: None,
            settings: Default::default(),
        }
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
