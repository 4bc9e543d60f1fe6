//! Shares out the Raft log among tenants.
//!
//! The log is one queue, so a commit waits for all the WAL that is ahead of it. Bulk WAL therefore
//! waits outside the log. While a tenant has a neighbour, which is another tenant that has appended
//! lately, all its connections together may have only a small window of bytes in the log.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use flint_proto::TenantId;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

/// A shorter append is copied from the log at once, which costs less than keeping track of it.
pub const PIECE_BYTES_MIN: usize = 16 << 10;
/// The window of a tenant that is alone. A neighbour's first commit can wait for this much.
const WINDOW_BYTES_MAX: usize = 4 << 20;
const WINDOW_BYTES_MIN: usize = 64 << 10;
/// With this much in the log from all tenants, they wait in the order in which they came.
const IN_FLIGHT_BYTES_MAX: usize = 32 << 20;
/// A shorter append counts for this much, because each entry takes time whatever its size.
const CHARGE_BYTES_MIN: usize = 2 << 10;
/// A window is what a disk of this speed writes in the time of the quickest commit. So a group
/// with a slow sync or a long round trip keeps its throughput.
const DISK_BYTES_PER_SECOND: f64 = (256 << 20) as f64;

/// What decides the size of a window. Nothing here does I/O.
#[derive(Default)]
struct Activity {
    /// The last two tenants that have appended, the later one first, and when each did.
    latest: [Option<(TenantId, Instant)>; 2],
    quickest_commit: Option<Duration>,
}

impl Activity {
    /// Notes an append of the tenant, and returns its window. That doubles for each second in which
    /// no other tenant has appended, so a neighbour that seldom commits costs little.
    fn note_append(&mut self, tenant: TenantId, now: Instant) -> usize {
        if self.latest[0].is_some_and(|(last, _)| last != tenant) {
            self.latest[1] = self.latest[0];
        }
        self.latest[0] = Some((tenant, now));
        let Some((_, neighbours_last)) = self.latest[1] else { return WINDOW_BYTES_MAX };
        let seconds = self.quickest_commit.unwrap_or_default().as_secs_f64();
        let smallest = (seconds * DISK_BYTES_PER_SECOND).max(WINDOW_BYTES_MIN as f64);
        let growth = ((now - neighbours_last).as_secs() as f64).exp2();
        (smallest * growth).min(WINDOW_BYTES_MAX as f64) as usize
    }

    fn note_commit(&mut self, took: Duration) {
        self.quickest_commit = Some(self.quickest_commit.map_or(took, |best| best.min(took)));
    }
}

/// A cut leaves no rest that is too short to stay in the log, because that would be written twice.
fn first_piece(wanted: usize, window: usize) -> usize {
    if wanted <= window { wanted } else { window.min(wanted - PIECE_BYTES_MIN) }
}

pub struct Shares {
    tenants: Mutex<HashMap<TenantId, Weak<Share>>>,
    activity: Arc<Mutex<Activity>>,
    in_flight: Arc<Semaphore>,
}

impl Default for Shares {
    fn default() -> Shares {
        let (tenants, activity) = Default::default();
        Shares { tenants, activity, in_flight: Arc::new(Semaphore::new(IN_FLIGHT_BYTES_MAX)) }
    }
}

impl Shares {
    /// The tenant's share, which lasts while it has a connection or an entry in flight.
    pub fn of(&self, tenant: TenantId) -> Arc<Share> {
        let mut tenants = self.tenants.lock();
        if let Some(share) = tenants.get(&tenant).and_then(Weak::upgrade) {
            return share;
        }
        tenants.retain(|_, share| share.strong_count() > 0);
        let (activity, all_in_flight) = (self.activity.clone(), self.in_flight.clone());
        let (turn, in_flight, freed) = Default::default();
        let share = Arc::new(Share { tenant, activity, all_in_flight, turn, in_flight, freed });
        tenants.insert(tenant, Arc::downgrade(&share));
        share
    }
}

pub struct Share {
    tenant: TenantId,
    activity: Arc<Mutex<Activity>>,
    all_in_flight: Arc<Semaphore>,
    /// The tenant's connections queue for this lock, and only its holder waits for `freed`.
    turn: tokio::sync::Mutex<()>,
    in_flight: AtomicUsize,
    freed: Notify,
}

impl Share {
    /// Waits for room in the log, for all of the `wanted` bytes or for the first of them.
    pub async fn admit(self: &Arc<Self>, wanted: usize) -> Ticket {
        let _turn = self.turn.lock().await;
        let (bytes, charge) = loop {
            let window = self.activity.lock().note_append(self.tenant, Instant::now());
            let bytes = first_piece(wanted, window);
            let charge = bytes.max(CHARGE_BYTES_MIN);
            if self.in_flight.load(Ordering::Relaxed) + charge <= window {
                break (bytes, charge);
            }
            self.freed.notified().await;
        };
        let permit = self.all_in_flight.clone().acquire_many_owned(charge as u32).await;
        self.in_flight.fetch_add(charge, Ordering::Relaxed);
        let permit = permit.expect("it is never closed");
        Ticket { bytes, share: self.clone(), permit, issued: Instant::now() }
    }
}

/// Room for one entry in the log. It travels with the entry and not with the connection, so a
/// client can neither keep it by not reading nor get it back by hanging up.
pub struct Ticket {
    pub bytes: usize,
    share: Arc<Share>,
    permit: OwnedSemaphorePermit,
    issued: Instant,
}

impl Ticket {
    pub fn note_commit(&self) {
        self.share.activity.lock().note_commit(self.issued.elapsed());
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.share.in_flight.fetch_sub(self.permit.num_permits(), Ordering::Relaxed);
        self.share.freed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_cut_leaves_no_sliver() {
        for window in (WINDOW_BYTES_MIN..2 << 20).step_by(1000) {
            let mut rest = 1 << 20;
            while rest > 0 {
                let piece = first_piece(rest, window);
                assert!((PIECE_BYTES_MIN..=window).contains(&piece));
                rest -= piece;
            }
        }
    }

    #[test]
    fn a_window_shrinks_beside_a_neighbour_and_grows_back_while_that_is_silent() {
        let (mut activity, start) = (Activity::default(), Instant::now());
        let (bulk, small) = (TenantId::random(), TenantId::random());
        let at = |seconds| start + Duration::from_secs(seconds);
        assert_eq!(activity.note_append(bulk, start), WINDOW_BYTES_MAX);
        activity.note_append(small, start);
        let windows = [0, 0, 1, 6, 100_000].map(|seconds| activity.note_append(bulk, at(seconds)));
        assert_eq!(windows, [64 << 10, 64 << 10, 128 << 10, WINDOW_BYTES_MAX, WINDOW_BYTES_MAX]);

        activity.note_commit(Duration::from_secs(1) / 256);
        activity.note_commit(Duration::from_secs(1));
        assert_eq!(activity.note_append(small, at(100_000)), 1 << 20);
    }

    #[test]
    fn a_tenants_connections_have_one_window_which_outlasts_them() {
        let (shares, bulk, small) = (Shares::default(), TenantId::random(), TenantId::random());
        let connect_and_append = |tenant| shares.of(tenant).admit(16 << 20).now_or_never();
        let first = connect_and_append(bulk).unwrap();
        assert_eq!(first.bytes, WINDOW_BYTES_MAX);
        assert!(connect_and_append(bulk).is_none());
        assert!(connect_and_append(small).is_some());
        drop(first);
        assert!(connect_and_append(bulk).unwrap().bytes < WINDOW_BYTES_MAX);
    }
}
