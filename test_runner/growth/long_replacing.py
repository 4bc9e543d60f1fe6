"""Replacing every part of a running Flint, and bringing it back afterwards."""

import shutil

import pytest

from fixtures.computes import NO_CACHES, run
from fixtures.paths import PATCHED_PG
from fixtures.rotation import pgbench_throughout, rotate_every_secret, verified
from fixtures.wait import wait_until

SUMS = "select sum(abalance) = (select sum(delta) from pgbench_history) from pgbench_accounts"


def names(cluster, role):
    nodes = cluster.json("node", "list")
    return [it["name"] for it in nodes if it["role"] == role and not it["drain"]]


def replace(cluster, role):
    old = names(cluster, role)
    for name in old:
        cluster.up(f"--{role}s", len(old) + 1)
        cluster.run("node", "drain", name)
        if role == "controller":
            wait_until(lambda it=name: not cluster.processes(role, it), "the controller to exit")
        else:
            cluster.kill(role, name)
        cluster.wipe(name)
    new = names(cluster, role)
    assert len(new) == len(old) and not set(new) & set(old)


@pytest.mark.timeout(900)
def test_every_service_and_secret_is_replaced_under_pgbench(flint):
    counts = "--safekeepers=3", "--pageservers=2", "--controllers=2", "--agents=2", "--routers=2"
    cluster = flint.up("--tls", *counts)
    primary = cluster.start("primary", **NO_CACHES)
    replica = cluster.start("replica")
    run("pgbench", "-iq", "-s2", primary.url)
    replica.catch_up(primary)
    writers = primary, cluster.routed("--write"), cluster.routed("--write", "--pooled")
    readers = replica, cluster.routed("--read", "--fresh"), cluster.routed("--read", "--pooled")
    loads = [
        (script, *connecting, verified(cluster, server))
        for script, servers in [("-btpcb-like", writers), ("-S", readers)]
        for server in servers
        for connecting in [("-R30",), ("-R2", "-C")]
    ]
    computes, routers = cluster.processes("compute"), cluster.processes("router")
    with pgbench_throughout(*loads):
        for role in "pageserver", "safekeeper", "controller":
            replace(cluster, role)
        rotate_every_secret(cluster)
        replica.catch_up(primary)
    assert (cluster.processes("compute"), cluster.processes("router")) == (computes, routers)
    assert replica.value(SUMS)

    # The routers have found controllers that did not exist when they started.
    cluster.run("branch", "create", "late")
    cluster.run("branch", "set", "late", "--suspend-after=1h")
    assert cluster.routed("--write", branch="late").value(SUMS)


def test_a_flint_that_has_changed_comes_back_from_its_object_store(flint, work_dir):
    cluster = flint.up(f"--object-store={work_dir}/objects")
    cluster.primary.sql("create table t as select 7 as n")
    replace(cluster, "pageserver")
    replace(cluster, "safekeeper")
    cluster.up("--pageservers=2", "--agents=2").start("replica")
    cluster.run("node", "drain", "agent-1")
    cluster.primary.sql("insert into t values (8)")
    cluster.down()
    cluster.check_logs()
    shutil.rmtree(cluster.dir)

    cluster.up(f"--object-store={work_dir}/objects")
    for role, count in ("pageserver", 2), ("safekeeper", 1), ("agent", 1):
        assert names(cluster, role) == [f"{role}-{it + 1}" for it in range(count)]
    assert cluster.endpoint("replica").sql("table t") == [(7,), (8,)]
    cluster.primary.sql("insert into t values (9)")


def test_a_drain_through_the_api_keeps_up_from_starting_the_node(flint):
    cluster = flint.up("--safekeepers=3", "--pageservers=2")
    for name in "safekeeper-1", "pageserver-1":
        assert cluster.http("controller", "POST", f"/v1/nodes/{name}/drain")[0] == 204
    cluster.down()
    cluster.up().down()
    started = {it["name"] for it in cluster.up().processes()}
    assert not started & {"safekeeper-1", "pageserver-1"}
    cluster.primary.sql("create table t ()")


def test_an_endpoint_that_cannot_move_holds_up_no_other(flint, work_dir):
    library = work_dir / "shared/library.so"
    library.parent.mkdir()
    shutil.copy(PATCHED_PG / "lib/auto_explain.so", library)
    cluster = flint.configure(sandbox_share=library.parent).up()
    cluster.allow_log("library.so")
    cluster.run("tenant", "create", "ahead")
    start = "endpoint", "start", "db", "--primary", f"-cshared_preload_libraries={library}"
    cluster.run("--tenant=ahead", *start)
    cluster.up("--agents=2")
    library.unlink()
    assert "cannot move ahead/db" in cluster.error("node", "drain", "agent-1")
    assert cluster.primary.describe()["agent"] == "agent-2"
