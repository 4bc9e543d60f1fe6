"""What fresh reads cost on a replica, with three safekeepers."""

import statistics
from functools import partial
from pathlib import Path

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from benchmarks.peers import load, quiesce
from fixtures.computes import counter, running
from fixtures.flint import Flint
from fixtures.measure import alternate, pgbench_rate, report

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("flags", [[], ["--tls"]], ids=["plain", "tls"])
def test_fresh_reads(flint: Flint, work_dir: Path, flags: list[str]) -> None:
    primary = flint.up("--safekeepers", 3, *flags).primary
    flint.allow_log("connection to client lost|unexpected EOF|reset by peer|Broken pipe")
    load(primary, 2)
    primary.sql("create extension flint", "create table probe (n int)")
    replica = flint.start("replica")
    options = f"{conninfo_to_dict(replica.url).get('options', '')} -cflint.fresh_reads=on"
    urls = {"fresh": make_conninfo(replica.url, options=options), "not fresh": replica.url}
    insert = work_dir / "insert.sql"
    insert.write_text("insert into probe values (1)")

    def read_rate(url: str, clients: int, duration: int = 1) -> float:
        return pgbench_rate(url, "-S", "-c", clients, "-j", min(clients, 2), duration=duration)

    read_rate(replica.url, 16)
    quiesce()

    reads = {name: partial(read_rate, url, 1) for name, url in urls.items()}
    rates = alternate({**reads, "commit": partial(pgbench_rate, primary.url, "-f", insert)}, 5)
    fresh, plain, commit = ([1e6 / it for it in side] for side in rates.values())
    times = {
        "what freshness adds to a read": [a - b for a, b in zip(fresh, plain, strict=True)],
        "a commit of one row": commit,
        "a read that is not fresh": plain,
    }
    report("One client on an idle branch", "µs", times)

    reads = {name: partial(read_rate, url, 16) for name, url in urls.items()}
    asked, rounds, seconds = counter(replica, "fresh_read_requests"), 21, 3
    rates = alternate({name: partial(it, seconds) for name, it in reads.items()}, rounds)
    report("16 readers on an idle branch", "reads a second", rates)
    each = (counter(replica, "fresh_read_requests") - asked) / (rounds * seconds)
    print(f"  reads for each question: {statistics.mean(rates['fresh']) / each:.1f}")

    with running("pgbench", "-n", "-Mprepared", "-N", "-c4", "-R500", "-T600", primary.url):
        report("16 readers beside 500 commits a second", "reads a second", alternate(reads, rounds))
