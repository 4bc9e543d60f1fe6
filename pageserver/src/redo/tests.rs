//! The pool, against real redo processes. `test_runner/formats` covers the redo routines.

use std::fs;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use flint_pg::{BlockTag, Fork, Lsn, PAGE_SIZE, RelFileLocator, page};

use super::*;

const XLOG: u8 = 0;
const HEAP2: u8 = 9;
const GENERIC: u8 = 20;
const FPI: u8 = 0xB0;
const CHECK_CONSISTENCY: u8 = 0x02;
/// This offset is past the page's upper bound, so that generic redo keeps what is written there.
const MARK: usize = 8100;

fn install() -> Arc<PgInstall> {
    let default = concat!(env!("CARGO_MANIFEST_DIR"), "/../dist/pgsql");
    Arc::new(PgInstall::open(std::env::var("FLINT_PG").unwrap_or(default.into())).unwrap())
}

fn tag(block: u32) -> BlockTag {
    BlockTag { rel: RelFileLocator::new(1663, 5, 16384), fork: Fork::Main, block }
}

fn empty_page() -> Vec<u8> {
    let mut page = vec![0; PAGE_SIZE];
    for (index, field) in [24, 8000, 8192, 8192 | 4].into_iter().enumerate() {
        page[12 + 2 * index..][..2].copy_from_slice(&u16::to_ne_bytes(field));
    }
    page
}

#[derive(Default)]
struct Parts<'a> {
    /// The page, and whether it is to be applied.
    image: Option<(&'a [u8], bool)>,
    block_data: &'a [u8],
    main_data: &'a [u8],
}

/// A record with one block.
fn record(rmgr: u8, info: u8, tag: BlockTag, parts: Parts) -> Bytes {
    let Parts { image, block_data, main_data } = parts;
    let flags = u8::from(image.is_some()) << 4 | u8::from(!block_data.is_empty()) << 5;
    let mut body = vec![0, flags | tag.fork.number()];
    body.extend((block_data.len() as u16).to_ne_bytes());
    if let Some((_, apply)) = image {
        body.extend((PAGE_SIZE as u16).to_ne_bytes());
        body.extend([0, 0, u8::from(apply) << 1]);
    }
    for word in [tag.rel.tablespace.get(), tag.rel.database.get(), tag.rel.relation.get()] {
        body.extend(word.to_ne_bytes());
    }
    body.extend(tag.block.to_ne_bytes());
    body.push(254);
    body.extend((main_data.len() as u32).to_ne_bytes());
    body.extend([image.map_or(&[][..], |(page, _)| page), block_data, main_data].concat());

    let mut header = (24 + body.len() as u32).to_ne_bytes().to_vec();
    header.extend([0; 12]);
    header.extend([info, rmgr, 0, 0]);
    let crc = crc32c::crc32c_append(crc32c::crc32c(&body), &header);
    [&header[..], &crc.to_ne_bytes(), &body].concat().into()
}

/// The data of a generic record that writes `bytes` at `offset`.
fn delta(offset: usize, bytes: &[u8]) -> Vec<u8> {
    [&(offset as u16).to_ne_bytes(), &(bytes.len() as u16).to_ne_bytes(), bytes].concat()
}

fn job_of(block: BlockTag, record: Bytes) -> RedoJob {
    RedoJob { block, base: Some(empty_page().into()), records: vec![(Lsn::new(0x1000), record)] }
}

/// A job that writes the block's number into it.
fn job(block: u32) -> RedoJob {
    let block_data = &delta(MARK, &block.to_ne_bytes());
    job_of(tag(block), record(GENERIC, 0, tag(block), Parts { block_data, ..Parts::default() }))
}

fn expected(block: u32) -> Vec<u8> {
    let mut page = empty_page();
    page[MARK..][..4].copy_from_slice(&block.to_ne_bytes());
    page::set_lsn(&mut page, Lsn::new(0x1000));
    page
}

fn assert_works(pool: &RedoPool, tenant: TenantId) {
    assert!(pool.apply(tenant, &[job(7)]).unwrap() == [expected(7)]);
}

fn idle(pool: &RedoPool) -> Vec<(TenantId, u32)> {
    pool.state.lock().idle.iter().map(|(tenant, it)| (*tenant, it.child.id())).collect()
}

fn signal(name: &str, id: u32) {
    let kill = format!("kill -{name} {id}");
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

/// Why a batch with this job in it fails. The pool must work afterwards.
fn failure(bad: RedoJob) -> String {
    let (pool, tenant) = (RedoPool::new(install(), 1), TenantId::random());
    let error = pool.apply(tenant, &[job(1), bad, job(2)]).map(drop).unwrap_err();
    assert_works(&pool, tenant);
    error.to_string()
}

#[test]
fn one_process_takes_many_jobs_high_blocks_and_huge_records() {
    let (pool, tenant) = (RedoPool::new(install(), 1), TenantId::random());
    assert_works(&pool, tenant);
    let first = idle(&pool);

    let blocks: Vec<u32> = (1..700).map(|back| u32::MAX - back).collect();
    let mut jobs: Vec<_> = blocks.iter().copied().map(job).collect();
    let block_data = &delta(MARK, &blocks[300].to_ne_bytes());
    let huge = Parts { block_data, main_data: &vec![1; 5 << 20], image: None };
    jobs[300].records[0].1 = record(GENERIC, 0, tag(blocks[300]), huge);

    let pages = pool.apply(tenant, &jobs).unwrap();
    assert!(pages.into_iter().eq(blocks.into_iter().map(expected)));
    assert_eq!(idle(&pool), first);
}

#[test]
fn an_image_needs_no_base_and_a_zero_page_gets_no_lsn() {
    let pool = RedoPool::new(install(), 1);
    let block = BlockTag { fork: Fork::Init, ..tag(0) };
    let jobs = [expected(9), vec![0; PAGE_SIZE]].map(|mut page| {
        page::set_lsn(&mut page, Lsn::ZERO);
        let parts = Parts { image: Some((&page, true)), ..Parts::default() };
        RedoJob { base: None, ..job_of(block, record(XLOG, FPI, block, parts)) }
    });
    assert!(pool.apply(TenantId::random(), &jobs).unwrap() == [expected(9), vec![0; PAGE_SIZE]]);
}

#[test]
fn a_broken_history_is_an_error_that_names_the_block() {
    assert_eq!(
        failure(RedoJob { base: None, ..job(3) }),
        "redo failed: rel 1663/5/16384 fork main blk 3, record ending at 0/1000: \
         record changes a page that is not initialized"
    );
    assert!(failure(RedoJob { block: tag(4), ..job(3) }).contains("does not refer to this block"));
    assert!(failure(RedoJob { base: Some(Bytes::new()), ..job(3) }).contains("has 0 bytes"));

    let mut later = empty_page();
    page::set_lsn(&mut later, Lsn::new(0x2000));
    assert!(failure(RedoJob { base: Some(later.into()), ..job(3) }).contains("later LSN 0/2000"));

    let mut damaged = job(3).records[0].1.to_vec();
    *damaged.last_mut().unwrap() ^= 1;
    assert!(failure(job_of(tag(3), damaged.into())).contains("wrong checksum"));
    assert!(failure(job_of(tag(3), Bytes::from_static(b"short"))).contains("wrong length"));
    let commit = record(1, 0, tag(3), Parts::default());
    assert!(failure(job_of(tag(3), commit)).contains("resource manager 1 has no redo"));
}

#[test]
fn a_page_that_might_be_wrong_is_not_returned() {
    let block_data = &delta(10, &[0xFF, 0xFF]);
    let bad_flags = record(GENERIC, 0, tag(3), Parts { block_data, ..Parts::default() });
    assert!(failure(job_of(tag(3), bad_flags)).contains("invalid header"));

    let block_data = &delta(MARK, &3u32.to_ne_bytes());
    let parts = Parts { image: Some((&expected(4), false)), block_data, main_data: &[] };
    let checked = record(GENERIC, CHECK_CONSISTENCY, tag(3), parts);
    assert!(failure(job_of(tag(3), checked)).contains("inconsistent with the primary's"));
}

#[test]
fn a_process_is_sandboxed() {
    let pool = RedoPool::new(install(), 1);
    assert_works(&pool, TenantId::random());
    let id = idle(&pool)[0].1;
    let filters = |process: &str| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:"));
        line.unwrap().trim().parse::<u32>().unwrap()
    };
    assert_eq!(filters(&id.to_string()), filters("self") + 1);

    // Redo of this record would open a file.
    let rewrite = record(HEAP2, 0, tag(3), Parts { main_data: &[0; 64], ..Parts::default() });
    let error = failure(job_of(tag(3), rewrite));
    assert!(error.contains("SIGSYS"), "{error}");
}

#[test]
fn a_process_ends_with_its_input_and_refuses_another_version() {
    let install = install();
    let run = |version: u32| {
        let mut command = install.command("postgres");
        command.args(["--library=flint_redo", &version.to_string()]);
        command.stdin(Stdio::null()).output().unwrap()
    };
    assert!(run(wire::VERSION).status.success());
    let refusal = String::from_utf8(run(wire::VERSION + 1).stderr).unwrap();
    assert_eq!(refusal, "flint_redo speaks protocol version 1, not 2\n");
}

#[test]
fn tenants_never_share_a_process_and_the_least_recently_used_makes_room() {
    let pool = RedoPool::new(install(), 2);
    let [a, b, c] = [(); 3].map(|()| TenantId::random());
    assert!(idle(&pool).is_empty());
    [a, b].into_iter().for_each(|tenant| assert_works(&pool, tenant));
    let before = idle(&pool);
    [a, c].into_iter().for_each(|tenant| assert_works(&pool, tenant));
    let after = idle(&pool);
    assert_eq!((after.len(), after[0], after[1].0), (2, before[0], c));
    assert_ne!(after[1].1, before[1].1);
    assert!(!fs::exists(format!("/proc/{}", before[1].1)).unwrap());
}

#[test]
fn a_stuck_process_is_replaced_and_a_full_pool_says_so() {
    let (mut pool, tenant) = (RedoPool::new(install(), 1), TenantId::random());
    pool.timeout = Duration::from_secs(2);
    assert_works(&pool, tenant);
    let stuck = idle(&pool)[0].1;
    signal("STOP", stuck);
    assert_works(&pool, tenant);
    assert_ne!(idle(&pool)[0].1, stuck);

    pool.timeout = Duration::from_millis(10);
    let _held = pool.lease(tenant).unwrap();
    assert!(matches!(pool.apply(tenant, &[job(1)]), Err(RedoError::Busy(_))));
}

#[test]
fn a_process_killed_under_concurrent_batches_fails_none_of_them() {
    let (pool, tenant) = (RedoPool::new(install(), 1), TenantId::random());
    let jobs: Vec<_> = (0..100).map(job).collect();
    for _ in 0..5 {
        assert_works(&pool, tenant);
        let victim = idle(&pool)[0].1;
        let killed = AtomicBool::new(false);
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    loop {
                        let last = killed.load(Ordering::SeqCst);
                        let pages = pool.apply(tenant, &jobs).unwrap();
                        assert!(pages.into_iter().eq((0..100).map(expected)));
                        if last {
                            break;
                        }
                    }
                });
            }
            signal("KILL", victim);
            killed.store(true, Ordering::SeqCst);
        });
        assert_ne!(idle(&pool)[0].1, victim);
    }
}

#[test]
fn a_tenant_whose_process_hangs_makes_room_and_then_gets_only_one() {
    let (pool, [hog, other]) = (RedoPool::new(install(), 1), [(); 2].map(|()| TenantId::random()));
    assert_works(&pool, hog);
    signal("STOP", idle(&pool)[0].1);
    let mut hanging = pool.lease(hog).unwrap();
    thread::scope(|scope| {
        let outcome = scope.spawn(move || hanging.run(&[job(1)]).map(drop));
        assert_works(&pool, other);
        assert!(matches!(outcome.join().unwrap(), Err(RedoError::Displaced)));
    });

    let pool = RedoPool { processes_max: 3, timeout: Duration::from_millis(10), ..pool };
    let _held = [hog, other].map(|tenant| pool.lease(tenant).unwrap());
    assert!(pool.lease(hog).is_err() && pool.lease(other).is_ok());
}

#[test]
fn tenants_take_turns_and_the_one_with_fewest_processes_goes_first() {
    let (mut queue, [a, b, c]) = (Queue::default(), [(); 3].map(|()| TenantId::random()));
    let mut waiting = Vec::from([a, a, a, b, b, c].map(|tenant| (queue.join(tenant), tenant)));
    let mut order = Vec::new();
    while let Some(next) = waiting.iter().position(|it| queue.is_next(it.0, Instant::now())) {
        let (ticket, tenant) = waiting.remove(next);
        queue.grant(ticket, tenant);
        // Only the first batch is still running.
        if !order.is_empty() {
            queue.leave(ticket);
        }
        order.push(tenant);
    }
    assert_eq!(order, [a, b, c, b, a, a]);
}
