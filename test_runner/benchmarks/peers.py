"""The stock servers that Flint is measured against. They sync, and have default settings."""

import os
import time

from fixtures.computes import main_branch, run
from fixtures.flint import Flint
from fixtures.paths import stock_pg
from fixtures.postgres import PlainDisk, Postgres, Sql, value
from fixtures.wait import parse_lsn, wait_until

POLL_SECONDS = 0.002
FIRST_ROW = "select aid from pgbench_accounts where aid = 12345"
SERIAL = "set max_parallel_workers_per_gather = 0"
SEQUENTIAL = [SERIAL, "set enable_indexonlyscan = off", "select count(*) from pgbench_accounts"]


def stock_primary(plain: PlainDisk, name: str = "stock") -> Postgres:
    return plain.primary(name, stock_pg(), fsync="on", wal_keep_size="512MB")


class StockQuorum:
    """A primary and two standbys. A commit is on two of three disks, as with safekeepers."""

    def __init__(self, plain: PlainDisk) -> None:
        self.primary = stock_primary(plain)
        self.standbys = [plain.standby(self.primary, f"standby-{it}") for it in (1, 2)]
        self.primary.configure(synchronous_standby_names="ANY 1 (*)")
        self.primary.sql("select pg_reload_conf()")
        members = "select count(*) from pg_stat_replication where sync_state = 'quorum'"
        wait_until(lambda: self.primary.value(members) == 2, "the standbys to join the quorum")

    def settle(self) -> None:
        lsn = self.primary.flush_wal()
        for standby in self.standbys:
            with standby.connect() as session:
                while not value(session, "select pg_last_wal_replay_lsn() >= %s::pg_lsn", lsn):
                    time.sleep(POLL_SECONDS)


def ingest_all(cluster: Flint, primary: Sql) -> None:
    """Returns once the page server has all of the primary's WAL."""
    lsn, branch = parse_lsn(primary.flush_wal()), main_branch(cluster)
    while branch.ingested() < lsn:
        time.sleep(POLL_SECONDS)


def load(server: Sql, scale: int) -> None:
    run("pgbench", "-i", "-q", "-I", "dtGvp", "-s", scale, server.url)


def quiesce() -> None:
    """Syncs the disks, so that one side's dirty pages are not written in the other's turn."""
    os.sync()
