"""What the sandbox costs, beside a second Flint whose agent has it off."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from benchmarks.peers import FIRST_ROW, ingest_all, load, quiesce
from fixtures.computes import run
from fixtures.flint import Flint
from fixtures.measure import alternate, report, seconds

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def sides(cluster: Flint, work_dir: Path) -> Iterator[dict[str, Flint]]:
    with closing(Flint(work_dir / "open").configure(sandbox="off")) as other:
        both = {"sandboxed": cluster, "not sandboxed": other.up()}
        for flint in both.values():
            load(flint.primary, 10)
            ingest_all(flint, flint.primary)
        quiesce()
        yield both


def test_replica_start(sides: dict[str, Flint]) -> None:
    def start(flint: Flint) -> float:
        taken = seconds(lambda: flint.start("replica").value(FIRST_ROW))
        flint.run("endpoint", "delete", "replica", "--drain=0s")
        return taken * 1000

    starts = alternate({name: partial(start, flint) for name, flint in sides.items()}, 41)
    report("A new replica's first row", "ms", starts)


def rate(url: str, *flags: str) -> float:
    output = run("pgbench", "-n", "-M", "prepared", "-c4", *flags, url)
    return float(output.split("tps = ")[1].split()[0])


def test_pgbench(sides: dict[str, Flint]) -> None:
    """The rounds are many and short, because the machine's speed drifts by more than the cost."""
    for title, flags in ("Reads", ["-S", "-t1500"]), ("Writes", ["-t100"]):
        runs = {name: partial(rate, flint.primary.url, *flags) for name, flint in sides.items()}
        alternate(runs, 15)
        report(f"{title}, 4 clients", "transactions a second", alternate(runs, 121))
