"""The slower cases of a tenant's limits on a host."""

import contextlib
import ctypes
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from faults.disks import on_small_disk, refusal
from fixtures.hostile import USERS, installation, upload
from fixtures.limits import (
    cgroup_of,
    hoard_memory,
    killed_for,
    rows,
    run_program,
    set_limits,
    status,
)
from fixtures.paths import give_to_postgres_user
from fixtures.postgres import value
from fixtures.transfer import start_tenant
from fixtures.wait import wait_until

both_ways = pytest.mark.parametrize("flags", [{}, {"cgroup": "none"}], ids=["cgroup", "measured"])


def megabytes(folder):
    sizes = [it.stat().st_blocks for it in folder.rglob("*") if it.is_file()]
    return sum(sizes) * 512 >> 20


@both_ways
def test_limit_below_what_runs_leaves_a_way_back(flint, flags):
    cluster = flint.configure(**flags).up()
    primary = cluster.primary.start(shared_buffers="1GB")
    primary.sql(f"create unlogged table t as {rows(300)}")
    primary.sql("create extension pg_prewarm", "select pg_prewarm('t')")
    with killed_for(primary, "memory limit of 256 MB"):
        cluster.run("tenant", "set", "default", "--memory=256MB")
    assert primary.value("show shared_buffers") == "64MB"
    assert "1024MB does not fit in the tenant's memory limit" in primary.log()
    primary.sql("alter system set work_mem = '8MB'", "alter system set shared_buffers = '80MB'")
    assert primary.restart().value("show shared_buffers") == "80MB"
    set_limits(cluster)
    primary.sql("select length(string_agg(repeat('x', 1 << 20), '')) from generate_series(1, 300)")


def test_computes_of_a_tenant_share_its_limits_across_a_restart_of_the_agent(flint):
    cluster = flint.configure(cgroup="none").up()
    cluster.allow_log("disk limit")
    primary, fork = cluster.primary, cluster.fork("fork")
    with cluster.restarted("agent-1"):
        del cluster.popen["env"]["FLINT_CGROUP"]
    pids = [primary.pid, fork.pid]
    wait_until(lambda: all("flint-" in str(cgroup_of(it, "memory")) for it in pids), "cgroups")
    assert len({cgroup_of(it, "memory").parent for it in pids}) == 1

    set_limits(cluster, memory=400, disk=100)
    fork.sql(f"create unlogged table t as {rows(70)}")
    told = primary.dir / "flint_limits"
    wait_until(lambda: int(told.read_text().split()[4]) >= 70, "the primary to hear of it")
    set_limits(cluster, memory=400, disk=100)
    with pytest.raises(psycopg.errors.DiskFull, match="disk limit of 100 MB"):
        primary.sql(f"create unlogged table t as {rows(70)}")
    with killed_for(primary, "reached its memory limit of 400 MB"):
        hoard_memory(primary, 12)


def test_cpu_limit_holds_and_processes_are_bounded(flint):
    cluster = flint.configure(tenant_processes=40).up()
    cluster.allow_log("statement timeout", "program .* failed")
    primary = cluster.primary
    set_limits(cluster, cpu=0.2)
    wait_until(lambda: status(primary)["usage"], "the first measurement")
    began, before = time.monotonic(), status(primary)["usage"]["cpu_seconds"]
    with pytest.raises(psycopg.errors.QueryCanceled):
        primary.sql("set statement_timeout = '8s'", "do $$ begin loop end loop; end $$")
    used = status(primary)["usage"]["cpu_seconds"] - before
    assert 0 < used < 0.2 * (time.monotonic() - began + 3)

    with primary.connect() as session, pytest.raises(psycopg.Error, match="program"):
        run_program(session, "for i in $(seq 60); do sleep 3 & done; wait")


def test_cache_and_wal_give_way_so_that_ordinary_writes_go_on(cluster):
    cluster.allow_log("disk limit")
    primary = cluster.primary.start(shared_buffers="16MB")
    primary.sql("create table t (t text)", *[f"insert into t {rows(20)}"] * 12)
    pid, folder = primary.pid, primary.dir
    assert megabytes(folder / "pg_wal") > 200 and megabytes(folder / "flint") > 200

    def fits():
        wait_until(lambda: megabytes(folder) <= 200, "it to fit", despite=(FileNotFoundError,))

    set_limits(cluster, disk=200)
    fits()
    with primary.connect() as session:
        for _ in range(25):
            session.execute(f"insert into t {rows(10)}")
        session.execute(f"create temp table big as {rows(130)}")
        fits()
        session.execute("drop table big")

        with pytest.raises(psycopg.errors.DiskFull, match="disk limit of 200 MB"):
            session.execute(f"insert into t values (''); insert into t {rows(600)}")
        wait_until(lambda: not refusal(session), "the held pages to go")
        fits()
    assert primary.pid == pid
    assert cluster.start("replica").value("select count(*) from t") == 490 * 512


def test_wal_that_a_setting_keeps_stops_writes_until_it_is_reset(cluster):
    cluster.allow_log("disk limit")
    primary = cluster.primary
    set_limits(cluster, disk=64)
    with primary.connect() as session:
        primary.sql("alter system set wal_keep_size = '1GB'", "select pg_reload_conf()")

        def is_refused():
            with contextlib.suppress(psycopg.errors.DiskFull):
                session.execute("select pg_logical_emit_message(true, '', repeat('x', 4 << 20))")
            return "disk limit" in refusal(session)

        wait_until(is_refused, "a refusal")
        primary.sql("alter system reset wal_keep_size", "select pg_reload_conf()")
        wait_until(lambda: not refusal(session), "writes to resume")
        wait_until(lambda: megabytes(primary.dir) <= 64, "WAL to go", despite=(FileNotFoundError,))


@both_ways
def test_program_cannot_hide_its_files_or_flood_the_log(flint, flags):
    cluster = flint.configure(**flags).up()
    primary = cluster.primary
    set_limits(cluster, disk=64)
    log = cluster.dir / "agent-1/logs/default/primary.log"
    with primary.connect() as session:
        run_program(session, "yes | head -c 50M >&2")
        wait_until(lambda: megabytes(log.parent) <= 4, "the log to be cut")
    script = "exec 3>file; rm file; head -c 600M /dev/zero >&3; sleep 60"
    with killed_for(primary, "deleted but open files"), primary.connect() as session:
        run_program(session, script)


# Each command, with the cause for which its compute is killed.
HOARDERS = {
    "./hoard mapped": "has mapped a deleted file",
    "./hoard 'in a socket'": "has left an open file in a socket",
    "chmod a-r hoard; ./hoard open": "the agent may not see|deleted but open files",
    "./hoard shuffled": "deleted but open files",
    # This one can also be caught between two of its signals.
    "./hoard restless": "does not stop|deleted but open files",
}
PR_CAPBSET_DROP, CAP_SYS_PTRACE = 24, 19


@pytest.mark.parametrize("user", USERS)
@pytest.mark.parametrize("command", HOARDERS)
def test_program_cannot_hide_a_deleted_file(work_dir, user, command):
    flint = installation(work_dir, user)
    # Root lacks this capability in a container.
    prctl = ctypes.CDLL(None).prctl
    flint.popen["preexec_fn"] = lambda: prctl(PR_CAPBSET_DROP, CAP_SYS_PTRACE)
    (flint.dir / "agent-1").mkdir(parents=True)
    if user == "ordinary":
        give_to_postgres_user(flint.dir)
    with contextlib.closing(flint), on_small_disk(flint, "agent-1", 1500) as disk:
        os.chown(disk, flint.dir.stat().st_uid, -1)
        primary, bystander = flint.up().primary, flint.start("replica")
        set_limits(flint, disk=64)
        flint.allow_log("disk limit", "could not receive data")
        with bystander.connect() as other:
            with killed_for(primary, HOARDERS[command]), primary.connect() as session:
                upload(session, Path(__file__).with_name("hoard.c"), work_dir)
                run_program(session, command)
            assert value(other, "select 1") == 1
        assert shutil.disk_usage(disk).used < 200 << 20


def test_next_agent_resumes_a_paused_compute_and_tolerates_what_it_has(cluster):
    cluster.allow_log("disk limit")
    primary = cluster.primary
    primary.sql(f"create unlogged table t as {rows(300)}")
    wait_until(lambda: status(primary)["usage"]["disk_bytes"] > 300 << 20, "a measurement")
    set_limits(cluster, disk=64)
    pid = primary.pid
    with cluster.restarted("agent-1"):
        os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: (status(primary).get("usage") or {}).get("disk_bytes"), "another")
    assert primary.value("select count(*) from t") == 300 * 512
    primary.sql("drop table t")


def test_agent_that_is_not_root_enforces_memory_and_cpu_limits(work_dir):
    with contextlib.closing(installation(work_dir, "ordinary")) as flint:
        primary = flint.up().primary
        set_limits(flint, memory=192, cpu=0.5)
        wait_until(lambda: len(os.sched_getaffinity(primary.pid)) == 1, "one core")
        with killed_for(primary, "memory limit of 192 MB"):
            hoard_memory(primary, 12, 20)


def test_tenant_without_a_limit_cannot_take_the_disk_from_the_others(flint):
    flint.allow_log("is full", "its share")
    with on_small_disk(flint, "agent-1", 1500) as disk, ThreadPoolExecutor() as threads:
        cluster = flint.up()
        cluster.run("tenant", "create", "hog")
        hog = start_tenant(cluster, "hog")
        with cluster.primary.connect() as neighbour:
            with hog.connect() as session:
                session.execute("alter system set flint.disk_reserve = 0")
                session.execute("select pg_reload_conf()")
                session.execute("create temp table big (t text)")
                with pytest.raises(psycopg.errors.DiskFull, match="its share of this host's disk"):
                    session.execute(f"insert into big {rows(2000)}")
                wait_until(lambda: 'tenant "hog" holds' in flint.service_log("agent-1"), "its name")

                # The neighbour writes more WAL than there is room for, and sorts on disk.
                neighbour.execute("create table t (t text)")
                for _ in range(40):
                    neighbour.execute(f"insert into t {rows(10)}")
                assert value(neighbour, f"select count(*) from ({rows(50)} order by a + b) x") > 0
                assert value(session, "select count(*) from big") == 0

            def fill():
                with killed_for(hog, "share of the host's disk", "hog"), hog.connect() as session:
                    run_program(session, "while head -c 8M /dev/zero; do sleep 0.05; done >file")

            filling = threads.submit(fill)
            while not filling.done():
                assert shutil.disk_usage(disk).free > 256 << 20 and not refusal(neighbour)
                time.sleep(0.02)
            filling.result()
