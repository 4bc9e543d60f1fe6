"""What sessions see while storage is away, behind or full."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from fixtures.computes import evict, main_branch, restart_primary, running, waits_for
from fixtures.hosts import filled, small_disk
from fixtures.ports import free_port
from fixtures.postgres import value
from fixtures.wait import parse_lsn, wait_until

TIMEOUT = "canceling statement due to statement timeout"


def assert_times_out(session, statement):
    session.execute("set statement_timeout = '200ms'")
    with pytest.raises(psycopg.errors.QueryCanceled):
        session.execute(statement)
    session.execute("reset statement_timeout")


def test_wait_under_a_buffer_lock_obeys_the_timeout(cluster):
    cluster.allow_log(TIMEOUT)
    primary = restart_primary(cluster, autovacuum="off")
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


def test_database_is_dropped_while_another_session_waits_for_a_page(cluster):
    primary = restart_primary(cluster, autovacuum="off")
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

    # The page server goes on serving what it has, and gets no more WAL.
    start = parse_lsn(primary.flush_wal())
    branch.wait_for(start)
    cluster.kill("controller")
    cluster.http("pageserver-1", "PUT", branch.path, {"safekeepers": [f"127.0.0.1:{free_port()}"]})
    with cluster.restarted("pageserver-1"):
        pass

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


@contextlib.contextmanager
def on_small_disk(flint, service, megabytes):
    with small_disk(flint.dir / service, megabytes):
        flint.dir.chmod(0o711)
        try:
            yield flint.dir / service
        finally:
            flint.down()


def can_write(session):
    try:
        session.execute("insert into t select k, repeat('x', 500) from generate_series(1, 100) k")
    except psycopg.errors.DiskFull as error:
        return str(error).splitlines()[0]
    return True


@pytest.mark.parametrize(
    ("service", "name", "left"),
    [
        ("safekeeper-2", "safekeeper 2", 100),
        ("safekeeper-2", "safekeeper 2", 0),
        ("pageserver-1", "page server 1", 100),
        ("pageserver-1", "page server 1", 0),
        ("agent-1", "this compute", 100),
    ],
)
def test_full_disk_stops_writes_until_there_is_space(flint, service, name, left):
    flint.allow_log("is full", "No space left on device")
    with on_small_disk(flint, service, 600) as disk:
        cluster = flint.up("--safekeepers", 3)
        primary = cluster.primary
        primary.sql("create table t (k int, filler text)")
        pids = cluster.processes()
        with primary.connect() as session, primary.connect() as open_transaction:
            assert can_write(session) is True
            open_transaction.execute("begin; insert into t values (0)")
            with filled(disk, left):
                refusal = f"cannot write because the disk of {name} is full"
                wait_until(lambda: can_write(session) == refusal, "a refusal")
                for other, statement in (
                    (open_transaction, "commit"),
                    (session, "create table u ()"),
                ):
                    with pytest.raises(psycopg.errors.DiskFull):
                        other.execute(statement)
                rows = value(session, "select count(*) from t")
                if service == "pageserver-1" and left == 0:
                    assert "No space" in cluster.http(service, "POST", "/v1/upload")[1]["message"]
            wait_until(lambda: can_write(session) is True, "writes to resume")
        assert cluster.start("replica").value("select count(*) from t") == rows + 100
        assert all(process in cluster.processes() for process in pids)


def test_only_safekeeper_waits_for_space_and_loses_nothing(flint):
    flint.allow_log("is full")
    with on_small_disk(flint, "safekeeper-1", 100) as disk, ThreadPoolExecutor() as threads:
        primary = flint.configure(reserve_megabytes=0).up().primary
        with filled(disk):
            commit = threads.submit(
                primary.sql, "create table t as select generate_series(1, 50000)"
            )
            wait_until(lambda: "so commits wait" in flint.service_log("safekeeper-1"), "a warning")
            assert not commit.done()
        commit.result()
        assert flint.start("replica").value("select count(*) from t") == 50000


def test_primary_with_no_room_for_its_wal_comes_back_when_there_is(flint):
    flint.allow_log("No space left on device", "is full", "exited unexpectedly", "signal 6")
    with on_small_disk(flint, "agent-1", 600) as disk:
        primary = flint.up().primary
        primary.sql("create table t as select 7 as k, null as filler")
        crashed = primary.pid
        with filled(disk), pytest.raises(psycopg.OperationalError):
            primary.sql("select pg_switch_wal()", "insert into t values (8)")
        wait_until(
            lambda: {it["pid"] for it in flint.processes("compute")} - {crashed}, "a restart"
        )
        with primary.connect() as session:
            wait_until(lambda: can_write(session) is True, "writes to resume")
        assert primary.sql("select k from t where filler is null") == [(7,)]


def test_controller_with_a_full_disk_refuses_changes_and_keeps_what_runs(flint):
    flint.allow_log("disk is full")
    with on_small_disk(flint, "controller", 200) as disk:
        flint.up()
        with filled(disk):
            assert "disk is full" in flint.error("endpoint", "start", "replica")
            assert [process["name"] for process in flint.processes("compute")] == ["primary"]
        assert flint.start("replica").value("select 1") == 1
