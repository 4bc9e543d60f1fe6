"""The scrape config, the rules and the dashboard, in a real Prometheus that watches `flint up`."""

import contextlib
import math
import re

import pytest

from fixtures.computes import run, running
from fixtures.prometheus import (
    ALERTS,
    DASHBOARD,
    MANUAL,
    PANELS,
    RULES,
    Prometheus,
    grouping_labels,
)
from fixtures.transfer import start_tenant
from fixtures.wait import wait_until

pytestmark = pytest.mark.usefixtures("offline")

FLEET = ["--safekeepers=3", "--pageservers=3", "--agents=2", "--routers=2", "--controllers=2"]
SELECTOR = re.compile(r"\b(?:flint[_:]\w+|up)\b(?:\{[^}]*\})?")


@pytest.fixture
def watch(work_dir):
    """Starts a Prometheus, and returns it once it has scraped every service."""
    with contextlib.ExitStack() as stack:

        def start(cluster):
            prometheus = Prometheus(work_dir / "prometheus", cluster)
            stack.callback(prometheus.close)
            prometheus.start()
            services = {it["name"]: 1 for it in cluster.status()["services"]}
            scraped = 'up{job="flint", fleet="main"}'
            wait_until(lambda: prometheus.values_by("instance", scraped) == services, "scrapes")
            stack.callback(assert_no_rule_has_failed, prometheus)
            return prometheus

        yield start


def assert_no_rule_has_failed(prometheus):
    """A join that matches several series fails only when it is evaluated."""
    assert "Evaluating rule failed" not in prometheus.log.read_text()
    assert "Expanding alert template failed" not in prometheus.log.read_text()


def eventually_empty(find, timeout=60):
    """Waits until `find` returns nothing. A failure shows what it last returned."""
    last = []

    def is_empty():
        last[:] = find()
        return not last

    with contextlib.suppress(TimeoutError):
        wait_until(is_empty, "nothing to be left", timeout)
    assert not last, "\n".join(map(str, last))


def expect_alerts(prometheus, *expected):
    """Waits until just these are pending or firing. Each is a name and a part of its summary."""

    def differences():
        found = [
            (it["labels"]["alertname"], it["annotations"]["summary"]) for it in prometheus.alerts()
        ]
        pairs = [(a, b) for a in expected for b in found if a[0] == b[0] and a[1] in b[1]]
        missing = [("missing", *it) for it in expected if it not in [a for a, _ in pairs]]
        return missing + [("unexpected", *it) for it in found if it not in [b for _, b in pairs]]

    eventually_empty(differences)


def fired(prometheus):
    return set(prometheus.values_by("alertname", 'last_over_time(ALERTS{alertstate="firing"}[1h])'))


def suspended_tenant(cluster, name):
    cluster.run("tenant", "create", name)
    cluster.run("--tenant", name, "branch", "set", "main", "--suspend-after=2s")
    wake_and_await_suspension(cluster, name)


def wake_and_await_suspension(cluster, name):
    url = cluster.run("--tenant", name, "branch", "url", "main", "--write").stdout.strip()
    run("psql", "-c", "create table t (); drop table t", url)

    def states():
        return {it["state"] for it in cluster.status()["endpoints"] if it["tenant"] == name}

    wait_until(lambda: states() == {"suspended"}, "the suspension")


def variable_values(prometheus):
    """Runs the variables' queries as Grafana does, and returns what it would substitute."""
    chosen, found = {"$__rate_interval": "1m"}, {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            query = substituted(variable["query"], chosen)
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
            values = prometheus.get(f"label/{label}/values", {"match[]": selector})
            found[variable["name"]] = values
            chosen[f"${variable['name']}"] = variable.get("allValue") or values[0]
    return found, chosen


def substituted(query, variables):
    return re.sub(r"\$\w+", lambda it: variables[it[0]], query)


def panels_without_data(prometheus, variables):
    """A series counts if it has a number, and every label that its legend names."""
    for panel in PANELS:
        for target in panel["targets"]:
            legend = set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")))
            series = prometheus.query(substituted(target["expr"], variables))
            if not any(legend <= set(labels) and math.isfinite(n) for labels, n in series):
                yield panel["title"], target["refId"]


def unknown_names(prometheus):
    """The selectors that match nothing, and the labels that none of a rule's series has."""
    for rule in RULES:
        labels = set()
        for selector in SELECTOR.findall(rule["expr"]):
            series = prometheus.query(selector)
            labels.update(*(it for it, _ in series))
            if not series:
                yield selector
        named = set().union(*grouping_labels(rule["expr"]))
        named.update(re.findall(r'(\w+)(?:=|!=|=~|!~)"', rule["expr"]))
        named.update(re.findall(r"\$labels\.(\w+)", rule.get("annotations", {}).get("summary", "")))
        yield from ((rule["expr"], it) for it in named - labels)
    # The dashboard's `or vector(0)` would hide a wrong name. The manual has queries too.
    text = MANUAL + " ".join(it["expr"] for panel in PANELS for it in panel["targets"])
    known = prometheus.get("label/__name__/values")
    for name in set(re.findall(r"\bflint_\w+\b(?!_?\*)", text)) - {"flint_docs", "flint_stat_lag"}:
        if name not in known and f"{name}_count" not in known:
            yield name


def test_a_healthy_fleet_with_tls_fills_the_dashboard_and_raises_no_alert(plain, flint, watch):
    cluster = flint.up(*FLEET, "--tls")
    cluster.start("replica", "--replica")
    cluster.run("branch", "create", "dormant")
    cluster.start("past", "--branch=dormant", "--at=now")
    cluster.run("tenant", "set", "default", "--storage=10GB")
    cluster.run("import", "shop", "--from", plain.primary().url, "--follow")
    prometheus = watch(cluster)
    suspended_tenant(cluster, "sleepy")
    write, read = cluster.routed("--write").url, cluster.routed("--read").url
    run("pgbench", "-i", write)

    def has_timed_a_wake():
        """A router's first wake only creates the series, and a rate needs a second one."""
        wake_and_await_suspension(cluster, "sleepy")
        return prometheus.query("sum(rate(flint_router_wait_seconds_count[1m])) > 0")

    with (
        running("pgbench", "-n", "-T300", "-R50", "-c2", write) as writers,
        running("pgbench", "-n", "-T300", "-R50", "-S", read) as readers,
    ):
        expect_alerts(prometheus)
        found, variables = variable_values(prometheus)
        assert found == {"fleet": ["main"], "tenant": ["default", "shop", "sleepy"]}

        # Some series exist only while something is amiss: a held client, a hold and an alert.
        wait_until(has_timed_a_wake, "a router to hold a client")
        cluster.run("tenant", "set", "default", "--history=1s")
        cluster.primary.sql("select pg_create_physical_replication_slot('unread', true)")
        hold = 'flint_controller_history_hold_lsn{kind="slot", holder="unread"}'
        wait_until(lambda: prometheus.query(hold), "the slot to hold history")
        eventually_empty(lambda: unknown_names(prometheus))
        expect_alerts(prometheus)
        (standby,) = prometheus.values_by("instance", "flint_controller_leads == 0")
        with cluster.frozen("controller", standby):
            eventually_empty(lambda: panels_without_data(prometheus, variables))

        tps = next(it for it in PANELS if it["title"] == "Transactions")["targets"][0]["expr"]
        assert prometheus.values_by("tenant", substituted(tps, variables))["default"] > 1
        assert writers.poll() is None and readers.poll() is None

    cluster.allow_log("connection to client lost", "unexpected EOF on client connection")
    expect_alerts(prometheus)
    assert fired(prometheus) == set()


def test_the_rules_that_look_back_match_real_series(flint, watch):
    """They wait for up to an hour, so this evaluates them with an offset of a few seconds."""

    def matches(alert):
        return prometheus.query(re.sub(r"offset \w+", "offset 5s", ALERTS[alert]["expr"]))

    flint.configure(upload_seconds=1, offload_seconds=1)
    cluster = flint.up("--pageservers=3")
    suspended_tenant(cluster, "sleepy")
    cluster.run("tenant", "create", "empty")
    primary, prometheus = cluster.primary, watch(cluster)
    cluster.run("tenant", "set", "default", "--history=1s")
    cluster.primary.sql("select pg_create_physical_replication_slot('unread', true)")

    def holders():
        primary.sql("create table t (); drop table t")
        return [labels["holder"] for labels, _ in matches("FlintHistoryHeld")]

    wait_until(lambda: holders() == ["unread"], "the slot to hold history")

    # Each tenant is on two of the three page servers, and at rest each copy has all its WAL.
    primary.stop()
    for alert in "FlintIngestBehind", "FlintUploadsBehind":
        level = re.sub(r"offset \w+", "", ALERTS[alert]["expr"]).replace("< on", "== on")
        wait_until(lambda it=level: sum(n for _, n in prometheus.query(it)) == 6, alert)
        eventually_empty(lambda it=alert: matches(it))

    primary.start()
    cluster.allow_log("object store")
    marker = cluster.dir / "objects/flint-object-store"
    away = marker.rename(cluster.dir / "marker")
    try:
        primary.sql("create table t as select 1")
        wait_until(lambda: len(matches("FlintUploadsBehind")) == 2, "uploads to fall behind")
    finally:
        away.rename(marker)
    eventually_empty(lambda: matches("FlintUploadsBehind"))


def test_lost_safekeepers(flint, watch):
    cluster = flint.up("--safekeepers=3")
    cluster.start("replica", "--replica")
    prometheus = watch(cluster)
    expect_alerts(prometheus)

    cluster.kill("safekeeper", "safekeeper-1")
    first = ("FlintServiceDown", "the safekeeper safekeeper-1")
    expect_alerts(prometheus, first, ("FlintQuorumAtRisk", "group default"))

    cluster.kill("safekeeper", "safekeeper-2")
    wait_until(lambda: fired(prometheus) == {"FlintQuorumLost"}, "the alert to fire", 120)
    expect_alerts(
        prometheus,
        first,
        ("FlintServiceDown", "safekeeper-2"),
        ("FlintServiceNotReady", "safekeeper-3"),
        ("FlintQuorumLost", "fleet main"),
        ("FlintPrimaryNotReady", "primary of tenant default"),
        ("FlintReplicaCutOff", "replica of tenant default"),
    )
    (lost,) = [it for it in prometheus.alerts() if it["state"] == "firing"]
    link = "file:///usr/share/doc/flint/docs/monitoring.md#flintquorumlost"
    assert (lost["labels"]["severity"], lost["annotations"]["runbook_url"]) == ("critical", link)
    # This half of the rule is the one that finds a lost group among healthy ones.
    by_branch = ALERTS["FlintQuorumLost"]["expr"].partition("\nor ")[2]
    assert prometheus.values_by("fleet", by_branch) == {"main": 1}

    cluster.up()
    expect_alerts(prometheus)


def test_other_lost_services_and_the_storage_limit(flint, watch):
    cluster = flint.up("--pageservers=2", "--agents=2", "--controllers=2")
    cluster.run("tenant", "create", "shop")
    shop = start_tenant(cluster, "shop")
    prometheus = watch(cluster)

    def while_dead(role, name, *expected):
        expect_alerts(prometheus)
        cluster.kill(role, name)
        expect_alerts(prometheus, ("FlintServiceDown", f"the {role} {name}."), *expected)
        cluster.up()

    while_dead("pageserver", "pageserver-2", ("FlintPageServerUnreachable", "pageserver-2"))
    agent = cluster.primary.describe()["agent"]
    on_it = [it["tenant"] for it in cluster.status()["endpoints"] if it["agent"] == agent]
    unknown = [("FlintEndpointNotReady", f"primary of tenant {it}") for it in on_it]
    while_dead("agent", agent, ("FlintAgentUnreachable", agent), *unknown)
    while_dead("router", "router-1", ("FlintNoRouter", "fleet main"))
    while_dead("controller", "controller", ("FlintControllerMissing", "2 controllers"))

    cluster.allow_log("storage limit")
    expect_alerts(prometheus)
    shop.sql("create table t as select repeat('x', 1000) from generate_series(1, 50000)")
    cluster.run("tenant", "set", "shop", "--storage=32MB")
    unready = 'flint_controller_endpoint_up{tenant="shop"} offset 5s == 0'
    wait_until(lambda: prometheus.query(unready), "the rules to see an unready primary")
    expect_alerts(prometheus, ("FlintTenantAtStorageLimit", "tenant shop"))
    cluster.run("tenant", "set", "shop", "--storage=none")
    expect_alerts(prometheus)

    cluster.kill("controller")
    down = [("FlintServiceDown", f"controller {it}.") for it in ("controller", "controller-2")]
    expect_alerts(prometheus, *down, ("FlintNoLeadingController", "has 0 leading"))
    cluster.up()
    expect_alerts(prometheus)
    cluster.down()
    expect_alerts(prometheus, ("FlintUnreachable", "fleet main"))
