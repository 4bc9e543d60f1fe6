"""Upgrades that fail, that are interrupted, or that go to another folder."""

from fixtures.flint import Endpoint
from fixtures.processes import frozen
from fixtures.upgrades import (
    copy_install,
    install_later_build,
    outdated,
    pg_dir,
    pooled_clients,
    runs_later_build,
)
from fixtures.wait import wait_until


def test_the_rest_wait_for_a_replica_that_is_down_and_other_tenants_do_not(upgradable):
    cluster = upgradable.up()
    first, _ = cluster.start("first"), cluster.start("second")
    cluster.run("tenant", "create", "other")
    url = cluster.run("--tenant=other", "endpoint", "start", "lone", "--primary").stdout.strip()
    install_later_build(pg_dir(cluster))
    with first.killed():
        errors = cluster.error("upgrade", "--all")
        assert 'waits until endpoint "first" serves' in errors
        assert errors.endswith("are not upgraded: default/main\n")
        assert outdated(cluster) == {"default/primary", "default/second"}
        assert runs_later_build(Endpoint(cluster, "lone", url))
    first.await_readiness()
    with pooled_clients(cluster):
        [outcome] = cluster.json("upgrade", "--all")
    assert len(outcome["steps"]) == 2 and outdated(cluster) == set()


def test_a_delayed_replica_never_takes_over(upgradable):
    cluster = upgradable.up("--agents=2")
    cluster.start("delayed", recovery_min_apply_delay="1ms")
    install_later_build(pg_dir(cluster))
    with pooled_clients(cluster):
        assert "no replica was fit" in cluster.run("upgrade").stderr
    assert cluster.primary.describe()["role"] == "primary" and outdated(cluster) == set()


def test_a_host_that_does_not_answer_fails_the_upgrade(upgradable):
    cluster = upgradable.configure(failover_seconds=0).up()
    install_later_build(pg_dir(cluster))
    with cluster.frozen("agent"):
        assert "agent-1 does not answer" in cluster.error("upgrade")
    assert outdated(cluster) == {"default/primary"}


def test_a_controller_that_dies_in_a_switchover_leaves_a_primary(upgradable):
    cluster = upgradable.up()
    primary = cluster.primary
    cluster.start("replica")
    primary.sql("create table t as select 7 n")
    install_later_build(pg_dir(cluster))
    record = cluster.dir / "agent-1/runs/default.primary.json"
    with frozen(primary.pid_of("checkpointer")):
        command = cluster.background("upgrade")
        wait_until(lambda: not record.exists(), "the agent to begin the stop")
        command.kill()
        command.wait()
        cluster.kill("controller")
    cluster.up()
    assert cluster.json("upgrade") == []
    assert cluster.routed("--write").value("update t set n = 8 returning *") == 8
    assert all(runs_later_build(cluster.endpoint(it)) for it in ("primary", "replica"))


def test_an_agent_with_another_install_upgrades_to_that(upgradable, work_dir):
    cluster, later = upgradable.up(), work_dir / "later"
    cluster.start("replica")
    copy_install(pg_dir(cluster), later)
    install_later_build(later)

    def restart_agent(folder):
        with cluster.restarted("agent-1") as command:
            command[command.index("--pg-dir") + 1] = str(folder)
        wait_until(lambda: set(cluster.states().values()) == {"running"}, "the agent")

    restart_agent(pg_dir(cluster))
    assert outdated(cluster) == set()
    restart_agent(later)
    assert outdated(cluster) == {"default/primary", "default/replica"}
    with pooled_clients(cluster):
        cluster.run("upgrade")
    assert all(runs_later_build(cluster.endpoint(it)) for it in ("primary", "replica"))
