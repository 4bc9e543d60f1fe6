"""Reads on a replica: from its buffers, in scans of the page server, and one page at a time."""

import random
import subprocess
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from benchmarks.peers import SEQUENTIAL, SERIAL, ingest_all, load, quiesce, stock_primary
from fixtures.computes import run
from fixtures.delay import distant_page_server
from fixtures.flint import Flint
from fixtures.measure import Sides, alternate, pgbench_rate, report, report_latencies, seconds
from fixtures.postgres import PlainDisk, Postgres, Sql, value

pytestmark = pytest.mark.timeout(1800)
SCANS = {
    "Sequential scan": SEQUENTIAL,
    "The second such scan, which fills the local cache": SEQUENTIAL * 2,
    "The third, which reads it": SEQUENTIAL * 3,
    "Bitmap scan of every third page": [
        SERIAL,
        "set enable_seqscan = off; set enable_indexscan = off",
        "select count(filler) from pgbench_accounts where aid % 183 = 0",
    ],
}
TOUCH_EVERY_PAGE = [
    "set enable_seqscan = off",
    "select count(filler) from pgbench_accounts where aid > 0",
]
VACUUM = ["vacuum (disable_page_skipping, index_cleanup off) pgbench_accounts"]


def test_warm_reads(cluster: Flint, plain: PlainDisk) -> None:
    """Scale 5 fits in shared buffers. At scale 30, the rest is in files in the OS cache."""
    stock = stock_primary(plain)
    standby, replica = plain.standby(stock), cluster.start("replica")
    for scale in 5, 30:
        for primary, follower in (cluster.primary, replica), (stock, standby):
            load(primary, scale)
            follower.catch_up(primary)
            follower.sql(*TOUCH_EVERY_PAGE * 2)
            pgbench_rate(follower.url, "-S", "-c4")
        quiesce()
        sides = {
            name: partial(pgbench_rate, it.url, "-S", "-c4", "-j2")
            for name, it in [("Flint replica", replica), ("stock standby", standby)]
        }
        report(f"pgbench -S, warm, scale {scale}", "queries a second", alternate(sides, 15))


def statement_seconds(server: Sql, statements: list[str]) -> list[float]:
    with server.connect() as session:
        return [seconds(partial(session.execute, it)) for it in statements]


def compare_cold_scans(cluster: Flint, stock: Postgres, standby: Postgres, link: str) -> None:
    def new_replica(statements: list[str]) -> float:
        taken = statement_seconds(cluster.start("replica"), statements)[-1]
        cluster.run("endpoint", "delete", "replica")
        return taken

    def restarted(server: Postgres, statements: list[str]) -> float:
        server.stop()
        return statement_seconds(server.start(), statements)[-1]

    for title, statements in SCANS.items():
        sides = {
            "Flint, a new replica": partial(new_replica, statements),
            "stock standby, files in the OS cache": partial(restarted, standby, statements),
        }
        report(f"{title}, {link}", "s", alternate(sides, 9))
    standby.stop()
    vacuums: Sides = {
        "Flint, a new primary": lambda: statement_seconds(cluster.primary.restart(), VACUUM)[-1],
        "stock, files in the OS cache": partial(restarted, stock, VACUUM),
    }
    report(f"Vacuum, {link}", "s", alternate(vacuums, 5))


def test_cold_scans(cluster: Flint, plain: PlainDisk) -> None:
    stock = stock_primary(plain)
    for primary in cluster.primary, stock:
        load(primary, 30)
        primary.sql("create index on pgbench_accounts (bid) where aid % 183 = 0", "checkpoint")
    standby = plain.standby(stock)
    ingest_all(cluster, cluster.primary)
    quiesce()
    compare_cold_scans(cluster, stock, standby, "over loopback")
    with distant_page_server(cluster, 0.001):
        compare_cold_scans(cluster, stock, standby, "with 1 ms of delay")
        cluster.down()


def test_table_larger_than_the_page_servers_cache(cluster: Flint, plain: PlainDisk) -> None:
    """Scale 60 is 768 MB, and the cache 256 MB. Each round reads a table that is just loaded."""
    stock, rounds = stock_primary(plain), 3
    standby = plain.standby(stock)
    scans = {
        "sequential": SEQUENTIAL,
        "index": [SERIAL, "set enable_bitmapscan = off", *TOUCH_EVERY_PAGE],
    }

    def three_scans(server: Sql, statements: list[str]) -> list[float]:
        return statement_seconds(server, statements + 2 * statements[-1:])[-3:]

    def new_replica(statements: list[str]) -> list[float]:
        load(cluster.primary, 60)
        ingest_all(cluster, cluster.primary)
        quiesce()
        taken = three_scans(cluster.start("replica"), statements)
        cluster.run("endpoint", "delete", "replica")
        return taken

    def restarted_standby(statements: list[str]) -> list[float]:
        load(stock, 60)
        stock.sql("checkpoint")
        standby.catch_up(stock)
        standby.stop()
        standby.start()
        quiesce()
        return three_scans(standby, statements)

    for kind, statements in scans.items():
        sides = {
            "Flint, a new replica": partial(new_replica, statements),
            "stock standby, files in the OS cache": partial(restarted_standby, statements),
        }
        samples = alternate(sides, rounds)
        for number, nth in enumerate(["first", "second", "third"]):
            times = {name: taken[number::3] for name, taken in samples.items()}
            report(f"Scale 60, just loaded: the {nth} {kind} scan", "s", times)


@pytest.fixture
def timed(flint: Flint, work_dir: Path) -> Iterator[Flint]:
    """With the functions of `timers.c`. A sandbox would not let them open a socket."""
    cluster = flint.configure(sandbox="off").up()
    library, headers = work_dir / "timers.so", run("pg_config", "--includedir-server").strip()
    flags = ["-shared", "-fPIC", "-O2", "-Wall", "-Werror", "-D_GNU_SOURCE", "-I", headers]
    subprocess.run(["cc", *flags, "-o", library, Path(__file__).with_name("timers.c")], check=True)
    for signature in "time_reads(regclass, int[])", "time_round_trips(int)":
        cluster.primary.sql(
            f"create function {signature} returns float8[] language c as '{library}'"
        )
    yield cluster


def test_one_page(timed: Flint) -> None:
    primary, pages, rounds = timed.primary, 2000, 11
    blocks = random.Random(1).sample(range(pages), pages)
    numbers = count()

    def new_table() -> str:
        """Each page has its first record and 19 more, which arrived apart."""
        name = f"t{next(numbers)}"
        primary.sql(
            f"create table {name} (k int, n int, pad text)",
            f"alter table {name} set (fillfactor = 10, autovacuum_enabled = off)",
            f"insert into {name} select k, 0, repeat('x', 500) from generate_series(1, {pages}) k",
            f"alter table {name} set (fillfactor = 100)",
            *[f"update {name} set n = n + 1, pad = ''"] * 19,
        )
        return name

    fresh = [new_table() for _ in range(rounds + 1)]
    ingest_all(timed, primary)
    quiesce()

    def on_new_replica(query: str, *params: object) -> list[float]:
        # With few buffers, their memory has been touched before, as on a server that has run.
        with timed.start("replica", shared_buffers="1MB").connect() as session:
            taken = value(session, query, *params)
        timed.run("endpoint", "delete", "replica")
        return list(taken)

    def reads(table: str) -> list[float]:
        return on_new_replica("select time_reads(%s, %s::int[])", table, blocks)

    cached = fresh.pop()
    reads(cached)
    bare = partial(on_new_replica, "select time_round_trips(%s)", pages)
    cases: Sides = {
        "in the page server's memory": partial(reads, cached),
        "rebuilt from 20 records": lambda: reads(fresh.pop()),
    }
    for title, side in cases.items():
        samples = alternate({"Flint": side, "a bare 8 kB round trip": bare}, rounds)
        report_latencies(f"One page, {title}", "microseconds", samples, rounds)
