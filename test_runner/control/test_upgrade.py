"""`flint upgrade`. growth/long_upgrade.py has its failures and interruptions."""

import json
from concurrent.futures import ThreadPoolExecutor

from fixtures.flint import Endpoint
from fixtures.upgrades import (
    install_later_build,
    outdated,
    pg_dir,
    pooled_clients,
    replace,
    runs_later_build,
)
from fixtures.wait import wait_until


def roles(cluster):
    return {it["name"]: it["role"] for it in cluster.api("GET", "/endpoints")["items"]}


def test_an_upgrade_only_pauses_pooled_clients(upgradable):
    cluster = upgradable.up("--agents=2")
    cluster.primary.sql("create table t as select generate_series(1, 10000)")
    cluster.start("delayed", recovery_min_apply_delay="1h")
    cluster.start("reader", "--at", cluster.primary.flush_wal())
    cluster.run("branch", "replicas", "main", 2)
    cluster.start("stopped").stop()
    cluster.fork("idle")
    cluster.run("branch", "set", "idle", "--suspend-after=1s")
    cluster.run("tenant", "create", "other")
    url = cluster.run("--tenant=other", "endpoint", "start", "lone", "--primary").stdout.strip()
    lone = Endpoint(cluster, "lone", url)
    lone.sql("create table t as select generate_series(1, 10000)")
    wait_until(lambda: cluster.states()["idle"] == "suspended", "the suspension")
    running = ["delayed", "main-replica-1", "reader", "primary"]
    states, before = cluster.states(), roles(cluster)
    assert outdated(cluster) == set() and not runs_later_build(cluster.primary)

    with pooled_clients(cluster):
        # Nothing is stopped for programs that do not run.
        computes = cluster.processes("compute")
        replace(pg_dir(cluster) / "lib/flint.so", b"half a file")
        errors = cluster.error("upgrade", "--all")
        assert errors.count("do not run") == 2 and "upgraded: default/main, other/main" in errors
        assert cluster.processes("compute") == computes

        install_later_build(pg_dir(cluster))
        assert outdated(cluster) == {"other/lone", *(f"default/{it}" for it in running)}
        assert cluster.run("status").stdout.count("running, outdated") == 5
        agent = cluster.primary.describe()["agent"]
        assert cluster.metric(agent, "flint_compute_outdated", endpoint="primary") == 1
        done = cluster.run("upgrade", "--json")

    [outcome] = json.loads(done.stdout)
    events = [it for it in cluster.json("events") if it["kind"] == "upgrade"]
    assert [it["endpoint"] for it in events] == [*running[:3], "main-replica-1"]
    assert [it["message"] for it in events] == outcome["steps"]
    assert all(step in done.stderr for step in outcome["steps"])
    assert roles(cluster) == before | {"primary": "replica", "main-replica-1": "primary"}
    assert cluster.states() == states and outdated(cluster) == {"other/lone"}
    assert all(runs_later_build(cluster.endpoint(name)) for name in running)
    assert cluster.metric(agent, "flint_compute_outdated", endpoint="primary") == 0

    assert "no replica was fit" in cluster.run("upgrade", "--all").stderr
    assert runs_later_build(lone)
    [view] = cluster.json("--tenant=other", "endpoint", "list")
    assert view["counters"]["pages_warmed"] > 40

    computes = cluster.processes("compute")
    assert cluster.json("upgrade", "--all") == []
    assert cluster.api("POST", "/branches/main/upgrade") == {"steps": []}
    assert cluster.processes("compute") == computes


def test_an_upgrade_keeps_unlogged_rows(upgradable):
    cluster = upgradable.up()
    primary = cluster.primary
    cluster.start("replica")

    def upgrade():
        install_later_build(pg_dir(cluster))
        steps = cluster.api("POST", "/branches/main/upgrade")["steps"]
        assert len(steps) == 2 and "would have emptied its unlogged tables" in steps[1]

    # The rows come after the agent has looked for some. A drain makes that moment last.
    stop = "/v1/computes/default/primary?unless_unlogged=true&drain_millis=60000"
    with ThreadPoolExecutor() as pool, primary.begin("select") as session:
        answer = pool.submit(cluster.http, "agent-1", "DELETE", stop)
        wait_until(lambda: cluster.states()["primary"] == "draining", "the stop to begin")
        session.execute("create unlogged table u as select 7")
        session.execute("commit")
    assert answer.result()[1]["code"] == "has_unlogged"
    primary.await_readiness()

    # This primary has not fetched them yet, and the next one has.
    with pooled_clients(cluster):
        upgrade()
        assert primary.value("table u") == 7
        upgrade()
    assert primary.value("table u") == 7 and runs_later_build(primary)
