"""Secrets and certificates change while everything runs. `growth/long_rotation.py` has more."""

from fixtures.computes import NO_CACHES
from fixtures.postgres import value
from fixtures.rotation import pgbench_throughout, rotate_every_secret, verified


def test_every_secret_is_replaced_under_new_connections(flint, work_dir):
    cluster = flint.up("--tls")
    primary, replica = cluster.primary, cluster.start("replica", **NO_CACHES)
    primary.sql("create table t as select generate_series(1, 100000) k")
    cluster.run("branch", "create", "dormant")
    cluster.start("reader", "--branch=dormant", "--at=now")
    script = work_dir / "script"
    script.write_text("select 1")
    servers = primary, cluster.routed("--write"), cluster.routed("--read", "--pooled")
    processes = cluster.processes()

    with replica.connect() as old_session:
        loads = [("-C", "-R10", "-f", script, verified(cluster, it)) for it in servers]
        with pgbench_throughout(*loads):
            rotate_every_secret(cluster)
        assert cluster.processes() == processes

        # Processes from before the rotation have to connect to each other again.
        cluster.kill(("safekeeper", "pageserver"))
        cluster.up()
        primary.sql("insert into t values (0)")
        replica.catch_up(primary)
        assert value(old_session, "select count(*) from t") == 100001
