"""An acknowledged commit outlives every process and every compute's disk."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from fixtures.computes import evict, is_waiting, local_checkpoint, restart_primary, waits_for
from fixtures.postgres import value
from fixtures.wait import wait_until
from fixtures.workloads import start_publisher, subscribe_to


@pytest.mark.parametrize("safekeepers", [1, 3])
def test_every_acknowledged_commit_comes_back_after_a_total_kill(flint, safekeepers):
    flint.up("--safekeepers", safekeepers)
    flint.primary.sql("create table t (k int primary key, filler text)")
    flint.start("replica")
    acknowledged = set()
    keys = iter(range(10**9))
    lock = threading.Lock()

    def insert_until_killed(primary):
        with primary.connect() as session, pytest.raises(psycopg.OperationalError):
            while True:
                with lock:
                    key = next(keys)
                session.execute("insert into t values (%s, repeat('x', 1000))", [key])
                acknowledged.add(key)

    for _ in range(2):
        goal = len(acknowledged) + 500
        computes = [process["dir"] for process in flint.processes("compute")]
        assert len(computes) == 2
        with ThreadPoolExecutor() as threads:
            writers = [threads.submit(insert_until_killed, flint.primary) for _ in range(4)]
            try:
                wait_until(lambda goal=goal: len(acknowledged) >= goal, "commits")
            finally:
                flint.kill()
            for writer in writers:
                writer.result()
        for directory in computes:
            shutil.rmtree(directory)

        flint.up()
        for compute in flint.primary, flint.endpoint("replica"):
            assert acknowledged <= {key for (key,) in compute.sql("select k from t")}


@pytest.mark.parametrize("level", ["on", "local"])
def test_commit_is_neither_acknowledged_nor_seen_without_the_quorum(cluster, level):
    primary = cluster.primary
    primary.sql("create table t (k int)", "insert into t values (0)", "select from t")
    waits_for(primary, "FlintQuorum")
    with primary.connect() as session, ThreadPoolExecutor() as threads:
        session.execute(f"set synchronous_commit = {level}")
        with cluster.frozen("safekeeper"):
            commit = threads.submit(session.execute, "insert into t values (1)")
            wait_until(lambda: commit.done() or waits_for(primary, "FlintQuorum"), "the commit")
            assert primary.value(f"select pg_cancel_backend({session.info.backend_pid})")
            assert primary.value("select count(*) from t") == 1
            assert waits_for(primary, "FlintQuorum") and not commit.done()
        commit.result()
    assert primary.value("select count(*) from t") == 2


def test_clean_stop_keeps_asynchronous_commits(cluster):
    primary = restart_primary(cluster, synchronous_commit="off", wal_writer_delay="10s")
    primary.sql("create table t as select 1 as k")
    primary.stop()
    assert cluster.start("replica").value("select k from t") == 1


def test_primary_keeps_its_wal_until_the_quorum_has_it(cluster):
    primary = restart_primary(cluster, autovacuum="off", synchronous_commit="off")
    with primary.connect() as session:
        session.execute("create table t (k int)")
        session.execute("insert into t values (0)")
        value(session, "select pg_switch_wal()")
        with cluster.frozen("safekeeper"):
            for key in range(1, 5):
                session.execute(f"insert into t values ({key})")
                value(session, "select pg_switch_wal()")
                local_checkpoint(primary)
        session.execute("set synchronous_commit = on")
        session.execute("insert into t values (5)")
    assert cluster.start("replica").value("select count(*) from t") == 6


def test_query_waits_for_the_page_server_and_can_be_cancelled(cluster, primary):
    cluster.allow_log("canceling statement due to statement timeout")
    primary.sql("create table t as select generate_series(1, 100000) k")
    count = "select count(*) from t"
    with primary.connect() as session, ThreadPoolExecutor() as threads:
        value(session, count)
        waits_for(primary, "FlintPageServer")
        evict(primary, "t")
        with cluster.frozen("pageserver"):
            session.execute("set statement_timeout = '100ms'")
            with pytest.raises(psycopg.errors.QueryCanceled):
                session.execute(count)
        session.execute("reset statement_timeout")

        cluster.kill("pageserver")
        result = threads.submit(value, session, count)
        wait_until(lambda: waits_for(primary, "FlintPageServer"), "the query to wait")
        cluster.up()
        assert result.result() == 100000


def test_subscriber_confirms_only_what_the_quorum_has(cluster, plain):
    plain.allow_log("walsender")
    publisher = start_publisher(plain, wal_sender_timeout="10min")
    primary = restart_primary(cluster, autovacuum="off", wal_writer_delay="1ms")
    subscribe_to(publisher, primary)

    def publish(key):
        publisher.sql(f"insert into t values ({key})")
        wait_until(lambda: primary.value("select count(*) from t") == key, "the row to arrive")
        return publisher.flush_wal()

    def reported(column, lsn):
        return publisher.value(f"select bool_or({column} >= '{lsn}') from pg_stat_replication")

    publish(1)
    with cluster.frozen("safekeeper"):
        first = publish(2)
        # By the time that it reports a later row, it has flushed the earlier one locally.
        local_checkpoint(primary)
        second = publish(3)
        wait_until(lambda: reported("write_lsn", second), "the subscriber's report")
        assert not reported("flush_lsn", first)
    wait_until(lambda: reported("flush_lsn", first), "the confirmation")
    primary.sql("drop subscription s")


def test_commit_that_awaits_a_synchronous_subscriber_is_hidden_and_holds_up_no_other(cluster):
    cluster.allow_log("canceling wait for synchronous replication")
    cluster.primary.sql("create table t (k int)")
    primary = restart_primary(cluster, synchronous_standby_names="absent")
    with primary.connect() as session, ThreadPoolExecutor() as threads:
        commit = threads.submit(session.execute, "insert into t values (1)")
        try:
            wait_until(lambda: is_waiting(primary, session, "SyncRep"), "the commit")
            primary.sql("set synchronous_commit = local", "insert into t values (2)")
            assert primary.sql("table t") == [(2,)]
        finally:
            session.cancel()
        commit.result()
    assert primary.value("select count(*) from t") == 2
