//! Pages of relations. Every function takes exactly [`PAGE_SIZE`] bytes.

use crate::layout::{get, max_align, set};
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
