"""The cache on a compute's disk saves requests, and can fail without a wrong answer."""

import os
import subprocess

import psycopg
import pytest

from fixtures.computes import counter, evict_buffers, held_files, restart_primary
from fixtures.postgres import value
from fixtures.processes import as_owner_of
from fixtures.wait import wait_until

SIZE = "flint.local_cache_size"
ROWS = 100_000
SUM = "select sum(v) from t"
SETTINGS = {"autovacuum": "off", "shared_buffers": "1MB", "max_parallel_workers_per_gather": 0}
# Enough buffers for each session that its scans read several blocks at a time.
LONG_READS = SETTINGS | {"shared_buffers": "16MB"}


@pytest.fixture
def primary(cluster):
    """With a table of 24 MB."""
    primary = restart_primary(cluster, **SETTINGS)
    primary.sql(
        f"create table t as select k, 1 as v, repeat('x', 200) from generate_series(1, {ROWS}) k"
    )
    return primary


def cache_file(compute):
    return compute.dir / "flint/cache"


def fetched_by_a_scan(compute, expected=ROWS, query=SUM):
    before = counter(compute, "pages_fetched")
    assert compute.value(query) == expected
    return counter(compute, "pages_fetched") - before


def test_cached_pages_follow_changes(cluster, primary):
    replica = cluster.start("replica", **SETTINGS)
    assert fetched_by_a_scan(replica) > 2000
    primary.sql("set synchronous_commit = on", "update t set v = 2 where k % 1000 = 0")
    replica.catch_up(primary)
    for compute in primary, replica:
        assert fetched_by_a_scan(compute, ROWS + 100) < 30
        assert counter(compute, "local_cache_hits") > 2000


def test_large_table_is_cached_at_its_second_scan(cluster, primary):
    replica = cluster.start("replica", **LONG_READS, **{SIZE: "40MB"})
    assert fetched_by_a_scan(replica) > 2800
    assert fetched_by_a_scan(replica) > 2700
    assert fetched_by_a_scan(replica) < 30


def test_scans_of_more_than_the_cache_leave_its_pages_alone(cluster, primary):
    primary.sql("create table small as select * from t limit 5000")
    replica = cluster.start("replica", **LONG_READS, **{SIZE: "8MB"})
    small = "select sum(v) from small"
    replica.sql(small)
    for _ in range(3):
        assert replica.value(SUM) == ROWS
    evict_buffers(replica)
    assert fetched_by_a_scan(replica, 5000, small) < 30


def test_truncated_pages_do_not_come_back(cluster):
    primary = restart_primary(cluster, autovacuum="off")
    primary.sql("create table t as select 1 as v from generate_series(1, 30000)")
    replica = cluster.start("replica", hot_standby_feedback="off")
    for compute in primary, replica:
        compute.sql(SUM)
        evict_buffers(compute)

    # The emptied pages are never written, and COPY extends by more blocks than it fills.
    primary.sql("delete from t", "vacuum t")
    with primary.connect() as session, session.cursor().copy("copy t from stdin") as copy:
        copy.write("2\n" * 5000)
    assert primary.value("select pg_relation_size('t') / 8192") > 5000 / 226 + 5
    primary.sql("insert into t values (2)")
    replica.catch_up(primary)
    for compute in primary, replica:
        evict_buffers(compute)
        assert compute.sql("select v, count(*) from t group by v") == [(2, 5001)]


def test_database_that_takes_an_old_oid_has_none_of_its_pages(cluster, primary):
    replica = cluster.start("replica", **SETTINGS)
    for version in 1, 2:
        primary.sql(f"comment on schema public is '{version}'")
        create = "create database d oid 20000 template postgres strategy file_copy"
        primary.sql(create, dbname="template1")
        replica.catch_up(primary)
        for compute in primary, replica:
            comment = "select obj_description('public'::regnamespace, 'pg_namespace')"
            assert compute.value(comment, dbname="d") == str(version)
        primary.sql("drop database d")


def test_size_changes_while_running(cluster, primary):
    replica = cluster.start("replica", **SETTINGS)
    pid, file = replica.pid, cache_file(replica)
    replica.sql(SUM)

    for megabytes in 8, 0:
        replica.start(**{SIZE: megabytes})
        wait_until(lambda size=megabytes << 20: file.stat().st_size == size, "the cache to shrink")
        assert fetched_by_a_scan(replica) > 1000
        assert file.stat().st_size == megabytes << 20

    replica.start(**{SIZE: "100MB"})
    wait_until(lambda: fetched_by_a_scan(replica) < 30, "the cache to grow")

    for bad, complaint in ("lots", "invalid value"), ("-1", "range"), ("1TB", "needs a restart"):
        assert complaint in cluster.error("endpoint", "start", "replica", "-c", f"{SIZE}={bad}")
    assert replica.value(f"show {SIZE}") == "100MB"
    assert replica.pid == pid


def test_cache_leaves_room_for_wal(cluster, primary):
    disk = os.statvfs(primary.dir)
    primary.start(max_wal_size=f"{disk.f_blocks * disk.f_frsize >> 20}MB")
    wait_until(lambda: cache_file(primary).stat().st_size == 0, "the cache to make room")
    assert primary.value(SUM) == ROWS


@pytest.mark.parametrize("damage", ["cut short", "lost writes"])
def test_damaged_cache_is_not_believed(cluster, primary, damage):
    primary.sql(SUM)
    file = cache_file(primary)
    earlier = file.read_bytes()
    primary.sql("delete from t where k % 10 = 0")
    evict_buffers(primary)
    with file.open("r+b") as disk:
        disk.write(earlier) if damage == "lost writes" else disk.truncate(12345)

    assert primary.value(SUM) == ROWS - ROWS // 10
    assert counter(primary, "local_cache_failures") > 1000


def test_disk_that_takes_no_writes(cluster, primary):
    """One session cannot write past 16 MB in any file, which leaves it the WAL."""
    cluster.allow_log('could not write file "flint/held', "could not write block")
    primary.sql(SUM)
    wait_until(lambda: not held_files(primary), "the table's held pages to be released")
    with primary.connect() as session:
        pid = primary.host_pid(session.info.backend_pid)
        limit = ["prlimit", f"--fsize={16 << 20}", f"--pid={pid}"]
        subprocess.run(limit, check=True, **as_owner_of(pid))

        session.execute("update t set v = 2 where k % 10 = 0")
        assert value(session, SUM) == ROWS + ROWS // 10
        assert counter(primary, "local_cache_failures") > 100

        session.execute("begin")
        session.execute("insert into t values (0, 0)")
        with pytest.raises(psycopg.Error, match="flint/held.*File too large"):
            session.execute("update t set v = 5")
    assert primary.value(SUM) == ROWS + ROWS // 10
