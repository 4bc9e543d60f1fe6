"""What the sandbox costs, beside a second Flint whose agent has it off."""

import statistics
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from benchmarks.peers import FIRST_ROW, ingest_all, load, quiesce
from fixtures.computes import run
from fixtures.flint import Flint
from fixtures.measure import Samples, alternate, report, seconds

pytestmark = pytest.mark.timeout(1800)
STARTS, ROUNDS = 60, 8
PREWARM = "select pg_prewarm(oid) from pg_class where relname like 'pgbench%'"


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

    starts = alternate({name: partial(start, flint) for name, flint in sides.items()}, 101)
    report("A new replica's first row", "ms", starts)
    added = (one - other for one, other in zip(*starts.values(), strict=True))
    print(f"  median of the rounds' differences: {statistics.median(added):.1f} ms")


def rate(url: str, *flags: str) -> float:
    output = run("pgbench", "-n", "-M", "prepared", "-c4", *flags, url)
    return float(output.split("tps = ")[1].split()[0])


@pytest.mark.parametrize("flags", [["-S", "-t1000"], ["-t100"]], ids=["reads", "writes"])
def test_pgbench(sides: dict[str, Flint], flags: list[str]) -> None:
    """Many short rounds over several starts, because time and each start change the speed more."""
    rates: Samples = {name: [] for name in sides}
    ratios = []
    for _ in range(STARTS):
        primaries = {
            name: flint.primary.restart(shared_buffers="256MB") for name, flint in sides.items()
        }
        for primary in primaries.values():
            primary.sql("create extension if not exists pg_prewarm", PREWARM)
        runs = {name: partial(rate, primary.url, *flags) for name, primary in primaries.items()}
        turns = alternate(runs, ROUNDS)
        for name, values in turns.items():
            rates[name] += values
        sandboxed, plain = map(statistics.geometric_mean, turns.values())
        ratios.append(sandboxed / plain)
    report(f"pgbench {flags}, 4 clients", "transactions a second", rates)
    mean, margin = statistics.mean(ratios), 2 * statistics.stdev(ratios) / STARTS**0.5
    print(f"  mean of the starts' ratios: {mean:.3f}, with 95% confidence within {margin:.3f}")
