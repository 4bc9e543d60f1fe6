"""LP_DEAD hints that one compute has set and another uses, through storage or through warming."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fixtures.computes import (
    await_warming,
    counter,
    evict,
    evict_buffers,
    main_branch,
    restart_primary,
    stock_standby,
    upload,
)
from fixtures.hints import BTREE, KINDS, SETTINGS, delete
from fixtures.postgres import snapshot, value
from fixtures.processes import arguments, children, frozen
from fixtures.transfer import export
from fixtures.wait import parse_lsn, wait_until

each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)


@pytest.fixture
def primary(cluster):
    """Replicas take these settings from the branch."""
    return restart_primary(cluster, **SETTINGS, hot_standby_feedback="off")


def create_table(primary, keys="select generate_series(1, 100)", **options):
    """Creates `t` with an index of each kind. The B-tree is `i`."""
    indexes = zip("igh", KINDS, strict=True)
    primary.sql(
        f"create table t (k) as {keys}",
        *(f"create index {name} on t using {kind.method} ({kind.key})" for name, kind in indexes),
        **options,
    )


def count(reader):
    """The number of rows, on which all three indexes must agree."""
    counts = [kind.count(reader) for kind in KINDS]
    assert counts == counts[:1] * len(KINDS)
    return counts[0]


def settle(cluster, primary, *replicas):
    """Waits until storage and the replicas have the hints so far, which no read does."""
    lsn = primary.flush_wal()
    main_branch(cluster).wait_for(parse_lsn(lsn))
    for replica in replicas:
        replica.wait_for_replay(lsn)


@each_kind
def test_first_scan_costs_what_it_does_on_the_hinted_primary(cluster, primary, kind):
    kind.create_dead_head(primary)
    fetches, replays = cluster.start("fetches"), cluster.start("replays")
    assert kind.marks(replays) == (False, 0)
    evict_buffers(replays)
    hinted = kind.head_buffers(primary)
    assert hinted < 200

    def check(compute):
        assert kind.head_buffers(compute, runs=1) <= 1.1 * hinted, compute.name
        assert kind.count(compute) == 10

    # The scan has flushed its hints, with no later write to take them along.
    main_branch(cluster).wait_for(parse_lsn(primary.value("select pg_current_wal_lsn()::text")))
    check(cluster.start("new"))
    settle(cluster, primary, fetches, replays)
    for compute in fetches, replays, cluster.fork("child"):
        check(compute)
    assert upload(cluster) == (204, None)
    with cluster.restarted("pageserver-1"):
        pass
    check(primary.restart())


@pytest.mark.parametrize("full_page_writes", ["on", "off"])
def test_hints_wait_for_the_oldest_snapshot_of_any_session(cluster, primary, full_page_writes):
    create_table(primary.start(full_page_writes=full_page_writes))
    replays, fetches, heir = (cluster.start(name) for name in ["replays", "fetches", "heir"])
    assert count(replays) == 100
    olds = {replica: snapshot(replica) for replica in (replays, fetches, heir)}
    delete(primary, "k <= 30")
    assert count(primary) == 70

    # The snapshot moves to a transaction that began after the hints.
    settle(cluster, primary, *olds)
    with olds[fetches] as exporter:
        name = value(exporter, "select pg_export_snapshot()")
        isolation = "set transaction isolation level repeatable read"
        olds[fetches] = fetches.begin(isolation, f"set transaction snapshot '{name}'")
    delete(primary, "k <= 40")
    assert count(primary) == 60
    primary.sql("checkpoint", "insert into t values (0)")
    settle(cluster, primary, *olds)

    for replica in replays, fetches:
        with olds[replica] as old:
            assert (count(replica), count(old)) == (60, 100)
    assert BTREE.marks(fetches) == (False, 40)
    wait_until(lambda: evict(fetches) or BTREE.marks(fetches) == (True, 40), "the flag")
    assert (count(fetches), counter(fetches, "index_hints_set")) == (60, 0)

    # An insert into a full page would rather delete its marked entries than split it.
    cluster.run("endpoint", "promote", "heir")
    evict(heir)
    with olds[heir] as old:
        assert (BTREE.marks(heir), count(old)) == ((False, 40), 100)
        heir.sql("insert into t select generate_series(101, 1000)")
        evict(heir)
        assert (count(heir), count(old)) == (960, 100)


def test_hints_of_an_asynchronous_commit_are_kept_or_lost_with_it(cluster, primary):
    create_table(primary)
    replica = cluster.start("replica")
    assert count(replica) == 100

    def delete_and_mark(last):
        asynchronous = "set synchronous_commit = off", "set enable_indexscan = off"
        primary.sql(*asynchronous, f"delete from t where k <= {last}")
        # A scan marks no entry until the commit is in the primary's own WAL file.
        wait_until(lambda: count(primary) and BTREE.marks(primary)[1] == last, "the marks")

    delete_and_mark(30)
    settle(cluster, primary, replica)
    with frozen(primary.pid_of("flint WAL pusher")):
        delete_and_mark(60)
        with primary.killed():
            early = cluster.start("early")
    cluster.up()
    settle(cluster, cluster.primary, replica, early)
    for compute in early, replica, cluster.primary, cluster.start("late"):
        assert (BTREE.marks(compute)[1], count(compute)) == (30, 70), compute.name


@pytest.mark.parametrize("outcome", ["commit", "rollback"])
def test_hints_follow_the_end_of_a_prepared_transaction(cluster, primary, outcome):
    create_table(primary.restart(max_prepared_transactions=1))
    changes = "delete from t where k + 0 <= 30", "insert into t select generate_series(101, 110)"
    primary.sql("begin", *changes, "prepare transaction 'p'")
    assert (count(primary), BTREE.marks(primary)) == (100, (False, 0))
    prepared = primary.flush_wal()
    replica = cluster.start("replica")
    rows, dead = (80, 30) if outcome == "commit" else (100, 10)

    with snapshot(replica) as old:
        primary.sql(f"{outcome} prepared 'p'")
        assert count(primary) == rows
        settle(cluster, primary, replica)
        assert (BTREE.marks(replica), count(old)) == ((False, dead), 100)
    late = cluster.start("late")
    assert (BTREE.marks(late), count(late)) == ((True, dead), rows)

    # On this branch it ends the other way, so the rows that the parent has marked live on.
    child = cluster.fork("child", "--at", prepared)
    child.sql(f"{'rollback' if outcome == 'commit' else 'commit'} prepared 'p'")
    assert (BTREE.marks(child), count(child)) == ((False, 0), 180 - rows)


def test_hints_wait_for_a_logical_slot_on_the_replica(cluster, primary):
    create_table(primary.restart(wal_level="logical"))
    replica = cluster.start("replica")
    with replica.connect() as session, ThreadPoolExecutor() as threads:
        slot = "select pg_create_logical_replication_slot('s', 'test_decoding', true)"
        created = threads.submit(session.execute, slot)
        wait_until(lambda: primary.sql("select pg_log_standby_snapshot()") and created.done(), "it")
        created.result()
        delete(primary, "k <= 30")
        assert count(primary) == 70
        settle(cluster, primary, replica)
        assert BTREE.marks(replica) == (False, 30)
    wait_until(lambda: evict(replica) or BTREE.marks(replica) == (True, 30), "the flag")


def test_readers_and_branches_get_the_hints_of_their_past_and_stock_none(cluster, primary, plain):
    create_table(primary)
    before = primary.flush_wal()
    delete(primary, "k <= 30")
    assert count(primary) == 70
    after = primary.flush_wal()
    delete(primary, "k <= 40")
    assert count(primary) == 60

    for name, lsn, rows in ("before", before, 100), ("after", after, 70):
        for compute in cluster.start(f"at-{name}", "--at", lsn), cluster.fork(name, "--at", lsn):
            is_reader = compute.name != name
            assert BTREE.marks(compute) == (is_reader and rows < 100, 100 - rows)
            assert count(compute) == rows

    stock = stock_standby(cluster, plain, **SETTINGS)
    stock.catch_up(primary)
    assert (BTREE.marks(stock), count(stock)) == ((False, 0), 60)


def test_stored_marks_cover_no_row_of_a_primary_that_lacks_them(cluster, primary, plain):
    """Its posting list splits, deduplication and page splits take no notice of those marks."""
    primary.sql("create table t (k int)", "insert into t values (1), (2), (1), (1)")
    delete(primary, "k = 2")
    primary.sql("vacuum t")
    for name, kind in zip("igh", KINDS, strict=True):
        primary.sql(f"create index {name} on t using {kind.method} ({kind.key})")
    heir = cluster.start("heir")
    with snapshot(heir) as old:
        assert count(old) == 3
        delete(primary, "k = 1")
        assert count(primary) == 0
        settle(cluster, primary, heir)
        cluster.run("endpoint", "promote", "heir")
    assert BTREE.marks(heir) == (False, 0)
    assert BTREE.marks(cluster.start("early")) == (True, 1)

    assert heir.value("checkpoint", "insert into t values (1) returning ctid") == "(0,2)"
    assert count(cluster.start("middle")) == 1
    exported = export(cluster, plain, heir)
    exported.configure(**SETTINGS)
    assert count(exported.start()) == 1

    heir.sql("insert into t select k % 7 + 1 from generate_series(1, 5000) k")
    late = cluster.start("late")
    evict(heir)
    for compute in late, heir:
        assert count(compute) == 5001
        compute.sql("select bt_index_check('i', heapallindexed => true)")


def test_promoted_replica_logs_the_page_of_a_posting_list_for_stock(cluster, primary):
    """Stock may have a mark on that list from an image, and its replay would not clear it."""
    primary.sql("create table t (k int)", "insert into t values (1), (2), (1), (2), (1)")
    delete(primary, "k = 2")
    primary.sql("vacuum t", "create index i on t (k)")
    heir = cluster.start("heir")

    def images():
        [plan] = heir.value("explain (analyze, wal, format json) insert into t values (1)")
        return plan["Plan"]["WAL FPI"]

    with snapshot(heir):
        cluster.run("endpoint", "promote", "heir")
        assert images() == 1
    heir.sql("checkpoint")
    assert images() == 0
    assert heir.value("select max(ctid)::text from t where k = 1") == "(0,5)"


@each_kind
def test_deleting_entries_by_stored_marks_conflicts_with_old_snapshots(cluster, primary, kind):
    cluster.allow_log("due to conflict with recovery", "connection to client lost")
    kind.create_table(primary)
    replica = cluster.start("replica", max_standby_streaming_delay=0)
    with replica.connect() as idle, snapshot(replica) as old:
        delete(primary, "k <= 50")
        assert kind.count(primary) == 50
        primary.restart().sql("insert into t select generate_series(101, 430)")
        assert kind.marks(primary) == (False, 0)
        conflicts = "select sum(confl_snapshot) from pg_stat_database_conflicts"
        wait_until(lambda: value(idle, conflicts), "the conflict")
        old.close()
    replica.catch_up(primary)
    assert kind.count(replica) == 380


@pytest.mark.parametrize("then", ["pause", "stop"])
def test_scattered_marks_are_put_off_and_not_lost(cluster, primary, then):
    BTREE.create_table(primary, 100_000)
    delete(primary, "k % 100 = 0")
    pages = primary.value("select pg_relation_size('i') / 8192 - 2")
    [janitor] = [pid for pid in children(primary.pid) if "janitor" in arguments(pid)]
    with frozen(janitor):
        assert BTREE.count(primary) == 99_000
        assert 0 < counter(primary, "index_hint_records") < pages / 2
    if then == "stop":
        primary.restart()
    else:
        wait_until(lambda: counter(primary, "index_hint_records") >= pages - 1, "the janitor")
        primary.flush_wal()
    assert BTREE.marks(cluster.start("replica")) == (True, 1000)


def test_a_query_neither_waits_nor_fails_for_its_hints(cluster, primary):
    create_table(primary)
    delete(primary, "k <= 40")
    with primary.connect() as session:
        session.execute("create temporary table scratch (k int)")
        session.execute("insert into scratch values (0)")
        assert count(primary) == 60
        delete(primary, "k <= 80")
        with cluster.frozen("safekeeper"), session.transaction():
            records = counter(primary, "index_hint_records")
            session.execute("insert into scratch values (1)")
            assert count(session) == 20
            assert counter(primary, "index_hint_records") > records
            evict(primary, "i", "g", "h")
            assert count(session) == 20

    delete(primary, "k <= 100")
    primary.start(**{"flint.disk_reserve": "1000TB"})
    wait_until(lambda: "full" in primary.readiness(), "writes to be refused")
    records = counter(primary, "index_hint_records")
    assert (count(primary), counter(primary, "index_hint_records")) == (0, records)
    primary.start(**{"flint.disk_reserve": "256MB"})
    wait_until(lambda: counter(primary, "index_hint_records") >= records + 3, "the janitor")


def test_warming_brings_a_replicas_own_hints_where_they_hold(cluster, primary):
    create_table(primary)
    before = primary.flush_wal()
    child = cluster.fork("child")
    holder = cluster.start("holder")
    with snapshot(holder) as old:
        delete(primary, "k <= 30")
        peer = cluster.start("peer")
        assert count(peer) == 70
        # The other branch goes on past the peer's LSN, with the same index pages.
        child.sql("create table filler as select generate_series(1, 50000)")
        warm = ["--warm-from", "peer"]
        reader = cluster.start("reader", "--at", before, *warm)
        sibling = cluster.start("sibling", "--replica", "--branch", "child", *warm)
        for compute in holder.start(*warm), reader, sibling:
            await_warming(compute)
        assert (count(old), count(reader), count(sibling)) == (100, 100, 100)

    second = await_warming(cluster.start("second", *warm))
    third = await_warming(cluster.start("third", "--warm-from", "second"))
    for replica in second, third:
        assert BTREE.marks(replica) == (True, 30)
        assert (count(replica), counter(replica, "index_hints_set")) == (70, 0)


def test_warming_brings_no_hints_from_an_earlier_database_of_the_same_oid(cluster, primary):
    primary.sql("create database original")
    create_table(primary, dbname="original")
    copy = "create database copy template original strategy file_copy oid 99999"
    primary.sql(copy)
    primary.sql("set enable_indexscan = off", "delete from t where k <= 30", dbname="copy")
    peer = cluster.start("peer")
    with peer.connect(dbname="copy") as session:
        assert count(session) == 70
    peer.sql("select pg_wal_replay_pause()")

    primary.sql("drop database copy", copy)
    replica = await_warming(cluster.start("replica", "--warm-from", "peer"))
    with replica.connect(dbname="copy") as session:
        assert count(session) == 100
