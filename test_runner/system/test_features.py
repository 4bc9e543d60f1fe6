"""What upstream's suites do not reach: restarts, replicas, extensions and logical replication."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from fixtures.computes import evict, main_branch, restart_primary, run, small_caches
from fixtures.paths import pg_source, stock_pg
from fixtures.postgres import value
from fixtures.processes import children, frozen, send_signal
from fixtures.upstream import build_module
from fixtures.wait import wait_until

COUNT = "select count(*) from t"


def test_tablespaces_know_what_is_in_them(cluster):
    cluster.allow_log("is not empty", "are already in tablespace", "cannot assign new default")
    primary, replica = cluster.primary, cluster.start("replica")
    primary.sql(
        "set allow_in_place_tablespaces = on",
        "create tablespace a location ''",
        "create tablespace b location ''",
        "create database d",
    )
    primary.sql(
        "create table t as select generate_series(1, 1000) k",
        "alter table t set tablespace a",
        "create table empty (k int) tablespace a",
        dbname="d",
    )
    for _ in range(2):
        for statement, complaint in [
            ("drop tablespace a", "is not empty"),
            ("alter database d set tablespace a", "already in tablespace"),
            ("create database e template d tablespace a", "cannot assign new default"),
        ]:
            with pytest.raises(psycopg.Error, match=complaint):
                primary.sql(statement)
        users = (
            "select count(pg_tablespace_databases) from pg_tablespace, pg_tablespace_databases(oid)"
        )
        assert primary.value(f"{users} where spcname in ('a', 'b')") == 1
        primary.restart()

    primary.sql(
        "create database e template d strategy file_copy", "alter database e set tablespace b"
    )
    primary.sql("drop table t", dbname="d")
    primary.sql("drop database d")
    replica.catch_up(primary)
    for compute in replica, primary.restart(), cluster.start("new"):
        assert compute.value(COUNT, dbname="e") == 1000
        assert compute.value("select pg_tablespace_size('b')") > 5 << 20
    primary.sql("drop table t", dbname="e")
    with pytest.raises(psycopg.Error, match="is not empty"):
        primary.sql("drop tablespace a")
    primary.sql("drop database e", "drop tablespace a", "drop tablespace b")
    replica.catch_up(primary)
    assert not list((replica.dir / "pg_tblspc").iterdir())


@pytest.mark.parametrize("compression", ["pglz", "lz4", "zstd"])
def test_parallel_index_builds_with_compressed_images(cluster, compression):
    images = {"wal_compression": compression, "full_page_writes": "on"}
    primary = restart_primary(cluster, **small_caches(2), **images)
    primary.sql(
        "create extension bloom",
        """create table t with (parallel_workers = 2) as
           select k, array[k % 100] a from generate_series(1, 20000) k""",
        "set maintenance_work_mem = '256MB'",
        *(f"create index on t using {how}" for how in ["btree (k)", "gin (a)", "brin (k)"]),
        *(f"create index on t using {how} (k)" for how in ["hash", "bloom"]),
        "checkpoint",
        "insert into t select k, array[7] from generate_series(20001, 23000) k",
        "cluster pg_class using pg_class_oid_index",
        "vacuum full pg_database",
    )
    replica = cluster.start("replica", enable_seqscan="off")
    assert replica.value(f"{COUNT} where a @> array[7]") == 3200
    assert replica.value(f"{COUNT} where k = 22222") == 1
    assert run("pg_amcheck", "--heapallindexed", replica.url) == ""


def test_visibility_map_is_right_for_a_replica_that_starts_at_once(cluster, primary):
    primary.sql(
        "create extension pg_visibility",
        "create extension pg_prewarm",
        "create table t as select generate_series(1, 2000) k",
        "vacuum freeze t",
    )
    # The all-visible flags must come back from storage, or the changes would not clear the map.
    evict(primary)
    primary.sql("select from t where k = 1 for update", "update t set k = 0 where k = 500")
    primary.sql("delete from t where k = 1000")
    replica = cluster.start("replica")
    summary = "select * from pg_visibility_map_summary('t')"
    assert replica.sql(summary) == primary.sql(summary) == [(6, 5)]
    assert replica.sql("select pg_check_visible('t') union all select pg_check_frozen('t')") == []
    for mode in "prefetch", "read", "buffer":
        assert replica.value(f"select pg_prewarm('t', '{mode}')") >= 9


def test_update_in_place_reaches_a_replica_that_lacks_the_page(cluster, primary):
    primary.sql("create table t as select generate_series(1, 2000) k")
    replica = cluster.start("replica", enable_seqscan="off")
    with replica.connect() as session:
        session.execute(COUNT)
        evict(replica, "pg_class")
        primary.sql("create index i on t (k)")
        replica.catch_up(primary)
        assert "Index" in str(session.execute("explain select from t where k = 1").fetchall())


def test_index_is_read_back_while_the_wal_writer_is_stopped(cluster):
    primary = restart_primary(cluster, **{"flint.local_cache_size": 0}, autovacuum="off")
    writer = primary.pid_of("walwriter")
    build = "create table t as select generate_series(1, 2000) k", "create index on t (k)"
    look_up = "set enable_seqscan = off", "select k from t where k = 7"
    with frozen(writer):
        found = primary.value("begin", *build, *look_up)
        assert found == 7


def test_abort_of_many_new_tables(cluster):
    primary = restart_primary(cluster, max_locks_per_transaction=200, autovacuum="off")
    relations = main_branch(cluster)
    create = "execute format('create unlogged table t%s ()', k)"
    create_all = f"do $$ begin for k in 1..3000 loop {create}; end loop; end $$"
    primary.sql("begin", create_all, "rollback")
    # Nothing waits for an abort's record.
    primary.sql("create table later ()")
    replica = cluster.start("replica")
    assert replica.value("select count(*) from pg_class where relpersistence = 'u'") == 0
    with relations.connect() as client:
        client.ask(b"D", relations.ingested(), bytes(8))
        assert int.from_bytes(client.receive(b"d")[8:], "little") < 1000


def test_vacuum_truncates_while_storage_is_away(cluster, primary):
    primary.sql("create table t as select generate_series(1, 20000) k", "vacuum t")
    with primary.connect() as session:
        session.execute("delete from t where k > 1000")
        session.execute("vacuum (truncate off) t")
        with cluster.frozen("pageserver"):
            session.execute("set statement_timeout = '30s'")
            session.execute("vacuum t")
        assert value(session, "select pg_relation_size('t')") == 5 * 8192
    assert primary.restart().value(COUNT) == 1000


@pytest.mark.parametrize("io_method", ["sync", "worker", "io_uring"])
def test_concurrent_scans_are_cancelled_cleanly(cluster, io_method):
    cluster.allow_log("canceling statement due to statement timeout")
    cluster.primary.sql("create table t as select generate_series(1, 300000) k")
    settings = {"io_method": io_method, "max_parallel_workers_per_gather": 0}
    primary = restart_primary(cluster, **small_caches(4), **settings)

    def scan(number):
        with primary.connect() as session:
            for timeout in range(1 + number, 40, 3):
                with contextlib.suppress(psycopg.errors.QueryCanceled):
                    session.execute(f"begin; set local statement_timeout = {timeout}; {COUNT}")
                while session.info.transaction_status:
                    with contextlib.suppress(psycopg.errors.QueryCanceled):
                        session.execute("rollback")
            return value(session, COUNT)

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(scan, range(3))) == [300000] * 3


def test_no_query_notices_a_killed_redo_process(cluster):
    cluster.allow_log("redo process")
    primary = restart_primary(cluster, **small_caches(1), autovacuum="off")
    primary.sql("create table t as select k, 0 as v from generate_series(1, 20000) k")
    # The page server applies the table's own records without a redo process.
    primary.sql("create index on t using hash (k)")
    pageserver, killed = cluster.process("pageserver")["pid"], set()
    with ThreadPoolExecutor() as threads:
        for version in range(1, 6):
            update = threads.submit(primary.value, "update t set v = v + 1", "select sum(v) from t")
            [victim, *_] = wait_until(lambda: set(children(pageserver)) - killed, "a redo process")
            send_signal(victim, signal.SIGKILL)
            killed.add(victim)
            assert update.result() == 20000 * version


def test_extensions_build_and_one_with_its_own_wal_is_refused(cluster, shared):
    cluster.allow_log("own WAL resource manager")
    library = build_module(pg_source() / "contrib/spi", "autoinc", shared / "good")
    cluster.primary.sql(
        f"create function next_id() returns trigger language c as '{library}', 'autoinc'",
        "create sequence s; create table t (k int)",
        "create trigger g before insert on t for each row execute function next_id(k, s)",
    )
    assert cluster.primary.value("insert into t values (null) returning k") == 1

    name = "test_custom_rmgrs"
    library = build_module(pg_source() / "src/test/modules" / name, name, shared / "bad")
    setting = f"shared_preload_libraries={library}"
    complaint = cluster.error("endpoint", "start", "primary", "-c", setting)
    assert f'resource manager, "{name}", is not supported' in complaint
    assert cluster.primary.value(COUNT) == 1


def test_logical_replication_out_and_back_in(cluster, plain):
    primary = restart_primary(cluster, **small_caches(1), wal_level="logical")
    middle = plain.primary("middle", stock_pg(), wal_level="logical")
    cluster.allow_loopback()
    primary.sql("create database back")
    table = "create table t (k int primary key, body text)"
    primary.sql(table, dbname="back")
    for server in primary, middle:
        server.sql(table, "create publication p for table t")
    primary.sql("insert into t select generate_series(1, 1000)")
    middle.sql(f"create subscription s connection '{primary.url}' publication p")
    primary.sql(f"create subscription s connection '{middle.url}' publication p", dbname="back")

    large = "(select string_agg(md5(n::text), '') from generate_series(1, 500) n)"
    primary.sql(
        "vacuum full pg_class",
        "alter table t alter body set default 'x'",
        f"update t set body = {large} where k <= 100",
        "delete from t where k > 900",
    )
    contents = "select count(*), sum(hashtext(t::text)) from t"
    wait_until(lambda: primary.sql(contents, dbname="back") == primary.sql(contents), "the rows")
    primary.sql("drop subscription s", dbname="back")
    middle.sql("drop subscription s")
