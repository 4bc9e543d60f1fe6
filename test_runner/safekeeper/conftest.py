from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from fixtures.postgres import PlainDisk, temporary_disk
from fixtures.safekeeper import SafekeeperGroup
from fixtures.stock_wal import Branch, StockWal


@pytest.fixture(scope="session")
def source_disk() -> Iterator[PlainDisk]:
    with temporary_disk() as disk:
        yield disk


@pytest.fixture(scope="session")
def wal(source_disk: PlainDisk) -> StockWal:
    """Small records, one of 3 MB, a segment switch, and small records again."""
    return StockWal(
        source_disk,
        "source",
        "create table t as select generate_series(1, 5000) n",
        "select pg_logical_emit_message(false, 'test', repeat('x', 3000000))",
        "insert into t values (0)",
        "select pg_switch_wal()",
        "insert into t select generate_series(5001, 10000)",
    )


@pytest.fixture(scope="session")
def other_wal(source_disk: PlainDisk, wal: StockWal) -> StockWal:
    """Another history from the same first state: one record of 3 MB, straight away."""
    statement = "select pg_logical_emit_message(false, 'test', repeat('y', 3000000))"
    other = StockWal(source_disk, "other", statement, like=wal.first_state)
    assert other.record_longer_than(3000000)[0] == wal.start
    return other


@pytest.fixture
def new_group(work_dir: Path) -> Iterator[Callable[..., SafekeeperGroup]]:
    with ExitStack() as groups:
        yield lambda *arguments: groups.enter_context(
            closing(SafekeeperGroup(work_dir, *arguments))
        )


@pytest.fixture
def branch(new_group: Callable[..., SafekeeperGroup], wal: StockWal) -> Branch:
    """A new branch in a group of one."""
    return Branch.create(new_group(1).start(), wal)
