"""Index-only scans that jump between visibility map pages, beside stock."""

from collections.abc import Callable
from functools import partial

import pytest

from fixtures.computes import stock_standby
from fixtures.flint import Endpoint, Flint
from fixtures.measure import Samples, alternate, pin, report, seconds
from fixtures.paths import PATCHED_PG, stock_pg
from fixtures.postgres import Connection, PlainDisk, Sql, buffers, explain
from fixtures.workloads import create_scattered

SCATTERED, IN_ORDER = (f"select count({key}) from t" for key in "kn")
ONE_ROW = "do $$ begin for i in 1..5000 loop perform k from t where k = 7; end loop; end $$"

pytestmark = [pytest.mark.timeout(1800), pytest.mark.parametrize("rows", [70_000, 270_000])]


def ms(session: Connection, query: str) -> float:
    return 1000 * seconds(lambda: session.execute(query))


def compare(servers: dict[str, Sql], rows: int) -> None:
    touched: Samples = {}
    scans: dict[str, Callable[[], float]] = {}
    lookups: dict[str, Callable[[], float]] = {}
    for name, server in servers.items():
        session = server.connect(options="-c enable_seqscan=0 -c max_parallel_workers_per_gather=0")
        backend = session.info.backend_pid
        pin(server.host_pid(backend) if isinstance(server, Endpoint) else backend)
        plan = explain(session, SCATTERED)["Plan"]
        assert plan["Plans"][0]["Heap Fetches"] == 0
        touched[name] = [buffers(plan)]
        scattered, in_order = partial(ms, session, SCATTERED), partial(ms, session, IN_ORDER)
        scans[name], lookups[name] = scattered, partial(ms, session, ONE_ROW)
        sides = {"scattered": scattered, "in heap order": in_order}
        report(f"Index-only scan of {rows:,} pages, {name}", "ms", alternate(sides, 61))
    report("The scattered scan", "buffers", touched)
    report("The scattered scan", "ms", alternate(scans, 61))
    report("5,000 index-only look-ups of one row", "ms", alternate(lookups, 61))


def test_plain_disk(plain: PlainDisk, rows: int) -> None:
    servers: dict[str, Sql] = {}
    for name, install in ("patched", PATCHED_PG), ("stock", stock_pg()):
        servers[name] = plain.primary(name, install, autovacuum="off")
        create_scattered(servers[name], rows, "unlogged")
        servers[name].sql("create index on t (n)")
    compare(servers, rows)


def test_replica(cluster: Flint, plain: PlainDisk, rows: int) -> None:
    primary = cluster.primary.restart(autovacuum="off")
    stock = stock_standby(cluster, plain)
    create_scattered(primary, rows)
    primary.sql("create index on t (n)")
    stock.catch_up(primary)
    compare({"Flint replica": cluster.start("replica"), "stock standby": stock}, rows)
