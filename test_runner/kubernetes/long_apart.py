"""What one install gives, and what keeps its pods and its tenants apart."""

import contextlib
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest
import yaml
from psycopg.conninfo import conninfo_to_dict

from fixtures.hostile import Superuser, listeners
from fixtures.hosts import Namespace
from fixtures.limits import cgroup_of, hoard_memory
from fixtures.wait import wait_until
from kubernetes import policies
from kubernetes.cluster import ADDRESS
from kubernetes.release import PARTS, Release

pytestmark = pytest.mark.timeout(2400)


def test_one_install_gives_a_fleet_with_its_secrets_apart(release, cluster):
    nodes = release.nodes()
    counts = {"safekeeper": 3, "pageserver": 2, "compute": 3, "router": 2, "controller": 2}
    assert set(nodes) == {f"flint-{part}-{it}" for part in PARTS for it in range(counts[part])}
    assert {it["zone"] for it in nodes.values() if it["role"] != "router"} == {"west-1"}
    assert set(release.restarts().values()) == {0}

    authority = cluster.state / "sql-ca.crt"
    authority.write_text(release.secret("client")["sql-ca.crt"])
    strict = {"sslmode": "verify-full", "sslrootcert": authority, "channel_binding": "require"}
    assert release.branch("--read").value("select pg_is_in_recovery()", **strict)

    keys = [it.strip() for it in release.secret("keys").values()]
    keys.append(release.secret("tls-services")["tls.key"].splitlines()[1])
    other_host = release.secret("compute-tokens")["flint-compute-1"]
    assert not [it for it in keys if it in cluster.run("helm", "get", "all", "flint")]
    for pod in "flint-compute-0", "flint-router-0":
        has = release.inside(pod, "sh", "-c", "cat /secrets/*/*; env; ls / /var/run/")
        assert not [it for it in [*keys, other_host, "AWS_", "identity", "secrets.io"] if it in has]
    storage = "system:serviceaccount:default:flint-storage"
    rights = cluster.kubectl("auth", "can-i", "--list", f"--as={storage}")
    assert "statefulsets" in rights and "secrets" not in rights and "pods" not in rights


def test_the_network_policies_leave_only_two_ports_open(release, cluster):
    rules = cluster.items("networkpolicies")
    ports = {("compute", 20000)}
    for part in PARTS:
        container = release.pods()[f"flint-{part}-0"]["spec"]["containers"][0]
        ports |= {(part, it["containerPort"]) for it in container["ports"]}
    open_to_all = {it for it in ports if policies.allow(rules, "stranger", *it)}
    assert open_to_all == {("router", 5432), ("controller", 7400)}
    for target, port in ("compute", 20000), ("compute", 7430), ("router", 5432), ("stranger", 443):
        assert not policies.allow(rules, "compute", target, port)


def test_every_pod_can_be_scraped_as_its_monitor_says(release):
    objects = yaml.safe_load_all(release.helm("template", "--set=monitoring.enabled=true"))
    monitors, scraped = [it["spec"] for it in objects if it["kind"] == "PodMonitor"], set()
    for monitor in monitors:
        [how], labels = monitor["podMetricsEndpoints"], monitor["selector"]["matchLabels"]
        token = release.secret("client")[how["authorization"]["credentials"]["key"]]
        authority, name = how["tlsConfig"]["ca"]["secret"]["key"], how["tlsConfig"]["serverName"]
        for pod in release.pods(labels["app.kubernetes.io/component"]):
            assert "flint_ready" in release.fetch(pod, "/metrics", token, authority, name)
            scraped.add(pod)
    assert scraped == set(release.pods())


def test_the_scheduler_spreads_the_pods_over_zones_and_nodes(release, cluster):
    """These nodes have no kubelet, so their pods are placed and never started."""
    zones = {f"spare-{number}": f"zone-{number // 2}" for number in range(6)}
    room = {"cpu": "64", "memory": "256Gi", "pods": "110"}
    for name, zone in zones.items():
        labels = {"kubernetes.io/hostname": name, "topology.kubernetes.io/zone": zone, "spare": "x"}
        node = {"metadata": {"name": name, "labels": labels}, "status": {"capacity": room}}
        cluster.create({"apiVersion": "v1", "kind": "Node", **node})
    chosen = {"nodeSelector": {"spare": "x"}, "tolerations": [{"operator": "Exists"}]}
    other = Release(cluster)
    other.values |= {"spread": {}, **dict.fromkeys(PARTS, chosen)}
    other.helm("install", "--namespace=spread", "--create-namespace", "--no-hooks")

    def placed():
        pods = cluster.items("pods", "--namespace=spread")
        nodes = {it["metadata"]["name"]: it["spec"].get("nodeName") for it in pods}
        return len(nodes) == 12 and all(nodes.values()) and nodes

    nodes = wait_until(placed, "the pods to be placed", 120)
    cluster.run("helm", "uninstall", "flint", "--namespace=spread", "--no-hooks")
    cluster.kubectl("delete", "node", *zones)
    for part in PARTS:
        own = [zones[node] for pod, node in nodes.items() if part in pod]
        assert len(set(own)) == len(own), nodes


@pytest.fixture
def neighbour(release):
    """The primary of a second tenant, on the host of the first tenant's."""
    release.flint("tenant", "create", "other")
    other, host = ("--tenant", "other", "endpoint"), release.endpoint("primary")["agent"]
    # A branch's endpoints go to different hosts.
    started = [release.flint(*other, "start", f"db-{number}") for number in range(3)]
    release.flint(*other, "promote", next(it["name"] for it in started if it["agent"] == host))
    yield release.branch("--write", tenant="other")
    release.flint("tenant", "delete", "other")


def test_two_tenants_cannot_reach_each_other(release, neighbour, work_dir):
    victim = release.flint("endpoint", "url", release.endpoint("primary")["name"])
    theirs, own = release.branch("--write"), neighbour
    password = conninfo_to_dict(own.url)["password"]
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        theirs.connect(password=password)

    pid = release.processes(victim["agent"])[0]
    with (
        theirs.connect() as theirs,
        own.connect() as own,
        contextlib.closing(Namespace(pid)) as network,
    ):
        attacker = Superuser(own, work_dir)
        with network.entered(), listeners() as port:
            agent = Path("/secrets/token/agent-token"), 7430
            outcomes = attacker.attack(theirs, victim["pid"], agent, port)
        assert outcomes == dict.fromkeys(outcomes, False)
        addresses = {name: it["status"]["podIP"] for name, it in release.pods().items()}
        replica = release.flint("endpoint", "url", release.endpoint("replica")["name"])
        assert attacker.reaches("tcp", addresses["flint-pageserver-0"], 7421)
        for address, port in (
            (addresses[victim["agent"]], urlsplit(victim["url"]).port),
            (addresses[replica["agent"]], urlsplit(replica["url"]).port),
            (addresses["flint-router-0"], 5432),
            (addresses["flint-controller-0"], 7400),
            (addresses["flint-safekeeper-0"], 7103),
            (ADDRESS, 6443),
            (ADDRESS, 9000),
        ):
            assert not attacker.reaches("tcp", address, port), (address, port)


def test_a_tenant_without_a_limit_cannot_fill_its_pods_memory(release, neighbour):
    """On cgroup v2, the kernel's first kill would take every process of the pod."""
    release.allowed += [r"other/db-\d(: the agent killed| exited unexpectedly)"]
    host = release.endpoint("primary")["agent"]
    group = cgroup_of(release.processes(host)[0], "memory")
    assert (group / "memory.limit_in_bytes").read_text() == f"{1 << 30}\n"
    with release.branch("--write").connect() as bystander:
        with pytest.raises(psycopg.OperationalError):
            hoard_memory(neighbour, 40)
        assert "oom_kill 0" in (group / "memory.oom_control").read_text()
        bystander.execute("create table still_here ()")
    cause = wait_until(lambda: release.endpoint("primary", "other")["error"], "its restart")
    assert "its host was short of memory" in cause
