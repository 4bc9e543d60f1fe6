"""The WAL that the tests of formats share."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from fixtures.postgres import PlainDisk
from formats.workload import History, record_history

SETTINGS: dict[str, dict[str, object]] = {
    # Every record carries the primary's pages, which redo checks its own against.
    "checked": {"full_page_writes": "off", "wal_consistency_checking": "all"},
    "images": {"full_page_writes": "on"},
}


@pytest.fixture(scope="session", params=SETTINGS)
def history(request: pytest.FixtureRequest) -> Iterator[History]:
    directory = Path(tempfile.mkdtemp(prefix="flint-history-"))
    directory.chmod(0o755)
    disk = PlainDisk(directory)
    try:
        yield record_history(disk, **SETTINGS[request.param])
    finally:
        disk.close()
        shutil.rmtree(directory)
