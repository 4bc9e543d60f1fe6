"""A tenant's computes keep to its limits on a host, and its neighbours notice nothing."""

import os
from pathlib import Path

import psycopg
import pytest

from faults.disks import refusal
from fixtures.limits import cgroup_of, hoard_memory, killed_for, rows, set_limits, status
from fixtures.postgres import value
from fixtures.transfer import start_tenant
from fixtures.wait import wait_until


def test_memory_limit_ends_only_its_own_tenants_sessions(cluster):
    cluster.allow_log("out of memory", "could not start with that change")
    cluster.run("tenant", "create", "other")
    primary, other = cluster.primary, start_tenant(cluster, "other")
    pid = status(primary)["pid"]
    with other.connect() as neighbour:
        with primary.connect() as bystander, primary.connect() as session:
            with pytest.raises(psycopg.Error, match=r"three quarters of the host's \d+ MB"):
                session.execute("alter system set shared_buffers = '4TB'")
            assert "the host's" in cluster.error(
                "branch", "set", "main", "-c", "shared_buffers=4TB"
            )

            set_limits(cluster, memory=512, cpu=1.5)
            named = "memory limit of 512 MB"
            with pytest.raises(psycopg.Error, match=named):
                session.execute("alter system set shared_buffers = '6GB'")
            assert named in cluster.error("branch", "set", "main", "-c", "max_connections=50000")
            assert named in cluster.error("endpoint", "start", "big", "-c", "shared_buffers=6GB")

            session.execute("set work_mem = '4GB'")
            with pytest.raises(psycopg.errors.OutOfMemory, match="memory limit is 512 MB"):
                session.execute(f"{rows(2048)} order by a + b")
            assert value(session, "select 1") == value(bystander, "select 1") == 1
            wait_until(lambda: status(primary)["usage"]["connections"] == 2, "two sessions")

        group = cgroup_of(pid, "cpu")
        assert (group.parent / "cpu.cfs_quota_us").read_text() == "150000\n"
        assert (cgroup_of(pid, "pids").parent / "pids.max").read_text() == "8192\n"
        assert Path(f"/proc/{pid}/oom_score_adj").read_text() == "1000\n"
        usage = status(primary)["usage"]
        assert min(usage["cpu_seconds"], usage["disk_bytes"], usage["memory_bytes"] >> 20) > 0

        with killed_for(primary, f"reached its {named}"):
            hoard_memory(primary, 20)
        assert value(neighbour, "select 1") == 1
    primary.stop()
    wait_until(lambda: not group.parent.exists(), "the tenant's cgroup to go")


def test_agent_without_cgroups_measures_and_kills(flint):
    cluster = flint.configure(cgroup="none").up()
    primary = cluster.primary
    assert cluster.service_log("agent-1").count("by measuring and killing") == 1
    set_limits(cluster, memory=192, cpu=0.5)
    wait_until(lambda: len(os.sched_getaffinity(primary.pid)) == 1, "one core")
    with killed_for(primary, "memory limit of 192 MB"):
        hoard_memory(primary, 12, 20)
    assert len(os.sched_getaffinity(primary.pid)) == 1
    assert primary.value("show shared_buffers") == "48MB"


def test_disk_limit_refuses_growth_and_kills_what_goes_on(cluster):
    named = "disk limit of 64 MB"
    cluster.allow_log(named)
    primary = cluster.primary
    set_limits(cluster, disk=64)
    with primary.connect() as session:
        session.execute("create unlogged table u (t text); create temp table t (t text)")
        for statement in f"insert into u {rows(200)}", f"{rows(200)} order by a + b":
            with pytest.raises(psycopg.errors.DiskFull, match=named):
                session.execute(statement)
            assert not refusal(session)
            session.execute("truncate u")
        session.execute(f"insert into t {rows(40)}")
        with pytest.raises(psycopg.errors.DiskFull, match=named):
            session.execute(f"insert into t {rows(40)}")
        session.execute("drop table t")

        # No hook sees this file grow. Only the primary's own branch is said to be at fault.
        session.execute(f"copy ({rows(120)}) to '{primary.dir}/file'")
        wait_until(lambda: named in refusal(session), "writes to stop")
        assert wait_until(lambda: status(primary)["outage"], "an outage")["scope"] == "branch"
        session.execute(f"copy (select 1) to '{primary.dir}/file'")
        assert not refusal(session)

    with killed_for(primary, f"{named}: it held .* other files"):
        primary.sql(f"copy ({rows(250)}) to '{primary.dir}/file'")
