"""Page state that WAL does not carry survives eviction on a primary."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fixtures.computes import counter, evict, held_files, restart_primary, small_caches, waits_for
from fixtures.postgres import value
from fixtures.wait import wait_until


def test_cursor_over_a_table_larger_than_the_buffers(cluster):
    primary = restart_primary(cluster, **small_caches(16), autovacuum="off")
    rows = 100_000
    primary.sql(
        f"create table t as select k, 0 as v, repeat('x', 200) from generate_series(1, {rows}) k"
    )
    assert primary.value("select pg_relation_size('t')") > 16 << 20
    versions = "select v, count(*) from t group by v"

    with primary.begin() as session:
        for version in range(3):
            session.execute(f"declare before_{version + 1} cursor for {versions}")
            session.execute("update t set v = v + 1")
        evict(primary)

        for version in range(3):
            fetched = session.execute(f"fetch all from before_{version + 1}").fetchall()
            assert fetched == [(version, rows)]
        assert session.execute(versions).fetchall() == [(3, rows)]
        assert counter(primary, "held_pages_read") > 0
        session.execute("commit")

    wait_until(lambda: not held_files(primary), "the held pages to be released")
    evict(primary)
    assert primary.sql(versions) == [(3, rows)]


def test_row_lock_keeps_the_command_id(cluster):
    primary = restart_primary(cluster)
    primary.sql("create table t (k int)")
    with primary.begin("insert into t values (1)") as session:
        session.execute("declare c cursor for select k from t")
        session.execute("savepoint s")
        session.execute("insert into t values (2)")
        session.execute("select from t for share")
        evict(primary, "t")
        assert session.execute("fetch all from c").fetchall() == [(1,)]


def test_update_inside_a_multixact_keeps_the_command_id(cluster):
    primary = restart_primary(cluster)
    primary.sql("create table t (k int primary key, v int) with (fillfactor = 100)")
    primary.sql("insert into t select k, 0 from generate_series(1, 1000) k")
    with primary.begin() as locker, primary.begin() as session:
        locker.execute("select from t where k = 1 for key share")
        session.execute("update t set v = 5 where k = 1000")
        session.execute("declare c cursor for select v from t where k = 1")
        session.execute("update t set v = 1 where k = 1")
        evict(primary, "t")
        assert session.execute("fetch all from c").fetchall() == [(0,)]


def test_speculative_insertion_survives_eviction(cluster):
    primary = restart_primary(cluster)
    primary.sql(
        """create function gate(k int) returns int immutable language plpgsql as $$ begin
             if current_setting('test.calls', true) = 'x' then
               perform pg_advisory_xact_lock(1);
             end if;
             perform set_config('test.calls', current_setting('test.calls', true) || 'x', false);
             return k;
           end $$""",
        "create table t (k int, who text)",
        "create unique index on t (gate(k))",
    )
    upsert = "insert into t values (1, 'slow') on conflict (gate(k)) do update set who = 'both'"
    with primary.connect() as gate, ThreadPoolExecutor() as threads:
        gate.execute("select pg_advisory_lock(1)")
        # The second call comes after the heap tuple is in, and before its index entry is.
        slow = threads.submit(primary.sql, "set test.calls = ''", upsert)
        lock_waits = "select count(*) from pg_locks where not granted"
        wait_until(lambda: primary.value(lock_waits), "the insertion to reach the gate")
        primary.sql("insert into t values (1, 'quick')")
        evict(primary, "t")
        gate.execute("select pg_advisory_unlock(1)")
        slow.result()
    assert primary.sql("select * from t") == [(1, "both")]


def test_sequence_has_no_gaps_until_a_restart(cluster):
    primary = restart_primary(cluster)
    primary.sql("create sequence s")
    for expected in range(1, 5):
        assert primary.value("select nextval('s')") == expected
        evict(primary, "s")
    assert restart_primary(cluster).value("select nextval('s')") > 4


@pytest.mark.parametrize(
    ("index", "condition"),
    [
        ("gin (a)", "a @> array[7]"),
        ("gist (r) with (buffering = on)", "r @> 7"),
        ("spgist (p)", "p <@ box '(0,0),(50,50)'"),
    ],
)
def test_index_that_is_logged_after_it_is_built(cluster, index, condition):
    primary = restart_primary(cluster, **small_caches(1), maintenance_work_mem="1MB")
    primary.sql(
        """create table t as
           select array[k % 100, k] a, int4range(k % 997, k % 997 + 9) r, point(k % 313, k % 499) p
           from generate_series(1, 40000) k"""
    )
    query = f"select count(*) from t where {condition}"
    expected = primary.value(query)
    primary.sql(f"create index i on t using {index}")
    assert counter(primary, "held_pages_written") > 0

    for compute in primary, cluster.start("replica"):
        assert compute.value("set enable_seqscan = off", query) == expected > 0


def test_split_during_a_vacuum_leaves_no_stale_entries(primary):
    primary.sql(
        "create table t (k int)",
        "create index i on t (k) with (fillfactor = 100, deduplicate_items = off)",
        "insert into t select k * 10 from generate_series(1, 20000) k",
        # Free the low blocks of the index, so that a split can move entries down to them.
        "delete from t where k <= 50000",
        "vacuum t",
        "select txid_current()",
        "vacuum (index_cleanup on) t",
        "delete from t where k > 150000 and k % 20 = 0",
    )
    index_only = ["set enable_seqscan = off", "set enable_bitmapscan = off"]
    with primary.connect() as pin, ThreadPoolExecutor() as threads:
        # An index-only scan keeps its page pinned, and the vacuum waits there.
        cursor = "declare c cursor for select k from t where k > 1e5::int"
        for statement in *index_only, "begin", cursor, "fetch 1 from c":
            pin.execute(statement)
        vacuum = threads.submit(primary.sql, "vacuum (index_cleanup on) t")
        wait_until(lambda: waits_for(primary, "BufferPin"), "the vacuum to stop half way")
        primary.sql("insert into t select k from generate_series(150001, 200000, 1000) k")
        evict(primary, "i")
        pin.execute("commit")
        vacuum.result()

    leaf_entries = """select count(*)
               from bt_multi_page_stats('i', 1, -1) page, bt_page_items('i', page.blkno) item
               where page.type = 'l' and (item.itemoffset > 1 or page.btpo_next = 0)"""
    with primary.connect() as session:
        entries = value(session, leaf_entries)
        assert entries == value(session, "select count(t.ctid) from t")
