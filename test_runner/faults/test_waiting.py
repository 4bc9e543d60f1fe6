"""What sessions see while storage is away or behind."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from fixtures.computes import (
    cut_off_ingest,
    evict,
    main_branch,
    restart_primary,
    running,
    waits_for,
)
from fixtures.postgres import value
from fixtures.wait import parse_lsn, wait_until

TIMEOUT = "canceling statement due to statement timeout"


def assert_times_out(session, statement):
    session.execute("set statement_timeout = '200ms'")
    with pytest.raises(psycopg.errors.QueryCanceled):
        session.execute(statement)
    session.execute("reset statement_timeout")


def test_wait_under_a_buffer_lock_obeys_the_timeout(cluster, primary):
    cluster.allow_log(TIMEOUT)
    primary.sql("create table t (k int primary key)", "insert into t values (1)")
    # The check for a duplicate reads the table while it has the index's leaf locked.
    insert = "insert into t values (1)"
    primary.sql("insert into t select generate_series(2, 1000)", "delete from t where k = 1")
    with primary.connect() as session:
        session.execute("insert into t values (1001)")
        evict(primary, "t")
        session.execute("insert into t values (1002)")
        with cluster.frozen("pageserver"):
            assert_times_out(session, insert)
        session.execute(insert)
    assert primary.value("select count(*) from t") == 1002


def test_database_is_dropped_while_another_session_waits_for_a_page(cluster, primary):
    primary.sql("create table t as select 1", "create database a", "create database b")
    waits_for(primary, "FlintPageServer")
    with primary.connect() as waiter, primary.connect() as other, ThreadPoolExecutor() as threads:
        other.execute("drop database a")
        value(waiter, "table t")
        evict(primary, "t")
        with cluster.frozen("pageserver"):
            query = threads.submit(value, waiter, "table t")
            wait_until(lambda: waits_for(primary, "FlintPageServer"), "the query to wait")
            # It waits until every process has closed its files.
            other.execute("drop database b")
        assert query.result() == 1


ESCAPES = {
    "local": "set synchronous_commit = local; insert into t values (1)",
    "remote_write": "set synchronous_commit = remote_write; insert into t values (1)",
    "prepare": "begin; insert into t values (1); prepare transaction 'x'",
    "commit prepared": "commit prepared 'old'",
    "message": "select pg_logical_emit_message(false, 'escaped', '', true)",
}


def test_nothing_escapes_the_quorum(cluster, work_dir):
    cluster.allow_log(TIMEOUT, "canceling statement due to user request")
    settings = {"wal_level": "logical", "max_prepared_transactions": 5, "autovacuum": "off"}
    primary = restart_primary(cluster, **settings)
    primary.sql("create table t (k int)", "insert into t values (0)")
    primary.sql(
        "begin; insert into t values (2); prepare transaction 'warm'", "rollback prepared 'warm'"
    )
    for slot in "pulled", "streamed":
        primary.sql(f"select pg_create_logical_replication_slot('{slot}', 'test_decoding')")
    primary.sql("begin; insert into t values (2); prepare transaction 'old'")
    primary.sql("insert into t values (-1)")
    streamed = work_dir / "streamed"
    options = ["-d", primary.url, "-S", "streamed", "--start", "--no-loop", "-f", streamed]
    pull = "select count(*) from pg_logical_slot_peek_changes('pulled', null, null)"
    sent = "select sent_lsn >= '{}' from pg_stat_replication"
    idle = "select bool_and(wait_event = 'WalSenderWaitForWal') from pg_stat_activity"
    idle += " where backend_type = 'walsender'"

    with running("pg_recvlogical", *options), ThreadPoolExecutor(10) as threads:
        wait_until(lambda: streamed.exists() and "-1" in streamed.read_text(), "the stream")
        before = primary.value("select pg_current_wal_lsn()::text")
        primary.value(pull), primary.value(idle), primary.sql(sent.format(before), "table t")
        waits_for(primary, "FlintQuorum")
        cluster.kill("safekeeper")
        attempts = [threads.submit(primary.sql, statement) for statement in ESCAPES.values()]
        try:
            wait_until(lambda: waits_for(primary, "FlintQuorum") == len(ESCAPES), "all to wait")
            for action in "cancel", "terminate":
                primary.sql(
                    f"select pg_{action}_backend(pid) from pg_stat_activity"
                    " where wait_event = 'FlintQuorum'"
                )
            with primary.connect() as session:
                assert_times_out(session, pull)
            wait_until(lambda: primary.value(idle), "the sender to have sent what it may")
            assert not primary.value(
                sent.format(primary.value("select pg_current_wal_lsn()::text"))
            )
            assert waits_for(primary, "FlintQuorum") == len(ESCAPES)
            assert primary.sql("table t") == [(0,), (-1,)]
        finally:
            cluster.kill(("compute", "agent"))
        assert all(isinstance(it.exception(), psycopg.OperationalError) for it in attempts)
    assert "escaped" not in streamed.read_text() and ":1" not in streamed.read_text()
    cluster.up()
    assert primary.sql("table t") == [(0,), (-1,)]
    assert primary.sql("select gid from pg_prepared_xacts") == [("old",)]


@pytest.mark.parametrize(
    "work",
    [
        "insert into t select k, repeat('x', 500) from generate_series(1, 60000) k",
        "create index concurrently on t (k, filler)",
        "do $$ begin for k in 1..4000 loop insert into t values (k, repeat('x', 1900)); commit;"
        " end loop; end $$",
    ],
    ids=["bulk insert", "concurrent index build", "small transactions"],
)
def test_writers_are_slowed_when_ingest_is_behind(cluster, work):
    cluster.allow_log("canceling statement due to user request")
    primary = restart_primary(cluster, autovacuum="off", **{"flint.max_ingest_lag": "4MB"})
    primary.sql(
        "create table t as select k, repeat('x', 500) filler from generate_series(1, 40000) k"
    )
    position, branch = "select pg_current_wal_insert_lsn()::text", main_branch(cluster)

    start = parse_lsn(primary.flush_wal())
    branch.wait_for(start)
    cut_off_ingest(cluster)

    with primary.connect() as writer, ThreadPoolExecutor() as threads:
        writing = threads.submit(writer.execute, work)
        try:
            wait_until(lambda: writing.done() or waits_for(primary, "FlintIngestLag"), "a wait")
            first = parse_lsn(primary.value(position))
            assert first - start < 5 << 20
            wait_until(lambda: parse_lsn(primary.value(position)) > first, "the trickle")
            assert not writing.done() and primary.value("select count(*) from t") >= 40000
            if "insert into t select" in work:
                writer.cancel()
                assert isinstance(writing.exception(), psycopg.errors.QueryCanceled)
                writing = threads.submit(writer.execute, work)
        finally:
            cluster.up()
        writing.result()
