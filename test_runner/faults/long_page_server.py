"""A page server that runs out of space or of open files."""

import contextlib
import resource
import shutil

import psycopg
import pytest

from faults.disks import on_small_disk, refusal
from fixtures.computes import NO_CACHES, evict, main_branch, restart_primary
from fixtures.history import up_with_quick_uploads
from fixtures.hosts import filled
from fixtures.postgres import value
from fixtures.transfer import start_tenant
from fixtures.wait import parse_lsn, wait_until

# 10 MB that do not compress
LOAD = """insert into big select string_agg(sha512(random()::text::bytea), '')
          from generate_series(1, 5000) k, generate_series(1, 28) part group by k"""


@pytest.mark.parametrize("way_out", ["drop table", "tenant delete"])
def test_space_that_a_tenant_has_filled_comes_back(flint, way_out):
    flint.allow_log("is full")
    with on_small_disk(flint, "pageserver-1", 800) as disk:
        cluster = up_with_quick_uploads(flint)
        cluster.primary.sql("create table t as select generate_series(1, 100000)")
        cluster.run("tenant", "create", "hog")
        hog, pid = start_tenant(cluster, "hog"), cluster.process("pageserver")["pid"]
        with hog.connect() as session, cluster.primary.connect() as neighbour:
            session.execute("create table big (filler bytea)")

            def stays_full():
                with pytest.raises(psycopg.errors.DiskFull):
                    while True:
                        session.execute(LOAD)
                cluster.http("pageserver-1", "POST", "/v1/upload")
                return refusal(session)

            wait_until(stays_full, "the disk to fill")
            assert not refusal(neighbour)
            if way_out == "drop table":
                session.execute("drop table big")
                cluster.run("tenant", "set", "hog", "--history", "0s")
            else:
                cluster.run("tenant", "delete", "hog")
            wait_until(lambda: shutil.disk_usage(disk).used < 100 << 20, "the space", 120)
            wait_until(lambda: not refusal(neighbour), "writes to resume")
        assert cluster.process("pageserver")["pid"] == pid
        assert cluster.start("replica").value("select count(*) from t") == 100000


def test_tenant_delete_frees_space_after_a_compaction_has_run_out_of_it(flint):
    flint.allow_log("is full", "No space left|failed to free the space|has failed, and does not")
    with on_small_disk(flint, "pageserver-1", 1200) as disk:
        cluster = up_with_quick_uploads(flint)
        cluster.run("tenant", "create", "hog")
        hog = start_tenant(cluster, "hog")
        create = "create table big (filler bytea)"
        hog.sql(create, *[LOAD] * 10, "drop table big", create, *[LOAD] * 15)
        main_branch(cluster, "hog").wait_for(parse_lsn(hog.flush_wal()))
        assert cluster.http("pageserver-1", "POST", "/v1/upload")[0] == 204
        with filled(disk, 30):
            cluster.run("tenant", "set", "hog", "--history", "0s")
            wait_until(lambda: "No space left" in (disk / "store/LOG").read_text(), "a failure")
            cluster.run("tenant", "delete", "hog")
            wait_until(lambda: shutil.disk_usage(disk).free > 200 << 20, "the space")
        cluster.primary.await_readiness()
        cluster.primary.sql("create table t as select 1")
        assert cluster.start("replica").value("table t") == 1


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


def test_store_that_has_failed_is_not_ready_and_is_opened_again(flint):
    cluster = flint.configure(upload_seconds=3600).up()
    cluster.allow_log("Too many open files", "cannot take a connection")
    primary, pid = restart_primary(cluster), cluster.process("pageserver")["pid"]
    primary.sql("create table big (filler bytea)")
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)

    # A full memtable is flushed without being asked for.
    with primary.connect() as session:
        session.execute(LOAD)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, limits[1]))
        for _ in range(6):
            session.execute(LOAD)
        wait_until(lambda: "cannot ingest" in cluster.service_log("pageserver-1"), "a failure")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)

    wait_until(lambda: "not ready: RocksDB failed" in cluster.run("status").stdout, "it", 10)
    primary.await_readiness()
    assert cluster.start("replica").value("select count(*) from big") == 35000
    assert cluster.process("pageserver")["pid"] == pid


def test_store_is_compressed_in_one_way_wherever_it_was_built(cluster):
    options = max(cluster.dir.glob("pageserver-1/store/OPTIONS-*")).read_text()
    assert "compression=kLZ4Compression" in options
