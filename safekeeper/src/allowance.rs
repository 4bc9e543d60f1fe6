//! How much WAL a tenant may still append while its writes are refused. Nothing here does I/O.
//!
//! A compute turns a refusal into SQL errors, but its superuser can make it ignore one. So the
//! leader takes the WAL that an obedient compute may have had on its way, and then only a trickle.

use std::collections::HashMap;
use std::time::Instant;

use flint_pg::Lsn;
use flint_pg::wal::{RECORD_BYTES_MAX, WAL_PAGE_SIZE};
use flint_proto::push::FullDisk;
use flint_proto::{BranchId, TenantId};

use crate::feedback::DiskRoom;

/// This is enough for `DROP`, `TRUNCATE` and checkpoints.
const TRICKLE_BYTES_PER_SECOND: f64 = (128 << 10) as f64;
/// A trickle is not cut into smaller pieces than this.
const PIECE_BYTES_MIN: usize = 8 << 10;
/// The allowance grows with a tenant's primaries up to this many.
const PRIMARIES_MAX: u32 = 8;
/// A record with less than this still to come is left to the trickle.
pub const LARGE_RECORD_BYTES: u64 = 1 << 20;
/// Where a page header has `xlp_rem_len`.
const REMAINING_LENGTH_OFFSET: usize = 16;

/// A refused primary's wish to append.
#[derive(Debug, Clone, Copy)]
pub struct Request {
    pub tenant: TenantId,
    pub branch: BranchId,
    pub why: FullDisk,
    /// How many of the tenant's primaries are connected.
    pub primaries: u32,
    pub wanted: usize,
    /// The bytes of the record in progress that have been accepted, and those still to come.
    pub record_stored: u64,
    pub record_rest: u64,
    /// The room on the fullest member's disk.
    pub room: DiskRoom,
    /// The tenant's WAL that will leave the disks once the object store has it.
    pub trimmable_bytes: u64,
}

/// The record in progress can never be whole, and no commit behind it can finish.
#[derive(Debug, PartialEq, Eq)]
pub struct RecordTooLarge;

struct Balance {
    whole: u64,
    /// What may be appended at once, as of `at`.
    bytes: u64,
    at: Instant,
    /// What the trickle may still add in all, even if a disk is exhausted.
    to_come: u64,
    /// How many more records may pass that are larger than `bytes`.
    large_records: u32,
    /// What is left of each such record that is under way.
    finishing: HashMap<BranchId, u64>,
}

pub struct Allowances {
    /// The allowance for each primary while a tenant is at its limit, or a page server's disk is
    /// full.
    usual_bytes: u64,
    /// A tenant's allowance while a safekeeper's disk is full. It comes out of that disk's reserve.
    own_disk_bytes: u64,
    /// The balances by tenant, and by whether the cause is a safekeeper's disk.
    balances: HashMap<(TenantId, bool), Balance>,
}

impl Allowances {
    pub fn new(usual_bytes: u64, own_disk_bytes: u64) -> Allowances {
        Allowances { usual_bytes, own_disk_bytes, balances: HashMap::new() }
    }

    /// Returns how many of the wanted bytes may be appended now, which may be none.
    pub fn take(&mut self, request: Request, now: Instant) -> Result<usize, RecordTooLarge> {
        let Request { tenant, branch, wanted, record_rest, room, .. } = request;
        let is_own_disk = matches!(request.why, FullDisk::Safekeeper(_));
        let balance = self.balances.entry((tenant, is_own_disk)).or_insert_with(|| {
            let large_records = request.primaries.clamp(1, PRIMARIES_MAX);
            let (whole, to_come) = match is_own_disk {
                true => (self.own_disk_bytes, self.own_disk_bytes),
                false => (self.usual_bytes * u64::from(large_records), u64::MAX),
            };
            let finishing = HashMap::new();
            Balance { whole, bytes: whole, at: now, to_come, large_records, finishing }
        });

        let fits = |bytes, more| room.spare_bytes.saturating_add_unsigned(more) >= bytes as i64;
        let is_large = record_rest > balance.bytes.max(LARGE_RECORD_BYTES);
        if is_large
            && fits(record_rest, 0)
            && balance.large_records > 0
            && !balance.finishing.contains_key(&branch)
        {
            balance.large_records -= 1;
            balance.finishing.insert(branch, record_rest);
        }
        // Others write to the disk meanwhile, so the rest of the record must go on fitting.
        if let Some(left) = balance.finishing.get_mut(&branch)
            && fits(*left, self.own_disk_bytes)
        {
            let granted = wanted.min(*left as usize);
            *left -= granted as u64;
            balance.finishing.retain(|_, left| *left > 0);
            return Ok(granted);
        }
        // A disk that would be full without the record too has another fault, which may pass.
        let Request { trimmable_bytes, record_stored, .. } = request;
        if is_own_disk
            && is_large
            && !fits(record_rest, trimmable_bytes)
            && fits(0, trimmable_bytes + record_stored)
        {
            balance.finishing.remove(&branch);
            return Err(RecordTooLarge);
        }

        let trickled = ((now - balance.at).as_secs_f64() * TRICKLE_BYTES_PER_SECOND) as u64;
        let to_come = if room.is_exhausted { balance.to_come } else { u64::MAX };
        let added = trickled.min(balance.whole - balance.bytes).min(to_come);
        let granted = wanted.min((balance.bytes + added) as usize);
        if granted < wanted.min(PIECE_BYTES_MIN) {
            return Ok(0);
        }
        (balance.bytes, balance.at) = (balance.bytes + added - granted as u64, now);
        balance.to_come = balance.to_come.saturating_sub(added);
        Ok(granted)
    }

    /// Gives a tenant that is no longer refused on any branch its whole allowance back.
    pub fn forgive_unless(&mut self, is_refused: impl Fn(TenantId) -> bool) {
        self.balances.retain(|(tenant, _), _| is_refused(*tenant));
    }

    pub fn is_empty(&self) -> bool {
        self.balances.is_empty()
    }
}

/// Estimates the bytes from `start` to the end of the record that reaches the first page header in
/// `wal`. It is 0 if there is no header. The header is checked only later, so this is a claim.
pub fn record_rest(start: Lsn, wal: &[u8]) -> u64 {
    let to_page = (WAL_PAGE_SIZE - start.page_offset()) % WAL_PAGE_SIZE;
    let field = wal.get(to_page + REMAINING_LENGTH_OFFSET..);
    let Some(field) = field.and_then(|it| it.first_chunk()) else { return 0 };
    let rest = (u32::from_le_bytes(*field) as usize).min(RECORD_BYTES_MAX);
    // Page headers add a little less than this.
    (to_page + rest + rest / 256) as u64
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MB: usize = 1 << 20;
    const OWN_DISK: FullDisk = FullDisk::Safekeeper(1);

    fn allowances() -> Allowances {
        Allowances::new(4 << 20, 2 << 20)
    }

    fn request(why: FullDisk, spare_megabytes: i64) -> Request {
        Request {
            tenant: TenantId::random(),
            branch: BranchId::random(),
            why,
            primaries: 1,
            wanted: MB,
            record_stored: 0,
            record_rest: 0,
            room: DiskRoom { spare_bytes: spare_megabytes << 20, is_exhausted: false },
            trimmable_bytes: 0,
        }
    }

    /// The whole megabytes that a primary gets which asks without a pause.
    fn greedy(all: &mut Allowances, request: Request, start: Instant, seconds: u64) -> usize {
        let times = (0..=seconds * 100).map(|tick| start + Duration::from_millis(10 * tick));
        let request = Request { wanted: 64 * MB, ..request };
        times.map(|now| all.take(request, now).unwrap()).sum::<usize>() / MB
    }

    /// The bytes of a record that are taken with no time passing.
    fn at_once(all: &mut Allowances, request: Request, bytes: usize, now: Instant) -> usize {
        let mut rest = bytes;
        loop {
            let piece = Request { wanted: rest.min(MB), record_rest: rest as u64, ..request };
            match all.take(piece, now).unwrap() {
                0 => return bytes - rest,
                granted => rest -= granted,
            }
        }
    }

    #[test]
    fn the_trickle_ends_only_on_a_safekeepers_exhausted_disk() {
        let (mut all, start) = (allowances(), Instant::now());
        let (limit, disk) = (request(FullDisk::TenantLimit, 100), request(OWN_DISK, -1));
        assert_eq!(greedy(&mut all, limit, start, 68), 12);
        assert_eq!(greedy(&mut all, disk, start, 1028), 130);
        let room = DiskRoom { is_exhausted: true, ..disk.room };
        let exhausted = Request { room, ..request(OWN_DISK, 0) };
        assert!((3..=4).contains(&greedy(&mut all, exhausted, start, 600)));

        all.forgive_unless(|it| it == limit.tenant);
        assert_eq!(greedy(&mut all, exhausted, start, 0), 2);
        assert_eq!(greedy(&mut all, limit, start, 0), 0);
    }

    #[test]
    fn the_allowance_grows_with_the_first_primaries_up_to_a_bound() {
        let (mut all, now) = (allowances(), Instant::now());
        for (why, primaries, megabytes) in
            [(FullDisk::TenantLimit, 3, 12), (FullDisk::PageServer(1), 500, 32), (OWN_DISK, 3, 2)]
        {
            let first = Request { primaries, ..request(why, 100) };
            assert_eq!(greedy(&mut all, first, now, 0), megabytes);
            assert_eq!(greedy(&mut all, Request { primaries: 8, ..first }, now, 0), 0);
        }
    }

    #[test]
    fn one_large_record_for_each_primary_passes_and_leaves_the_allowance() {
        let (mut all, now) = (allowances(), Instant::now());
        for (why, allowance) in [(FullDisk::TenantLimit, 4 * MB), (OWN_DISK, 2 * MB)] {
            let request = request(why, 100);
            assert_eq!(at_once(&mut all, request, 90 * MB, now), 90 * MB);
            assert_eq!(at_once(&mut all, request, 90 * MB, now), allowance);
        }
    }

    #[test]
    fn a_record_is_given_up_only_if_waiting_cannot_make_room_for_it() {
        let verdict = |why, spare, trimmable: u64| {
            let (record_stored, record_rest) = (400 << 20, 200 << 20);
            let trimmable_bytes = trimmable << 20;
            let it = Request { record_stored, record_rest, trimmable_bytes, ..request(why, spare) };
            allowances().take(it, Instant::now())
        };
        assert_eq!(verdict(OWN_DISK, 99, 0), Err(RecordTooLarge));
        assert_eq!(verdict(OWN_DISK, -10, 0), Err(RecordTooLarge));
        assert_eq!(verdict(OWN_DISK, 99, 128), Ok(MB));
        assert_eq!(verdict(OWN_DISK, -500, 0), Ok(MB));
        assert_eq!(verdict(FullDisk::TenantLimit, 99, 0), Ok(MB));
    }
}
