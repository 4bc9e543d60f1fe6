"""Time and memory at two sizes of database.

Stock does the same work, since the machine itself slows down once its disk has to keep up.
"""

import statistics
from collections.abc import Callable
from functools import partial

import pytest

from benchmarks.peers import FIRST_ROW, SEQUENTIAL, StockQuorum, ingest_all, load, quiesce
from fixtures.flint import Flint
from fixtures.measure import Sides, alternate, peak_memory_mb, pgbench_rate, report, seconds
from fixtures.postgres import PlainDisk, Sql


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("scale", [30, 300])
def test_growth(flint: Flint, plain: PlainDisk, scale: int) -> None:
    """The computes' local caches grow with the data, as a stock server's OS cache does."""
    cache = {"flint.local_cache_size": f"{scale * 32}MB"}
    primary, stock = flint.up("--safekeepers", 3).primary.restart(**cache), StockQuorum(plain)

    def compare(title: str, unit: str, ours: Callable[[], float], its: Callable[[], float]) -> None:
        sides: Sides = {"Flint": ours, "stock, two standbys and ANY 1": its}
        report(f"Scale {scale}: {title}", unit, alternate(sides, 1))

    def loading(server: Sql, settle: Callable[[], None]) -> float:
        return seconds(lambda: load(server, scale)) + seconds(settle) + seconds(quiesce)

    def scan(server: Sql) -> float:
        return seconds(lambda: server.sql(*SEQUENTIAL))

    compare(
        "load, until it is applied and on disk everywhere",
        "s",
        partial(loading, primary, partial(ingest_all, flint, primary)),
        partial(loading, stock.primary, stock.settle),
    )
    starts = []
    for _ in range(11):
        starts.append(seconds(lambda: flint.start("replica", **cache).sql(FIRST_ROW)))
        flint.run("endpoint", "delete", "replica")
    print(f"\nScale {scale}: a new replica's first row: {statistics.median(starts):.3f} s")
    replica = flint.start("replica", **cache)
    compare("first scan", "s", partial(scan, replica), partial(scan, stock.standbys[0]))
    rate = partial(pgbench_rate, duration=10)
    compare(
        "pgbench, 16 clients",
        "transactions a second",
        partial(rate, primary.url, "-c16", "-j2"),
        partial(rate, stock.primary.url, "-c16", "-j2"),
    )
    for role in "pageserver", "safekeeper":
        for process in flint.processes(role):
            print(f"  peak memory of {process['name']}: {peak_memory_mb(process['pid']):.0f} MB")
