//! Tests native redo on records that no Postgres would write. The regression suite's test compares
//! it with Postgres's redo on real ones.

use bytes::Bytes;
use flint_pg::{BlockTag, Fork, Lsn, PAGE_SIZE, RelFileLocator, page, redo};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const HEAP2: u8 = 9;
const HEAP: u8 = 10;
const BTREE: u8 = 11;
const INIT_PAGE: u8 = 0x80;
const HAS_DATA: u8 = 0x20;
const WILL_INIT: u8 = 0x40;

fn tag(fork: Fork, block: u32) -> BlockTag {
    BlockTag { rel: RelFileLocator::new(1663, 5, 16384), fork, block }
}

/// Builds a record with up to four blocks. `target` refers to block 0 of `fork`, and has `data`.
fn record(kind: (u8, u8), target: (u8, Fork, bool), data: &[u8], main: &[u8], blocks: u8) -> Bytes {
    let ((rmgr, info), (target, fork, will_init), mut body) = (kind, target, Vec::new());
    for id in 0..blocks.max(target + 1) {
        let (mut flags, mut length, mut block) = (0, 0, u32::from(id) + 1);
        if id == target {
            flags = fork.number() | (u8::from(will_init) * WILL_INIT);
            flags |= u8::from(!data.is_empty()) * HAS_DATA;
            (length, block) = (data.len() as u16, 0);
        }
        body.extend([id, flags]);
        body.extend(length.to_ne_bytes());
        body.extend([1663, 5, 16384, block].map(u32::to_ne_bytes).as_flattened());
    }
    body.extend([&[255, main.len() as u8], data, main].concat());
    let mut record = [24 + body.len() as u32, 700, 0, 0].map(u32::to_ne_bytes).concat();
    record.extend([info, rmgr, 0, 0]);
    record.extend(crc32c::crc32c_append(crc32c::crc32c(&body), &record).to_ne_bytes());
    [record, body].concat().into()
}

fn insert(number: u8) -> Bytes {
    let (info, tuple) = (if number == 1 { INIT_PAGE } else { 0 }, [1, 0, 0, 8, 24, 0, 7, 7, 7, 7]);
    record((HEAP, info), (0, Fork::Main, number == 1), &tuple, &[number, 0, 0], 1)
}

fn heap_page() -> [u8; PAGE_SIZE] {
    let mut page = [0; PAGE_SIZE];
    for number in 1..=3 {
        let end = Lsn::new(8 * u64::from(number));
        redo::apply(&mut page, tag(Fork::Main, 0), end, &insert(number)).expect("it fits");
    }
    page
}

/// The right half of a split, with three entries.
fn btree_page() -> [u8; PAGE_SIZE] {
    let (mut page, item) = ([0; PAGE_SIZE], [0, 0, 8, 0, 2, 0x20, 24, 0x20]);
    let items = [&item[..], &[1; 16]].concat().repeat(3);
    let split = record((BTREE, 0x40), (1, Fork::Main, true), &items, &[0; 10], 2);
    redo::apply(&mut page, tag(Fork::Main, 0), Lsn::new(8), &split).expect("it fits");
    page
}

#[test]
fn what_does_not_fit_is_left_to_postgres() {
    let apply = |mut page: [u8; PAGE_SIZE], block, end, record: &Bytes| {
        redo::apply(&mut page, tag(Fork::Main, block), Lsn::new(end), record).is_some()
    };
    assert!(apply(heap_page(), 0, 100, &insert(4)));
    assert!(!apply(heap_page(), 1, 100, &insert(4)), "another block");
    assert!(!apply(heap_page(), 0, 16, &insert(4)), "an earlier LSN");
    assert!(!apply(heap_page(), 0, 100, &insert(3)), "a line pointer in use");
    assert!(!apply(heap_page(), 0, 100, &insert(5)), "a gap");
    assert!(!apply([0; PAGE_SIZE], 0, 100, &insert(2)), "a page that was never initialised");
    for at in 0..insert(4).len() {
        let mut damaged = insert(4).to_vec();
        damaged[at] ^= 1;
        assert!(!apply(heap_page(), 0, 100, &damaged.into()), "damage at byte {at}");
    }
}

/// Generates mostly small numbers, so that many records get past the first checks.
fn bytes(length: std::ops::Range<usize>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![5 => Just(0u8), 4 => 1..5u8, 1 => Just(24u8), 2 => any::<u8>()];
    prop::collection::vec(byte, length)
}

proptest! {
    #![proptest_config(Config {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn no_record_or_page_makes_it_panic_or_breaks_the_header(
        rmgr in prop::sample::select(vec![HEAP, HEAP2, BTREE]),
        damage in prop::collection::vec((prop_oneof![8..40usize, 8100..PAGE_SIZE], any::<u8>()), 0..3),
        records in prop::collection::vec((0..16u8, 0..8u8, 1..4u8, bytes(0..40), bytes(0..24)), 30),
    ) {
        let mut page = if rmgr == BTREE { btree_page() } else { heap_page() };
        damage.into_iter().for_each(|(at, byte)| page[at] = byte);
        for (end, (info, target, blocks, data, main)) in (100..).zip(records) {
            let fork = if target == 7 { Fork::Vm } else { Fork::Main };
            let id = if target < 4 { 0 } else { target % 4 };
            let record = record((rmgr, info << 4), (id, fork, info >= 8), &data, &main, blocks);
            let mut changed = page;
            if redo::apply(&mut changed, tag(fork, 0), Lsn::new(end), &record).is_some() {
                assert!(page::is_well_formed(&changed));
                page = changed;
            }
        }
    }
}
