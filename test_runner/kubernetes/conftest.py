"""The tests share one cluster and one install of the chart, and each leaves that whole."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from fixtures.images import flint_image
from fixtures.logs import assert_no_surprises
from kubernetes import policies
from kubernetes.cluster import Cluster, new_cluster
from kubernetes.release import History, Release, is_ready

EXPECTED_IN_LOGS = [
    # A new pod's name is not yet in DNS.
    "cannot register, and will keep trying",
    "waiting, because (the member with the lowest id|a member with an empty disk)",
]


@pytest.fixture(scope="session")
def cluster(request: pytest.FixtureRequest) -> Iterator[Cluster]:
    state = Path(tempfile.mkdtemp(prefix="flint-kubernetes-"))
    print(f"the cluster's logs are in {state}")
    with flint_image() as image, new_cluster(state) as cluster:
        cluster.load_image(image, "localhost/flint:1", "localhost/flint:2")
        yield cluster
    if not request.session.testsfailed:
        shutil.rmtree(state)


@pytest.fixture(scope="session")
def history(cluster: Cluster) -> Iterator[History]:
    history = History(cluster)
    with history.recording():
        yield history


@pytest.fixture(scope="session")
def installed(cluster: Cluster, history: History) -> Release:
    release = Release(cluster)
    release.helm("install")
    assert all(map(is_ready, release.pods().values()))
    return release


@pytest.fixture
def release(installed: Release, cluster: Cluster, history: History) -> Iterator[Release]:
    """The network policies must allow every connection that the pods make during the test."""
    installed.settle()
    yield installed
    rules, parts = cluster.items("networkpolicies"), history.parts_by_address()
    made = {(parts[a], parts[b], port) for a, b, port in cluster.connections() if b in parts}
    assert ("compute", "pageserver", 7421) in made
    assert not {it for it in made if not policies.allow(rules, *it)}
    assert_no_surprises(history.log_files(), EXPECTED_IN_LOGS + installed.allowed)
