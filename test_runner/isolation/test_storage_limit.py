"""A tenant's usage figures, and its limit of stored bytes."""

from functools import partial

import psycopg
import pytest

from fixtures.computes import with_offloading
from fixtures.transfer import start_tenant
from fixtures.wait import wait_until

MB = 1 << 20
COUNTERS = "wal_written_bytes", "compute_seconds", "cpu_seconds"
# A little over two megabytes that do not compress.
INSERT = """insert into {} select (select string_agg(md5(random()::text || k || g), '')
            from generate_series(1, 50) g) from generate_series(1, 1400) k"""


def usage(cluster):
    return cluster.json("tenant", "usage", "default")


def refusal(primary):
    """The error that a small write gets, or "" if it succeeds."""
    try:
        primary.sql("insert into small values (1)")
    except psycopg.errors.DiskFull as error:
        return str(error)
    return ""


def test_usage_is_counted_and_the_storage_limit_holds(cluster):
    cluster.allow_log("storage limit")
    primary = cluster.primary
    primary.sql("create table small (k int)", "create table big (filler text)")
    check_usage(cluster, primary)

    cluster.run("tenant", "create", "other")
    other = start_tenant(cluster, "other")
    limit = usage(cluster)["stored_bytes"] // MB + 64
    cluster.run("tenant", "set", "default", f"--storage={limit}MB")
    with pytest.raises(psycopg.errors.DiskFull):
        for _ in range(limit):
            primary.sql(INSERT.format("big"))
            # This waits for a measurement, so the load goes little past the limit on any machine.
            cluster.api("GET", "/usage")
    # Pages count for less once they are compressed, which could lift the refusal by itself.
    uploading = partial(cluster.http, "pageserver-1", "POST", "/v1/upload")
    assert with_offloading(cluster, uploading) == (204, None)
    limit = min(limit, usage(cluster)["stored_bytes"] // MB)
    cluster.run("tenant", "set", "default", f"--storage={limit}MB")
    wait_until(lambda: f"storage limit of {limit}MB" in refusal(primary), "the limit", 20)
    assert "Writes are refused" in cluster.run("tenant", "usage", "default").stdout
    assert cluster.metric("controller", "flint_tenant_at_storage_limit", tenant="default") == 1
    other.sql("create table t as select 1")

    # A controller that restarts while it can measure nothing still refuses.
    with cluster.frozen("pageserver"):
        with cluster.restarted("controller"):
            pass
        found = wait_until(lambda: cluster.api("GET", "/usage"), "the API", despite=(OSError,))
        assert found["refusal"] and found["counted_bytes"] >= limit * MB
    assert refusal(primary)

    cluster.run("tenant", "set", "default", "--storage=none")
    wait_until(lambda: not refusal(primary), "writes without a limit", 20)
    cluster.run("tenant", "set", "default", f"--storage={limit}MB")
    wait_until(lambda: refusal(primary), "the limit to hold again", 20)

    history = cluster.api("GET", "/branches/main")["history_start"]
    primary.sql("drop table big")
    wait_until(lambda: not refusal(primary), "writes after the drop", 20)
    with cluster.restarted("controller"):
        pass
    found = wait_until(lambda: cluster.api("GET", "/usage"), "the API", despite=(OSError,))
    assert found["counted_bytes"] < limit * MB <= found["stored_bytes"] and not refusal(primary)
    assert cluster.api("GET", "/branches/main")["history_start"] == history
    # No restart of the controller has repeated an event.
    events = [it["message"] for it in cluster.json("events") if it["kind"] == "limit"]
    assert [f"storage limit of {limit}MB" in it for it in events[-4:]] == [True, False] * 2


def check_usage(cluster, primary):
    child = cluster.fork("child")
    child.sql(INSERT.format("big"))

    def of(found, name):
        return next(it for it in found["branches"] if it["name"] == name)

    def has_every_figure():
        found = usage(cluster)
        has_grown = of(found, "child")["logical_bytes"] > of(found, "main")["logical_bytes"] + MB
        return has_grown and all(of(found, "child").values()) and found

    with child.connect():
        before = wait_until(has_every_figure, "the child's figures")
    assert 2 * MB <= of(before, "child")["wal_written_bytes"] < 8 * MB
    assert before["stored_bytes"] == sum(it["stored_bytes"] for it in before["branches"])
    labels = {"tenant": "default", "branch_name": "child"}
    assert cluster.metric("controller", "flint_branch_wal_written_bytes_total", **labels) >= 2 * MB

    child.delete()
    cluster.run("branch", "delete", "child")
    primary.restart()
    cluster.kill("controller")
    after = usage(cluster.up())
    assert [it["name"] for it in after["branches"]] == ["main"]
    for counter in COUNTERS:
        assert of(after, "main")[counter] >= of(before, "main")[counter]
        assert after[counter] - of(after, "main")[counter] >= of(before, "child")[counter] - 1e-6
