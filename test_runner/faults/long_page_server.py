"""A page server that runs out of space or of open files."""

import contextlib
import os
import resource
import signal
from functools import partial

import pytest

from faults.disks import on_small_disk
from fixtures.computes import NO_CACHES, evict, main_branch, restart_primary, upload
from fixtures.history import megabytes, up_with_quick_uploads
from fixtures.hosts import filled, unreachable
from fixtures.postgres import value
from fixtures.transfer import start_tenant
from fixtures.wait import parse_lsn, wait_until

# 10 MB that do not compress
LOAD = """insert into big select string_agg(sha512(random()::text::bytea), '')
          from generate_series(1, 5000) k, generate_series(1, 28) part group by k"""
OUTAGE = "and will keep trying"
UNFLUSHED = "the next start will ingest some WAL anew"


@pytest.mark.parametrize("way_out", ["drop table", "tenant delete"])
def test_a_tenant_outgrows_the_disk_and_its_space_comes_back(flint, way_out):
    with on_small_disk(flint, "pageserver-1", 200) as disk:
        cluster = up_with_quick_uploads(flint.configure(reserve_megabytes=20))
        cluster.primary.sql("create table t as select generate_series(1, 100000)")
        cluster.run("tenant", "create", "hog")
        hog, pid = start_tenant(cluster, "hog"), cluster.process("pageserver")["pid"]
        hog.sql("create table big (filler bytea)", *[LOAD] * 30)
        assert start_tenant(cluster, "hog", "replica").value("select count(*) from big") == 150000
        stored = partial(megabytes, cluster.dir / "objects/v1/tenants", disk)
        assert stored() > 250
        if way_out == "drop table":
            hog.sql("drop table big")
            cluster.run("tenant", "set", "hog", "--history", "0s")
        else:
            cluster.run("tenant", "delete", "hog", "--now")
        wait_until(lambda: stored() < 20, "the space")
        assert cluster.process("pageserver")["pid"] == pid
        assert cluster.start("replica").value("select count(*) from t") == 100000


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_disk_that_fills_while_the_object_store_is_away_loses_nothing(flint, is_stopped):
    flint.allow_log("is full", OUTAGE, "starting again", UNFLUSHED)
    with on_small_disk(flint, "pageserver-1", 600) as disk:
        cluster = flint.configure(memory_mb=64, reserve_megabytes=0).up()
        cluster.primary.sql("create table big (filler bytea)")
        with filled(disk, 15), unreachable(cluster.dir / "objects"):
            cluster.primary.sql(*[LOAD] * 5)
            log = partial(cluster.service_log, "pageserver-1")
            wait_until(lambda: "No space left" in log(), "a failure")
            if is_stopped:
                os.kill(cluster.process("pageserver")["pid"], signal.SIGTERM)
                wait_until(lambda: not cluster.processes("pageserver"), "the stop")
                assert UNFLUSHED in log()
        if is_stopped:
            cluster.up()
        cluster.primary.await_readiness()
        assert cluster.start("replica").value("select count(*) from big") == 25000


def test_damaged_recent_changes_are_ingested_again(flint):
    cluster = flint.configure(upload_seconds=3600).up()
    cluster.allow_log("Corruption", "starting again")
    primary = restart_primary(cluster, **NO_CACHES)
    primary.sql("create table big (filler bytea)", LOAD.replace("5000", "1000"))
    main_branch(cluster).wait_for(parse_lsn(primary.flush_wal()))
    cluster.down()
    table = max(cluster.dir.glob("pageserver-1/recent/*/*.sst"), key=lambda it: it.stat().st_size)
    with table.open("r+b") as file:
        file.seek(table.stat().st_size // 2)
        file.write(b"damage")
    cluster.up()
    assert upload(cluster)[0] == 503
    wait_until(lambda: "starting again" in cluster.service_log("pageserver-1"), "a restart")
    assert primary.value("select count(*) from big") == 1000


def test_soft_limit_on_open_files_is_raised(flint):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    flint.popen["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    services = [it for it in flint.up().processes() if it["role"] != "compute"]
    limits = {resource.prlimit(it["pid"], resource.RLIMIT_NOFILE) for it in services}
    assert limits == {(hard, hard)}


def test_idle_sessions_take_neither_the_stores_files_nor_each_others_places(cluster):
    primary = restart_primary(cluster, max_connections=300, **NO_CACHES)
    primary.sql("create table t as select 1")
    with cluster.restarted("pageserver-1") as command:
        command[:0] = ["prlimit", "--nofile=256"]
    cluster.up()
    with contextlib.ExitStack() as stack:
        sessions = []
        for _ in range(280):
            sessions.append(stack.enter_context(primary.connect(connect_timeout=20)))
            sessions[-1].execute("select pg_buffercache_evict_relation('t'); table t")
        sessions[0].execute("create table u as select generate_series(1, 100000)")
        assert cluster.http("safekeeper-1", "POST", "/v1/offload")[0] == 204
        evict(primary)
        assert value(sessions[1], "select count(*) from u") == 100000
        assert cluster.start("replica").value("select count(*) from u") == 100000


def test_ingest_goes_on_after_its_store_has_failed(flint):
    cluster = flint.configure(upload_seconds=3600).up()
    cluster.allow_log("Too many open files", "cannot take a connection", OUTAGE)
    primary, pid = restart_primary(cluster), cluster.process("pageserver")["pid"]
    primary.sql("create table big (filler bytea)")
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)

    # A full generation is followed by a new one, which needs files.
    with primary.connect() as session:
        session.execute(LOAD)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, limits[1]))
        for _ in range(6):
            session.execute(LOAD)
        wait_until(lambda: "cannot ingest" in cluster.service_log("pageserver-1"), "a failure")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)

    primary.await_readiness()
    assert cluster.start("replica").value("select count(*) from big") == 35000
    assert cluster.process("pageserver")["pid"] == pid


def test_store_is_compressed_in_one_way_wherever_it_was_built(cluster):
    options = max(cluster.dir.glob("pageserver-1/store/OPTIONS-*")).read_text()
    assert "compression=kLZ4Compression" in options
