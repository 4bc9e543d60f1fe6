"""A replica becomes the primary without a restart, and the other replicas follow on."""

import os
import signal

import psycopg
import pytest

from fixtures.computes import evict, restart_primary, run, stock_standby
from fixtures.postgres import explain, value
from fixtures.processes import frozen
from fixtures.wait import wait_until

COUNT = "select count(*) from t"


def promote(cluster, replica):
    assert cluster.run("endpoint", "promote", replica.name).stdout.strip() == replica.url


def test_promotion_keeps_sessions_snapshots_and_caches(cluster, primary, plain):
    primary.sql("create table t as select generate_series(1, 50000) k", "create index on t (k)")
    heir, other = cluster.start("heir", autovacuum="off"), cluster.start("other")
    stock = stock_standby(cluster, plain)
    pids = heir.pid, other.pid
    pages = heir.value("select pg_relation_size('t') / 8192")

    unfinished = primary.begin("insert into t values (-1)")
    cluster.allow_log("terminating connection due to administrator command")
    with heir.connect() as session, other.connect() as bystander:
        for old in session, bystander:
            old.execute("begin isolation level repeatable read")
            assert value(old, COUNT) == 50000
        primary.sql("set synchronous_commit = off", "insert into t values (0)")

        promote(cluster, heir)
        assert (heir.pid, other.pid) == pids
        assert {process["name"] for process in cluster.processes("compute")} == {"heir", "other"}
        with heir.connect() as new:
            assert explain(new, COUNT)["Plan"]["Shared Hit Blocks"] >= pages
            assert value(new, COUNT) == 50001

        heir.sql("delete from t where k > 40000")
        other.catch_up(heir)
        evict(heir)
        for old in session, bystander:
            assert value(old, COUNT) == 50000
        session.execute("commit")
        session.execute("insert into t values (0)")
    unfinished.close()

    for follower in other, stock, primary.start("--replica"):
        follower.catch_up(heir)
        assert follower.value(COUNT) == 40002
    assert heir.value("select timeline_id from pg_control_checkpoint()") == 1
    assert run("pg_amcheck", "--heapallindexed", "-t", "t", heir.url) == ""

    promote(cluster, heir)
    assert heir.pid == pids[0]
    stock.stop()
    cluster.kill()
    cluster.up()
    assert heir.sql("insert into t values (0)", COUNT) == [(40003,)]


@pytest.mark.parametrize("delayed", [False, True])
def test_replica_that_is_behind_replays_every_commit_first(cluster, delayed):
    cluster.primary.sql("create table t (k int)")
    heir = cluster.start("heir", recovery_min_apply_delay="1h" if delayed else 0)
    pid = heir.pid
    if not delayed:
        heir.sql("select pg_wal_replay_pause()")
    rows = wait_until(lambda: heir.sql("select pid from pg_stat_wal_receiver"), "streaming")
    receiver = heir.host_pid(rows[0][0])
    # It has not even received the last commit when it is asked to promote.
    with frozen(receiver):
        cluster.primary.sql("insert into t select generate_series(1, 1000)")
        with cluster.background("endpoint", "promote", "heir") as promotion:
            wait_until(lambda: "received promote request" in heir.log(), "the request")
            os.kill(receiver, signal.SIGCONT)
            assert promotion.wait() == 0
    assert heir.pid == pid
    assert heir.sql("insert into t values (0)", COUNT) == [(1001,)]


def test_promotion_with_the_primary_dead_keeps_prepared_transactions(cluster):
    primary = restart_primary(cluster, max_prepared_transactions=2)
    primary.sql("create table t (k int)", "create unlogged table u (k int primary key)")
    primary.sql("begin", "savepoint s", "insert into t values (1)", "prepare transaction 'p'")
    heir = cluster.start("heir")
    with primary.killed():
        promote(cluster, heir)
    assert heir.sql("insert into u values (1)", "select * from u") == [(1,)]

    # It has kept the setting that it needs to start with that transaction.
    heir.restart()
    assert heir.value(COUNT) == 0
    assert heir.sql("commit prepared 'p'", COUNT) == [(1,)]


def test_promoted_replica_commits_only_through_the_quorum(cluster):
    cluster.primary.sql("create table t (k int)")
    heir = cluster.start("heir")
    promote(cluster, heir)
    heir.sql("insert into t values (1)")
    with heir.killed():
        assert cluster.start("replica").value(COUNT) == 1


def test_only_flint_can_promote(cluster):
    cluster.allow_log("cannot promote itself|ignoring promote request")
    replica = cluster.start("replica")
    with pytest.raises(psycopg.errors.FeatureNotSupported):
        replica.sql("select pg_promote()")
    (replica.dir / "promote").touch()
    os.kill(replica.pid, signal.SIGUSR1)
    wait_until(lambda: "ignoring promote request" in replica.log(), "the refusal")
    replica.catch_up(cluster.primary)
    assert replica.value("select pg_is_in_recovery()")

    replica.stop()
    assert "not running" in cluster.error("endpoint", "promote", "replica")
    assert "no endpoint" in cluster.error("endpoint", "promote", "nobody")
    assert not cluster.primary.value("select pg_is_in_recovery()")
