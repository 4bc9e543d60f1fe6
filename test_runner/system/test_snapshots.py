"""Every use of a snapshot on a replica is exact, whatever was under way when it started."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from fixtures.computes import evict, open_subtransactions, restart_primary
from fixtures.flint import Flint
from fixtures.paths import DIST
from fixtures.postgres import snapshot, value
from fixtures.wait import wait_until

COUNT = "select count(*) from t"
XMIN = "select pg_snapshot_xmin(pg_current_snapshot())::text::bigint"


def begin(primary, subtransactions=0):
    """An open transaction that has inserted one row, and one in each subtransaction."""
    session = primary.begin("insert into t values (0)")
    open_subtransactions(session, subtransactions)
    return session, int(value(session, "select pg_current_xact_id()::text"))


def status(server, xid):
    return server.value(f"select pg_xact_status('{xid}')")


@pytest.fixture
def primary(cluster):
    primary = restart_primary(cluster, autovacuum="off", max_prepared_transactions=4)
    primary.sql("create table t (k int)")
    return primary


def test_prepared_transactions_from_before_the_start(cluster, primary):
    xids = {}
    for name in "yes", "no":
        session, xids[name] = begin(primary, subtransactions=100)
        session.execute(f"prepare transaction '{name}'")
        session.close()

    replica = cluster.start("replica")
    with snapshot(replica) as old:
        assert value(old, COUNT) == 0
        assert [status(replica, xid) for xid in xids.values()] == ["in progress"] * 2
        primary.sql("commit prepared 'yes'", "rollback prepared 'no'")
        replica.catch_up(primary)
        assert (value(old, COUNT), replica.value(COUNT)) == (0, 101)
    assert [status(replica, xid) for xid in xids.values()] == ["committed", "aborted"]


def test_update_in_a_multixact_from_before_the_start(cluster, primary):
    primary.sql("create table m (k int primary key, v int)", "insert into m values (1, 0)")
    locker = primary.begin("select from m for key share")
    with locker, primary.begin("update m set v = 1") as updater:
        primary.flush_wal()

        replica = cluster.start("replica")
        with snapshot(replica) as old:
            assert value(old, "select v from m") == 0
            updater.execute("commit")
            replica.catch_up(primary)
            evict(replica, "m")
            assert (value(old, "select v from m"), replica.value("select v from m")) == (0, 1)


@pytest.mark.parametrize("successor", ["restarted", "promoted"])
@pytest.mark.parametrize("behind_a_prepared_one", [False, True])
def test_transactions_of_a_crashed_primary_end(cluster, primary, successor, behind_a_prepared_one):
    if behind_a_prepared_one:
        with begin(primary)[0] as session:
            session.execute("prepare transaction 'p'")
    primary.sql("create table locked as select 1 as k")
    crashed, xid = begin(primary, subtransactions=100)
    crashed.execute("lock locked")
    primary.flush_wal()
    early, heir = cluster.start("early"), cluster.start("heir")
    assert status(early, xid) == "in progress"

    with primary.killed():
        if successor == "promoted":
            cluster.run("endpoint", "promote", "heir")
            primary = heir
    crashed.close()
    cluster.up()
    early.catch_up(primary)
    replicas = early, cluster.start("late")
    for replica in replicas:
        assert [status(replica, xid), status(replica, xid + 50)] == ["aborted"] * 2
        assert replica.value(f"select flint_commit_lsn('{xid}')") is None
        assert replica.value("set lock_timeout = '30s'", "select k from locked") == 1

    if behind_a_prepared_one:
        primary.sql("rollback prepared 'p'")
    for replica in replicas:
        replica.catch_up(primary)
        assert replica.value(XMIN) > xid + 100
        assert replica.value(COUNT) == 0


def test_cursors_parallel_workers_and_importers_keep_the_snapshot(cluster, primary):
    primary.sql("insert into t select generate_series(1, 20000)")
    writer, _ = begin(primary, subtransactions=3000)
    primary.sql("insert into t values (0)")
    replica = cluster.start("replica")
    with writer, replica.connect() as old, replica.connect() as importer:
        old.execute("begin isolation level repeatable read")
        exported = value(old, "select pg_export_snapshot()")
        with replica.begin("declare c cursor for select k from t") as cursor:
            assert len(cursor.execute("fetch 10 from c").fetchall()) == 10

            writer.execute("commit")
            replica.catch_up(primary)
            assert value(cursor, COUNT) == 23002
            assert len(cursor.execute("fetch all from c").fetchall()) == 20001 - 10

        importer.execute("begin isolation level repeatable read")
        importer.execute(f"set transaction snapshot '{exported}'")
        assert value(importer, COUNT) == 20001

        for cost in "parallel_setup_cost", "parallel_tuple_cost", "min_parallel_table_scan_size":
            old.execute(f"set {cost} = 0")
        old.execute("set parallel_leader_participation = off")
        [explained] = value(old, f"explain (analyze, format json) {COUNT}")
        assert explained["Plan"]["Plans"][0]["Workers Launched"] > 0
        assert value(old, COUNT) == 20001


def test_current_snapshot_and_status_agree_with_the_primary(cluster, primary):
    sessions, xids = zip(*(begin(primary) for _ in range(4)), strict=True)
    sessions[1].execute("rollback")
    sessions[3].execute("commit")
    replica = cluster.start("replica")
    snapshot = "select pg_current_snapshot()::text"
    assert replica.value(snapshot) == primary.value(snapshot)
    expected = ["in progress", "aborted", "in progress", "committed"]
    assert [status(replica, xid) for xid in xids] == expected

    sessions[0].execute("commit")
    replica.catch_up(primary)
    assert replica.value(snapshot) == primary.value(snapshot)
    for session in sessions:
        session.close()


def test_wait_for_lsn_reads_your_writes(cluster, primary):
    cluster.allow_log("canceling statement due to statement timeout")
    replica = cluster.start("replica")
    replica.sql("select pg_wal_replay_pause()")
    lsn = primary.value("insert into t values (1)", "select pg_current_wal_lsn()::text")
    assert primary.value(f"select flint_wait_for_lsn('{lsn}', '0')")
    assert not replica.value(f"select flint_wait_for_lsn('{lsn}', '20 ms')")
    with pytest.raises(psycopg.errors.QueryCanceled):
        replica.sql("set statement_timeout = 20", f"select flint_wait_for_lsn('{lsn}', '1 h')")

    with replica.connect() as reader, ThreadPoolExecutor() as threads:
        waited = threads.submit(value, reader, f"select flint_wait_for_lsn('{lsn}', '2 min')")
        waiting = (
            "select count(*) from pg_stat_activity where query ~ '2 min' and wait_event ~ 'Ext'"
        )
        wait_until(lambda: replica.value(waiting), "the wait to begin")
        replica.sql("select pg_wal_replay_resume()")
        assert waited.result()
        assert value(reader, COUNT) == 1

    # This position is after a page header, where no record ends.
    lsn = primary.value("select pg_switch_wal()", "select pg_current_wal_insert_lsn()::text")
    assert replica.value(f"select flint_wait_for_lsn('{lsn}', '5 s')")


def test_replica_comes_through_a_primary_that_raises_its_settings(cluster):
    primary = cluster.primary
    primary.sql("create table t (k int)")
    replica = cluster.start("replica", max_connections=110)
    raised = {
        "max_connections": 150,
        "max_worker_processes": 12,
        "max_wal_senders": 14,
        "max_prepared_transactions": 3,
        "max_locks_per_transaction": 99,
    }
    primary.restart(**raised)
    primary.sql("begin", "insert into t values (1)", "prepare transaction 'p'")
    primary.sql("commit prepared 'p'")

    refused = (psycopg.OperationalError,)
    wait_until(lambda: replica.value(COUNT) == 1, "the replica to come back", despite=refused)
    assert {name: int(replica.value(f"show {name}")) for name in raised} == raised


FIRST_XID = 2**32 - 2000
LATE_INITDB = f"""#!/bin/sh -e
bin=$(dirname "$0")
"$bin/initdb.real" "$@"
for data; do :; done
echo 'vacuum freeze' | "$bin/postgres" --single -F -D "$data" postgres >/dev/null
"$bin/pg_resetwal" -e 2 -x {FIRST_XID} -u {FIRST_XID} "$data"
head -c 262144 /dev/zero >"$data/pg_xact/0FFF"
"$bin/postgres" --single -F -D "$data" postgres </dev/null >/dev/null
"""


@pytest.fixture
def late_cluster(work_dir):
    """A Flint whose tenant begins just before the end of the third epoch of xids."""
    dist = shutil.copytree(DIST, work_dir / "dist", ignore=shutil.ignore_patterns("include"))
    initdb = dist / "pgsql/bin/initdb"
    initdb.rename(initdb.with_name("initdb.real"))
    initdb.write_text(LATE_INITDB)
    initdb.chmod(0o755)
    cluster = Flint(work_dir / "flint", dist / "bin")
    yield cluster
    cluster.close()


def test_transaction_across_wraparound_in_a_later_epoch(late_cluster):
    cluster = late_cluster.up()
    primary = restart_primary(cluster, autovacuum="off")
    primary.sql("create table t (k int)")
    before = cluster.start("before")
    writer, xid = begin(primary, subtransactions=4000)
    after_wrap = int(primary.value("insert into t values (0) returning pg_current_xact_id()::text"))
    assert 2 << 32 < xid < 3 << 32 < after_wrap
    before.catch_up(primary)

    replicas = [before, cluster.start("during")]
    olds = [replica.connect() for replica in replicas]
    for replica, old in zip(replicas, olds, strict=True):
        old.execute("begin isolation level repeatable read")
        assert (value(old, COUNT), replica.value(XMIN)) == (1, xid)
    writer.execute("commit")
    writer.close()

    for replica in [*replicas, cluster.start("after")]:
        replica.catch_up(primary)
        assert replica.value(COUNT) == 4002
        assert replica.value(XMIN) > after_wrap
        assert replica.value(f"select flint_commit_lsn('{xid}') > flint_commit_lsn('{after_wrap}')")
    for old in olds:
        assert value(old, COUNT) == 1
        old.close()
