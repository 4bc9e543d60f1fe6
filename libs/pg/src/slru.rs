//! The layouts of Postgres's SLRUs. The setters take the page that [`Slru::page_of`] names.
//! Postgres defines the sizes in `.c` files, so they are not in `sys`.

use serde::{Deserialize, Serialize};

use crate::layout::Scalar;
use crate::{MultiXactId, PAGE_SIZE, Timestamp, Xid, sys};

pub const PAGES_PER_SEGMENT: u64 = sys::SLRU_PAGES_PER_SEGMENT as u64;

const XACTS_PER_BYTE: usize = 4;
/// Members come in groups: four status bytes, then four xids.
const GROUP_MEMBERS: usize = 4;
const GROUP_SIZE: usize = GROUP_MEMBERS * (1 + size_of::<u32>());
/// The size of a commit timestamp entry, which has a timestamp and an origin.
const COMMIT_TS_SIZE: usize = size_of::<Timestamp>() + size_of::<u16>();

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Slru {
    Xact,
    MultiXactOffsets,
    MultiXactMembers,
    CommitTs,
}

impl Slru {
    pub const ALL: [Slru; 4] =
        [Slru::Xact, Slru::MultiXactOffsets, Slru::MultiXactMembers, Slru::CommitTs];

    pub const fn folder(self) -> &'static str {
        match self {
            Slru::Xact => "pg_xact",
            Slru::MultiXactOffsets => "pg_multixact/offsets",
            Slru::MultiXactMembers => "pg_multixact/members",
            Slru::CommitTs => "pg_commit_ts",
        }
    }

    pub const fn entries_per_page(self) -> u32 {
        (match self {
            Slru::Xact => PAGE_SIZE * XACTS_PER_BYTE,
            Slru::MultiXactOffsets => PAGE_SIZE / size_of::<u32>(),
            Slru::MultiXactMembers => PAGE_SIZE / GROUP_SIZE * GROUP_MEMBERS,
            Slru::CommitTs => PAGE_SIZE / COMMIT_TS_SIZE,
        }) as u32
    }

    /// The page of an entry: an xid, a multixact id or a member's offset.
    pub const fn page_of(self, entry: u32) -> u64 {
        (entry / self.entries_per_page()) as u64
    }

    const fn index_of(self, entry: u32) -> usize {
        (entry % self.entries_per_page()) as usize
    }

    /// Whether truncating at `cutoff_page` removes a segment: `SlruMayDeleteSegment`.
    /// Members can fill more than half their range, so they have [`truncated_member_segments`].
    pub fn segment_precedes(self, segment: u64, cutoff_page: u64) -> bool {
        let per_page = self.entries_per_page();
        let first_entry = |page: u64| (page as u32).wrapping_mul(per_page);
        // A page's reference entry is a few in, to stay clear of the special ids.
        let inset = if self == Slru::MultiXactOffsets { 2 } else { 4 };
        let precedes = |a: u32, b: u32| match self {
            Slru::Xact | Slru::CommitTs => Xid::new(a).precedes(Xid::new(b)),
            _ => MultiXactId::new(a).precedes(MultiXactId::new(b)),
        };
        let cutoff = first_entry(cutoff_page).wrapping_add(inset);
        let first_page = segment * PAGES_PER_SEGMENT;
        [first_page, first_page + PAGES_PER_SEGMENT - 1].into_iter().all(|page| {
            let entry = first_entry(page).wrapping_add(inset);
            precedes(entry, cutoff) && precedes(entry, cutoff.wrapping_add(per_page - 1))
        })
    }
}

/// The cutoff page of `pg_multixact/offsets` once `oldest` is the oldest multixact.
pub fn offsets_cutoff_page(oldest: MultiXactId) -> u64 {
    let previous =
        if oldest == MultiXactId::FIRST { u32::MAX } else { oldest.get().wrapping_sub(1) };
    Slru::MultiXactOffsets.page_of(previous)
}

/// The segments that go when the oldest member's offset moves from `start` to `end`.
pub fn truncated_member_segments(start: u32, end: u32) -> impl Iterator<Item = u64> {
    let segment = |offset| Slru::MultiXactMembers.page_of(offset) / PAGES_PER_SEGMENT;
    let (count, end) = (segment(u32::MAX) + 1, segment(end));
    (segment(start)..).map(move |number| number % count).take_while(move |number| *number != end)
}

pub fn segment_file_name(segment: u64) -> String {
    format!("{segment:04X}")
}

pub fn parse_segment_file_name(name: &str) -> Option<u64> {
    u64::from_str_radix(name, 16).ok().filter(|segment| segment_file_name(*segment) == name)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, derive_more::TryFrom)]
#[try_from(repr)]
#[repr(u8)]
pub enum XactStatus {
    InProgress = sys::TRANSACTION_STATUS_IN_PROGRESS as u8,
    Committed = sys::TRANSACTION_STATUS_COMMITTED as u8,
    Aborted = sys::TRANSACTION_STATUS_ABORTED as u8,
    SubCommitted = sys::TRANSACTION_STATUS_SUB_COMMITTED as u8,
}

fn xact_position(xid: Xid) -> (usize, usize) {
    let index = Slru::Xact.index_of(xid.get());
    (index / XACTS_PER_BYTE, index % XACTS_PER_BYTE * 2)
}

pub fn xact_status(page: &[u8], xid: Xid) -> XactStatus {
    let (byte, shift) = xact_position(xid);
    XactStatus::try_from(page[byte] >> shift & 0b11).expect("every two bits are a status")
}

pub fn set_xact_status(page: &mut [u8], xid: Xid, status: XactStatus) {
    let (byte, shift) = xact_position(xid);
    page[byte] = page[byte] & !(0b11 << shift) | (status as u8) << shift;
}

pub fn set_commit_ts(page: &mut [u8], xid: Xid, time: Timestamp, origin: u16) {
    let entry = &mut page[Slru::CommitTs.index_of(xid.get()) * COMMIT_TS_SIZE..];
    time.write(entry);
    origin.write(&mut entry[size_of::<Timestamp>()..]);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct MultiXactMember {
    pub xid: Xid,
    /// The member's `MultiXactStatus`.
    pub status: u8,
}

/// The two entries of `pg_multixact/offsets` that creating a multixact sets: its
/// own, and the next one's, which tells where its members end. They can be on
/// different pages.
pub fn multixact_offsets(id: MultiXactId, offset: u32, members: usize) -> [(MultiXactId, u32); 2] {
    // Offset 0 means "not set", so no multixact begins there.
    [(id, offset), (id.next(), offset.wrapping_add(members as u32).max(1))]
}

pub fn set_multixact_offset(page: &mut [u8], id: MultiXactId, offset: u32) {
    offset.write(&mut page[Slru::MultiXactOffsets.index_of(id.get()) * size_of::<u32>()..]);
}

/// A multixact's members have consecutive offsets, which wrap around through 0.
pub fn set_multixact_member(page: &mut [u8], offset: u32, member: MultiXactMember) {
    let index = Slru::MultiXactMembers.index_of(offset);
    let group = &mut page[index / GROUP_MEMBERS * GROUP_SIZE..];
    let place = index % GROUP_MEMBERS;
    let shift = place * 8;
    (u32::read(group) & !(0xFF << shift) | u32::from(member.status) << shift).write(group);
    member.xid.get().write(&mut group[GROUP_MEMBERS + place * size_of::<u32>()..]);
}
