"""A compute's own flush of its WAL keeps nothing, so nobody outside is told that it does."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from fixtures.computes import is_waiting, restart_primary, waits_for
from fixtures.postgres import value
from fixtures.wait import wait_until
from fixtures.workloads import start_publisher, subscribe_to

COUNT = "select count(*) from t"


def test_new_apply_worker_confirms_only_what_the_quorum_has(cluster, plain):
    plain.allow_log("walsender", "could not (send|receive) data", "is active for PID")
    cluster.allow_log("could not receive data from WAL stream|could not start WAL streaming")
    publisher = start_publisher(plain, wal_sender_timeout="10min")
    primary = restart_primary(cluster, autovacuum="off")
    subscribe_to(publisher, primary)
    publisher.sql("insert into t values (1), (2)")
    wait_until(lambda: primary.value(COUNT) == 2, "the first rows")
    primary.flush_wal()

    cluster.kill("safekeeper")
    publisher.sql("insert into t select generate_series(3, 102)")
    end = publisher.value("select pg_current_wal_lsn()::text")
    wait_until(lambda: primary.value(COUNT) == 102, "the rows that only the compute has")
    publisher.sql("select pg_terminate_backend(pid) from pg_stat_replication")
    confirmed = f"select confirmed_flush_lsn >= '{end}' from pg_replication_slots"
    wait_until(
        lambda: waits_for(primary, "FlintQuorum") or publisher.value(confirmed), "the next worker"
    )

    cluster.kill(("agent", "compute"))
    cluster.up()
    publisher.sql("insert into t values (103)")
    wait_until(lambda: primary.value("select max(k) from t") == 103, "the last row")
    assert primary.value(COUNT) == 103
    primary.sql("drop subscription s")


def test_table_sync_makes_no_slot_that_a_crash_would_forget(cluster, plain):
    plain.allow_log("walsender", "could not (send|receive) data", "is active for PID")
    cluster.allow_log("could not start WAL streaming")
    publisher = start_publisher(plain)
    publisher.sql("insert into t select generate_series(1, 100)")
    primary = restart_primary(cluster, autovacuum="off", max_sync_workers_per_subscription=0)
    subscribe_to(publisher, primary, copy_data=True)

    primary.sql("alter system set max_sync_workers_per_subscription = 1")
    cluster.kill("safekeeper")
    primary.sql("select pg_reload_conf()")
    wait_until(
        lambda: waits_for(primary, "FlintQuorum") or primary.value(COUNT), "the table's sync"
    )
    assert publisher.sql("select slot_name from pg_replication_slots") == [("s",)]
    assert primary.value(COUNT) == 0

    cluster.up()
    wait_until(lambda: primary.value(COUNT) == 100, "the rows")
    primary.sql("drop subscription s")


def test_what_stock_flushes_waits_for_the_quorum(cluster):
    primary = restart_primary(cluster, autovacuum="off", synchronous_commit="off")
    primary.sql(
        "create table t (k int)",
        "create table doomed ()",
        "create sequence s",
        "select pg_replication_origin_create('o')",
    )
    flushed = "select pg_current_wal_flush_lsn()::text"
    with ThreadPoolExecutor(8) as threads, primary.connect() as applier:
        applier.execute("select pg_replication_origin_session_setup('o')")
        primary.flush_wal()
        with cluster.frozen("safekeeper"):
            applier.execute(
                "begin; select pg_replication_origin_xact_setup('1/0', now());"
                "insert into t values (nextval('s')); commit"
            )
            committed = value(applier, "select pg_current_wal_insert_lsn()::text")
            calls = []
            for session, statement in [
                (applier, "select pg_replication_origin_session_progress(true)"),
                (primary.connect(), "select pg_replication_origin_progress('o', true)"),
                (primary.connect(), "set synchronous_commit = on; select nextval('s')"),
                (primary.connect(), "checkpoint"),
                # Postgres commits this synchronously, whatever the setting.
                (primary.connect(), "drop table doomed"),
            ]:
                call = threads.submit(session.execute, statement)
                calls.append((session, call))
                wait_until(
                    lambda s=session, c=call: c.done() or is_waiting(primary, s, "FlintQuorum"),
                    statement,
                )
                assert not call.done(), statement
            assert primary.value(f"select ({flushed})::pg_lsn < '{committed}'")
        for session, call in calls:
            call.result()
            session.close()
    assert primary.value(f"select ({flushed})::pg_lsn >= '{committed}'")


@pytest.mark.parametrize("victim", ["postmaster", "backend"])
def test_commit_whose_server_dies_while_it_waits_claims_nothing(cluster, victim):
    cluster.allow_log("exited unexpectedly", "terminated by signal 9", "postmaster exit")
    primary = cluster.primary
    primary.sql("create table t (k int)", "insert into t values (0)")
    notices = []
    with primary.connect() as session, primary.connect() as other, ThreadPoolExecutor() as threads:
        session.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        pid = primary.pid if victim == "postmaster" else primary.host_pid(other.info.backend_pid)
        # The agent would kill the waiting backend before it could say anything.
        with cluster.frozen("safekeeper"), cluster.frozen("agent"):
            commit = threads.submit(session.execute, "insert into t values (1)")
            wait_until(lambda: is_waiting(primary, session, "FlintQuorum"), "the commit")
            os.kill(pid, signal.SIGKILL)
            error = commit.exception()
    assert isinstance(error, psycopg.OperationalError)
    assert (error.sqlstate, notices) == (None, [])
    assert "server closed the connection unexpectedly" in str(error)
    assert "abort" not in str(error) and "roll back" not in str(error)
