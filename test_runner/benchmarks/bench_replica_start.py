"""A new replica, from the request to the first row of a user table."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from benchmarks.peers import FIRST_ROW, ingest_all, load, quiesce, stock_primary
from fixtures.computes import open_subtransactions, run, running
from fixtures.flint import Flint
from fixtures.measure import Samples, Sides, alternate, memory_mb, p99, report, seconds
from fixtures.postgres import PlainDisk, Postgres, Sql

SUBTRANSACTIONS = 1_000_000
FLOOR = "stock: restart on its own files"


def seconds_to_first_row(start: Callable[[], Sql]) -> float:
    return seconds(lambda: start().value(FIRST_ROW))


def restart_seconds(standby: Postgres) -> float:
    """Watches its lock file as `pg_ctl` does, but closely, so that polling adds little."""

    def start() -> Sql:
        lock_file = standby.start(wait=False).dir / "postmaster.pid"
        while not (lock_file.exists() and "ready" in lock_file.read_text()):
            time.sleep(0.0005)
        return standby

    taken = seconds_to_first_row(start)
    standby.stop()
    return taken


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("scale", [10, 100])
def test_new_replica(cluster: Flint, plain: PlainDisk, scale: int) -> None:
    cluster.allow_log("connection to client lost|unexpected EOF|reset by peer")
    stock, primary = stock_primary(plain), cluster.primary
    for server in stock, primary:
        load(server, scale)
        server.sql("checkpoint")
    stopped = plain.standby(stock, "stopped")
    stopped.stop()
    ingest_all(cluster, primary)
    quiesce()

    def flint_replicas(count: int) -> float:
        names = [f"replica-{number}" for number in range(count)]
        with ThreadPoolExecutor(count) as threads:
            taken = seconds(
                lambda: list(threads.map(lambda it: cluster.start(it).value(FIRST_ROW), names))
            )
        for name in names:
            cluster.run("endpoint", "delete", name)
        return taken

    def stock_from_backup() -> float:
        taken = seconds_to_first_row(lambda: plain.standby(stock, f"standby-{len(plain.servers)}"))
        plain.servers[-1].stop(immediate=True)
        plain.servers[-1].remove()
        return taken

    def compare(title: str) -> None:
        one = {"Flint: new replica": partial(flint_replicas, 1)}
        samples = alternate({**one, FLOOR: partial(restart_seconds, stopped)}, 101)
        report(f"First row at scale {scale}, {title}", "s", samples)
        worst, floor = p99(samples["Flint: new replica"]), statistics.median(samples[FLOOR])
        print(f"  Flint's p99: {worst:.3f}, which is {worst / floor:.2f} times stock's median")

    compare("idle")
    with running("pgbench", "-n", "-Mprepared", "-c4", "-R1000", "-T1000", primary.url):
        compare("amid 1,000 transactions a second")
    ten = {"Flint: all ten": partial(flint_replicas, 10), FLOOR: partial(restart_seconds, stopped)}
    report(f"Ten replicas at once, at scale {scale}", "s", alternate(ten, 9))
    new: Sides = {
        "Flint": partial(flint_replicas, 1),
        "stock: base backup and start": stock_from_backup,
    }
    report(f"First row at scale {scale}, from nothing", "s", alternate(new, 3))


@pytest.mark.timeout(1800)
def test_new_replica_amid_subtransactions(cluster: Flint, second_cluster: Flint) -> None:
    clusters = {f"{SUBTRANSACTIONS:,} subtransactions open": cluster, "none": second_cluster}
    memory: Samples = {name: [] for name in clusters}
    for each in clusters.values():
        run("pgbench", "-i", each.primary.url)
        each.primary.sql("create table t (k int)")

    def new_replica(name: str) -> float:
        taken = seconds_to_first_row(lambda: clusters[name].start("replica"))
        replica = clusters[name].endpoint("replica")
        with replica.connect() as session:
            assert session.execute("select count(*) from t").fetchall() == [(0,)]
            memory[name].append(memory_mb(replica.pid))
        clusters[name].run("endpoint", "delete", "replica")
        return taken

    # Both tables get as many rows, so that the scans fill as many buffers.
    second_cluster.primary.sql(
        "alter table t set (autovacuum_enabled = off)",
        "begin",
        f"insert into t select generate_series(1, {SUBTRANSACTIONS})",
        "rollback",
    )
    second_cluster.primary.flush_wal()
    with cluster.primary.begin() as writer:
        open_subtransactions(writer, SUBTRANSACTIONS)
        cluster.primary.flush_wal()
        times = alternate({name: partial(new_replica, name) for name in clusters}, 31)
    report("First row of a new replica", "s", times)
    report("Its memory after a scan of the uncommitted rows", "MB", memory)
