//! How much of the host's disk a tenant may take, and when it has gone too far. No I/O is done here.
//!
//! The extension's `disk_share.c` works out the same allowance. It refuses statements there, and
//! shrinks the cache and the WAL to fit. So a tenant that only runs SQL is not killed.

use std::time::{Duration, Instant};

/// However large the disk, a tenant has to leave no more than this for the others.
const LEFT_FOR_OTHERS_BYTES_MAX: u64 = 4 << 30;
/// However full the disk, a tenant that takes less than this is not the one to blame.
const SHARE_BYTES_MIN: u64 = 32 << 20;
/// A tenant may pass its allowance by this much, since the extension takes a moment to notice.
const SLACK_BYTES: u64 = 128 << 20;
/// The slack once the disk's reserve is near. It is a little more than the extension's own.
const URGENT_SLACK_BYTES: u64 = 48 << 20;
/// Each compute needs a few WAL segments whatever its allowance.
const WAL_BYTES_MIN: u64 = 64 << 20;
/// How long a cache may take to shrink, and a checkpoint to free WAL.
const SHRINK_WAIT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Allowance {
    /// The tenant's own limit is the tighter bound.
    Limit(u64),
    /// The tenant's share of the host's disk is.
    Share(u64),
}

impl Allowance {
    /// A tenant may take three quarters of what the others and the reserve leave. The next tenant
    /// may then take three quarters of the rest, and so on. So the largest is refused first, there
    /// is always room for a smaller one, and growth never reaches the reserve.
    pub fn of(limit: Option<u64>, used: u64, free: u64, reserve: u64) -> Allowance {
        let left = (used + free).saturating_sub(reserve);
        let share = (left - (left / 4).min(LEFT_FOR_OTHERS_BYTES_MAX)).max(SHARE_BYTES_MIN);
        limit.filter(|limit| *limit <= share).map_or(Allowance::Share(share), Allowance::Limit)
    }

    pub fn bytes(self) -> u64 {
        let (Allowance::Limit(bytes) | Allowance::Share(bytes)) = self;
        bytes
    }
}

/// Whether tenants could soon reach their shares.
pub fn is_tight(free: u64, reserve: u64) -> bool {
    free < reserve + 2 * LEFT_FOR_OTHERS_BYTES_MAX
}

/// The space on the disk that no compute is seen to take. Another service may have it, or a tenant
/// may be hiding it.
#[derive(Default)]
pub struct Unexplained {
    /// The least that it has been since the last alarm.
    least: Option<u64>,
}

impl Unexplained {
    /// Whether it has grown by an eighth of the space above the reserve. So alarms are rare on a
    /// roomy disk, and several come before the reserve is reached.
    pub fn is_alarming(&mut self, bytes: u64, free: u64, reserve: u64) -> bool {
        let least = self.least.unwrap_or(bytes).min(bytes);
        let is_alarming = bytes - least > (free.saturating_sub(reserve) / 8).max(SHARE_BYTES_MIN);
        self.least = Some(if is_alarming { bytes } else { least });
        is_alarming
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Used {
    pub total: u64,
    /// This leaves out the local caches and the WAL, which give way by themselves.
    pub firm: u64,
    pub computes: u64,
}

/// What one tenant has been allowed to keep.
pub struct Tolerance {
    /// When an allowance falls, the tenant keeps what it has, but must not grow.
    total: u64,
    firm: u64,
    over_since: Option<Instant>,
}

impl Tolerance {
    /// A tenant may keep what it has at the first look, since an earlier agent may have let it.
    pub fn new() -> Tolerance {
        Tolerance { total: u64::MAX, firm: u64::MAX, over_since: None }
    }

    /// Whether the tenant will be killed unless it shrinks.
    pub fn is_over(&self) -> bool {
        self.over_since.is_some()
    }

    /// Whether the tenant has gone so far past its allowance that a compute must be killed.
    /// `is_urgent` says that the disk is about to stop everyone's writes.
    pub fn is_exceeded(
        &mut self,
        used: Used,
        allowance: u64,
        is_urgent: bool,
        now: Instant,
    ) -> bool {
        self.total = self.total.min(used.total).max(allowance);
        self.firm = self.firm.min(used.firm).max(allowance);
        let slack = if is_urgent { URGENT_SLACK_BYTES } else { SLACK_BYTES };
        let line = self.total + slack + used.computes * WAL_BYTES_MIN;
        self.over_since = (used.total > line).then(|| self.over_since.unwrap_or(now));
        // A cache is never larger than the allowance, so twice that is not a cache that lags.
        used.firm > self.firm + slack
            || used.total > 2 * line
            || self.over_since.is_some_and(|since| is_urgent || now - since > SHRINK_WAIT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;

    #[test]
    fn tenants_that_take_all_they_may_leave_the_reserve_and_room_for_the_next() {
        let (reserve, mut free) = (256 * MB, 100_000 * MB);
        let taken = [(); 4].map(|()| {
            let share = Allowance::of(None, 0, free, reserve).bytes();
            free -= share;
            assert_eq!(Allowance::of(None, share, free, reserve), Allowance::Share(share));
            share / MB
        });
        assert_eq!((taken, free / MB), ([95_648, 3072, 768, 192], 256 + 64));
        assert_eq!(Allowance::of(Some(MB), 0, free, reserve), Allowance::Limit(MB));
        assert_eq!(Allowance::of(Some(u64::MAX), 0, 0, reserve), Allowance::Share(32 * MB));
    }

    #[test]
    fn only_growth_that_is_large_for_the_disk_raises_an_alarm() {
        let mut unexplained = Unexplained::default();
        let steps = [(5000, 900), (5090, 900), (4000, 900), (4101, 900), (4130, 50), (4140, 50)];
        let alarms = steps.map(|(it, free)| unexplained.is_alarming(it * MB, free * MB, 100 * MB));
        assert_eq!(alarms, [false, false, false, true, false, true]);
    }

    /// Takes one step a second, each with the firm and total megabytes and the allowance.
    fn first_kill(steps: &[(u64, u64, u64)]) -> Option<usize> {
        let (mut tolerance, start) = (Tolerance::new(), Instant::now());
        steps.iter().zip(0..).position(|(&(firm, total, allowance), second)| {
            let used = Used { firm: firm * MB, total: total * MB, computes: 1 };
            tolerance.is_exceeded(used, allowance * MB, false, start + Duration::from_secs(second))
        })
    }

    #[test]
    fn a_tenant_is_killed_for_growing_but_not_for_a_lowered_allowance() {
        assert_eq!(first_kill(&[(0, 0, 100), (200, 200, 100), (230, 230, 100)]), Some(2));
        let lowered = [(900, 900, 1000), (900, 900, 100), (500, 500, 100), (700, 700, 100)];
        assert_eq!(first_kill(&lowered), Some(3));
        assert_eq!(first_kill(&lowered[1..]), Some(2));
    }

    #[test]
    fn a_cache_gets_time_to_shrink_but_a_file_that_only_has_its_name_does_not_last() {
        assert_eq!(first_kill(&[(900, 1000, 1000), (900, 1800, 1000)].repeat(20)), None);
        assert_eq!(first_kill(&[&[(0, 0, 1000)][..], &[(0, 1800, 1000); 20]].concat()), Some(12));
        assert_eq!(first_kill(&[(0, 0, 1000), (0, 5000, 1000)]), Some(1));
    }
}
