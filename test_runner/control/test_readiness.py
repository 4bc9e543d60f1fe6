"""What says "ready" can serve, and what cannot serve says why."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from faults.disks import on_small_disk
from fixtures.computes import cut_off_ingest
from fixtures.hosts import filled
from fixtures.ports import free_port
from fixtures.sample_module import build_sample_module, declare
from fixtures.wait import wait_until


def agents_answer(cluster, endpoint):
    return str(cluster.http("agent-1", "GET", f"/health/default/{endpoint}"))


def test_without_storage(cluster):
    primary, replica = cluster.primary, cluster.start("replica")
    replica.catch_up(primary)
    assert primary.readiness() == replica.readiness() == "ready"

    cluster.kill("safekeeper")
    primary.await_readiness("its WAL does not reach the safekeepers")
    assert cluster.metric("agent-1", "flint_compute_up", endpoint="primary") == 0
    assert "unready: its WAL does not reach" in cluster.run("status").stdout
    # The branch stands still, so the replica has all of it.
    assert replica.readiness() == "ready"

    cluster.up().kill("pageserver")
    replica.await_readiness("no page server can serve it")
    cluster.up()
    primary.await_readiness()
    replica.await_readiness()


def test_replica_whose_wal_stops_while_a_catalog_is_locked(cluster):
    primary, replica = cluster.primary, cluster.start("replica")
    with primary.connect() as session, replica.connect() as watcher:
        locked = "select 1 from pg_locks where mode = 'AccessExclusiveLock' and relation = 2609"
        watcher.execute(locked)
        session.execute("begin; lock pg_description")
        primary.flush_wal()
        wait_until(lambda: watcher.execute(locked).fetchall(), "the lock to be replayed")
        cluster.kill("safekeeper")
        replica.await_readiness("has locked a system catalog")
        cluster.up()
    replica.await_readiness()


def test_primary_whose_commits_get_no_answer(flint):
    """The safekeeper goes on leading and sending keepalives."""
    flint.allow_log("is full")
    with on_small_disk(flint, "safekeeper-1", 100) as disk, ThreadPoolExecutor() as threads:
        primary = flint.configure(reserve_megabytes=0).up().primary
        with filled(disk):
            threads.submit(primary.sql, "create table t as select generate_series(1, 50000)")
            primary.await_readiness("its WAL does not reach the safekeepers")
        primary.await_readiness()


def test_database_whose_locale_is_missing(cluster):
    cluster.allow_log("database locale is incompatible")
    primary = cluster.primary
    change = "update pg_database set datcollate = '{}' where datname = 'app'"
    primary.sql("create database app", change.format("xx_YY.UTF-8"))
    with pytest.raises(psycopg.OperationalError, match="locale is incompatible"):
        primary.sql("select", dbname="app")
    cause = 'lacks the locale "xx_YY.UTF-8" of database "app"'
    assert cause in cluster.start("replica").readiness()
    primary.await_readiness(cause)
    primary.sql(change.format("C.UTF-8"))
    primary.await_readiness()


def test_replica_that_never_gets_its_stream(cluster):
    cluster.allow_log("could not connect to the primary")
    cluster.start("replica")
    path = "/v1/computes/default/replica"
    spec = cluster.http("agent-1", "GET", path)[1]["spec"]
    addresses = spec["storage"]["safekeeper_replication"]
    addresses[:] = [f"127.0.0.1:{free_port()}"] * len(addresses)
    cluster.kill("controller")
    assert cluster.http("agent-1", "PUT", path, spec)[0] == 200
    wait_until(lambda: "gets no WAL" in agents_answer(cluster, "replica"), "it to say so", 20)


def test_primary_whose_page_server_gets_no_wal(cluster):
    primary = cluster.primary
    cut_off_ingest(cluster)
    wait_until(lambda: "no page server is getting" in agents_answer(cluster, "primary"), "it", 20)
    cluster.up()
    primary.await_readiness()


def test_branch_whose_ingest_has_halted(cluster, primary, shared):
    cluster.allow_log("ingest has halted")
    primary.sql(declare(build_sample_module(shared), "log_unknown_record"))
    reader = cluster.start("reader", "--at", primary.flush_wal())
    primary.sql("select log_unknown_record()")
    primary.await_readiness("has stopped ingesting the branch")
    assert reader.readiness() == "ready"
    cluster.kill(("agent", "compute"))


def test_connections_that_are_used_up(cluster):
    primary = cluster.primary.restart(max_connections=5)
    with primary.connect(), primary.connect():
        primary.await_readiness("max_connections")
    primary.await_readiness()
