//! Rows for tests.

use flint_pg::Lsn;
use flint_proto::pageserver_api::Position;
use flint_proto::{BranchId, TenantId};

use super::policy::Policy;
use super::rows::{BranchRow, EndpointRow, TenantRow};

pub fn tenant() -> TenantRow {
    let policy = Policy { history_seconds: 100, replica_lease_seconds: 50, ..Policy::default() };
    TenantRow {
        name: "t".parse().unwrap(),
        id: TenantId::from_bytes([0; 16]),
        policy,
        deletion: None,
    }
}

pub fn at(segment: u64) -> Lsn {
    Lsn::of_segment(segment) + 64
}

/// A record in a segment, whose checkpoint has its redo point in another. A segment takes a second.
pub fn position((segment, redo): (u64, u64)) -> Position {
    let (lsn, redo, time) = (at(segment), at(redo), segment as i64 * 1_000_000);
    let export_points = [redo; 2];
    Position { system_id: 1, lsn, last_record: lsn, time, export_points, export_wal: redo }
}

pub fn root_branch() -> BranchRow {
    BranchRow::root(&tenant(), BranchId::random(), position((1, 1)))
}

pub fn endpoint(name: &str, branch: BranchRow, agent: &str) -> EndpointRow {
    EndpointRow::new(tenant(), branch, name.parse().unwrap(), agent.parse().unwrap())
}
