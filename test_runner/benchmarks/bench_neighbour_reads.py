"""One tenant's cold pages and ingest, while another tenant works the same page server."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count
from pathlib import Path

import pytest
from psycopg.errors import QueryCanceled

from benchmarks.peers import ingest_all, quiesce
from fixtures.computes import NO_CACHES, main_branch, restart_primary, running
from fixtures.flint import Endpoint, Flint
from fixtures.measure import p99, report, seconds
from fixtures.postgres import value
from fixtures.transfer import start_tenant
from fixtures.wait import parse_lsn, wait_until

pytestmark = pytest.mark.timeout(1800)
PAGES, ROUNDS, SESSIONS = 1000, 3, 16
# A backend reads one page at a time with some work in between, and so finds its CPU taken.
PAUSE_SECONDS = 0.001
# About 600 MB
BULK = "insert into bulk select k, repeat('x', 550) from generate_series(1, 1000000) k"
FIGURES: dict[str, Callable[[list[float]], float]] = {"median": statistics.median, "p99": p99}
Load = Callable[[], AbstractContextManager[object]]


def new_table(primary: Endpoint, name: str) -> str:
    """Each page has its first record and 19 more, which arrived apart."""
    primary.sql(
        f"create table {name} (k int, n int, pad text)",
        f"alter table {name} set (fillfactor = 10, autovacuum_enabled = off)",
        f"insert into {name} select k, 0, repeat('x', 500) from generate_series(1, {PAGES}) k",
        f"alter table {name} set (fillfactor = 100)",
        *[f"update {name} set n = n + 1, pad = ''"] * 19,
    )
    return name


def cold_pages(primary: Endpoint, table: str) -> list[float]:
    """The microseconds that a backend waits for each page, which no cache has."""
    timed = """select extract(epoch from clock_timestamp() - began)::float8 * 1e6
               from (select began, get_raw_page(%s, %s)
                     from (select clock_timestamp() began offset 0) a offset 0) b"""
    taken = []
    with primary.connect() as session:
        session.execute(f"select pg_buffercache_evict_relation('{table}')")
        for block in random.Random(1).sample(range(PAGES), PAGES):
            taken.append(value(session, timed, table, block))
            time.sleep(PAUSE_SECONDS)
    return taken


def test_cold_page_beside_a_neighbour(flint: Flint, work_dir: Path) -> None:
    """The page server's cache is 112 MB, and the table that the neighbour scans is 180 MB."""
    cluster = flint.configure(memory_mb=256).up()
    cluster.allow_log("connection to client lost|could not send data to client|Connection reset")
    cluster.allow_log("canceling statement due to user request")
    primary = restart_primary(cluster, **{"flint.local_cache_size": 0})
    cluster.run("tenant", "create", "hog")
    flags = [word for name, it in NO_CACHES.items() for word in ("-c", f"{name}={it}")]
    hog = start_tenant(cluster, "hog", "primary", *flags, "-c", "shared_buffers=32MB")
    own, hogs = main_branch(cluster), main_branch(cluster, "hog")
    hog.sql(
        "create table bulk (k int, pad text) with (autovacuum_enabled = off)",
        "create table scanned as select k, repeat('x', 550) from generate_series(1, 300000) k",
    )
    tables = iter([new_table(primary, f"t{number}") for number in range(3 * ROUNDS)])
    scan = work_dir / "scan.sql"
    scan.write_text(
        "set max_parallel_workers_per_gather = 0; set synchronize_seqscans = off;"
        "select count(*) from scanned"
    )
    active = (
        "select count(*) from pg_stat_activity where state = 'active' and query like '%scanned'"
    )

    @contextmanager
    def bulk_load() -> Iterator[None]:
        with hog.connect() as session, ThreadPoolExecutor() as threads:
            # The insert is repeated, so that it outlasts the measurement.
            start, load = hogs.ingested(), threads.submit(session.execute, ";".join([BULK] * 5))
            wait_until(lambda: hogs.ingested() > start + 150e6, "the load to get going")
            yield
            session.cancel()
            assert isinstance(load.exception(), QueryCanceled), "the load ended too early"
        hog.sql("truncate bulk")

    @contextmanager
    def cold_scans() -> Iterator[None]:
        with running("pgbench", "-n", "-T600", f"-c{SESSIONS}", "-f", scan, hog.url):
            wait_until(lambda: hog.value(active) >= SESSIONS - 2, "the scans to begin")
            yield
        wait_until(lambda: hog.value(active) == 0, "the scans to end")

    def ingest_wait(number: int) -> float:
        """The milliseconds from a commit until the page server can be read at it."""
        primary.sql(f"select pg_logical_emit_message(true, '', '{number}')")
        lsn = parse_lsn(primary.flush_wal())
        with own.connect() as client:
            return 1000 * seconds(partial(client.csn, 0, lsn))

    loads: dict[str, Load] = {
        "beside inserts of 600 MB": bulk_load,
        f"beside {SESSIONS} sessions' cold scans": cold_scans,
        "quiet": nullcontext,
    }
    pages: dict[str, list[list[float]]] = {name: [] for name in loads}
    waits: dict[str, list[float]] = {name: [] for name in loads}
    numbers = count()
    for _ in range(ROUNDS):
        for name, load in loads.items():
            ingest_all(cluster, primary)
            hogs.wait_for(parse_lsn(hog.flush_wal()))
            quiesce()
            with load():
                pages[name].append(cold_pages(primary, next(tables)))
                waits[name].append(max(ingest_wait(next(numbers)) for _ in range(5)))
    for name in list(loads)[:-1]:
        for title, figure in FIGURES.items():
            samples = {side: [figure(it) for it in pages[side]] for side in (name, "quiet")}
            report(f"A cold page: {title}", "microseconds", samples)
    report("The longest wait for ingest after a commit", "ms", waits)
