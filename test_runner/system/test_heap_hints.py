"""Heap pages come from the page server with their hint bits set."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from fixtures.computes import await_warming, counter, evict, restart_primary
from fixtures.postgres import snapshot, value
from fixtures.processes import send_signal
from fixtures.wait import wait_until
from fixtures.workloads import create_unhinted, log_lookups_of_a_scan

ROWS = 30_000
HINTS = "select t_infomask & 0x0f00 from heap_page_items(get_raw_page('t', 0)) order by lp"
XMIN_COMMITTED, XMIN_ABORTED, XMAX_COMMITTED, NO_XMAX = 0x100, 0x200, 0x400, 0x800


def hints(session):
    return [bits for (bits,) in session.execute(HINTS)]


def test_cold_scan_needs_no_commit_log_and_writes_no_wal(cluster):
    settings = {"autovacuum": "off", "shared_buffers": "1MB", "full_page_writes": "on"}
    primary = restart_primary(cluster, **settings)
    following = cluster.start("following", **settings)
    create_unhinted(primary, ROWS)
    following.catch_up(primary)

    for replica in following, cluster.start("new", **settings):
        assert [log_lookups_of_a_scan(replica) < ROWS / 100 for _ in range(2)] == [True] * 2

    # This scan sets hints of its own, which on stock would log an image of every page.
    primary.sql("checkpoint")
    [scan] = primary.value("explain (analyze, wal, format json) select count(*) from t")
    assert scan["Plan"]["WAL Records"] == 0
    evict(primary)
    assert log_lookups_of_a_scan(primary) < ROWS / 100


def test_warming_keeps_the_hints(cluster, primary):
    create_unhinted(primary, ROWS)
    # The list has pages of template0 too, which takes no connections.
    primary.sql("create database other template template0")
    settings = {"default_transaction_isolation": "serializable"}
    replica = await_warming(cluster.start("replica", "--warm-from", "primary", **settings))
    assert "exited with exit code" not in replica.log()

    replica.start(default_transaction_isolation="read committed")
    fetched = counter(replica, "pages_fetched")
    assert log_lookups_of_a_scan(replica) < ROWS / 100
    assert counter(replica, "pages_fetched") - fetched < 100


def test_hints_are_true_for_the_reader(cluster, primary):
    primary.sql("create table t as select generate_series(1, 4) k")
    primary.sql("delete from t where k = 2", "select from t where k = 3 for update")
    primary.sql("begin", "delete from t where k = 4", "insert into t values (5)", "rollback")
    primary.sql("select txid_current()")
    with primary.begin("insert into t values (6)") as writer:
        primary.flush_wal()
        paused, following = cluster.start("paused"), cluster.start("following")
        paused.sql("select pg_wal_replay_pause()")
        old = snapshot(following)
        writer.execute("commit")
    following.catch_up(primary)

    ended = [
        XMIN_COMMITTED | NO_XMAX,
        XMIN_COMMITTED | XMAX_COMMITTED,
        XMIN_COMMITTED,
        XMIN_COMMITTED | NO_XMAX,
        XMIN_ABORTED | NO_XMAX,
    ]
    with old:
        assert hints(old) == [*ended, NO_XMAX]
    evict(following, "t")
    for replica, last in (following, XMIN_COMMITTED), (paused, 0):
        with replica.connect() as session:
            assert hints(session) == [*ended, last | NO_XMAX]


def test_commit_that_its_backend_has_not_finished_is_not_hinted(cluster, primary):
    cluster.allow_log("could not obtain lock on row")
    primary.sql("create table t as select 1 as k")
    with primary.connect() as writer, primary.connect() as other, ThreadPoolExecutor() as threads:
        waits = "select count(*) from pg_stat_activity where wait_event = 'FlintQuorum'"
        value(other, waits)
        # Otherwise the pusher would finish the commit for the stopped backend.
        writer.execute("set flint.ordered_commits = off")
        writer.execute("begin")
        writer.execute("update t set k = 2")
        xid = value(writer, "select pg_current_xact_id()::text")
        pid = primary.host_pid(writer.info.backend_pid)
        try:
            with cluster.frozen("safekeeper"):
                commit = threads.submit(writer.execute, "commit")
                wait_until(lambda: value(other, waits), "the commit to wait")
                send_signal(pid, signal.SIGSTOP)
            wait_until(lambda: value(other, f"select flint_commit_lsn('{xid}')"), "ingest")

            evict(primary, "t")
            with pytest.raises(psycopg.errors.LockNotAvailable):
                other.execute("select from t for update nowait")
        finally:
            send_signal(pid, signal.SIGCONT)
        commit.result()
