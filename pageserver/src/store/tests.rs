use std::collections::BTreeMap;
use std::path::Path;

use bytes::Bytes;
use flint_objects::Objects;
use flint_pg::{BlockTag, Fork, RelFileLocator};
use flint_proto::page::SlruKind;
use flint_proto::pageserver_api::Retention;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::key::Layer;
use super::*;
use crate::table::Table;

const TENANT: TenantId = TenantId::from_bytes([1; 16]);
const BRANCH: BranchId = BranchId::from_bytes([7; 16]);

/// An object store, and folders for servers.
struct Site {
    dir: TempDir,
    runtime: Runtime,
}

impl Site {
    fn new() -> Site {
        // Syncs would take most of these tests' time on a disk.
        let dir = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        Site { dir, runtime: Runtime::new().unwrap() }
    }

    fn objects(&self) -> Objects {
        Objects::open(self.dir.path().join("objects").to_str().unwrap(), true).unwrap()
    }

    /// The store is so small that extents have 64 kB, and its disk cache holds a few of them.
    fn open(&self, server: &str, branches: &[(BranchId, Option<BranchPoint>)]) -> Store {
        let (_inside, dir) = (self.runtime.enter(), self.dir.path().join(server));
        std::fs::create_dir_all(&dir).unwrap();
        let store = Store::new(
            Stores::open(&dir, self.objects(), 4 << 20, 2 << 20).unwrap().into(),
            TENANT,
        );
        branches.iter().for_each(|(branch, parent)| store.add(*branch, *parent).unwrap());
        store
    }
}

fn page(block: u32) -> Key {
    Key::Page(BlockTag { rel: RelFileLocator::new(1663, 5, 77), fork: Fork::Main, block })
}

fn relation(tablespace: u32, database: u32, relation: u32) -> Key {
    Key::Relation(RelFileLocator::new(tablespace, database, relation))
}

/// A key's value in these tests: its base with its changes appended.
fn value(chain: &Chain) -> Vec<u8> {
    let changes = chain.changes.iter().map(|(_, change)| change);
    chain.base.iter().chain(changes).flatten().copied().collect()
}

struct Appending<'a>(StoreView<'a>);

impl Meaning for Appending<'_> {
    fn needed_from(&mut self, key: Key, lsn: Lsn) -> Result<Lsn> {
        let base_lsn = self.0.move_to(lsn).chain(key)?.base_lsn;
        Ok(base_lsn.filter(|_| key == page(1)).unwrap_or_default())
    }

    fn image(&mut self, key: Key, lsn: Lsn, chain: Option<Chain>) -> Result<Option<(Lsn, Bytes)>> {
        let chain = chain.map_or_else(|| self.0.move_to(lsn).chain(key), Ok)?;
        Ok(Some((chain.newest, value(&chain).into())))
    }
}

/// Installs the next manifest, with the changes that `change` makes to each branch.
fn publish(
    store: &Store,
    sealed: Option<&Arc<Generation>>,
    mut change: impl FnMut(BranchId, &mut SealedBranch, Rewrite<'_, Appending<'_>>),
) {
    let snapshot = store.snapshot().unwrap();
    let mut manifest =
        Manifest { number: snapshot.manifest.number + 1, ..(*snapshot.manifest).clone() };
    for (&branch, files) in &snapshot.branches {
        let new = SealedBranch { end: files.sealed.unwrap_or_default(), ..Default::default() };
        let meaning = Appending(store.view(branch, Lsn::MAX).unwrap());
        let rewrite = Rewrite { files: &store.files, number: manifest.number, meaning };
        change(branch, manifest.branches.entry(branch).or_insert(new), rewrite);
    }
    store.install(manifest.into(), sealed).unwrap();
}

fn freeze(store: &Store) {
    store.snapshot().unwrap().generations.last().inspect(|last| store.freeze(last));
}

fn seal(store: &Store) {
    let snapshot = store.snapshot().unwrap();
    let Some(generation) = snapshot.generations.first() else { return };
    store.freeze(generation);
    publish(store, Some(generation), |branch, entry, mut rewrite| {
        entry.end =
            entry.end.max(generation.newest(branch, Key::Progress).unwrap().unwrap_or_default());
        let sealed = snapshot.branches[&branch].sealed;
        entry.extents.extend(rewrite.seal((generation, branch), sealed, entry.end).unwrap());
    });
}

/// Writes a record that appends its LSN to a page.
fn append(store: &Store, lsn: u8) {
    let mut batch = Batch::default();
    batch.push(page(0), Lsn::new(lsn.into()), Version::Change(vec![lsn].into()));
    batch.put(Key::Progress, Lsn::new(lsn.into()), &());
    store.write(BRANCH, &batch).unwrap();
}

fn appended(store: &Store) -> Vec<u8> {
    value(&store.view(BRANCH, Lsn::MAX).unwrap().chain(page(0)).unwrap())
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
        Key::Ahead,
    ];
    let mut stored = Vec::new();
    for branch in [BRANCH, BranchId::from_bytes([8; 16])] {
        for key in keys {
            for lsn in [Lsn::MAX, Lsn::new(256), Lsn::new(255), Lsn::ZERO] {
                stored.extend(
                    [Layer::Image, Layer::Run].map(|layer| key::at(branch, &key.id(), lsn, layer)),
                );
            }
            stored.push(key::past(branch, &key.id()));
        }
    }
    assert!(stored.is_sorted_by(|left, right| left < right));
    for key in &keys {
        assert_eq!(Key::parse(&key.id()).unwrap(), *key);
    }
}

#[test]
fn a_range_lists_each_of_its_keys_once_and_no_other() {
    let site = Site::new();
    let store = site.open("a", &[(BRANCH, None)]);
    let inside = Vec::from_iter((0..3000).map(|number| relation(1663, 5, number)));
    for lsn in 1..=3 {
        let mut batch = Batch::default();
        let own = inside.iter().copied().skip(lsn % 2).step_by(lsn.min(2));
        for key in own.chain([Key::Progress, relation(1, 4, 0), relation(0, 6, 0), page(0)]) {
            batch.push(key, Lsn::new(lsn as u64), Version::Absent);
        }
        seal(&store);
        store.write(BRANCH, &batch).unwrap();
    }
    let range = relation(0, 5, 0)..=relation(u32::MAX, 5, u32::MAX);
    assert!(store.view(BRANCH, Lsn::MAX).unwrap().keys(range).map(Result::unwrap).eq(inside));
}

#[test]
fn a_crash_keeps_no_generation_after_one_that_it_has_cut_short() {
    for (is_first_flushed, kept) in [(true, &[1, 2, 3][..]), (false, &[1])] {
        let site = Site::new();
        let store = site.open("a", &[(BRANCH, None)]);
        append(&store, 1);
        store.flush().unwrap();
        append(&store, 2);
        freeze(&store);
        append(&store, 3);
        let generations = store.snapshot().unwrap().generations.clone();
        generations[usize::from(!is_first_flushed)..].iter().for_each(|it| it.flush(true).unwrap());
        append(&store, 4);
        // Closing a store flushes nothing.
        drop((generations, store));
        assert_eq!(appended(&site.open("a", &[(BRANCH, None)])), kept);
    }
}

#[test]
fn a_flush_keeps_what_follows_a_generation_that_was_frozen_without_its_mark() {
    let site = Site::new();
    let store = site.open("a", &[(BRANCH, None)]);
    append(&store, 1);
    // That is all that a freeze does while RocksDB refuses writes.
    store.snapshot().unwrap().generations[0].is_frozen.store(true, Relaxed);
    append(&store, 2);
    store.flush().unwrap();
    drop(store);
    assert_eq!(appended(&site.open("a", &[(BRANCH, None)])), [1, 2]);
}

#[test]
fn a_server_reads_on_from_a_manifest_that_ends_inside_its_own_generation() {
    let site = Site::new();
    let [leader, follower] = ["a", "b"].map(|server| site.open(server, &[(BRANCH, None)]));
    (1..=4).for_each(|lsn| append(&follower, lsn));
    freeze(&follower);
    append(&follower, 5);
    for (lsns, generations) in [(1..=2, 2), (3..=4, 1)] {
        lsns.for_each(|lsn| append(&leader, lsn));
        seal(&leader);
        follower.install(leader.snapshot().unwrap().manifest.clone(), None).unwrap();
        assert_eq!(follower.snapshot().unwrap().generations.len(), generations);
        assert_eq!(appended(&follower), [1, 2, 3, 4, 5]);
    }
}

#[test]
fn a_view_from_before_a_closing_does_not_take_a_later_page_for_its_own() {
    let site = Site::new();
    let store = site.open("a", &[(BRANCH, None)]);
    append(&store, 1);
    seal(&store);
    let view = store.view(BRANCH, Lsn::new(1)).unwrap();
    store.close(|| false);
    append(&store, 2);
    assert!(!view.is_same_at(page(0), Lsn::new(2)));
}

#[test]
fn only_the_next_manifest_can_be_published() {
    let site = Site::new();
    let attempt = |number| {
        let manifest = Manifest { number, ..Manifest::default() };
        site.runtime.block_on(manifest.publish(&site.objects(), TENANT))
    };
    assert!(attempt(1).unwrap_err().is::<TenantDeleted>());
    let first_state = format!("v1/tenants/{TENANT}/first-state/manifest");
    site.runtime.block_on(site.objects().put(&first_state, vec![0])).unwrap();
    let publish = |number| attempt(number).unwrap();
    // The first has been deleted by the time that it is created again.
    assert_eq!([1, 1, 2, 3, 1].map(publish), [true, false, true, true, false]);
}

#[test]
fn a_damaged_cache_is_passed_over_and_a_damaged_extent_is_not_served() {
    let site = Site::new();
    let damage = |folder: &Path| {
        for file in std::fs::read_dir(site.dir.path().join(folder)).unwrap().map(Result::unwrap) {
            let mut bytes = std::fs::read(file.path()).unwrap();
            bytes[10] ^= 1;
            std::fs::write(file.path(), bytes).unwrap();
        }
    };
    let store = site.open("a", &[(BRANCH, None)]);
    append(&store, 1);
    seal(&store);
    drop(store);
    damage("a/cache".as_ref());
    assert_eq!(appended(&site.open("a", &[(BRANCH, None)])), [1]);
    damage(&Path::new("objects").join(Extent::folder(TENANT)));
    let store = site.open("a", &[(BRANCH, None)]);
    let error = store.view(BRANCH, Lsn::MAX).unwrap().chain(page(0)).unwrap_err();
    assert!(error.to_string().contains("fails its checksum"), "{error}");
}

#[test]
fn a_newer_format_is_refused() {
    let site = Site::new();
    let store = site.open("a", &[]);
    store.stores.catalog.db.put(catalog::FORMAT, encode(&(catalog::FORMAT_VERSION + 1))).unwrap();
    drop(store);
    let error =
        Stores::open(&site.dir.path().join("a"), site.objects(), 4 << 20, 1 << 20).err().unwrap();
    assert_eq!(
        error.to_string(),
        "the page store has format version 5, and this build reads version 4"
    );
}

#[test]
fn merging_keeps_few_layers_and_leaves_a_bulk_load_alone() {
    let site = Site::new();
    let store = site.open("a", &[(BRANCH, None)]);
    append(&store, 1);
    seal(&store);
    let sample =
        Extent { bytes: 1000, ..*store.snapshot().unwrap().manifest.extents().next().unwrap() };
    let (mut extents, mut written) = (Vec::new(), 0);
    for number in 1..=1000 {
        extents.push(Extent { number, ..sample });
        while let Some(inputs) = plan::merges(extents.iter()).pop() {
            let bytes = inputs.iter().map(|it| it.bytes).sum();
            extents.retain(|it| !inputs.contains(it));
            extents.push(Extent { number, bytes, ..sample });
            written += bytes;
        }
        assert!(extents.len() <= 14, "{} layers", extents.len());
    }
    assert!(written <= 5 * 1000 * sample.bytes, "{written} bytes");

    // Each piece shares one page with the next.
    let piece = |at: u32| Extent {
        number: at.into(),
        first: page(at).id(),
        last: page(at + 1).id(),
        ..sample
    };
    assert!(plan::merges(Vec::from_iter((0..20).map(piece)).iter()).is_empty());
}

#[test]
fn a_table_costs_its_changes_to_write_and_its_size_to_read() {
    const ROWS: u64 = 5000;
    let site = Site::new();
    let store = site.open("a", &[(BRANCH, None)]);
    let mut table = Table::<u64, ()>::new(TableId::Locks);
    let mut written = 0;
    for step in 0..2 * ROWS {
        let mut batch = Batch::default();
        match step.checked_sub(ROWS) {
            None => table.insert(&mut batch, Lsn::new(step), step, ()),
            Some(row) => table.remove(&mut batch, Lsn::new(step), &row),
        }
        written += batch.bytes() as u64;
        store.write(BRANCH, &batch).unwrap();
    }
    assert!(written < 2 * ROWS * 100, "{written} bytes");
    for (lsn, rows) in [(99, 0..100), (ROWS + 99, 100..ROWS), (2 * ROWS, 0..0)] {
        let view = &mut store.view(BRANCH, Lsn::new(lsn)).unwrap();
        let table = Table::<u64, ()>::load(view, TableId::Locks).unwrap();
        assert!(table.rows().keys().copied().eq(rows));
        let changes = view.chain(Key::Table(TableId::Locks)).unwrap().changes.len();
        assert!(changes <= table.rows().len().max(32), "{changes} changes at {lsn}");
    }
}

/// The last of these is in another segment, and can have several changes at one LSN.
const BLOCKS: [u32; 3] = [0, 1, 20_000];

#[derive(Debug, Clone)]
enum Step {
    /// One record's base for one block, if it has one, and the lengths of its changes.
    Record(usize, Option<Option<usize>>, Vec<usize>),
    Commit,
    Freeze,
    Seal,
    /// Merges the current extents that these bits choose.
    Merge(u64),
    Restart,
    /// Reads some way back in the history within so many bytes, as the page server does.
    Read(usize, Index, usize),
    /// Goes on in a new branch, from some way back.
    Fork(Index),
    /// Moves the cutoff some way, and keeps one in so many of the LSNs before it.
    Collect(Index, u64),
}

fn step() -> impl Strategy<Value = Step> {
    let length = || prop_oneof![Just(1), Just(300), Just(9000)];
    let base = prop::option::weighted(0.1, prop::option::of(length()));
    prop_oneof![
        48 => (0..3usize, base, prop::collection::vec(length(), 0..3)).prop_map(|(at, base, changes)| Step::Record(at, base, changes)),
        10 => Just(Step::Commit),
        2 => Just(Step::Freeze),
        5 => Just(Step::Seal),
        3 => any::<u64>().prop_map(Step::Merge),
        1 => Just(Step::Restart),
        1 => any::<Index>().prop_map(Step::Fork),
        2 => (any::<Index>(), 3..19u64).prop_map(|(lsn, odds)| Step::Collect(lsn, odds)),
        20 => (0..3usize, any::<Index>(), prop_oneof![Just(0), Just(1000), Just(usize::MAX)]).prop_map(|(at, lsn, bytes)| Step::Read(at, lsn, bytes)),
    ]
}

/// Bytes that do not compress, so that extents have several blocks.
fn noise(seed: usize, length: usize) -> Bytes {
    (0..length).map(|at| crc32c::crc32c(&(seed << 20 | at).to_le_bytes()) as u8).collect()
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
    fn reads_at_every_retained_lsn_match_a_model(steps in prop::collection::vec(step(), 100..300)) {
        let (site, mut branches) = (Site::new(), vec![(BRANCH, None)]);
        let mut store = site.open("a", &branches);
        // The three blocks' values at each LSN.
        let mut model = vec![[const { Vec::<u8>::new() }; 3]];
        let (mut batch, mut committed, mut branch) = (Batch::default(), Lsn::ZERO, BRANCH);
        let (mut known, mut retention) = (BTreeMap::<usize, (Lsn, Bytes)>::new(), Retention::default());
        let retained = |retention: &Retention, end: Lsn| {
            Vec::from_iter((0..=end.get()).map(Lsn::new).filter(|lsn| retention.has(*lsn)))
        };
        for step in steps {
            match step {
                Step::Record(at, base, mut changes) => {
                    let (mut values, lsn) = (model[model.len() - 1].clone(), Lsn::new(model.len() as u64));
                    changes.truncate(if at == 2 { 2 } else { 1 });
                    let base = base.map(|it| it.map_or(Version::Absent, |length| Version::Whole(noise(model.len(), length))));
                    let changes = changes.iter().map(|length| Version::Change(noise(model.len() + length, *length)));
                    for version in base.into_iter().chain(changes) {
                        if version.is_base() {
                            values[at].clear();
                        }
                        values[at].extend(version.payload());
                        batch.push(page(BLOCKS[at]), lsn, version);
                    }
                    batch.put(Key::Progress, lsn, &());
                    model.push(values);
                }
                Step::Commit => {
                    store.write(branch, &std::mem::take(&mut batch)).unwrap();
                    committed = Lsn::new(model.len() as u64 - 1);
                }
                Step::Freeze => freeze(&store),
                Step::Seal => seal(&store),
                Step::Merge(bits) => publish(&store, None, |_, entry, mut rewrite| {
                    let current = entry.extents.iter_mut().filter(|it| it.is_current());
                    let chosen = current.zip(0..).filter(|(_, at)| bits >> (at % 64) & 1 == 1);
                    let inputs = Vec::from_iter(chosen.map(|(it, _)| (*it, it.until = entry.end).0));
                    entry.extents.extend(rewrite.merge(&inputs, entry.end).unwrap());
                }),
                Step::Restart => {
                    store.flush().unwrap();
                    drop(store);
                    store = site.open("a", &branches);
                    store.stores.files.disk.take_stock(std::time::SystemTime::now(), |_| false).unwrap();
                }
                Step::Fork(lsn) => {
                    // The parent's later versions must not show.
                    store.write(branch, &std::mem::take(&mut batch)).unwrap();
                    committed = retention.from + lsn.index((committed + 1 - retention.from) as usize) as u64;
                    model.truncate(committed.get() as usize + 1);
                    let parent = Some(BranchPoint { branch, lsn: committed });
                    branch = BranchId::from_bytes([branch.as_bytes()[0] + 1; 16]);
                    branches.push((branch, parent));
                    store.add(branch, parent).unwrap();
                    known.clear();
                }
                Step::Collect(lsn, odds) => {
                    let from = retention.from + lsn.index((committed + 1 - retention.from) as usize) as u64;
                    let points = retained(&retention, from).into_iter().filter(|it| *it < from && it.get() % odds == 0);
                    retention = Retention { from, points: points.collect() };
                    publish(&store, None, |id, entry, mut rewrite| {
                        let mut view = rewrite.meaning.0.clone();
                        for extent in entry.extents.extract_if(.., |_| id == branch).collect::<Vec<_>>() {
                            match plan::trim(&Extent { bytes: u64::MAX, ..extent }, &retention, true) {
                                _ if !plan::is_retained(&extent, &retention) => {}
                                Some((points, cutoff)) => entry.extents.extend(rewrite.trim(&mut view, &extent, (&points, cutoff)).unwrap()),
                                None => entry.extents.push(extent),
                            }
                        }
                    });
                }
                Step::Read(at, lsn, bytes_max) => {
                    let (lsn, key) = (*lsn.get(&retained(&retention, committed)), page(BLOCKS[at]));
                    let mut view = store.view(branch, lsn).unwrap();
                    let chain = loop {
                        let cached = known.get(&at).map(|(lsn, value)| (*lsn, value));
                        let chain = view.chain_within((key, cached), if at == 2 { usize::MAX } else { bytes_max }).unwrap();
                        known.insert(at, (chain.newest, value(&chain).into()));
                        if !chain.is_partial {
                            break chain;
                        }
                    };
                    prop_assert!(value(&chain) == model[lsn.get() as usize][at], "block {at} at {lsn}");
                    if chain.ends_run && chain.changes.len() > 1 {
                        view.offer_image(key, chain.newest, value(&chain).into());
                    }
                }
            }
        }
        for lsn in retained(&retention, committed) {
            let chains = store.view(branch, lsn).unwrap().chains(&BLOCKS.map(|it| (page(it), None)), usize::MAX);
            prop_assert!(chains.unwrap().iter().flatten().map(value).eq(model[lsn.get() as usize].clone()), "at {lsn}");
        }
    }
}
