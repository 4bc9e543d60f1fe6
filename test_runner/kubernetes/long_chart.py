"""The Helm chart on a real kubelet. The tests share one install, and each leaves it whole."""

import contextlib
import json
import os
import signal
import ssl
import tempfile
import urllib.request
from pathlib import Path
from shutil import rmtree
from urllib.parse import urlsplit

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from fixtures.flint import Routed
from fixtures.hostile import Superuser, listeners
from fixtures.hosts import Namespace
from fixtures.images import flint_image
from fixtures.logs import assert_no_surprises
from fixtures.wait import wait_until
from kubernetes import policies
from kubernetes.cluster import ADDRESS
from kubernetes.cluster import cluster as new_cluster
from kubernetes.release import PARTS, History, Release, Writers, is_ready

pytestmark = pytest.mark.timeout(2400)

EXPECTED_IN_LOGS = []


@pytest.fixture(scope="module")
def cluster(request):
    state = Path(tempfile.mkdtemp(prefix="flint-kubernetes-"))
    print(f"the cluster's logs are in {state}")
    with flint_image() as image, new_cluster(state) as cluster:
        cluster.load_image(image, "localhost/flint:1", "localhost/flint:2")
        yield cluster
    if not request.session.testsfailed:
        rmtree(state)


@pytest.fixture(scope="module")
def history(cluster):
    history = History(cluster)
    with history.recording():
        yield history


@pytest.fixture(scope="module")
def installed(cluster, history):
    release = Release(cluster)
    release.helm("install")
    assert all(map(is_ready, release.pods().values()))
    return release


@pytest.fixture
def release(installed):
    installed.settle()
    return installed


def evict(cluster, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/default/pods/{pod}/eviction"
    cluster.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction))


def processes(release, name):
    """The process ids on this machine of a pod's main container."""
    statuses = release.pods()[name]["status"]["containerStatuses"]
    [container] = [it["containerID"].split("/")[-1] for it in statuses if it["name"] != "token"]
    [group] = Path("/sys/fs/cgroup/pids").glob(f"**/{container}")
    return sorted(map(int, (group / "cgroup.procs").read_text().split()))


def restarts(release):
    statuses = {name: it["status"]["containerStatuses"] for name, it in release.pods().items()}
    return {name: sum(it["restartCount"] for it in all) for name, all in statuses.items()}


def test_one_install_gives_a_fleet_with_its_secrets_apart(release, cluster):
    nodes = release.nodes()
    counts = {"safekeeper": 3, "pageserver": 2, "compute": 3, "router": 2, "controller": 2}
    assert set(nodes) == {f"flint-{part}-{it}" for part in PARTS for it in range(counts[part])}
    assert {it["zone"] for it in nodes.values() if it["role"] != "router"} == {"west-1"}
    assert set(restarts(release).values()) == {0}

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


def test_an_evicted_compute_pod_first_moves_its_primary(release, cluster):
    host = release.endpoint("primary")["agent"]
    primary = release.branch("--write")
    primary.sql("create unlogged table scratch as select 42")
    with Writers(release).writing() as writers:
        evict(cluster, host)
        other = next(it for it in release.pods("compute") if it != host)
        with pytest.raises(AssertionError, match="disruption budget"):
            evict(cluster, other)
        release.settle()
    assert release.endpoint("primary")["agent"] != host
    assert primary.sql("table scratch") == [(42,)]
    assert writers.errors["pooled"] == []


@pytest.mark.parametrize("way", ["deleted", "killed", "lost with its disk"])
def test_each_kind_of_pod_goes_under_writes(release, cluster, way):
    def victims():
        yield from release.pods("safekeeper")
        yield from release.pods("pageserver")
        yield release.endpoint("primary")["agent"]
        yield from release.pods("router")
        yield next(name for name, it in release.nodes().items() if it.get("leads"))

    with Writers(release).writing() as writers:
        for pod in victims():
            before = release.uids()[pod], restarts(release)[pod]
            if way != "deleted":
                for pid in processes(release, pod):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            if way == "lost with its disk":
                cluster.kubectl("delete", f"pvc/data-{pod}", "--wait=false", "--ignore-not-found")
            if way != "killed":
                cluster.kubectl("delete", "pod", pod)
            wait_until(
                lambda: (release.uids()[pod], restarts(release)[pod]) != before,  # noqa: B023
                f"another {pod}",
                despite=(KeyError,),
            )
            release.settle()
            writers.await_progress()


def test_safekeepers_without_a_quorum_are_alive_but_not_ready(release, cluster):
    with Writers(release).writing():
        cluster.kubectl("scale", "sts/flint-safekeeper", "--replicas=1")
        wait_until(lambda: not is_ready(release.pods()["flint-safekeeper-0"]), "no quorum")
        cluster.kubectl(
            "get",
            "--raw",
            "/api/v1/namespaces/default/pods/https:flint-safekeeper-0:7100/proxy/live",
        )
        assert not any(it.get("drain") for it in release.nodes().values())
        cluster.kubectl("scale", "sts/flint-safekeeper", "--replicas=3")
        release.settle()


def voters(release):
    token = release.secret("keys")["storage-token"].split()[0]
    members = fetch(release, "flint-safekeeper-0", "/v1/members", token, "services-ca.crt")
    return sorted(map(int, json.loads(members)["voters"]))


def fetch(release, pod, path, token, authority):
    found = release.pods()[pod]
    port = found["spec"]["containers"][0]["ports"]
    [port] = [it["containerPort"] for it in port if it["name"] == "http"]
    context = ssl.create_default_context(cadata=release.secret("client")[authority])
    context.check_hostname = False
    url = f"https://{found['status']['podIP']}:{port}{path}"
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    return opener.open(
        urllib.request.Request(url, None, {"Authorization": f"Bearer {token}"})
    ).read()


def test_scaling_adds_and_drains_nodes(release, cluster):
    usual = {part: len(release.pods(part)) for part in PARTS}
    before = release.uids()

    def scale(more):
        for part, count in usual.items():
            cluster.kubectl("scale", f"sts/flint-{part}", f"--replicas={count + more}")
        release.settle()

    with Writers(release).writing() as writers:
        # The second round finds the volumes of the nodes that the first has drained.
        for number in range(2):
            scale(2)
            wait_until(lambda: voters(release) == [1, 2, 3, 4, 5], "five voters")
            # Both copies of the tenant, and a new primary, are on pods that will go.
            for new in "flint-pageserver-2", "flint-pageserver-3":
                [has] = [it["pageservers"] for it in release.flint("tenant", "list")]
                if new not in has:
                    release.flint("tenant", "move", "default", "--to", new, "--from", min(has))
            names = [f"extra-{number}-{it}" for it in range(3)]
            hosts = {release.flint("endpoint", "start", it)["agent"] for it in names}
            assert hosts & {"flint-compute-3", "flint-compute-4"}
            scale(0)
            assert voters(release) == [1, 2, 3]
            for name in names:
                release.flint("endpoint", "delete", name)
    assert release.uids() == before
    assert writers.errors == {"plain": [], "pooled": []}


def test_an_upgrade_replaces_the_pods_in_order(release, history):
    release.branch("--write").sql("create unlogged table kept as select 42")
    secrets, old, start = release.secret("keys"), release.uids(), len(history.changes())
    [leader] = [name for name, it in release.nodes().items() if it.get("leads")]
    with Writers(release).writing() as writers:
        release.values["image"]["tag"] = "2"
        release.helm("upgrade")
        pods = release.pods().values()
        assert {it["spec"]["containers"][0]["image"] for it in pods} == {"localhost/flint:2"}
        assert all(map(is_ready, pods))

    order, down = [], set()
    for name, uid, _, deleted, ready in history.changes()[start:]:
        if deleted and uid == old.get(name) and name not in order:
            assert not down, f"{name} went before {down} was back"
            order.append(name)
            down.add(name)
        elif ready == "True" and uid != old.get(name):
            down.discard(name)
    assert sorted(order) == sorted(old) and order[-1] == leader
    assert order == sorted(order, key=lambda it: PARTS.index(it.split("-")[1]))
    assert release.secret("keys") == secrets
    assert release.branch("--write").sql("table kept") == [(42,)]
    # Only the end of its router's pod can end a pooled session, and there are two routers.
    assert len(writers.errors["pooled"]) <= 2, writers.errors


def test_a_bad_upgrade_stops_at_the_first_pod_and_is_rolled_back(release, cluster):
    before = release.uids()
    with Writers(release).writing() as writers:
        bad = "--set=safekeeper.env.FLINT_LOG_MEGABYTES=many,pageserver.env.FLINT_MEMORY_MB=much"
        with pytest.raises(AssertionError, match="post-upgrade"):
            release.helm("upgrade", bad, "--timeout=40s")
        cluster.run("helm", "rollback", "flint", "--timeout=15m")
        release.settle()
    assert [name for name, it in release.uids().items() if it != before[name]] == [
        "flint-safekeeper-0"
    ]
    assert writers.errors == {"plain": [], "pooled": []}


def test_every_secret_is_replaced_without_a_restart(release):
    authorities = {"compute": "agent", "router": "agent", "controller": "api"}

    def have_followed():
        token, secrets, pending = release.secret("client")["metrics-token"], set(), []
        for pod in release.pods():
            authority = authorities.get(pod.split("-")[1], "services") + "-ca.crt"
            lines = fetch(release, pod, "/metrics", token, authority).decode().splitlines()
            secrets |= {
                it for it in lines if it.startswith("flint_secret_info") and "storage-token" in it
            }
            pending += [it for it in lines if it.startswith("flint_rotation_pending")]
        return len(secrets) == 1 and not pending and secrets

    before, old, seen = release.uids(), release.secret("tls-services"), have_followed()
    with Writers(release).writing() as writers:
        for step in "add", "switch", "drop":
            release.helm("upgrade", f"--set=secrets.rotationStep={step}")
            wait_until(lambda: have_followed() not in (False, seen), step, 180, (OSError,))  # noqa: B023
            seen = have_followed()
    assert not set(release.secret("tls-services").values()) & set(old.values())
    assert release.uids() == before
    assert writers.errors == {"plain": [], "pooled": []}


def test_two_tenants_cannot_reach_each_other(release, cluster, work_dir):
    release.flint("tenant", "create", "other")
    release.flint("--tenant", "other", "endpoint", "start", "db", "--primary")
    # With two other tenants' worth of endpoints, one of them shares a host with the victim.
    victim = release.flint("endpoint", "url", release.endpoint("primary")["name"])
    for number in range(3):
        if release.endpoint("primary", "other")["agent"] == victim["agent"]:
            break
        name = release.flint("--tenant", "other", "endpoint", "start", f"db-{number}")["name"]
        release.flint("--tenant", "other", "endpoint", "promote", name)
    theirs, own = release.branch("--write"), release.branch("--write", tenant="other")
    assert release.endpoint("primary", "other")["agent"] == victim["agent"]

    password = conninfo_to_dict(own.url)["password"]
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        theirs.connect(password=password)

    pid = processes(release, victim["agent"])[0]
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
        replica = release.endpoint("replica")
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
    release.flint("tenant", "delete", "other")


def test_a_restore_from_the_bucket_and_the_keys(release, cluster):
    primary = release.branch("--write")
    primary.sql("create table saved as select generate_series(1, 1000)")
    cluster.kubectl("scale", "sts/flint-compute", "--replicas=0")
    wait_until(lambda: not release.pods("compute"), "the computes to stop", 300)
    cluster.run("helm", "uninstall", "flint", "--wait", "--cascade=foreground")
    cluster.kubectl("delete", "pvc", "--all")
    cluster.kubectl(
        "delete",
        "secret",
        "-l",
        "app.kubernetes.io/name=flint",
        "--field-selector=metadata.name!=flint-keys",
    )
    release.helm("install")
    release.settle()
    restored = release.branch("--write")
    assert conninfo_to_dict(restored.url)["password"] == conninfo_to_dict(primary.url)["password"]
    assert Routed(restored.url).value("select count(*) from saved") == 1000


def test_the_network_policies_allow_what_the_pods_did_and_little_else(release, cluster, history):
    rules, parts = cluster.items("networkpolicies"), history.parts_by_address()
    made = {(parts[a], parts[b], port) for a, b, port in cluster.connections() if b in parts}
    assert ("compute", "pageserver", 7421) in made
    assert not {it for it in made if not policies.allow(rules, *it)}
    ports = {(target, port) for _, target, port in made} | {("router", 5432)}
    open_to_all = {it for it in ports if policies.allow(rules, "stranger", *it)}
    assert open_to_all == {("router", 5432), ("controller", 7400)}
    for target, port in ("compute", 20000), ("compute", 7430), ("router", 5432), ("stranger", 443):
        assert not policies.allow(rules, "compute", target, port)


def test_the_pods_logged_no_surprises(history):
    assert_no_surprises(history.log_files(), EXPECTED_IN_LOGS)
