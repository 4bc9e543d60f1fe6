"""What the sandbox costs, beside a second Flint whose agent has it off."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from benchmarks.peers import FIRST_ROW, ingest_all, load, quiesce
from fixtures.flint import Flint
from fixtures.measure import alternate, pgbench_rate, report, seconds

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


def test_pgbench(sides: dict[str, Flint]) -> None:
    for title, flags in ("Reads", ["-S"]), ("Writes", []):
        urls = {name: flint.primary.url for name, flint in sides.items()}
        runs = {name: partial(pgbench_rate, url, "-c4", *flags) for name, url in urls.items()}
        alternate(runs, 3)
        report(f"{title}, 4 clients", "transactions a second", alternate(runs, 41))
