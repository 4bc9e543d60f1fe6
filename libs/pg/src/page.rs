//! Pages of relations. Every function takes exactly [`PAGE_SIZE`] bytes.

use crate::layout::{Scalar, get, max_align, offset, set};
use crate::{BlockNumber, Lsn, PAGE_SIZE, sys};

/// Where a page's contents begin, after its header.
pub(crate) const CONTENTS: usize = sys::FLINT_PAGE_CONTENTS as usize;

pub fn lsn(page: &[u8]) -> Lsn {
    let high = u64::from(get!(page, PageHeaderData.pd_lsn.xlogid));
    Lsn::new(high << 32 | u64::from(get!(page, PageHeaderData.pd_lsn.xrecoff)))
}

pub fn set_lsn(page: &mut [u8], lsn: Lsn) {
    set!(page, PageHeaderData.pd_lsn.xlogid, (lsn.get() >> 32) as u32);
    set!(page, PageHeaderData.pd_lsn.xrecoff, lsn.get() as u32);
}

/// Whether the page has never been initialised.
pub fn is_new(page: &[u8]) -> bool {
    get!(page, PageHeaderData.pd_upper) == 0
}

/// The free space between the line pointers and the items.
pub fn hole(page: &[u8]) -> std::ops::Range<usize> {
    get!(page, PageHeaderData.pd_lower).into()..get!(page, PageHeaderData.pd_upper).into()
}

/// Sets the checksum, after every other change. A new page must stay all zeros.
pub fn set_checksum(page: &mut [u8], block: BlockNumber) {
    if !is_new(page) {
        let checksum = checksum(page, block);
        set!(page, PageHeaderData.pd_checksum, checksum);
    }
}

/// Whether Postgres would accept the page with checksums on: `PageIsVerified`.
pub fn verify(page: &[u8], block: BlockNumber) -> bool {
    is_well_formed(page)
        && (is_new(page) || get!(page, PageHeaderData.pd_checksum) == checksum(page, block))
}

/// Makes the checks of [`verify`], except for the checksum.
pub fn is_well_formed(page: &[u8]) -> bool {
    if is_new(page) {
        return page == [0; PAGE_SIZE];
    }
    let (lower, upper) = (get!(page, PageHeaderData.pd_lower), get!(page, PageHeaderData.pd_upper));
    let special = usize::from(get!(page, PageHeaderData.pd_special));
    u32::from(get!(page, PageHeaderData.pd_flags)) & !sys::PD_VALID_FLAG_BITS == 0
        && lower <= upper
        && usize::from(upper) <= special
        && special <= PAGE_SIZE
        && special == max_align(special)
}

/// Computes what `pg_checksum_page` does. The page's own checksum field counts as zero.
pub fn checksum(page: &[u8], block: BlockNumber) -> u16 {
    assert_eq!(page.len(), PAGE_SIZE);
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(page: &[u8], block: BlockNumber) -> u16 {
            portable_checksum(page, block)
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(page, block) };
    }
    portable_checksum(page, block)
}

const LANES: usize = 32;

/// The format's starting values, one for each lane.
#[rustfmt::skip]
const SEEDS: [u32; LANES] = [
    0x5B1F36E9, 0xB8525960, 0x02AB50AA, 0x1DE66D2A, 0x79FF467A, 0x9BB9F8A3, 0x217E7CD2, 0x83E13D2C,
    0xF8D4474F, 0xE39EB970, 0x42C6AE16, 0x993216FA, 0x7B093B5D, 0x98DAFF3C, 0xF718902A, 0x0B1C9CDB,
    0xE58F764B, 0x187636BC, 0x5D7B3BB1, 0xE73DE7DE, 0x92BEC979, 0xCCA6C0B2, 0x304A0979, 0x85AA43D4,
    0x783125BB, 0x6CA8EAA2, 0xE407EAC6, 0x4B5CFC3E, 0x9FBF8C76, 0x15CA20BE, 0xF2CA9FD3, 0x959BD756,
];

/// This function is inlined, so that each caller vectorises it for its own instruction set.
#[inline(always)]
fn portable_checksum(page: &[u8], block: BlockNumber) -> u16 {
    type Row = [[u8; 4]; LANES];

    #[inline(always)]
    fn mix(sums: &mut [u32; LANES], row: &Row) {
        const FNV_PRIME: u32 = 16_777_619;
        for lane in 0..LANES {
            let mixed = sums[lane] ^ u32::from_ne_bytes(row[lane]);
            sums[lane] = mixed.wrapping_mul(FNV_PRIME) ^ (mixed >> 17);
        }
    }

    let rows: &[Row] = page.as_chunks().0.as_chunks().0;
    let mut first = rows[0];
    set!(first.as_flattened_mut(), PageHeaderData.pd_checksum, 0);
    let mut sums = SEEDS;
    mix(&mut sums, &first);
    for row in &rows[1..] {
        mix(&mut sums, row);
    }
    for _ in 0..2 {
        mix(&mut sums, &[[0; 4]; LANES]);
    }
    (sums.into_iter().fold(block, |all, sum| all ^ sum) % 65535 + 1) as u16
}

/// Where the flags and the page id are in the special space of B-tree, GiST and hash pages.
const SPECIAL_SIZE: usize = size_of::<sys::BTPageOpaqueData>();
const FLAGS_OFFSET: usize = offset!(BTPageOpaqueData.btpo_flags);
const PAGE_ID_OFFSET: usize = offset!(GISTPageOpaqueData.gist_page_id);
const _: () = assert!(
    size_of::<sys::GISTPageOpaqueData>() == SPECIAL_SIZE
        && size_of::<sys::HashPageOpaqueData>() == SPECIAL_SIZE
        && offset!(GISTPageOpaqueData.flags) == FLAGS_OFFSET
        && offset!(HashPageOpaqueData.hasho_flag) == FLAGS_OFFSET
        && offset!(HashPageOpaqueData.hasho_page_id) == PAGE_ID_OFFSET
);

/// The standby-safe flags. Our patch defines them, so they are not in `sys`.
const BTP_STANDBY_SAFE: u16 = 1 << 9;
const F_STANDBY_SAFE: u16 = 1 << 5;
const LH_STANDBY_SAFE: u16 = 1 << 8;

fn special(page: &[u8]) -> Option<&[u8]> {
    let start = PAGE_SIZE - SPECIAL_SIZE;
    (usize::from(get!(page, PageHeaderData.pd_special)) == start).then(|| &page[start..])
}

fn is_btree_metapage(page: &[u8]) -> bool {
    special(page).is_some_and(|special| {
        u32::from(get!(special, BTPageOpaqueData.btpo_flags)) & sys::BTP_META != 0
            && get!(page[CONTENTS..], BTMetaPageData.btm_magic) == sys::BTREE_MAGIC
    })
}

/// Clears the flag that says a standby set this index page's LP_DEAD bits, and
/// tells whether it did. The checksum is left stale.
///
/// GiST and hash pages have a page id. A B-tree's have none, and an extension's
/// page can look like one, so block 0 of the fork settles it. `first_page` gets
/// that block at the same LSN (zeros if it is missing), and is called only for
/// the rare page past block 0 that looks flagged.
pub fn clear_standby_safe_flag<P: AsRef<[u8]>, E>(
    page: &mut [u8],
    block: BlockNumber,
    first_page: impl FnOnce() -> Result<P, E>,
) -> Result<bool, E> {
    let Some(special) = special(page) else { return Ok(false) };
    let flags = u16::read(&special[FLAGS_OFFSET..]);
    let flag = match u32::from(u16::read(&special[PAGE_ID_OFFSET..])) {
        sys::GIST_PAGE_ID => F_STANDBY_SAFE,
        sys::HASHO_PAGE_ID => LH_STANDBY_SAFE,
        _ if flags & BTP_STANDBY_SAFE != 0
            && block != 0
            && is_btree_metapage(first_page()?.as_ref()) =>
        {
            BTP_STANDBY_SAFE
        }
        _ => return Ok(false),
    };
    (flags & !flag).write(&mut page[PAGE_SIZE - SPECIAL_SIZE + FLAGS_OFFSET..]);
    Ok(flags & flag != 0)
}
