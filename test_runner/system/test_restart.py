"""What stock keeps in its data directory outlives a primary: a restart forgets nothing."""

import contextlib
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.errors import QueryCanceled

from fixtures import events
from fixtures.computes import main_branch, run, stock_standby
from fixtures.history import forget_the_past, megabytes, up_with_quick_uploads
from fixtures.paths import stock_pg
from fixtures.postgres import value
from fixtures.transfer import export
from fixtures.wait import parse_lsn, wait_until

FLUSH_STATISTICS = "select pg_stat_force_next_flush()"
WAL_END = "select pg_current_wal_insert_lsn()::text"
SETTINGS = {
    "wal_level": "logical",
    "autovacuum": "off",
    "shared_preload_libraries": "pg_stat_statements",
}


def work_and_restart(server, restart):
    server.sql(
        "create extension pg_stat_statements",
        "create unlogged table cache as select generate_series(1, 100000) k",
        "create unlogged sequence unlogged_numbers",
        "create sequence numbers",
        "select nextval('numbers'), nextval('unlogged_numbers')",
        "create table t as select generate_series(1, 100) k",
        "select pg_create_logical_replication_slot('changes', 'test_decoding')",
        "delete from t where k <= 40",
        "alter system set work_mem = '77MB'",
    )
    counters = """select (select to_jsonb(s) from pg_stat_user_tables s where relname = 't'),
                         (select to_jsonb(s) from pg_stat_statements s where query ~ '^delete'),
                         (select stats_reset from pg_stat_wal)"""
    before = wait_until(
        lambda: (rows := server.sql(counters))[0][0]["n_tup_del"] and rows, "the statistics"
    )
    restart()
    assert server.sql(counters) == before
    return server.sql(
        """select (select count(*) from cache),
                  (select count(*) from pg_logical_slot_get_changes('changes', null, null)
                   where data ~ 'DELETE'),
                  (select n_dead_tup from pg_stat_user_tables where relname = 't'),
                  nextval('numbers'), nextval('unlogged_numbers'), current_setting('work_mem')"""
    )


def test_clean_restart_keeps_what_stock_keeps(cluster, plain):
    stock = plain.primary("stock", stock_pg(), **SETTINGS)
    primary = cluster.primary.start(**SETTINGS)
    expected = work_and_restart(stock, lambda: (stock.stop(), stock.start()))
    assert (
        work_and_restart(primary, primary.restart) == expected == [(100000, 40, 40, 2, 2, "77MB")]
    )

    # The value that was logged at the stop must not let one be handed out twice.
    primary.sql("select nextval('numbers')")
    heir = events.promote(cluster, primary)
    used = heir.value("select nextval('numbers')")
    assert used == 4 and events.crash(cluster, heir).value("select nextval('numbers')") > used


def test_unlogged_tables_last_until_a_crash(flint):
    cluster = flint.up("--agents", "2")
    primary = cluster.primary
    primary.sql(
        "create unlogged table u (k int primary key, p point, pad text)",
        "create index on u using gist (p)",
        "insert into u select k, point(k, k), repeat('x', 99) from generate_series(1, 30000) k",
        "vacuum u",
        *(f"create unlogged table {name} as table u" for name in ["dropped", "emptied", "cut"]),
        "create database source",
    )
    primary.sql("create unlogged table u as select 7 k", dbname="source")
    state = "select count(*), sum(k), pg_relation_size('u', 'vm') from u"
    before, size = primary.sql(state), primary.value("select pg_database_size('postgres')")

    # They pass through a primary that does not use them, and through a start that fails.
    primary.restart()
    assert primary.value("select pg_database_size('postgres')") >= size
    cluster.allow_log("invalid configuration parameter name", "reserved prefix")
    primary.stop()
    assert "flint.typo" in cluster.error("endpoint", "start", "primary", "-c", "flint.typo=1")
    child = cluster.fork("child")
    assert child.value("select count(*) from u") == 0
    child.stop()

    cluster.start("neighbour")
    moved = cluster.start("moved", "--primary")
    assert moved.describe()["agent"] != primary.describe()["agent"]
    moved.sql(
        "drop table dropped",
        "truncate emptied",
        "delete from cut where k > 10",
        "vacuum cut",
        "create database copied template source strategy file_copy",
    )
    assert moved.sql(state) == before

    # Only what has changed is logged again.
    end = parse_lsn(moved.restart().value(WAL_END))
    assert moved.sql(state) == before
    assert parse_lsn(moved.restart().value(WAL_END)) - end < 100_000
    counts = "select (select count(*) from emptied), (select count(*) from cut)"
    assert moved.sql(counts) == [(0, 10)]
    assert moved.value("table u", dbname="copied") == moved.value("table u", dbname="source") == 7

    # A search misses rows if a GiST page's LSN goes back.
    moved.sql("create extension pageinspect")
    root_lsn = "select lsn::text from page_header(get_raw_page('u_p_idx', 0))"
    old_lsn = parse_lsn(moved.value(root_lsn))
    moved.sql("insert into u values (0, point(-9, -9))")
    assert parse_lsn(moved.value(root_lsn)) > old_lsn
    assert run("pg_amcheck", "--install-missing", "--heapallindexed", "-t", "u", moved.url) == ""

    assert events.crash(cluster, moved.restart()).sql(state) == [(0, None, 0)]
    assert moved.restart().sql(state) == [(0, None, 0)]


def test_unlogged_table_arrives_despite_timeouts_and_holds_no_promotion_up(cluster):
    primary = cluster.primary
    primary.sql(
        "create unlogged table u as select sha512(k::text::bytea) from generate_series(1, 999999) k"
    )
    primary.restart()
    cluster.allow_log("statement timeout")

    def has_arrived():
        with contextlib.suppress(QueryCanceled):
            return primary.sql("set statement_timeout = '30ms'", "table u limit 1")

    with ThreadPoolExecutor() as threads:
        list(threads.map(wait_until, [has_arrived] * 2, ["the table"] * 2))
    intact = "select count(*) from (select *, row_number() over () k from u) where sha512 = "
    assert primary.value(f"{intact} sha512(k::text::bytea)") == 999999

    end = parse_lsn(primary.value("insert into u values ('')", WAL_END))
    heir = events.promote(cluster, primary)
    assert parse_lsn(heir.value(WAL_END)) - end < 1_000_000 and heir.sql("table u") == []


def test_storage_lets_go_of_unlogged_rows_that_are_gone(flint):
    cluster = up_with_quick_uploads(flint)
    primary = cluster.primary
    primary.sql(
        "create unlogged table u as select sha512(k::text::bytea) from generate_series(1, 400000) k"
    )
    primary.restart()
    forget_the_past(cluster, primary)
    store = cluster.dir / "objects/v1/tenants"
    wait_until(lambda: megabytes(store) > 30, "the page server to store them")
    primary.sql("drop table u")
    forget_the_past(cluster, primary.restart())
    wait_until(lambda: megabytes(store) < 20, "the page server to free them")


def test_table_statistics_survive_a_crash_and_a_failover(flint):
    cluster = flint.configure(failover_seconds=1).up("--agents", "2")
    primary = cluster.primary.start(autovacuum="off")
    primary.sql("create table t as select generate_series(1, 1000) k", "create table gone ()")
    dead = "select n_dead_tup from pg_stat_user_tables where relname = 't'"

    def delete_and_await_the_record(rows):
        """The page server's bundle for a primary has the statistics."""
        primary.sql(f"delete from t where k <= {rows}", FLUSH_STATISTICS)
        end = parse_lsn(primary.flush_wal())

        def kept():
            return main_branch(cluster).bundle(end, primary=True).files.get("flint_kept_statistics")

        before = kept()
        wait_until(lambda: kept() != before, "the statistics to be logged")

    delete_and_await_the_record(100)
    gone = primary.value("select 'gone'::regclass::oid")
    primary.sql("drop table gone")
    delete_and_await_the_record(200)
    assert events.crash(cluster, primary).value(dead) == 200
    assert not primary.value(f"select pg_stat_have_stats('relation', 5, {gone})")
    delete_and_await_the_record(900)
    heir = events.fail_over(cluster, primary)
    assert heir.value(dead) == 900

    heir.sql("alter system set autovacuum = on", "alter system set autovacuum_naptime = 1")
    heir.sql("select pg_reload_conf()")
    wait_until(lambda: heir.value(dead) == 0, "autovacuum")


def test_sql_cannot_forge_what_a_primary_logs(cluster):
    primary = cluster.primary.start(wal_level="logical")
    primary.sql(
        "create role guest", "select pg_create_logical_replication_slot('s', 'test_decoding')"
    )
    slot_name = b"s".ljust(64, b"\0")
    forged = [b"\1D" + slot_name, b"\1Cwork_mem=77MB", b"\1E" + struct.pack("I", 9), b"\2"]
    emit = "select pg_logical_emit_message(%s, 'flint', %s)"
    with primary.connect() as session:
        session.execute("set role guest")
        for body in forged:
            for transactional in False, True:
                value(session, emit, transactional, body)
    primary.restart()
    assert primary.value("show work_mem") == "4MB"

    # A consumer gets the user's messages, and none of Flint's.
    messages = "select count(*) from pg_logical_slot_get_binary_changes('s', null, null)"
    assert primary.value(f"{messages} where data like 'message%'") == 2 * len(forged)


@pytest.mark.parametrize("event", [events.crash, events.promote])
def test_relations_of_a_transaction_that_died_are_dropped(cluster, plain, event):
    primary = cluster.primary.start(max_prepared_transactions=2)
    primary.sql("create table kept as select generate_series(1, 1000) k")
    standby = stock_standby(cluster, plain, max_prepared_transactions=2)
    primary.sql("begin", "create table prepared as table kept", "prepare transaction 'p'")
    primary.sql("begin", "savepoint s", "create table nested as table kept", "release s", "commit")
    primary.sql("vacuum full pg_class")
    sessions, paths = [primary.connect() for _ in range(3)], []
    statements = [
        "create table orphan0 as table kept",
        "create index orphan1 on kept (k)",
        "savepoint s; create unlogged table orphan2 (k int)",
    ]
    for number, session in enumerate(sessions):
        session.execute("begin")
        session.execute(statements[number])
        paths.append(value(session, f"select pg_relation_filepath('orphan{number}')"))
    standby.catch_up(primary)

    def files_of_orphans(folder):
        return [file for path in paths for file in folder.glob(f"{path}*")]

    assert all(any(standby.dir.glob(f"{path}*")) for path in paths)
    if event is events.promote:
        # A clean stop would abort them.
        heir = cluster.start("heir")
        with primary.killed():
            cluster.run("endpoint", "promote", "heir")
    else:
        heir = event(cluster, primary)
    for session in sessions:
        session.close()

    def are_dropped():
        heir.sql("checkpoint")
        standby.catch_up(heir)
        standby.sql("checkpoint")
        return not files_of_orphans(standby.dir)

    wait_until(are_dropped, "the orphans to be dropped")
    heir.sql("commit prepared 'p'", "checkpoint")
    assert not files_of_orphans(export(cluster, plain, heir).dir)
    for table in "kept", "prepared", "nested":
        assert heir.restart().value(f"select count(*) from {table}") == 1000


@pytest.mark.parametrize("strategy", ["wal_log", "file_copy"])
def test_database_whose_creation_died_is_dropped(cluster, strategy):
    """On a branch from just before its commit, the transaction has died."""
    primary, create = cluster.primary, f"create database d oid 50000 strategy {strategy}"
    primary.sql("create extension pg_walinspect")
    start = primary.flush_wal()
    primary.sql(create)
    commit = primary.value(
        f"""select max(start_lsn)::text from pg_get_wal_records_info('{start}', 'FFFF/0')
            where record_type = 'COMMIT'"""
    )
    cluster.run("branch", "create", "child", "--at", commit)
    heir = cluster.start("heir", "--branch", "child", "--primary")
    wait_until(lambda: not (heir.dir / "base/50000").exists(), "the folder to go")
    heir.sql(create)
    assert heir.restart().value("select count(*) > 0 from pg_class", dbname="d")
