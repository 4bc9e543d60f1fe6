"""One tenant's commits while another loads data in bulk, beside two stock clusters on one disk."""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from benchmarks.peers import ingest_all, quiesce, stock_primary
from fixtures.flint import Flint
from fixtures.measure import p99, seconds
from fixtures.postgres import Connection, PlainDisk, Sql
from fixtures.transfer import start_tenant

pytestmark = pytest.mark.timeout(1800)
MEGABYTES = int(os.environ.get("FLINT_BULK_MEGABYTES", 600))
ROUNDS = int(os.environ.get("FLINT_BULK_ROUNDS", 3))
QUIET_SECONDS = 4
# Without a pause, a run of quick commits in a lull would outvote the long waits.
PAUSE_SECONDS = 0.002
# After this much silence, a neighbour no longer narrows a tenant's share of the safekeepers' log.
NEIGHBOUR_SECONDS = 7
ROWS = f"select k, repeat('x', 1000) from generate_series(1, {MEGABYTES * 1000}) k"


def commit_until(session: Connection, is_over: Callable[[], bool]) -> list[float]:
    """The milliseconds of each of a run of commits."""
    times = []
    while not is_over():
        times.append(1000 * seconds(lambda: session.execute("insert into small values (1)")))
        time.sleep(PAUSE_SECONDS)
    return times


def measure(title: str, small: Sql, bulk: Sql, settle: Callable[[], None]) -> None:
    bulk.sql("create table big (k int, filler text) with (autovacuum_enabled = off)")
    load = partial(seconds, lambda: bulk.sql(f"insert into big {ROWS}"))

    def empty() -> None:
        bulk.sql("truncate big", "checkpoint")
        settle()
        quiesce()

    alone = []
    for _ in range(ROUNDS):
        alone.append(load())
        empty()
    small.sql("create table small (k int) with (autovacuum_enabled = off)")
    quiet, busy, beside = [], [], []
    with small.connect() as session, ThreadPoolExecutor() as threads:
        for _ in range(ROUNDS):
            quiet += commit_until(session, threads.submit(time.sleep, QUIET_SECONDS).done)
            loading = threads.submit(load)
            busy += commit_until(session, loading.done)
            beside.append(loading.result())
            empty()

    print(f"\n{title}: a single-row commit beside an insert of {MEGABYTES} MB (rounds: {ROUNDS})")
    for name, figure in ("median", statistics.median), ("p99", p99), ("mean", statistics.mean):
        before, during = figure(quiet), figure(busy)
        print(
            f"  {name:7}{before:8.3f} ms quiet,{during:8.3f} ms beside: {during / before:.1f} times"
        )
    print(f"  slowest{max(quiet):8.3f} ms quiet,{max(busy):8.3f} ms beside")
    first, second = statistics.median(alone), statistics.median(beside)
    print(f"  insert {first:8.3f} s alone, {second:8.3f} s beside: {second / first:.1f} times")


@pytest.mark.parametrize("safekeepers", [1, 3])
def test_two_tenants(flint: Flint, safekeepers: int) -> None:
    bulk = flint.up("--safekeepers", safekeepers).primary
    flint.run("tenant", "create", "small")
    small = start_tenant(flint, "small")
    time.sleep(NEIGHBOUR_SECONDS)
    measure(f"Flint, safekeepers: {safekeepers}", small, bulk, partial(ingest_all, flint, bulk))


def test_two_stock_clusters(plain: PlainDisk) -> None:
    small, bulk = stock_primary(plain, "small"), stock_primary(plain, "bulk")
    measure("Two stock clusters on one disk", small, bulk, lambda: None)
