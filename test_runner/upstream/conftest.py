"""Upstream's suites run on a page server whose disk holds a small part of their data."""

import pytest

from fixtures.flint import Flint


@pytest.fixture
def cluster(flint: Flint) -> Flint:
    return flint.configure(disk_megabytes=8, upload_seconds=5, offload_seconds=1).up()
