"""The WAL prefetcher, in crash recovery on a plain disk and on a replica that catches up."""

import re
import time
from functools import partial

import pytest

from fixtures.computes import evict, evict_buffers, restart_primary, stock_standby
from fixtures.flint import Endpoint, Flint
from fixtures.measure import Samples, alternate, make_cold, pin, report
from fixtures.paths import PATCHED_PG, stock_pg
from fixtures.postgres import PlainDisk, Postgres, value
from fixtures.workloads import build_backlog, copy_of, crash_after_inserts, prefetches

# The case that was reported on pgsql-hackers. There it had 10 GB of WAL, and here each
# statement writes 0.13 GB. In both, shared buffers can hold the whole table.
BULK_TABLE = "create table t (id bigint, val1 int, val2 int, payload text)"
BULK_INSERT = """insert into t select g, (g * 7 + 13) % 100000, (g * 31 + 17) % 100000,
                   repeat(chr(65 + g % 26), 60) from generate_series(1, 1000000) g"""
BULK_SETTINGS = {"shared_buffers": "1GB", "max_wal_size": "4GB", "maintenance_io_concurrency": 50}

RANDOM_UPDATES = """
    do $$ declare chosen int; begin for i in 1..10000 loop
      chosen := random(1, 280000); update t set v = v + 1 where k = chosen; commit;
    end loop; end $$"""

Standbys = dict[str, Endpoint | Postgres]

pytestmark = pytest.mark.timeout(1800)


def time_recovery(plain: PlainDisk, crashed: Postgres, title: str, rounds: int, cold: bool) -> None:
    installs = {"patched": PATCHED_PG, "stock": stock_pg()}
    counts: Samples = {name: [] for name in installs}

    def recover(name: str) -> float:
        with copy_of(plain, crashed, installs[name]) as copy:
            if cold:
                make_cold(copy.dir)
            # A client that keeps trying to connect would take time from recovery.
            copy.start(wait=False)
            pin(copy.pid)
            copy.wait_for_log("ready to accept connections")
            counts[name].append(prefetches(copy))
            [elapsed] = re.findall(r"redo done.*elapsed: ([\d.]+)", copy.log.read_text())
            return float(elapsed)

    times = alternate({name: partial(recover, name) for name in counts}, rounds)
    report(title, "prefetches", counts)
    report("Its redo", "s", times)


@pytest.mark.parametrize(
    ("rows", "indexes", "key", "rounds"),
    [(2_000_000, 0, "k", 1), (500_000, 8, "k", 1), (200_000, 4, "hashint4(k)", 15)],
)
def test_recovery_with_few_buffers(
    plain: PlainDisk, rows: int, indexes: int, key: str, rounds: int
) -> None:
    crashed = crash_after_inserts(plain, rows, indexes, key)
    title = f"Recovery of {rows:,} rows with {indexes} indexes on {key}"
    time_recovery(plain, crashed, title, rounds, cold=False)


def test_cold_recovery_of_bulk_inserts(plain: PlainDisk) -> None:
    crashed = plain.primary("crashed", stock_pg(), autovacuum="off", **BULK_SETTINGS)
    crashed.sql(BULK_TABLE, "checkpoint", BULK_INSERT, BULK_INSERT)
    crashed.stop(immediate=True)
    time_recovery(plain, crashed, "Recovery of 2,000,000 rows from a cold disk", 7, cold=True)


def start_standbys(cluster: Flint, plain: PlainDisk, **settings: object) -> Standbys:
    return {
        "Flint replica": cluster.start("on", **settings),
        "with recovery_prefetch off": cluster.start("off", recovery_prefetch="off", **settings),
        "stock standby": stock_standby(cluster, plain, **settings),
    }


def time_catching_up(
    primary: Endpoint, standbys: Standbys, title: str, work: str, rounds: int, cold: bool
) -> None:
    """In each round, the standbys take turns to replay the same WAL from their own disks."""
    times: Samples = {name: [] for name in standbys}
    counts: Samples = {name: [] for name in standbys}
    for number in range(rounds):
        end = build_backlog(primary, [*standbys.values()], "set synchronous_commit = off", work)
        for name in list(standbys)[:: -1 if number % 2 else 1]:
            standby = standbys[name]
            evict_buffers(standby, "t")
            before = prefetches(standby)
            with standby.connect() as session:
                if cold:
                    make_cold(standby.dir)
                began = time.perf_counter()
                session.execute("select pg_wal_replay_resume()")
                while not value(session, "select pg_last_wal_replay_lsn() >= %s::pg_lsn", end):
                    time.sleep(0.002)
                times[name].append(1000 * (time.perf_counter() - began))
            counts[name].append(prefetches(standby) - before)
    report(title, "ms", times)
    report("Its prefetches", "blocks", counts)


def test_replica_replays_bulk_inserts(cluster: Flint, plain: PlainDisk) -> None:
    primary = restart_primary(cluster, autovacuum="off", **BULK_SETTINGS)
    standbys = start_standbys(cluster, plain, **BULK_SETTINGS)
    primary.sql(BULK_TABLE)
    title = "Replay of 1,000,000 inserted rows from a cold disk"
    time_catching_up(primary, standbys, title, BULK_INSERT, 5, cold=True)


def test_replica_replays_random_updates(cluster: Flint, plain: PlainDisk) -> None:
    """The table has 40,000 pages. With page images in the WAL, replay would read none."""
    settings = {"max_wal_size": "4GB", "full_page_writes": "off", "autovacuum": "off"}
    primary = restart_primary(cluster, **settings)
    standbys = start_standbys(cluster, plain, **settings)
    primary.sql(
        "create table t (k int primary key, v int, pad char(900)) with (fillfactor = 85)",
        "insert into t select k, 0, '' from generate_series(1, 280000) k",
    )
    for standby in standbys.values():
        standby.catch_up(primary)
        # The second scan fills the local cache.
        standby.sql("select sum(v) from t", "select sum(v) from t")

    measure = partial(time_catching_up, primary, standbys, work=RANDOM_UPDATES, rounds=9)
    measure("Replay of 10,000 updates of pages in the OS cache", cold=False)
    measure("Replay of 10,000 updates of pages on a cold disk", cold=True)
    for standby in standbys.values():
        if isinstance(standby, Endpoint):
            evict(standby, "t")
    measure("Replay of 10,000 updates of pages that only stock has, on a cold disk", cold=True)
