"""Time, memory and bytes written at two sizes of database.

Stock does the same work, since the machine itself slows down once its disk has to keep up.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import pytest

from benchmarks.peers import FIRST_ROW, SEQUENTIAL, StockQuorum, ingest_all, load, quiesce
from fixtures.computes import upload
from fixtures.flint import Flint
from fixtures.measure import (
    Sides,
    alternate,
    peak_memory_mb,
    pgbench_rate,
    report,
    seconds,
    written_bytes,
)
from fixtures.postgres import PlainDisk, Sql
from fixtures.wait import parse_lsn

PGBENCH_SECONDS = 120


@contextmanager
def counting_writes(cluster: Flint, title: str) -> Iterator[None]:
    """Prints what each server writes until all is uploaded, as a multiple of the WAL."""

    def counts() -> Counter[str]:
        upload(cluster)
        found = written_bytes()
        uploaded = int(cluster.metric("pageserver-1", "flint_pageserver_uploaded_bytes_total") or 0)
        # The object store is a folder, which the page server writes to itself.
        found["pageserver-1"] -= uploaded
        found["pageserver-1, to the object store"] = uploaded
        found["WAL"] = parse_lsn(cluster.primary.flush_wal())
        return found

    before = counts()
    yield
    written = counts() - before
    print(f"\n{title}: bytes written")
    for name, size in sorted(written.items()):
        print(f"  {name:44}{size / 1e6:9,.0f} MB   over the WAL: {size / written['WAL']:.2f}")


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("scale", [30, 300])
def test_page_store(flint: Flint, scale: int) -> None:
    primary = flint.up().primary
    with counting_writes(flint, f"Scale {scale}, the load"):
        load(primary, scale)
    quiesce()
    scans = []
    for _ in range(3):
        scans.append(seconds(partial(flint.start("replica").sql, *SEQUENTIAL)))
        flint.run("endpoint", "delete", "replica")
    print(f"A new replica's first scan: {statistics.median(scans):.2f} s")
    with counting_writes(flint, f"Scale {scale}, {PGBENCH_SECONDS} s of pgbench"):
        print(f"{pgbench_rate(primary.url, '-c16', '-j2', duration=PGBENCH_SECONDS):.0f} a second")
    print(f"Peak memory: {peak_memory_mb(flint.process('pageserver')['pid']):.0f} MB")

    times = []
    for _ in range(5):
        with flint.restarted("pageserver-1"):
            flint.wipe("pageserver-1")
            began = time.perf_counter()
        flint.start("replica").sql(FIRST_ROW)
        times.append(time.perf_counter() - began)
        flint.run("endpoint", "delete", "replica")
    median, worst = statistics.median(times), max(times)
    print(f"From an empty disk to a first row: median {median:.2f} s, worst {worst:.2f} s")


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
