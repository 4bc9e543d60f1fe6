"""What a branch costs: to make, to start, to restore, and to leave idle."""

import os
import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial

import pytest

from benchmarks.peers import FIRST_ROW, ingest_all, load, quiesce, stock_primary
from fixtures.computes import run
from fixtures.flint import Flint
from fixtures.history import megabytes, now
from fixtures.measure import alternate, report, seconds
from fixtures.postgres import PlainDisk, Sql
from fixtures.processes import stat_fields

pytestmark = pytest.mark.timeout(1200)
IDLE_SECONDS = 65


def usage(cluster: Flint) -> tuple[float, float, float]:
    """The services' resident megabytes, those on disk, and their share of a core while idle."""
    pids = [it["pid"] for it in cluster.processes() if it["role"] != "compute"]

    def total(*fields: int) -> int:
        return sum(int(stat[field]) for stat in map(stat_fields, pids) for field in fields)

    before = total(11, 12)
    time.sleep(IDLE_SECONDS)
    cpu = (total(11, 12) - before) / os.sysconf("SC_CLK_TCK") / IDLE_SECONDS
    folders = [
        cluster.dir / name for name in ["controller", "safekeeper-1", "pageserver-1", "objects"]
    ]
    return total(21) * os.sysconf("SC_PAGE_SIZE") / 2**20, megabytes(*folders), cpu


@pytest.mark.parametrize("scale", [1, 50])
def test_making_a_branch(cluster: Flint, scale: int) -> None:
    run("pgbench", "-i", "-q", "-s", scale, cluster.primary.url)
    cluster.start("caught-up").delete()
    for label, flags in [("at the end", []), ("at a time", ["--at", "now"])]:
        names = [f"b{len(flags)}-{number}" for number in range(30)]
        times = [seconds(partial(cluster.run, "branch", "create", it, *flags)) for it in names]
        median = statistics.median(times)
        print(f"\nscale {scale}, {label}: median {median:.4f} s, worst {max(times):.4f} s")
    starts = [seconds(partial(cluster.start, it, "--primary", "--branch", it)) for it in names[:5]]
    print(f"scale {scale}, its first primary: median {statistics.median(starts):.3f} s")


@pytest.mark.parametrize("scale", [1, 100])
def test_restoring_in_place(cluster: Flint, plain: PlainDisk, scale: int) -> None:
    """Each side undoes 1,000 transactions, and is timed until a query answers at the same URL."""
    main, stock = cluster.routed("--write"), stock_primary(plain)
    for server in main, stock:
        load(server, scale)
    cluster.run("branch", "replicas", "main", 1)
    stock.stop()
    base = plain.copy(stock.dir, "base", stock.install)
    stock.start()

    def undo(server: Sql, restore: Callable[[], object]) -> float:
        run("pgbench", "-n", "-c", 4, "-t", 250, server.url)
        quiesce()
        taken = seconds(lambda: (restore(), server.value(FIRST_ROW)))
        assert server.value("select count(*) from pgbench_history") == 0
        return taken

    def in_place() -> float:
        ingest_all(cluster, main)
        return undo(main, partial(cluster.run, "branch", "restore", "main", "--at", now(main)))

    def from_a_copy() -> None:
        stock.stop(immediate=True)
        shutil.rmtree(stock.dir)
        run("/bin/cp", "-a", base.dir, stock.dir)
        stock.start()

    sides: dict[str, Callable[[], float]] = {
        "flint branch restore, with a replica": in_place,
        "stock, from a local copy, with no replay": partial(undo, stock, from_a_copy),
    }
    samples = alternate(sides, 9)
    report(f"Restoring in place at scale {scale}", "s", samples)
    print(f"  Flint's worst: {max(next(iter(samples.values()))):.3f}")


def test_a_thousand_idle_branches(cluster: Flint) -> None:
    time.sleep(IDLE_SECONDS)
    before = usage(cluster)
    for number in range(1000):
        cluster.primary.flush_wal()
        cluster.api("PUT", f"/branches/b{number}")
    for label, (memory, disk, cpu) in [("none", before), ("1,000", usage(cluster))]:
        print(f"\n{label}: {memory:.1f} MB resident, {disk:.1f} MB on disk, {cpu:.2%} of a core")
