"""History goes when it leaves the window, and stays while something holds it."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from fixtures.computes import NO_CACHES, main_branch, run, running, waits_for
from fixtures.history import (
    await_collection,
    crash_page_server,
    forget_the_past,
    history_start,
    holders,
    mark,
    megabytes,
    up_with_quick_uploads,
)
from fixtures.padded import ROWS, STATE, create
from fixtures.pageserver import Fork, Rel
from fixtures.seeds import SEED
from fixtures.wait import format_lsn, parse_lsn, wait_until
from fixtures.wire import FrameError


def rewrite(primary):
    primary.sql("update t set v = v + 1", "vacuum t")


def test_paused_replica_reads_its_old_state_until_its_lease_ends(flint):
    cluster = up_with_quick_uploads(flint)
    primary = cluster.primary
    create(primary)
    rewrite(primary)
    settings = {"hot_standby_feedback": "off", "max_parallel_workers_per_gather": 0}
    replica = cluster.start("replica", **NO_CACHES, **settings)
    replica.sql("select pg_wal_replay_pause()")
    paused = parse_lsn(replica.value("select pg_last_wal_replay_lsn()::text"))
    for _ in range(3):
        rewrite(primary)
    end = mark(primary)

    cluster.run("tenant", "set", "default", "--history", "0s")
    await_collection(cluster, paused)
    # Neither a restart nor a silent agent ends the lease.
    cluster.kill(("controller", "safekeeper", "pageserver", "agent"))
    cluster.up()
    await_collection(cluster, paused)
    wait_until(lambda: holders(cluster) == {("replica", "replica")}, "the replica to be named")
    assert (
        f"default/main is held back by replica replica at {format_lsn(paused)}"
        in cluster.run("status").stdout
    )
    assert history_start(cluster) == paused
    assert replica.sql(STATE) == [(ROWS, 1, 1)]

    with replica.connect() as session:
        session.execute(STATE)
        cluster.allow_log("history begins at")
        cluster.run("tenant", "set", "default", "--replica-lease", "0s")
        await_collection(cluster, end)
        with pytest.raises(psycopg.errors.IoError, match="the branch's history begins at"):
            session.execute(STATE)
    assert "outlasted its lease" in replica.describe()["error"]
    assert replica.restart().sql(STATE) == [(ROWS, 4, 4)]


def test_read_in_flight_holds_history_while_replay_moves_on(flint):
    cluster = up_with_quick_uploads(flint)
    primary = cluster.primary
    create(primary, 1000)
    replica = cluster.start("replica", max_parallel_workers_per_gather=0)
    replica.catch_up(primary)
    mark(primary)
    replica.catch_up(primary)

    def oldest_read():
        _, status = cluster.http("agent-1", "GET", "/v1/computes/default/replica")
        return parse_lsn(status["report"]["oldest_read"])

    with replica.connect() as session, replica.connect() as watcher, ThreadPoolExecutor() as pool:
        session.execute("select from t limit 0")
        waiting = "select count(*) from pg_stat_activity where wait_event = 'FlintPageServer'"
        position = "select pg_last_wal_replay_lsn()::text"
        asked_at = parse_lsn(watcher.execute(position).fetchone()[0])
        watcher.execute(waiting)
        emit = "select pg_logical_emit_message(false, 'test', '', true)::text"
        with primary.connect() as writer:
            writer.execute(emit)
            with cluster.frozen("pageserver"):
                read = pool.submit(session.execute, STATE)
                wait_until(lambda: watcher.execute(waiting).fetchone()[0], "the read to wait")
                asked_at = parse_lsn(watcher.execute(position).fetchone()[0])
                reports = set()
                while len(reports) < 8:
                    writer.execute(emit)
                    assert oldest_read() <= asked_at
                    reports.add((replica.dir / "flint_report").stat().st_mtime_ns)
                assert parse_lsn(watcher.execute(position).fetchone()[0]) > asked_at
        assert read.result().fetchall() == [(1000, 0, 0)]
    wait_until(lambda: oldest_read() > asked_at, "the lease to move on")
    assert waits_for(replica, "FlintPageServer") == 0


def test_what_is_removed_is_refused_and_a_reader_keeps_only_its_point(flint):
    cluster = up_with_quick_uploads(flint)
    primary = cluster.primary
    create(primary)
    rel = Rel(1663, 5, primary.value("select pg_relation_filenode('t')"))
    first = parse_lsn(primary.flush_wal())
    reader = cluster.start("reader", "--at", format_lsn(first), **NO_CACHES)
    reader.stop()
    rewrite(primary)
    between = parse_lsn(primary.flush_wal())
    rewrite(primary)
    forget_the_past(cluster, primary)

    assert holders(cluster) == {("reader", "reader")}
    assert reader.start().sql(STATE) == [(ROWS, 0, 0)]
    assert "is outside branch" in cluster.error(
        "endpoint", "start", "r", "--at", format_lsn(between)
    )
    branch = main_branch(cluster)
    with branch.connect() as client, pytest.raises(FrameError, match="history begins"):
        client.read(rel, Fork.MAIN, 0, 1, between)
    segments = sorted(path.name for path in cluster.dir.glob("objects/v1/wal/*/segments/*"))
    assert not segments or int(segments[0][-8:], 16) > between >> 24

    before = megabytes(cluster.dir / "pageserver-1")
    reader.delete()
    primary.sql("drop table t")
    forget_the_past(cluster, primary)
    assert holders(cluster) == set()
    wait_until(lambda: megabytes(cluster.dir / "pageserver-1") < before - 8, "the table to go")


def test_history_stays_for_a_page_server_that_is_away(flint):
    cluster = up_with_quick_uploads(flint, "--pageservers", 2)
    primary = cluster.primary
    create(primary)
    with cluster.restarted("pageserver-2"):
        rewrite(primary)
        end = mark(primary)
        cluster.run("tenant", "set", "default", "--history", "0s")
        wait_until(lambda: ("pageserver", "pageserver-2") in holders(cluster), "it to be named")
        assert history_start(cluster) < end
    await_collection(cluster, end)
    with cluster.restarted("pageserver-1"):
        assert cluster.start("replica").sql(STATE) == [(ROWS, 1, 1)]


def test_points_that_are_granted_survive_collection_and_crashes(flint, work_dir):
    """With no window at all, each request races the clean-up."""
    cluster = up_with_quick_uploads(flint)
    primary, choose = cluster.primary, random.Random(SEED)
    run("pgbench", "-i", "-q", primary.url)
    cluster.run("tenant", "set", "default", "--history", "0s")
    totals = """select (select sum(abalance) from pgbench_accounts),
                       (select sum(bbalance) from pgbench_branches),
                       (select coalesce(sum(delta), 0) from pgbench_history)"""
    granted, done = [], threading.Event()

    def ask():
        while not done.wait(0.3):
            name, at = f"b{len(granted)}", format_lsn(history_start(cluster))
            path = f"/v1/tenants/default/branches/{name}"
            status, _ = cluster.http("controller", "PUT", path, {"at": at})
            if status == 200:
                granted.append((name, at))

    with running("pgbench", "-n", "-T", 600, "-R", 300, primary.url), ThreadPoolExecutor() as pool:
        asking = pool.submit(ask)
        try:
            for _ in range(4):
                await_collection(cluster, parse_lsn(primary.flush_wal()))
                crash_page_server(cluster)
        finally:
            done.set()
        asking.result()
    forget_the_past(cluster, primary)

    points = list({at: name for name, at in granted}.values())
    assert len(points) >= 4
    for name in choose.sample(points, min(len(points), 8)):
        reader = cluster.start(f"r-{name}", "--branch", name, "--at", "now")
        if reader.value("select count(*) from pg_class where relname = 'pgbench_accounts_pkey'"):
            [(accounts, branches, history)] = reader.sql(totals)
            assert accounts == branches == history, name
        reader.delete()


def test_page_server_that_returns_with_a_deleted_branch_drops_it(flint, work_dir):
    cluster = up_with_quick_uploads(flint)
    cluster.run("branch", "create", "b")
    cluster.start("b", "--branch", "b").delete()
    cluster.down()
    shutil.copytree(cluster.dir / "pageserver-1", work_dir / "old")
    cluster.up().run("branch", "delete", "b")
    cluster.down()
    shutil.rmtree(cluster.dir / "pageserver-1")
    (work_dir / "old").rename(cluster.dir / "pageserver-1")
    forget_the_past(cluster.up(), cluster.primary)
    assert len(cluster.http("pageserver-1", "GET", "/v1/branches")[1]) == 1
