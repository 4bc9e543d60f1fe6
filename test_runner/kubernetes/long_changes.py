"""Pods that go, scaling, upgrades and new secrets, each under writes through the Service."""

import contextlib
import json
import os
import signal

import pytest

from fixtures.wait import wait_until
from kubernetes.release import PARTS, Writers, is_ready

pytestmark = pytest.mark.timeout(2400)


def evict(cluster, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/default/pods/{pod}/eviction"
    cluster.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction))


def test_an_evicted_compute_pod_first_moves_its_primary(release, cluster):
    host = release.endpoint("primary")["agent"]
    primary = release.branch("--write")
    primary.sql("create unlogged table scratch as select 42")
    # At least one of them is on the primary's host, and comes before it in the alphabet.
    replicas = [release.flint("endpoint", "start", f"a-{it}")["name"] for it in range(4)]
    with Writers(release).writing() as writers:
        evict(cluster, host)
        other = next(it for it in release.pods("compute") if it != host)
        with pytest.raises(AssertionError, match="disruption budget"):
            evict(cluster, other)
        release.settle()
    assert release.endpoint("primary")["agent"] != host
    moved = [it["endpoint"] for it in release.flint("events") if f"because {host}" in it["message"]]
    assert len(moved) > 1 and moved[0] == release.endpoint("primary")["name"]
    for name in replicas:
        release.flint("endpoint", "delete", name)
    assert primary.sql("table scratch") == [(42,)]
    assert writers.errors["pooled"] == []


@pytest.mark.parametrize("way", ["deleted", "killed", "lost with its disk"])
def test_each_kind_of_pod_goes_under_writes(release, cluster, way):
    release.allowed += ["has stayed away or unready"]

    def victims():
        yield from release.pods("safekeeper")
        yield from release.pods("pageserver")
        yield release.endpoint("primary")["agent"]
        yield from release.pods("router")
        yield next(name for name, it in release.nodes().items() if it.get("leads"))

    with Writers(release).writing() as writers:
        for pod in victims():
            before = release.uids()[pod], release.restarts()[pod]
            if way != "deleted":
                for pid in release.processes(pod):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            if way == "lost with its disk":
                cluster.kubectl("delete", f"pvc/data-{pod}", "--wait=false", "--ignore-not-found")
            if way != "killed":
                cluster.kubectl("delete", "pod", pod)
            wait_until(
                lambda: (release.uids()[pod], release.restarts()[pod]) != before,  # noqa: B023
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
    members = release.fetch("flint-safekeeper-0", "/v1/members", token, "services-ca.crt", "flint")
    return sorted(map(int, json.loads(members)["voters"]))


def test_scaling_adds_and_drains_nodes(release, cluster):
    usual = {part: len(release.pods(part)) for part in PARTS}
    before = release.uids()

    def scale(more):
        for part, count in usual.items():
            cluster.kubectl("scale", f"sts/flint-{part}", f"--replicas={count + more}")
        release.settle()

    with Writers(release).writing() as writers:
        # In the second round, one new pod of each kind has its old volume, and one an empty one.
        for number in range(2):
            scale(2)
            wait_until(lambda: voters(release) == [1, 2, 3, 4, 5], "five voters")
            # Both copies of the tenant, and new replicas, are on pods that will go.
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
            claims = [f"data-flint-{part}-{count}" for part, count in usual.items()]
            cluster.kubectl("delete", "pvc", "--ignore-not-found", *claims)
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
    release.allowed += ["the service failed: Exited", "it was stopped before the end"]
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
            lines = release.fetch(pod, "/metrics", token, authority).splitlines()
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
