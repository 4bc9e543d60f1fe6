//! How much WAL a tenant may still append while its writes are refused. Nothing here does I/O.
//!
//! A compute turns a refusal into SQL errors, but its superuser can make it ignore one. So the
//! leader takes the WAL that an obedient compute may have had on its way, and then only a trickle.

use std::collections::HashMap;
use std::time::Instant;

use flint_proto::TenantId;
use flint_proto::push::FullDisk;

/// This is enough for `DROP`, `TRUNCATE`, checkpoints and a clean stop.
const TRICKLE_BYTES_PER_SECOND: f64 = (128 << 10) as f64;
/// A trickle is not cut into smaller pieces than this.
const PIECE_BYTES_MIN: usize = 8 << 10;

struct Balance {
    /// What may be appended at once, as of `at`.
    bytes: u64,
    at: Instant,
    /// What the trickle may still add in all.
    to_come: u64,
}

pub struct Allowances {
    /// The allowance while a tenant is at its limit, or a page server's disk is full.
    usual_bytes: u64,
    /// The allowance while a safekeeper's disk is full. It comes out of that disk's reserve, so
    /// the trickle ends when it has added as much again.
    own_disk_bytes: u64,
    /// The balances by tenant, and by whether the cause is a safekeeper's disk.
    balances: HashMap<(TenantId, bool), Balance>,
}

impl Allowances {
    pub fn new(usual_bytes: u64, own_disk_bytes: u64) -> Allowances {
        Allowances { usual_bytes, own_disk_bytes, balances: HashMap::new() }
    }

    /// Returns how many of the `wanted` bytes may be appended now, which may be none.
    pub fn take(&mut self, tenant: TenantId, why: FullDisk, wanted: usize, now: Instant) -> usize {
        let is_own_disk = matches!(why, FullDisk::Safekeeper(_));
        let (whole, to_come) = match is_own_disk {
            true => (self.own_disk_bytes, self.own_disk_bytes),
            false => (self.usual_bytes, u64::MAX),
        };
        let new = Balance { bytes: whole, at: now, to_come };
        let balance = self.balances.entry((tenant, is_own_disk)).or_insert(new);
        let trickled = ((now - balance.at).as_secs_f64() * TRICKLE_BYTES_PER_SECOND) as u64;
        let added = trickled.min(whole - balance.bytes).min(balance.to_come);
        let granted = wanted.min((balance.bytes + added) as usize);
        if granted < wanted.min(PIECE_BYTES_MIN) {
            return 0;
        }
        let bytes = balance.bytes + added - granted as u64;
        *balance = Balance { bytes, at: now, to_come: balance.to_come - added };
        granted
    }

    /// Gives a tenant that is no longer refused on any branch its whole allowance back.
    pub fn forgive_unless(&mut self, is_refused: impl Fn(TenantId) -> bool) {
        self.balances.retain(|(tenant, _), _| is_refused(*tenant));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MB: usize = 1 << 20;

    #[test]
    fn the_trickle_goes_on_at_a_limit_and_ends_on_a_full_disk() {
        let (mut all, start) = (Allowances::new(4 << 20, 2 << 20), Instant::now());
        let (tenant, other) = (TenantId::random(), TenantId::random());
        let mut greedy = |tenant, why, seconds: u64| -> usize {
            let times = (0..=seconds * 100).map(|tick| start + Duration::from_millis(10 * tick));
            times.map(|now| all.take(tenant, why, 16 * MB, now)).sum()
        };
        assert!((11 * MB..=12 * MB).contains(&greedy(tenant, FullDisk::TenantLimit, 64)));
        assert_eq!(greedy(other, FullDisk::PageServer(1), 0), 4 * MB);
        assert!((3 * MB..=4 * MB).contains(&greedy(tenant, FullDisk::Safekeeper(1), 600)));

        all.forgive_unless(|it| it == other);
        assert_eq!(all.take(tenant, FullDisk::Safekeeper(1), 16 * MB, start), 2 * MB);
        assert_eq!(all.take(other, FullDisk::TenantLimit, 16 * MB, start), 0);
    }
}
