"""What the API tells of the past: events, and the samples for charts."""

import json
from datetime import UTC, datetime, timedelta

import psycopg

from fixtures.events import fail_over
from fixtures.tokens import TokenUser
from fixtures.wait import wait_until


def messages(cluster, kind):
    """The default tenant's messages of that kind, oldest first."""
    return [
        it["message"] for it in cluster.json("events", "--tenant=default") if it["kind"] == kind
    ]


def test_events_say_what_happened_and_why(flint):
    cluster = flint.up("--agents=2")
    cluster.run("tenant", "create", "other")
    cluster.run("--tenant=other", "branch", "replicas", "main", 1)
    cluster.run("--tenant=other", "branch", "replicas", "main", 0)
    cluster.kill("compute", "primary")
    [crashed] = wait_until(lambda: messages(cluster, "crash"), "the crash's event")
    assert '"primary" was restarted, because Postgres had exited' in crashed
    cluster.primary.await_readiness()

    cluster.fork("ci")
    cluster.run("branch", "set", "ci", "--suspend-after=1s")
    [suspended] = wait_until(lambda: messages(cluster, "suspension"), "the suspension")
    assert suspended == 'Branch "ci" was suspended after being idle for 1 s.'
    with cluster.routed("--write", branch="ci").connect() as session, session.transaction():
        cluster.run("branch", "set", "ci", "--suspend-after=never")
    assert messages(cluster, "wake") == ['Branch "ci" was woken, because a client connected.']

    for count in 1, 0:
        cluster.run("branch", "replicas", "ci", count)
    assert [it.split(",")[0] for it in messages(cluster, "scaling")] == [
        f'Replica "ci-replica-1" was {done}' for done in ("added", "removed")
    ]

    host = cluster.primary.describe()["agent"]
    cluster.run("endpoint", "delete", "ci")
    fail_over(cluster, cluster.primary)
    assert messages(cluster, "failover") == [
        'Replica "primary-heir" became the primary in place of "primary", because neither it nor '
        f"its host {host} answered any more."
    ]
    cluster.start("next")
    for _ in range(2):
        cluster.run("endpoint", "promote", "next")
    [promoted] = messages(cluster, "promotion")
    assert promoted.endswith('in place of "primary-heir", on request.')
    check_who_sees_what(cluster, host)


def check_who_sees_what(cluster, host):
    def subjects(events):
        return {(it["tenant"], it["branch"]) for it in events}

    everything = cluster.json("events")
    own = {("default", "main"), ("default", "ci")}
    assert subjects(everything) == {*own, ("other", "main"), (None, None)}
    assert f"Agent {host} stopped answering." in cluster.run("events").stdout
    latest = [it for it in everything if it["tenant"] == "default"][-2:]
    assert cluster.json("events", "--tenant=default", "--last=2") == latest

    tenant = TokenUser(cluster, "tenant", "--tenant=default")
    narrow = TokenUser(cluster, "narrow", "--tenant=default", "--branches=c*", "--read-only")
    assert subjects(json.loads(tenant.run("events", "--json"))) == own
    for user, query in (narrow, ""), (tenant, "?branch=ci"):
        assert subjects(user.get(f"/events{query}")["items"]) == {("default", "ci")}
    assert narrow.get("/events?branch=main") == {"items": [], "next": None}
    first = tenant.get("/events?limit=1")
    rest = tenant.get(f"/events?after={first['next']}")
    assert first["items"] + rest["items"] == tenant.get("/events")["items"]
    assert tenant.http("GET", "/v1/tenants/default/events?after=x").status == 400

    scope = {"name": "narrow", "tenant": "default", "branches": "c*", "read_only": True}
    assert narrow.http("GET", "/v1/caller").json() == scope
    admin = {"name": None, "tenant": None, "branches": None, "read_only": False}
    assert cluster.http("controller", "GET", "/v1/caller") == (200, admin)

    cluster.run("tenant", "delete", "other")
    cluster.run("tenant", "create", "other")
    assert cluster.json("events", "--tenant=other") == []


def test_samples_show_the_load_and_outlast_a_restart(cluster):
    def samples(name):
        return cluster.api("GET", f"/endpoints/{name}/samples")["samples"]

    def count(name, event):
        labels = {"endpoint": name, "event": event}
        return cluster.metric("agent-1", "flint_compute_events_total", **labels) or 0

    primary = cluster.primary
    primary.sql("create table t as select generate_series(1, 10000)")
    replica = cluster.start("replica")
    sessions: list[psycopg.Connection] = [primary.connect(), replica.connect()]
    rounds = 0

    def has_rates():
        nonlocal rounds
        rounds += 1
        for session in sessions:
            session.execute("select count(*) from t")
        return all(any(it["cache_hit_ratio"] for it in samples(n)) for n in ("primary", "replica"))

    wait_until(has_rates, "two samples of each")
    for name, last in [(name, samples(name)[-1]) for name in ("primary", "replica")]:
        assert last["transactions_per_second"] > 0 and last["connections"] >= 1
        assert 0.5 < last["cache_hit_ratio"] <= 1
        assert (last["lag_bytes"] is None) == (last["lag_seconds"] is None) == (name == "primary")
        age = datetime.now(UTC) - datetime.fromisoformat(last["time"])
        assert timedelta(0) < age < timedelta(hours=1)
        wait_until(lambda name=name: count(name, "transactions") >= rounds, "the counter")
        assert count(name, "buffer_hits") > 40 * (rounds - 1) and count(name, "buffer_reads") > 40
    for session in sessions:
        session.close()

    before = samples("replica")
    replica.restart()
    assert samples("replica")[: len(before)] == before
    # The name passes to another endpoint, which gets nothing of this one's.
    replica.delete()
    cluster.start("replica")
    assert not any(it in before for it in samples("replica"))
