//! Counting what branches use, and deciding which tenants are at their storage limit.
//!
//! Dropped data stays in storage until the history window has passed, and a tenant at its limit
//! must not have to wait for that. So the share of a branch's stored bytes that belongs to dropped
//! data does not count, up to as much again as the limit. The share is estimated from how far the
//! logical size has fallen within the window.

use flint_control::size;
use flint_proto::agent_api::{ComputeStatus, Name};
use flint_proto::pageserver_api::{Micros, PageUsage};
use flint_proto::safekeeper_api::WalUsage;

use crate::model::{Account, CountedRun, Fall, Policy};

const SECOND: Micros = 1_000_000;
/// After the window has passed, storage still needs a checkpoint and an upload to remove data.
const REMOVAL_TIME: Micros = 600 * SECOND;
/// Falls that are close in time are added up, so that a window has no more than this many.
const FALLS_PER_WINDOW: Micros = 16;
/// A run is remembered for this long after it was last seen, so that a late report of it is known.
const RUN_MEMORY: Micros = 600 * SECOND;
/// A stop stores unlogged tables twice, as WAL and as pages, so this is room for three stops.
const TIMES_UNLOGGED: u64 = 6;

/// Notes what storage says of the branch. A service that did not answer gives `None`.
pub fn note_storage(
    account: &mut Account,
    (pages, wal): (Option<PageUsage>, Option<WalUsage>),
    policy: &Policy,
    now: Micros,
) {
    let span = Micros::from(policy.history_seconds) * SECOND + REMOVAL_TIME;
    let step = span / FALLS_PER_WINDOW;
    account.falls.retain(|fall| now < fall.at + span + step);
    if let Some(PageUsage { stored_bytes, logical_bytes }) = pages {
        let bytes = account.logical_bytes.saturating_sub(logical_bytes);
        match account.falls.last_mut() {
            _ if bytes == 0 => {}
            Some(last) if now < last.at + step => last.bytes = last.bytes.saturating_add(bytes),
            _ => account.falls.push(Fall { at: now, bytes }),
        }
        (account.page_bytes, account.logical_bytes) = (stored_bytes, logical_bytes);
    }
    if let Some(WalUsage { stored_bytes, written_bytes }) = wal {
        account.wal_bytes = stored_bytes;
        account.wal_written_bytes = account.wal_written_bytes.max(written_bytes);
    }
}

/// Adds what the compute has used since it was last counted. A report can come twice, or late.
pub fn note_compute(account: &mut Account, compute: &ComputeStatus, now: Micros) {
    let Some(started_at) = compute.started.filter(|_| compute.pid.is_some()).map(|it| it.at) else {
        return;
    };
    let (runs, endpoint) = (&mut account.runs, compute.key.endpoint.clone());
    let known = runs.iter().position(|it| (&it.endpoint, it.started_at) == (&endpoint, started_at));
    let index = known.unwrap_or_else(|| {
        runs.push(CountedRun { endpoint, started_at, counted_until: started_at, cpu_seconds: 0.0 });
        runs.len() - 1
    });
    let run = &mut runs[index];
    let until = now.max(run.counted_until);
    let cpu_seconds = compute.usage.map_or(0.0, |it| it.cpu_seconds).max(run.cpu_seconds);
    account.compute_seconds += (until - run.counted_until) as f64 / SECOND as f64;
    account.cpu_seconds += cpu_seconds - run.cpu_seconds;
    (run.counted_until, run.cpu_seconds) = (until, cpu_seconds);
}

/// Forgets the runs that have ended. `is_silent` says whether an endpoint may be running unseen.
pub fn forget_runs(account: &mut Account, is_silent: impl Fn(&Name) -> bool, now: Micros) {
    account.runs.retain(|run| now < run.counted_until + RUN_MEMORY || is_silent(&run.endpoint));
}

fn dropped_bytes(account: &Account) -> u64 {
    let fallen: f64 = account.falls.iter().map(|fall| fall.bytes as f64).sum();
    let share = fallen / (fallen + account.logical_bytes as f64).max(1.0);
    (account.stored_bytes() as f64 * share) as u64
}

/// The bytes that count against the tenant's storage limit, and its refusal if it has reached that.
pub fn against_limit<'a>(
    accounts: impl Iterator<Item = &'a Account>,
    limit: Option<u64>,
) -> (u64, Option<String>) {
    let (stored, dropped) = accounts.fold((0u64, 0u64), |(stored, dropped), it| {
        (stored.saturating_add(it.stored_bytes()), dropped.saturating_add(dropped_bytes(it)))
    });
    let counted = stored.saturating_sub(dropped.min(limit.unwrap_or(u64::MAX)));
    let refusal = limit.filter(|limit| counted >= *limit).map(|limit| {
        let advice = match stored / 2 < limit {
            true => "drop or truncate tables, delete branches, shorten the history",
            false => "its history alone is that large, so delete branches, shorten the history",
        };
        format!(
            "the tenant has reached its storage limit of {}, which includes history; {advice}, or \
             have an admin raise the limit",
            size::format(limit)
        )
    });
    (counted, refusal)
}

/// Whether a tenant at its limit may still save its unlogged tables. Even a read can change their
/// files, by setting hint bits, so one stop is not enough.
pub fn has_room_for_stops(counted: u64, limit: u64, unlogged_bytes: u64) -> bool {
    counted.saturating_sub(limit) < unlogged_bytes.saturating_mul(TIMES_UNLOGGED)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::model::samples::{endpoint, root_branch, tenant};

    const MB: u64 = 1 << 20;

    /// Notes a reading in megabytes, and returns what counts against 100 MB and the refusal.
    fn read(account: &mut Account, second: i64, stored: u64, logical: u64) -> (u64, String) {
        let pages = PageUsage { stored_bytes: stored * MB / 2, logical_bytes: logical * MB };
        let wal = WalUsage { stored_bytes: stored * MB / 2, written_bytes: stored * MB };
        note_storage(account, (Some(pages), Some(wal)), &tenant().policy, second * SECOND);
        let (counted, refusal) = against_limit([&*account].into_iter(), Some(100 * MB));
        (counted.div_ceil(MB), refusal.unwrap_or_default())
    }

    #[test]
    fn dropped_data_does_not_count_up_to_as_much_again_as_the_limit() {
        let account = &mut Account::default();
        assert_eq!(read(account, 0, 98, 49), (98, String::new()));
        let (_, refusal) = read(account, 1, 100, 50);
        assert!(refusal.contains("storage limit of 100MB") && refusal.contains("drop or truncate"));
        assert_eq!(read(account, 2, 100, 10), (20, String::new()));
        // The room that the drop made can all be used again.
        assert_eq!(read(account, 3, 176, 48), (96, String::new()));
        assert_eq!(read(account, 4, 200, 60).0, 120);
        let (counted, refusal) = read(account, 5, 200, 10);
        assert!(counted == 100 && !refusal.contains("drop") && refusal.len() <= 255, "{refusal}");
        assert_eq!((account.falls.len(), account.wal_written_bytes), (1, 200 * MB));

        // Once the window has passed, whatever is still stored counts.
        assert_eq!(read(account, 800, 30, 10).0, 30);
        assert_eq!(account.wal_written_bytes, 200 * MB);
    }

    #[test]
    fn the_last_figures_stand_while_storage_is_away() {
        let account = &mut Account::default();
        read(account, 0, 120, 50);
        let before = account.clone();
        note_storage(account, (None, None), &tenant().policy, SECOND);
        assert_eq!(*account, before);
    }

    #[test]
    fn each_second_of_a_run_is_counted_once() {
        let (mut account, row) = (Account::default(), endpoint("e", root_branch(), "a"));
        let mut report = |started: i64, now: i64, cpu_seconds: f64| {
            let compute = json!({
                "tenant": "t", "endpoint": "e", "spec": row.spec(&Default::default()), "pid": 1,
                "state": "running", "altered": {}, "started": {"at": started * SECOND, "seconds": 0},
                "usage": {"cpu_seconds": cpu_seconds, "memory_bytes": 0, "disk_bytes": 0, "connections": 0},
            });
            note_compute(&mut account, &from_value(compute).unwrap(), now * SECOND);
            forget_runs(&mut account, |_| false, now * SECOND);
            (account.compute_seconds, account.cpu_seconds, account.runs.len())
        };
        assert_eq!(report(10, 15, 2.0), (5.0, 2.0, 1));
        assert_eq!(report(10, 20, 3.0), (10.0, 3.0, 1));
        // The compute restarts, and then a report of its first run arrives late.
        assert_eq!(report(21, 25, 1.0), (14.0, 4.0, 2));
        assert_eq!(report(10, 19, 2.5), (14.0, 4.0, 2));
        // The controller has been away for long.
        assert_eq!(report(21, 1021, 7.0), (1010.0, 10.0, 1));
    }

    #[test]
    fn only_unlogged_tables_let_a_tenant_past_its_limit_and_not_without_end() {
        let cases = [(100, 0), (100, 10), (159, 10), (160, 10)];
        let verdicts = cases.map(|(counted, unlogged)| has_room_for_stops(counted, 100, unlogged));
        assert_eq!(verdicts, [false, true, true, false]);
    }
}
