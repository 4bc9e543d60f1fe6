"""What every benchmark gets."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from fixtures.flint import Flint
from fixtures.measure import WATCHED


@pytest.fixture(autouse=True)
def watch_cpu(work_dir: Path) -> Iterator[None]:
    WATCHED.append(work_dir)
    yield
    WATCHED.remove(work_dir)


@pytest.fixture
def second_cluster(work_dir: Path) -> Iterator[Flint]:
    cluster = Flint(work_dir / "second")
    yield cluster.up()
    cluster.close()
