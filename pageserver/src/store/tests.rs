use std::collections::BTreeMap;

use flint_pg::{BlockTag, Fork, RelFileLocator};
use flint_proto::page::SlruKind;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rocksdb::WaitForCompactOptions;
use tempfile::TempDir;

use super::*;
use crate::table::Table;

const BRANCH: BranchId = BranchId::from_bytes([7; 16]);

/// Opens a store so small that a few hundred kilobytes fill a memtable.
fn open(dir: &TempDir) -> Store {
    Store::open(dir.path(), 1 << 20).unwrap()
}

fn page(block: u32) -> Key {
    Key::Page(BlockTag { rel: RelFileLocator::new(1663, 5, 77), fork: Fork::Main, block })
}

fn relation(tablespace: u32, database: u32, relation: u32) -> Key {
    Key::Relation(RelFileLocator::new(tablespace, database, relation))
}

/// A key's value in these tests: its base with its changes appended.
fn value(chain: &view::Chain) -> Vec<u8> {
    let changes = chain.changes.iter().map(|(_, change)| change);
    chain.base.iter().chain(changes).flatten().copied().collect()
}

#[test]
fn keys_sort_by_branch_then_key_then_newest_first() {
    let keys = [
        Key::Progress,
        Key::Cluster,
        Key::Table(TableId::Tablespaces),
        Key::Table(TableId::Origins),
        Key::Table(TableId::Chunks),
        Key::Slru(SlruKind::Xact, 255),
        Key::Slru(SlruKind::Xact, 256),
        Key::Slru(SlruKind::Csn, 0),
        relation(9999, 5, 256),
        relation(1663, 256, 255),
        relation(1663, 256, 256),
        page(255),
        page(256),
        Key::Clock,
        Key::Statistics,
        Key::CleanStop,
        Key::LAST,
    ];
    let mut stored = Vec::new();
    for branch in [BRANCH, BranchId::from_bytes([8; 16])] {
        for key in keys {
            for lsn in [Lsn::MAX, Lsn::new(256), Lsn::new(255), Lsn::ZERO] {
                stored.extend([Layer::Image, Layer::Run].map(|layer| key.at(branch, lsn, layer)));
            }
            stored.push(key.past(branch));
        }
    }
    assert!(stored.is_sorted_by(|left, right| left < right));
    for key in &keys {
        assert_eq!(key::parse(&key.past(BRANCH)).unwrap(), *key);
    }
}

#[test]
fn a_range_lists_each_of_its_keys_once_and_no_other() {
    let dir = TempDir::new().unwrap();
    let store = open(&dir);
    let inside = [relation(1, 5, 0), relation(1663, 5, 9), relation(u32::MAX, 5, u32::MAX)];
    for (branch, lsn) in [(BRANCH, 8), (BRANCH, 16), (BranchId::from_bytes([8; 16]), 8)] {
        let mut batch = Batch::default();
        for key in inside.into_iter().chain([relation(1, 4, 0), relation(0, 6, 0), page(0)]) {
            batch.push(key, Lsn::new(lsn), Version::Absent);
        }
        store.write(branch, batch).unwrap();
        store.flush().unwrap();
    }
    let range = relation(0, 5, 0)..=relation(u32::MAX, 5, u32::MAX);
    assert!(store.view(BRANCH, Lsn::MAX).keys(range).map(Result::unwrap).eq(inside));
}

#[test]
fn a_barrier_hides_older_versions_images_and_known_values() {
    let dir = TempDir::new().unwrap();
    let store = open(&dir);
    let old = Bytes::from_static(b"old");
    for (lsn, version) in [
        (8, Version::Change(old.clone())),
        (16, Version::Absent),
        (24, Version::Change(Bytes::from_static(b"new"))),
    ] {
        let mut batch = Batch::default();
        batch.push(page(0), Lsn::new(lsn), version);
        store.write(BRANCH, batch).unwrap();
    }
    // A slow reader stores this image, after the barrier was written.
    store.write_image(BRANCH, page(0), Lsn::new(8), old.clone()).unwrap();
    let read = |lsn| {
        let known = Some((Lsn::new(8), &old));
        value(&store.view(BRANCH, Lsn::new(lsn)).chain(page(0), known).unwrap())
    };
    assert_eq!([read(0), read(8), read(16), read(24)], [&b""[..], b"old", b"", b"new"]);
}

#[test]
fn a_readers_image_is_declined_while_compaction_is_behind() {
    let dir = TempDir::new().unwrap();
    let store = open(&dir);
    store.db.set_options(&[("disable_auto_compactions", "true")]).unwrap();
    for lsn in 1..=20 {
        let mut batch = Batch::default();
        batch.push(page(0), Lsn::new(lsn), Version::Change(Bytes::from_static(b"x")));
        store.write(BRANCH, batch).unwrap();
        store.flush().unwrap();
    }
    let chain = || store.view(BRANCH, Lsn::MAX).chain(page(0), None).unwrap();
    let offer = || store.offer_image(BRANCH, page(0), chain().newest, value(&chain()).into());
    assert!(!offer());
    assert_eq!(chain().changes.len(), 20);

    store.compact(BRANCH, page(0)..=page(0)).unwrap();
    assert!(offer());
    assert_eq!((chain().changes.len(), value(&chain()).len()), (0, 20));
}

#[test]
fn a_crash_keeps_whole_batches_up_to_some_point() {
    const BATCHES: u64 = 101;
    let dir = TempDir::new().unwrap();
    let store = open(&dir);
    for number in 1..=BATCHES {
        let mut batch = Batch::default();
        for block in 0..3 {
            let bytes = Bytes::from(vec![number as u8; 4000]);
            batch.push(page(block), Lsn::new(number), Version::Whole(bytes));
        }
        batch.put(Key::Progress, Lsn::new(number), &number);
        store.write(BRANCH, batch).unwrap();
    }
    // The files of a store that is still open are what SIGKILL would leave.
    store.db.disable_file_deletions().unwrap();
    store.db.wait_for_compact(&WaitForCompactOptions::default()).unwrap();
    let crashed = TempDir::new().unwrap();
    for file in std::fs::read_dir(dir.path()).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), crashed.path().join(file.file_name())).unwrap();
    }

    let store = open(&crashed);
    let view = &mut store.view(BRANCH, Lsn::MAX);
    let kept: u64 = view.require(Key::Progress).unwrap();
    assert!(kept < BATCHES, "the last batch was only in memory");
    for block in 0..3 {
        assert_eq!(view.chain(page(block), None).unwrap().newest, Lsn::new(kept));
    }
}

#[test]
fn a_newer_format_is_refused() {
    let dir = TempDir::new().unwrap();
    let store = open(&dir);
    store.set_format(FORMAT_VERSION + 1).unwrap();
    drop(store);
    let error = Store::open(dir.path(), 1 << 20).err().unwrap().to_string();
    assert_eq!(error, "the page store has format version 4, and this build reads version 3");
}

#[test]
fn a_table_costs_its_changes_to_write_and_its_size_to_read() {
    const ROWS: u64 = 5000;
    let dir = TempDir::new().unwrap();
    let store = open(&dir);
    let mut table = Table::<u64, ()>::new(TableId::Locks);
    let mut written = 0;
    for step in 0..2 * ROWS {
        let mut batch = Batch::default();
        match step.checked_sub(ROWS) {
            None => table.insert(&mut batch, Lsn::new(step), step, ()),
            Some(row) => table.remove(&mut batch, Lsn::new(step), &row),
        }
        written += batch.bytes() as u64;
        store.write(BRANCH, batch).unwrap();
    }
    assert!(written < 2 * ROWS * 100, "{written} bytes");
    for (lsn, rows) in [(99, 0..100), (ROWS + 99, 100..ROWS), (2 * ROWS, 0..0)] {
        let view = &mut store.view(BRANCH, Lsn::new(lsn));
        let table = Table::<u64, ()>::load(view, TableId::Locks).unwrap();
        assert!(table.rows().keys().copied().eq(rows));
        let changes = view.chain(Key::Table(TableId::Locks), None).unwrap().changes.len();
        assert!(changes <= table.rows().len().max(32), "{changes} changes at {lsn}");
    }
}

#[derive(Debug, Clone)]
enum Step {
    /// One record's versions of one block.
    Record(u32, Vec<Version>),
    Commit,
    Flush,
    /// Reads some way back in the history, and keeps the result as the page server does.
    Read(u32, prop::sample::Index),
    /// Goes on in a new branch, from some way back.
    Fork(prop::sample::Index),
    /// Moves the cutoff some way, and keeps one in so many of the LSNs before it.
    Collect(prop::sample::Index, usize),
}

fn step() -> impl Strategy<Value = Step> {
    let byte = || any::<u8>().prop_map(|byte| Bytes::from(vec![byte]));
    let version = prop_oneof![
        1 => Just(Version::Absent),
        1 => byte().prop_map(Version::Whole),
        10 => byte().prop_map(Version::Change),
    ];
    prop_oneof![
        24 => (0..3u32, prop::collection::vec(version, 1..3)).prop_map(|(at, all)| Step::Record(at, all)),
        6 => Just(Step::Commit),
        1 => Just(Step::Flush),
        1 => any::<prop::sample::Index>().prop_map(Step::Fork),
        2 => (any::<prop::sample::Index>(), 1..9usize).prop_map(|(lsn, odds)| Step::Collect(lsn, odds)),
        12 => (0..3u32, any::<prop::sample::Index>()).prop_map(|(at, lsn)| Step::Read(at, lsn)),
    ]
}

proptest! {
    #![proptest_config(Config {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 100,
        ..Config::default()
    })]

    #[test]
    fn reads_at_every_retained_lsn_match_a_model(steps in prop::collection::vec(step(), 100..200)) {
        let dir = TempDir::new().unwrap();
        let store = open(&dir);
        // The three blocks' values at each LSN.
        let mut model = vec![[const { Vec::new() }; 3]];
        let (mut batch, mut committed) = (Batch::default(), 0);
        let mut known = BTreeMap::<u32, (Lsn, Bytes)>::new();
        // The LSNs that can be read are these points, and those from the cutoff on.
        let (mut branch, mut cutoff, mut points) = (BRANCH, 0, Vec::new());
        for step in steps {
            let retained: Vec<_> = points.iter().copied().chain(cutoff..=committed).collect();
            match step {
                Step::Record(block, versions) => {
                    let mut values = model[model.len() - 1].clone();
                    for version in versions {
                        if !matches!(version, Version::Change(_)) {
                            values[block as usize].clear();
                        }
                        values[block as usize].extend(version.payload());
                        batch.push(page(block), Lsn::new(model.len() as u64), version);
                    }
                    model.push(values);
                }
                Step::Commit => {
                    store.write(branch, std::mem::take(&mut batch)).unwrap();
                    committed = model.len() - 1;
                }
                Step::Flush => store.flush().unwrap(),
                Step::Fork(lsn) => {
                    // The parent's later versions must not show.
                    store.write(branch, std::mem::take(&mut batch)).unwrap();
                    committed = cutoff + lsn.index(committed + 1 - cutoff);
                    model.truncate(committed + 1);
                    let parent = BranchPoint { branch, lsn: Lsn::new(committed as u64) };
                    branch = BranchId::from_bytes([branch.as_bytes()[0] + 1; 16]);
                    store.link(branch, parent);
                    known.clear();
                }
                Step::Collect(lsn, odds) => {
                    cutoff += lsn.index(committed + 1 - cutoff);
                    points = retained.into_iter().filter(|lsn| *lsn < cutoff && lsn % odds == 0).collect();
                    let kept = || [&cutoff].into_iter().chain(points.iter().rev()).map(|it| Lsn::new(*it as u64));
                    for block in [0, 1, 2, 0, 1] {
                        let mut sweep = store.sweep(branch, Lsn::new(cutoff as u64));
                        let foldable = sweep.key(page(block), kept()).unwrap();
                        sweep.finish().unwrap();
                        if let Some(part) = foldable.filter(|_| block == 0) {
                            let chain = store.view(branch, part.lsn).chain(page(block), None).unwrap();
                            prop_assert!(chain.newest == part.lsn && !chain.inside_run);
                            store.write_image(branch, page(block), part.lsn, value(&chain).into()).unwrap();
                        }
                    }
                }
                Step::Read(block, lsn) => {
                    let lsn = *lsn.get(&retained);
                    let cached = known.get(&block).map(|(lsn, value)| (*lsn, value));
                    let chain = store.view(branch, Lsn::new(lsn as u64)).chain(page(block), cached).unwrap();
                    let read = Bytes::from(value(&chain));
                    prop_assert_eq!(&read, &model[lsn][block as usize]);
                    if !chain.inside_run && chain.changes.len() > 1 {
                        store.write_image(branch, page(block), chain.newest, read.clone()).unwrap();
                    }
                    known.insert(block, (chain.newest, read));
                }
            }
        }
        for lsn in points.into_iter().chain(cutoff..=committed) {
            let view = &mut store.view(branch, Lsn::new(lsn as u64));
            for (block, expected) in (0..).zip(&model[lsn]) {
                prop_assert_eq!(&value(&view.chain(page(block), None).unwrap()), expected);
            }
        }
    }
}
