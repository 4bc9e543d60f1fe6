//! Finding the record that a request means by an LSN or a time.

use std::time::{Duration, Instant};

use chrono::{TimeDelta, Utc};
use flint_control::point::{Point, time_of};
use flint_pg::Lsn;
use flint_proto::pageserver_api::Position;
use flint_service::{ApiError, ApiResult};

use crate::actuate::Fleet;
use crate::clients::Storage;
use crate::model::{BranchRow, Stage};
use crate::plan::lines;

/// A primary can name an LSN that has yet to reach the quorum.
const FLUSH_WAIT: Duration = Duration::from_secs(1);
const CLOCK_SKEW_MAX: TimeDelta = TimeDelta::seconds(5);

/// Finds a point of the branch, and the row that has it: the branch's own, or that of a backup.
/// The default is the branch's end. The caller pinned the tenant before it read the branch.
pub async fn locate(
    fleet: &Fleet,
    branch: &BranchRow,
    at: Option<&str>,
) -> ApiResult<(BranchRow, Position)> {
    let mut holder = branch.clone();
    if let Some((text, restored)) = at.zip(branch.restored.as_ref()) {
        let point = Point::parse(text, Utc::now()).map_err(ApiError::bad_request)?;
        let all = fleet.store.stored_branches(&branch.tenant)?;
        holder = lines::holder(branch, &all, point).cloned().ok_or_else(|| {
            let message = format!(
                "{point} is outside branch \"{}\": the branch was restored at {}, and no backup has \
                 that point any more",
                branch.name,
                Point::Time(time_of(restored.at))
            );
            ApiError::conflict(message).with_code("outside_history")
        })?;
    }
    let position = resolve(&fleet.storage, &holder, at).await?;
    Ok((holder, position))
}

async fn resolve(storage: &Storage, branch: &BranchRow, at: Option<&str>) -> ApiResult<Position> {
    let (now, start) = (Utc::now(), branch.start);
    let point =
        at.map(|text| Point::parse(text, now)).transpose().map_err(ApiError::bad_request)?;
    let wanted = if let Some(Point::Lsn(lsn)) = point { Some(lsn.canonical()) } else { None };
    let end = end(storage, branch, wanted).await?;
    let is_inside = match point {
        Some(Point::Time(time)) => (time_of(start.time)..=now + CLOCK_SKEW_MAX).contains(&time),
        _ => wanted.is_none_or(|lsn| (start.lsn..=end).contains(&lsn)),
    };
    let outside = |start: Position| {
        let (first, last) = (Point::Time(time_of(start.time)), Point::Time(now));
        let message = format!(
            "{} is outside branch \"{}\": its history begins at {} ({first}), and the branch ends at \
             {end} ({last})",
            point.unwrap_or(last),
            branch.name,
            start.lsn
        );
        Err(ApiError::conflict(message).with_code("outside_history"))
    };
    if !is_inside {
        return outside(start);
    }
    if end == start.lsn {
        return Ok(start);
    }
    let time =
        if let Some(Point::Time(time)) = point { Some(time.timestamp_micros()) } else { None };
    let found = storage.position(branch.ids(), wanted.unwrap_or(end), time).await?;
    // A page server can have more history than is promised, or less, if this database is a backup.
    if time.is_some_and(|time| time < found.time) {
        return outside(found);
    }
    Ok(if found.lsn < start.lsn { start } else { found })
}

/// Returns the branch's end, after waiting a moment for it to reach `wanted`.
pub async fn end(storage: &Storage, branch: &BranchRow, wanted: Option<Lsn>) -> ApiResult<Lsn> {
    if branch.stage != Stage::Awake {
        return Ok(branch.origin.lsn);
    }
    let started = Instant::now();
    loop {
        let status = storage.known_status(branch.id).await?;
        if wanted <= Some(status.end_lsn) || !status.has_primary || started.elapsed() > FLUSH_WAIT {
            return Ok(status.end_lsn);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
