"""What a branch costs: to make, to start, and to leave idle."""

import os
import statistics
import time
from functools import partial

import pytest

from fixtures.computes import run
from fixtures.flint import Flint
from fixtures.history import megabytes
from fixtures.measure import seconds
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


def test_a_thousand_idle_branches(cluster: Flint) -> None:
    time.sleep(IDLE_SECONDS)
    before = usage(cluster)
    for number in range(1000):
        cluster.primary.flush_wal()
        cluster.api("PUT", f"/branches/b{number}")
    for label, (memory, disk, cpu) in [("none", before), ("1,000", usage(cluster))]:
        print(f"\n{label}: {memory:.1f} MB resident, {disk:.1f} MB on disk, {cpu:.2%} of a core")
