"""The WAL that the tests of formats share."""

from collections.abc import Iterator

import pytest

from fixtures.postgres import temporary_disk
from formats.workload import History, record_history

SETTINGS: dict[str, dict[str, object]] = {
    # Every record carries the primary's pages, which redo checks its own against.
    "checked": {"full_page_writes": "off", "wal_consistency_checking": "all"},
    "images": {"full_page_writes": "on"},
}


@pytest.fixture(scope="session", params=SETTINGS)
def history(request: pytest.FixtureRequest) -> Iterator[History]:
    with temporary_disk() as disk:
        yield record_history(disk, **SETTINGS[request.param])
