"""Fixtures for the tests of routers."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from fixtures.fleet import Fleet
from fixtures.hosts import Network


@pytest.fixture
def fleet(network: Network, work_dir: Path) -> Iterator[Fleet]:
    """Services on hosts of their own, with the primary `a` and the replica `b`."""
    fleet = Fleet(work_dir, network)
    fleet.controller.flags += ["--failover-seconds=1"]
    try:
        fleet.start()
        fleet.api("PUT", "")
        for name, role in [("a", "primary"), ("b", "replica")]:
            fleet.api("POST", f"/endpoints/{name}/start", {"role": role})
        yield fleet
    finally:
        fleet.close(["fenced|has stayed away|SIGQUIT|due to user request|rejects connection"])
