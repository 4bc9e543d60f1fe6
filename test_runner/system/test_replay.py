"""A replica that replays only into the pages that it has still shows one consistent history."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

from fixtures.computes import counter, evict, evict_buffers, restart_primary, run, small_caches
from fixtures.postgres import snapshot, value
from fixtures.wait import wait_until


def test_replay_fetches_no_page_that_the_replica_lacks(cluster, primary):
    primary.sql("create table t as select k, 0 as v from generate_series(1, 100000) k")
    replica = cluster.start("replica")
    replica.catch_up(primary)
    counter(replica, "pages_fetched")
    before = counter(replica, "pages_fetched")

    primary.sql("update t set v = 1")
    replica.catch_up(primary)
    assert counter(replica, "replay_blocks_skipped") > 100_000
    assert counter(replica, "pages_fetched") - before < 20
    assert replica.sql("select v, count(*) from t group by v") == [(1, 100_000)]


@pytest.mark.parametrize("entries", [1, 1 << 18])
def test_readers_race_replay_under_constant_eviction(cluster, entries):
    """Each commit adds ten rows at random places in a B-tree, and counts them."""
    tiny = {**small_caches(1), "flint.last_written_entries": entries}
    primary = restart_primary(cluster, autovacuum="off", **tiny)
    primary.sql(
        "create table t (k text)",
        "create index i on t (k)",
        "create table total as select 0 as n",
    )
    replica = cluster.start("replica", **tiny)
    done = threading.Event()

    def write():
        keys = random.Random(1)
        with primary.connect() as session:
            for _ in range(600):
                session.execute(
                    """with counted as (update total set n = n + 10)
                       insert into t select unnest(%s::text[])""",
                    [[keys.randbytes(150).hex() for _ in range(10)]],
                )

    def read():
        seen = []
        with replica.connect() as session:
            session.execute("set enable_seqscan = off")
            while not done.is_set():
                counts = "select n, (select count(*) from t where k > '') from total"
                [(total, rows)] = session.execute(counts).fetchall()
                assert total == rows
                seen.append(total)
        assert seen == sorted(seen)
        return len(set(seen))

    def keep_evicting():
        while not done.is_set():
            evict_buffers(replica, "t", "i", "total")
            evict(replica, "t", "i", "total")

    with ThreadPoolExecutor(4) as threads:
        readers = [threads.submit(read) for _ in range(2)]
        evictor = threads.submit(keep_evicting)
        try:
            write()
            replica.catch_up(primary)
        finally:
            done.set()
        evictor.result()
        assert all(reader.result() > 1 for reader in readers)
    assert replica.value("select n from total") == 6000
    replica.sql("select bt_index_check('i', true)")


def test_reader_of_a_block_that_the_current_record_has_skipped(cluster, primary):
    """Replay skips an update's old page, and then waits for a read of its new one."""
    primary.sql("create table t as select k, '' as pad from generate_series(1, 230) k", "vacuum t")
    replica = cluster.start("replica")
    move = "update t set pad = repeat('x', 1000) where k = %s returning ctid::text"
    fetch = "select k from t where ctid = %s::tid"
    waiting = "select count(*) from pg_stat_activity where wait_event ~ %s"

    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        writer = stack.enter_context(primary.connect())
        first, second, watcher = (stack.enter_context(replica.connect()) for _ in range(3))
        # These leave nobody in need of a catalog page.
        assert value(writer, move, 1).startswith("(1,")
        replica.catch_up(primary)
        for session in first, second:
            session.execute(fetch, ["(0,3)"])
        value(watcher, waiting, "")
        evict(replica, "t")

        with cluster.frozen("pageserver"):
            reads = [threads.submit(first.execute, fetch, ["(1,1)"])]
            wait_until(lambda: value(watcher, waiting, "FlintPageServer") == 1, "the first read")
            assert value(writer, move, 2).startswith("(1,")
            wait_until(lambda: value(watcher, waiting, "BufferIo|AioIoCompletion"), "replay")
            reads.append(threads.submit(second.execute, fetch, ["(0,3)"]))
            wait_until(lambda: value(watcher, waiting, "FlintPageServer") == 2, "the second read")
        for read in reads:
            read.result()
    replica.catch_up(primary)
    assert replica.value("select count(*) from t where k = 2") == 1


def test_paused_replica_does_not_see_the_future(cluster, primary):
    primary.sql("create table t as select k from generate_series(1, 10000) k")
    replica = cluster.start("replica", hot_standby_feedback="off")
    replica.sql("select pg_wal_replay_pause()")
    primary.sql("delete from t", "vacuum t")
    assert primary.value("select pg_relation_size('t')") == 0

    assert replica.value("select count(*) from t") == 10000
    replica.sql("select pg_wal_replay_resume()")
    replica.catch_up(primary)
    assert replica.value("select count(*) from t") == 0


def test_cleanup_of_a_page_that_the_replica_lacks_still_conflicts(cluster, primary):
    cluster.allow_log("due to conflict with recovery")
    primary.sql("create table t as select 1 as k")
    replica = cluster.start("replica", hot_standby_feedback="off", max_standby_streaming_delay=0)
    with snapshot(replica) as old:
        primary.sql("delete from t", "vacuum (truncate off) t")
        replica.catch_up(primary)
        with pytest.raises(psycopg.OperationalError):
            old.execute("select count(*) from t")


def test_feedback_holds_back_vacuum(cluster, primary):
    primary.sql("create table t as select 1 as k")
    replica = cluster.start("replica", wal_receiver_status_interval="1s")

    def delete_a_row_that_vacuum_keeps():
        primary.sql("create table probe as select 1", "delete from probe", "vacuum probe")
        return primary.value("select pg_relation_size('probe')"), primary.sql("drop table probe")

    with snapshot(replica) as old:
        assert value(old, "select count(*) from t") == 1
        wait_until(lambda: delete_a_row_that_vacuum_keeps()[0], "feedback to reach the primary")
        primary.sql("delete from t", "vacuum t")
        replica.catch_up(primary)
        assert value(old, "select count(*) from t") == 1

    replica.stop()
    wait_until(lambda: not delete_a_row_that_vacuum_keeps()[0], "feedback to be released")


def test_every_kind_of_page_is_rebuilt_as_the_primary_wrote_it(cluster):
    """With wal_consistency_checking, the replica compares each page with an image in the WAL.

    It has almost none of the pages, so what it compares is the page server's work.
    """
    primary = restart_primary(cluster, **small_caches(1))
    replica = cluster.start("replica", **small_caches(1))
    primary.sql(
        "create extension bloom",
        "set wal_consistency_checking = 'all'",
        "create table t (k serial, n int, a int[], p point)",
        "create index on t (n)",
        "create index on t using hash (k)",
        "create index on t using gin (a)",
        "create index on t using gist (p)",
        "create index on t using spgist (p)",
        "create index on t using brin (k) with (pages_per_range = 1)",
        "create index on t using bloom (k)",
        """insert into t (n, a, p)
           select k % 50, array[k % 7, k], point(k, k % 31) from generate_series(1, 700) k""",
        "vacuum t",
        "update t set n = n + 1 where k % 5 = 0",
        "delete from t where k % 3 = 0",
        "vacuum (freeze) t",
    )
    replica.catch_up(primary)
    assert counter(replica, "replay_blocks_skipped") > 0
    contents = "select count(*), sum(hashtext(t::text)) from t"
    assert replica.sql(contents) == primary.sql(contents)
    assert run("pg_amcheck", "--heapallindexed", "-t", "t", replica.url) == ""
