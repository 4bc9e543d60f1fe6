"""Reads that come from the object store, or from far up a line of branches."""

import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from benchmarks.peers import SEQUENTIAL, ingest_all, load, quiesce
from fixtures import seaweedfs
from fixtures.computes import upload
from fixtures.delay import delayed_link
from fixtures.flint import Flint
from fixtures.measure import Sides, alternate, cpu_seconds, report, seconds
from fixtures.ports import free_port

pytestmark = pytest.mark.timeout(1800)


def first_scan(cluster: Flint, *flags: str) -> tuple[float, float]:
    """The seconds that a new replica's scan takes, and those of the page server's CPU."""
    pid = cluster.process("pageserver")["pid"]
    with cluster.start("replica", *flags).connect() as session:
        before = cpu_seconds(pid)
        taken = seconds(lambda: [session.execute(it) for it in SEQUENTIAL])
        used = cpu_seconds(pid) - before
    cluster.run("endpoint", "delete", "replica")
    return taken, used


def test_a_hundred_branches_deep(cluster: Flint) -> None:
    """The table has 40 MB, and each branch changes 20 rows. The page server has just started."""
    load(cluster.primary, 3)
    parent = "main"
    for depth in range(100):
        primary = cluster.fork(f"b{depth}", "--from", parent)
        changed = f"select k * 14_983 + {depth * 149} from generate_series(0, 19) k"
        primary.sql(f"update pgbench_accounts set abalance = 1 where aid in ({changed})")
        primary.delete()
        parent = f"b{depth}"
    upload(cluster)

    def cpu(branch: str) -> float:
        cluster.kill("pageserver")
        return 1000 * first_scan(cluster.up(), "--branch", branch)[1]

    sides: Sides = {"100 deep": partial(cpu, parent), "main": partial(cpu, "main")}
    report("The page server's CPU for a first scan", "ms", alternate(sides, 9))


@pytest.mark.usefixtures("network")
def test_scan_of_evicted_pages(work_dir: Path) -> None:
    """Scale 60 is 768 MB. Each request to SeaweedFS takes 20 ms longer."""
    port = free_port()
    with (
        seaweedfs.seaweedfs(work_dir / "s3") as environment,
        delayed_link(port, 8333, 0.02),
        closing(Flint(work_dir / "flint", env=environment)) as cluster,
    ):
        cluster.up("--object-store", seaweedfs.URL.replace("8333", str(port)))
        load(cluster.primary, 60)
        ingest_all(cluster, cluster.primary)
        upload(cluster)
        quiesce()

        def scan(evicts: bool) -> float:
            cluster.kill("pageserver")
            if evicts:
                shutil.rmtree(cluster.dir / "pageserver-1/cache")
            return first_scan(cluster.up())[0]

        sides: Sides = {"from S3": partial(scan, True), "from the disk": partial(scan, False)}
        report("A new replica's first scan", "s", alternate(sides, 5))
