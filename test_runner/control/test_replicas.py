"""Replicas in service: kept, spread, checked by a load balancer, warmed, drained and moved."""

import contextlib
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psycopg
import pytest

from fixtures.computes import NO_CACHES, counter, output_of, run, running, transactions
from fixtures.paths import BIN, PATCHED_PG
from fixtures.ports import free_port
from fixtures.postgres import value
from fixtures.processes import kill_trees
from fixtures.wait import wait_until


def replicas(cluster):
    listed = cluster.json("endpoint", "list")
    serving = [it for it in listed if (it["role"], it["state"]) == ("replica", "running")]
    return {it["name"]: it["agent"] for it in serving}


def readiness(cluster, endpoint, query=""):
    path = urlsplit(endpoint.describe()["readiness_url"]).path
    status, answer = cluster.http("agent-1", "GET", f"{path}?{query}", token="")
    return answer.get("message", "ready") if status in (200, 503) else status


def test_a_number_of_replicas_is_kept_and_spread(flint):
    cluster = flint.up("--agents", 3)
    cluster.start("mine")
    plan = {"count": 5, "settings": {"work_mem": "5MB"}}
    assert cluster.api("PUT", "/branches/main/replicas", plan) == plan
    first = replicas(cluster)
    assert Counter(first.values()) == {"agent-1": 1, "agent-2": 2, "agent-3": 2}
    assert "work_men" in cluster.error("branch", "replicas", "main", 6, "-c", "work_men=1")
    cluster.run("branch", "replicas", "main", 5, "-c", "work_mem=6MB")
    assert replicas(cluster) == first
    assert cluster.endpoint("main-replica-4").value("show work_mem") == "6MB"

    cluster.run("endpoint", "promote", "main-replica-1")
    wait_until(lambda: len(replicas(cluster)) == 5, "the promoted one to be replaced")
    assert cluster.endpoint("main-replica-1").describe()["managed"] is False

    endpoints = cluster.json("endpoint", "list")
    doomed = [it["pid"] for it in endpoints if it["agent"] == "agent-1" and it["pid"]]
    cluster.kill("agent", "agent-1")
    kill_trees(doomed)
    wait_until(lambda: len(replicas(cluster)) == 5, "those of a lost host to be replaced")
    cluster.up()
    cluster.run("branch", "replicas", "main", 0)
    assert list(replicas(cluster)) == ["mine"]


def test_an_agent_is_added_and_removed_with_its_endpoints(cluster, work_dir):
    address, folder = f"127.0.0.1:{free_port()}", work_dir / "extra"
    folder.mkdir(0o711)
    assert "no agent is at" in cluster.error("node", "add", "extra", address)
    own = f"localhost:{cluster.ports('agent-1')['http']}"
    assert "lacks the token that `flint node token twin`" in cluster.error(
        "node", "add", "twin", own
    )
    assert "controller's settings" in cluster.error("node", "delete", "agent-1")

    (work_dir / "token").write_text(cluster.run("node", "token", "extra").stdout)
    flags = [f"--dir={folder}", f"--token-file={work_dir}/token"]
    flags += [f"--pg-dir={PATCHED_PG}", f"--listen-http={address}", "--stop-computes"]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((cluster.dir / "logs/extra.log").open("w"))
        command = [BIN / "flint-agent", *flags]
        stack.callback(stack.enter_context(subprocess.Popen(command, stderr=log)).terminate)
        wait_until(lambda: cluster.run("health", address, check=False).returncode == 0, "the agent")
        cluster.run("node", "add", "extra", address)
        second = cluster.start("second")
        assert replicas(cluster) == {"second": "extra"}
        cluster.run("endpoint", "promote", "second")
        second.sql("create table t as select 1 k")

        cluster.run("restart")
        assert "extra" in [node["name"] for node in cluster.json("node", "list")]
        with cluster.frozen("agent", "agent-1"):
            cluster.run("endpoint", "list")
            assert "no other agent answers" in cluster.error("node", "delete", "extra")
        cluster.run("endpoint", "list")
        cluster.run("node", "delete", "extra")
        assert second.describe()["agent"] == "agent-1"
        assert second.sql("insert into t values (2)", "table t") == [(1,), (2,)]


def test_lag_is_zero_when_idle_and_stale_when_the_feed_is_cut(cluster):
    primary, replica = cluster.primary, cluster.start("replica")
    primary.sql("create extension flint")
    replica.catch_up(primary)

    def lag():
        return cluster.metric("agent-1", "flint_compute_lag_seconds", endpoint="replica")

    wait_until(lambda: lag() == 0, "no lag")
    # Long after the last commit, too.
    age = "select now() - pg_last_xact_replay_timestamp() > '4 s'"
    wait_until(lambda: replica.value(age), "the last commit to grow old")
    assert replica.sql("table flint_stat_lag") == [(False, 0, 0)]
    assert readiness(cluster, replica, "max_lag=1ms&role=replica") == "ready"
    assert readiness(cluster, replica, "role=primary") == "it is a replica"
    assert readiness(cluster, primary, "role=primary&max_lag=1ms") == "ready"
    assert readiness(cluster, replica, "max_lag=soon") == 400

    replica.sql("select pg_wal_replay_pause()")
    primary.sql("create table t ()")
    wait_until(lambda: "s behind" in readiness(cluster, replica, "max_lag=1s"), "lag to show")
    assert 1 <= lag() < 60 and readiness(cluster, replica, "max_lag=1h") == "ready"
    replica.sql("select pg_wal_replay_resume()")
    wait_until(lambda: lag() == 0, "no lag")

    cluster.allow_log("terminating walreceiver", "could not connect to the primary server")
    with cluster.frozen("safekeeper"):
        wait_until(lambda: replica.describe()["lag_is_stale"], "the lag to be stale")
        assert lag() is None and "stale" in readiness(cluster, replica, "max_lag=1h")
        assert "stale" in cluster.run("endpoint", "list").stdout
    wait_until(lambda: lag() == 0, "no lag")


def test_a_stop_lets_transactions_finish_and_does_not_wait_for_idle_sessions(cluster):
    replica = cluster.start("replica")
    report, stamps = replica.dir / "flint_report", set()
    with replica.begin() as busy, replica.connect(), ThreadPoolExecutor() as pool:
        stop = pool.submit(cluster.run, "endpoint", "stop", "replica", "--drain", "4m")
        wait_until(lambda: "smart shutdown" in replica.log(), "the drain to begin")
        assert replica.describe()["state"] == "draining"
        assert readiness(cluster, replica) == "it takes no new connections"
        with pytest.raises(psycopg.OperationalError, match="shutting down"):
            replica.connect()
        wait_until(lambda: stamps.add(report.stat().st_mtime_ns) or len(stamps) > 3, "reports")
        assert value(busy, "select count(*) > 0 from pg_proc") and not stop.done()
        busy.execute("commit")
        stop.result(60)

    with contextlib.closing(replica.start().begin()):
        cluster.run("endpoint", "stop", "replica", "--drain", "1s")
        assert replica.describe()["state"] == "stopped"


def test_a_new_replica_warms_its_caches_from_another(cluster):
    primary = cluster.primary
    primary.sql("create database shop")
    wide = "select k, repeat('x', 500) pad from generate_series(1, 20000) k"
    for database in "postgres", "shop":
        primary.sql("create extension flint", f"create table hot as {wide}", dbname=database)
    primary.sql(f"create table cold as {wide}", f"create table dropped as {wide}")
    first = cluster.start("first", shared_buffers="1MB")
    first.sql("select count(*) from hot", "select count(*) from dropped")
    first.sql("select count(*) from hot", dbname="shop")
    first.sql("select pg_wal_replay_pause()")
    primary.sql("drop table dropped")

    second = cluster.start("second", "--warm-from", "first", shared_buffers="1MB")
    pages = primary.value("select pg_relation_size('hot') / 8192")

    def is_warm():
        found = second.describe()
        return found["counters"].get("pages_warmed", 0) > 2 * pages and not found["warming"]

    wait_until(is_warm, "the warming to end")
    before = counter(second, "pages_fetched")
    for database in "postgres", "shop":
        assert second.value("select count(*) from hot", dbname=database) == 20000
    assert counter(second, "pages_fetched") - before < pages / 10
    second.sql("select count(*) from cold")
    assert counter(second, "pages_fetched") - before > pages / 2


def test_services_restart_one_at_a_time_under_load(flint):
    cluster = flint.up("--safekeepers", 3, "--agents", 2)
    cluster.allow_log("could not (receive data from|send data to) WAL stream")
    cluster.allow_log("could not connect to the primary")
    primary, replica = (cluster.start(name, **NO_CACHES) for name in ["primary", "replica"])
    run("pgbench", "-i", "-q", primary.url)
    replica.catch_up(primary)
    before = {process["name"]: process["pid"] for process in cluster.processes()}
    with (
        running("pgbench", "-n", "-c", 2, "-R", 100, "-T", 12, primary.url) as writes,
        running("pgbench", "-n", "-S", "-R", 200, "-T", 12, replica.url) as reads,
    ):
        wait_until(lambda: primary.value("select count(*) from pgbench_history"), "the load")
        cluster.run("restart")
        assert transactions(output_of(writes)) == primary.value(
            "select count(*) from pgbench_history"
        )
        assert transactions(output_of(reads)) > 0
    kept = {it["name"] for it in cluster.processes() if before[it["name"]] == it["pid"]}
    assert kept == {"primary", "replica"}
