//! Finding the record at an LSN or a time.

use flint_pg::Lsn;
use flint_proto::pageserver_api::{Position, PositionQuery};

use crate::branch::Branch;
use crate::error::ReadResult;
use crate::state::{Clock, Cluster, IngestProgress};
use crate::store::Key;

pub fn find(branch: &Branch, query: PositionQuery) -> ReadResult<Position> {
    branch.wait_for(query.lsn, 0)?;
    let view = &mut branch.view(query.lsn)?;
    if let Some(time) = query.time {
        // The retention is looked up after the view was made, so the view has all that it names.
        let first = branch.retention().from.min(query.lsn);
        let (mut early, mut late) = (first, query.lsn + 1);
        while late - early > 1 {
            let middle = early + (late - early) / 2;
            match view.move_to(middle).require::<Clock>(Key::Clock)?.time <= time {
                true => early = middle,
                false => late = middle,
            }
        }
        // The answer is a transaction's end, because DROP DATABASE does its work before its commit.
        let tick = view.move_to(early).require::<Clock>(Key::Clock)?.lsn;
        view.move_to(tick.max(first));
    }
    let (progress, cluster): (IngestProgress, Cluster) =
        (view.require(Key::Progress)?, view.require(Key::Cluster)?);
    let redo = cluster.last_checkpoint.1.redo;
    Ok(Position {
        system_id: branch.origin.system_id,
        lsn: progress.end,
        last_record: progress.last_record,
        time: view.require::<Clock>(Key::Clock)?.time,
        export_points: [redo, redo.max(cluster.checkpoint_began)].map(|lsn| state_at(branch, lsn)),
        export_wal: redo,
    })
}

/// The LSN of the state that recovery from `redo` begins with. It is never before the first state.
pub fn state_at(branch: &Branch, redo: Lsn) -> Lsn {
    redo.canonical().max(branch.owner_of(Lsn::ZERO).origin.start_lsn)
}
