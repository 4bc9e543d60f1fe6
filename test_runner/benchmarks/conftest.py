"""What every benchmark gets."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from fixtures.measure import WATCHED


@pytest.fixture(autouse=True)
def watch_cpu(work_dir: Path) -> Iterator[None]:
    WATCHED.append(work_dir)
    yield
    WATCHED.remove(work_dir)
