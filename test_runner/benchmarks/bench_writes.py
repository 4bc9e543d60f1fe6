"""Writes through three safekeepers, beside stock Postgres with the same durability."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import pytest

from benchmarks.peers import StockQuorum, ingest_all, load, quiesce, stock_primary
from fixtures.computes import running
from fixtures.flint import Flint
from fixtures.measure import (
    Sides,
    alternate,
    demote,
    pgbench_rate,
    report,
    report_latencies,
    seconds,
    written_bytes,
)
from fixtures.postgres import PlainDisk, Sql, value
from fixtures.wait import parse_lsn, wait_until

pytestmark = pytest.mark.timeout(1800)
SCALE = 20
PEER = "stock, two standbys and ANY 1"


def test_pgbench(flint: Flint, plain: PlainDisk) -> None:
    primary = flint.up("--safekeepers", 3).primary
    stock, alone = StockQuorum(plain), stock_primary(plain, "alone")
    sides: dict[str, tuple[Sql, Callable[[], None]]] = {
        "Flint": (primary, partial(ingest_all, flint, primary)),
        PEER: (stock.primary, stock.settle),
        "stock alone": (alone, lambda: None),
    }

    def bulk_load(server: Sql, settle: Callable[[], None]) -> float:
        server.sql("drop table if exists pgbench_accounts", "checkpoint")
        settle()
        quiesce()
        return seconds(lambda: load(server, SCALE)) + seconds(settle)

    def rate(server: Sql, settle: Callable[[], None], clients: int, duration: int = 3) -> float:
        result = pgbench_rate(server.url, "-c", clients, "-j", min(clients, 2), duration=duration)
        settle()
        return result

    loads = {name: partial(bulk_load, *side) for name, side in sides.items()}
    report(f"Bulk load of scale {SCALE}, until it is applied everywhere", "s", alternate(loads, 5))
    # Stock writes an image of each page at its first change after a checkpoint.
    for side in sides.values():
        rate(*side, 16, duration=8)
    quiesce()
    for clients in 1, 16:
        rates = {name: partial(rate, *side, clients) for name, side in sides.items()}
        report(f"pgbench, clients: {clients}", "transactions a second", alternate(rates, 7))


def test_bytes_written(flint: Flint) -> None:
    """Counts until the safekeepers' logs are empty, so that nothing is still to be copied."""
    primary = flint.up("--safekeepers", 3).primary
    start, before = parse_lsn(primary.flush_wal()), written_bytes()
    load(primary, 100)
    ingest_all(flint, primary)
    wal_bytes = parse_lsn(primary.flush_wal()) - start

    def log_bytes() -> int:
        with suppress(FileNotFoundError):
            return sum(it.stat().st_size for it in flint.dir.glob("safekeeper-*/log/*"))
        return wal_bytes

    wait_until(lambda: log_bytes() < 8 << 20, "the logs to be purged", timeout=120)
    written = written_bytes() - before
    uploaded = sum(it.stat().st_size for it in flint.dir.glob("objects/v1/wal/*/*/*"))
    print(f"\nA load of scale 100, as multiples of its {wal_bytes >> 20} MB of WAL")
    for name in sorted(it for it in written if it.startswith("safekeeper")):
        print(f"  written by {name:33}{written[name] / wal_bytes:12.3f}")
    print(f"  {'uploaded by the leader, and counted above':44}{uploaded / wal_bytes:12.3f}")


def test_commit_order(flint: Flint) -> None:
    primary = flint.up("--safekeepers", 3).primary
    load(primary, SCALE)
    pgbench_rate(primary.url, "-c", 16, "-j", 2, duration=5)
    quiesce()
    for clients in 1, 16:
        urls = {it: f"{primary.url}?options=-cflint.ordered_commits%3D{it}" for it in ("on", "off")}
        rates = {
            f"flint.ordered_commits = {name}": partial(
                pgbench_rate, url, "-c", clients, "-j", min(clients, 2)
            )
            for name, url in urls.items()
        }
        report(f"pgbench, clients: {clients}", "transactions a second", alternate(rates, 21))


def test_commit_to_visible(flint: Flint, plain: PlainDisk) -> None:
    """From sending a commit to the answer of the first query on a replica that shows it."""
    flint.up("--safekeepers", 3).allow_log("connection to client lost|unexpected EOF|reset by peer")
    plain.allow_log(*flint.allowed)
    stock = StockQuorum(plain)
    for server in flint.primary, stock.primary:
        load(server, 10)
        server.sql("create table probe as select 0 n")
    stock.settle()
    quiesce()

    def delays(primary: Sql, replica: Sql) -> list[float]:
        taken = []
        writing = running("pgbench", "-n", "-Mprepared", "-c4", "-R500", "-T600", primary.url)
        with writing, primary.connect() as writer, replica.connect() as reader:
            value(reader, "select n from probe")
            for _ in range(500):
                time.sleep(0.007)
                writer.execute("begin")
                wanted = value(writer, "update probe set n = n + 1 returning n")
                began = time.perf_counter()
                writer.execute("commit")
                while value(reader, "select n from probe") < wanted:
                    time.sleep(0.0001)
                taken.append((time.perf_counter() - began) * 1000)
        return taken

    def on_new_replica() -> list[float]:
        """A replica streams from any safekeeper, and a follower is one hop further away."""
        replica = flint.start("replica")
        taken = delays(flint.primary, replica)
        flint.run("endpoint", "delete", replica.name)
        return taken

    sides: Sides = {
        "Flint": on_new_replica,
        PEER: partial(delays, stock.primary, stock.standbys[0]),
    }
    report_latencies("Commit to visible, at 500 a second", "ms", alternate(sides, 9), 9)


def test_idle_replicas(flint: Flint, plain: PlainDisk) -> None:
    """Replicas that run only on a free core stand for replicas on hosts of their own."""
    flint.up("--safekeepers", 3).allow_log("connection to client lost|unexpected EOF|reset by peer")
    primary, stock = flint.primary, StockQuorum(plain)
    added = [plain.backup(stock.primary, f"added-{it}") for it in range(4)]
    for server in added:
        server.configure(primary_conninfo=f"{stock.primary.url}?application_name=added")
    for server in stock.standbys:
        server.stop()
        server.configure(cluster_name="member")
    stock.primary.configure(synchronous_standby_names="ANY 1 (member)")
    stock.primary.sql("select pg_reload_conf()")
    for server in stock.standbys:
        server.start()
    for each in primary, stock.primary:
        each.sql("create table t (k int)")

    def commits(server: Sql) -> float:
        with server.connect() as session:
            insert = partial(session.execute, "insert into t values (1)")
            taken = []
            for _ in range(500):
                time.sleep(0.002)
                taken.append(seconds(insert) * 1000)
        return statistics.median(taken)

    def flint_with_replicas(place: Callable[[int], None]) -> float:
        replicas = [flint.start(f"replica-{it}") for it in range(len(added))]
        for replica in replicas:
            replica.catch_up(primary)
            place(replica.pid)
        taken = commits(primary)
        for replica in replicas:
            flint.run("endpoint", "delete", replica.name)
        return taken

    def stock_with_standbys(place: Callable[[int], None]) -> float:
        for server in added:
            server.start().catch_up(stock.primary)
            place(server.pid)
        taken = commits(stock.primary)
        for server in added:
            server.stop()
        return taken

    for name, loaded, server_alone in [
        ("Flint", flint_with_replicas, primary),
        (PEER, stock_with_standbys, stock.primary),
    ]:
        for where, place in ("on free cores", demote), ("sharing the cores", lambda _: None):
            sides: Sides = {
                f"four more replicas, {where}": partial(loaded, place),
                "none": partial(commits, server_alone),
            }
            report(f"Median commit, {name}", "ms", alternate(sides, 7))
