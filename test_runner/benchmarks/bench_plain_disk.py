"""The patches for index-only scans and for the WAL prefetcher, beside stock."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest

from fixtures.measure import Samples, alternate, pin, report, seconds
from fixtures.paths import PATCHED_PG, stock_pg
from fixtures.postgres import Connection, PlainDisk, buffers, explain
from fixtures.workloads import copy_of, crash_after_inserts, create_scattered, prefetches


def installs() -> dict[str, Path]:
    return {"patched": PATCHED_PG, "stock": stock_pg()}


def ms(session: Connection, query: str) -> float:
    return 1000 * seconds(lambda: session.execute(query))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("rows", [70_000, 270_000])
def test_scattered_index_only_scan(plain: PlainDisk, rows: int) -> None:
    settings = {"enable_seqscan": "off", "max_parallel_workers_per_gather": 0, "autovacuum": "off"}
    scattered, in_order = (f"select count({key}) from t" for key in "kn")
    one_row = "do $$ begin for i in 1..5000 loop perform k from t where k = 7; end loop; end $$"
    touched: Samples = {}
    lookups: dict[str, Callable[[], float]] = {}
    for name, install in installs().items():
        server = plain.primary(name, install, **settings)
        create_scattered(server, rows, "unlogged")
        server.sql("create index on t (n)")
        session = server.connect()
        pin(session.info.backend_pid)
        touched[name] = [buffers(explain(session, scattered)["Plan"])]
        lookups[name] = partial(ms, session, one_row)
        sides = {
            "scattered": partial(ms, session, scattered),
            "in heap order": partial(ms, session, in_order),
        }
        report(f"Index-only scan of {rows:,} pages, {name}", "ms", alternate(sides, 61))
    report("The scattered scan", "buffers", touched)
    report("5,000 index-only look-ups of one row", "ms", alternate(lookups, 61))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("rows", "indexes", "key", "rounds"),
    [(2_000_000, 0, "k", 1), (500_000, 8, "k", 1), (200_000, 4, "hashint4(k)", 15)],
)
def test_recovery_prefetch(
    plain: PlainDisk, rows: int, indexes: int, key: str, rounds: int
) -> None:
    crashed = crash_after_inserts(plain, rows, indexes, key)
    counts: Samples = {name: [] for name in installs()}

    def recover(name: str) -> float:
        with copy_of(plain, crashed, installs()[name]) as copy:
            # A client that keeps trying to connect would take time from recovery.
            copy.start(wait=False)
            pin(copy.pid)
            copy.wait_for_log("ready to accept connections")
            counts[name].append(prefetches(copy))
            [elapsed] = re.findall(r"redo done.*elapsed: ([\d.]+)", copy.log.read_text())
            return float(elapsed)

    times = alternate({name: partial(recover, name) for name in counts}, rounds)
    report(f"Recovery of {rows:,} rows with {indexes} indexes on {key}", "prefetches", counts)
    report("Its redo", "s", times)
