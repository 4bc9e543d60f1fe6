"""How long nothing can commit while a followed import is cut over, beside stock's switchover."""

import time
from collections.abc import Callable
from functools import partial
from itertools import count

import pytest

from fixtures.computes import run, running
from fixtures.flint import Flint
from fixtures.following import SOURCE_LOG
from fixtures.measure import alternate, report, seconds
from fixtures.paths import stock_pg
from fixtures.postgres import PlainDisk, Postgres, Sql
from fixtures.transfer import start_tenant

pytestmark = pytest.mark.timeout(1800)
HISTORY = "select count(*), sum(delta) from pgbench_history"


def under_load(source: Sql, successor: Sql, switch: Callable[[], object]) -> float:
    """The time from the request until the successor has committed."""
    with running("pgbench", "-c8", "-T600", source.url):
        time.sleep(10)
        return seconds(lambda: (switch(), successor.sql("create table first_commit ()")))


def test_cutover_under_pgbench(cluster: Flint, plain: PlainDisk) -> None:
    plain.allow_log(SOURCE_LOG, "connection to client lost", "WAL stream|to (the )?primary")
    numbers = count()

    def new_source() -> Postgres:
        source = plain.primary(f"source{next(numbers)}", stock_pg(), fsync="on")
        run("pgbench", "-i", "-q", "-s", 20, source.url)
        return source

    def flint() -> float:
        source = new_source()
        name = source.dir.name
        cluster.run("import", name, "--from", source.url, "--follow")
        replica = start_tenant(cluster, name, "replica")
        promote = partial(cluster.run, "--tenant", name, "endpoint", "promote", "replica")
        elapsed = under_load(source, replica, promote)
        assert replica.sql(HISTORY) == source.sql(HISTORY)
        cluster.run("tenant", "delete", name, "--now")
        source.stop()
        return elapsed

    def stock() -> float:
        source = new_source()
        standby = plain.standby(source, f"{source.dir.name}-standby")

        def switch() -> None:
            source.stop()
            standby.promote()

        elapsed = under_load(source, standby, switch)
        standby.stop()
        return elapsed

    sides = {"Flint, endpoint promote": flint, "stock, fast shutdown and promotion": stock}
    samples = alternate(sides, 3)
    report("From the request to the first commit on the new primary", "s", samples)
    print(f"  Flint's longest: {max(samples['Flint, endpoint promote']):.3f}")
