"""A primary that stays unable to serve is replaced, with a replica or without."""

import contextlib

import pytest

from fixtures.processes import freeze, is_alive
from fixtures.wait import wait_until

EXPECTED = "has stayed away", "fenced", "SIGQUIT", "immediate shutdown", "terminated by signal 9"


def test_stuck_primary_with_no_other_host_is_restarted(flint):
    cluster = flint.configure(failover_seconds=1).up()
    cluster.allow_log(*EXPECTED)
    primary, postmaster = cluster.primary, cluster.primary.pid
    primary.sql("create table t as select 1")
    # Its other processes go on, so the safekeepers still hear from it.
    freeze(postmaster)
    primary.await_readiness("a login hangs")
    wait_until(lambda: not is_alive(postmaster), "it to be stopped")
    primary.await_readiness()
    assert primary.value("table t") == 1


def test_primary_that_its_agent_cannot_start_gives_way_to_a_replica(flint):
    cluster = flint.configure(failover_seconds=1).up("--agents", 2)
    cluster.allow_log(*EXPECTED)
    primary, replica = cluster.primary, cluster.start("replica")
    primary.sql("create table t as select 1")
    with primary.killed():
        wait_until(lambda: not replica.value("select pg_is_in_recovery()"), "the promotion", 40)
    replica.sql("insert into t values (2)")


@pytest.mark.parametrize("loss", ["killed", "frozen"])
def test_primary_without_a_replica_starts_on_another_host(flint, loss):
    cluster = flint.configure(failover_seconds=1).up("--agents", 2)
    cluster.allow_log(*EXPECTED)
    cluster.primary.sql("create table t as select 1 as k")
    postmaster = cluster.primary.pid
    with contextlib.ExitStack() as stack:
        if loss == "killed":
            cluster.kill("agent", "agent-1")
            cluster.kill("compute", "primary")
        else:
            stack.enter_context(cluster.frozen("compute", "primary"))
            stack.enter_context(cluster.frozen("agent", "agent-1"))
        wait_until(
            lambda: "started again on agent-2" in cluster.service_log("controller"), "it", 30
        )
        cluster.primary.sql("insert into t values (2)")
    cluster.up()
    wait_until(lambda: not is_alive(postmaster), "the old primary to stop")
    assert cluster.primary.sql("table t") == [(1,), (2,)]
