"""Fixtures for every test."""

import shutil
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from fixtures.postgres import PlainDisk

pytest_plugins = [
    "fixtures.flint",
    "fixtures.computes",
    "fixtures.hosts",
    "fixtures.imports",
    "fixtures.upgrades",
]

_FAILED = pytest.StashKey[bool]()
_WORK_DIR = pytest.StashKey[Path]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        item.stash[_FAILED] = True
    if report.when == "teardown" and (directory := item.stash.get(_WORK_DIR, None)):
        if item.stash.get(_FAILED, False):
            report.sections.append(("kept", str(directory)))
        else:
            shutil.rmtree(directory)
    return report


@pytest.fixture
def work_dir(request: pytest.FixtureRequest) -> Path:
    """A folder that, unlike tmp_path, the Postgres user can reach. A failed test's is kept."""
    name = request.node.originalname[:40]
    directory = Path(tempfile.mkdtemp(prefix=f"flint-{name}-"))
    directory.chmod(0o755)
    request.node.stash[_WORK_DIR] = directory
    return directory


@pytest.fixture
def plain(work_dir: Path) -> Iterator[PlainDisk]:
    disk = PlainDisk(work_dir)
    yield disk
    disk.close()
