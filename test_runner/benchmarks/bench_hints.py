"""What index hints and heap hints give a replica, beside a stock standby of the same WAL."""

from functools import partial
from pathlib import Path

import pytest

from fixtures.computes import evict_buffers, restart_primary, run, running, stock_standby
from fixtures.flint import Flint
from fixtures.hints import KINDS, SETTINGS, Kind
from fixtures.measure import alternate, pgbench_rate, report, seconds
from fixtures.postgres import PlainDisk, Sql
from fixtures.workloads import create_unhinted, log_lookups_of_a_scan

TRANSFER = """
\\set rich random(0, 99)
\\set poor random(0, 99)
\\set amount random(1, 100000)
begin;
update accounts set balance = balance - :amount
  where id = (select id from accounts order by balance desc offset :rich limit 1);
update accounts set balance = balance + :amount
  where id = (select id from accounts order by balance offset :poor limit 1);
commit;
"""
ENDS = """
select (select sum(balance + bonus) from (table accounts order by balance desc limit 10) rich),
       (select sum(balance + bonus) from (table accounts order by balance limit 10) poor)
"""


@pytest.mark.timeout(1800)
def test_rich_and_poor(cluster: Flint, plain: PlainDisk, work_dir: Path) -> None:
    cluster.allow_log("connection to client lost")
    (transfer := work_dir / "transfer.sql").write_text(TRANSFER)
    (ends := work_dir / "ends.sql").write_text(ENDS)
    primary = cluster.primary.restart(autovacuum="off")
    primary.sql(
        """create table accounts as select id, random(-1000000, 1000000) balance, 0 bonus
           from generate_series(1, 500000) id""",
        "alter table accounts add primary key (id)",
        "create index on accounts (balance)",
        "vacuum analyze accounts",
    )
    replica = cluster.start("replica")
    stock = stock_standby(cluster, plain, hot_standby_feedback="on")
    servers: dict[str, Sql] = {
        "Flint replica": replica,
        "its primary": primary,
        "stock standby": stock,
    }
    writing = ["pgbench", "-n", "-M", "prepared", "-f", str(transfer), primary.url]

    def measure(title: str) -> None:
        for standby in replica, stock:
            standby.catch_up(primary)
        sides = {name: partial(pgbench_rate, it.url, "-f", ends) for name, it in servers.items()}
        with running(*writing, "-R", 200, "-T", 1000):
            report(f"Rich and poor, {title}", "queries a second", alternate(sides, 5))

    def transfer_until(total: int) -> None:
        updates = "select n_tup_upd / 2 from pg_stat_user_tables"
        run(*writing, "-t", total - primary.value(updates))

    transfer_until(10_000)
    measure("10,000 transfers")
    transfer_until(50_000)
    measure("50,000 transfers")

    def first_queries(server: Sql) -> float:
        with server.connect() as session:
            return seconds(lambda: [session.execute(ENDS) for _ in range(100)])

    def restarted_stock() -> float:
        stock.stop()
        stock.start().catch_up(primary)
        return first_queries(stock)

    primary.sql("checkpoint")
    stock.catch_up(primary)
    sides = {
        "new Flint replica": lambda: first_queries(replica.restart()),
        "restarted stock standby": restarted_stock,
    }
    report("Rich and poor from cold, the first 100 queries", "s", alternate(sides, 3))

    for compute in primary, replica:
        compute.restart(shared_buffers="1MB")
    stock.stop()
    stock.configure(shared_buffers="1MB")
    stock.start().catch_up(primary)
    for server in servers.values():
        server.sql(ENDS, ENDS)
    measure("1 MB of shared buffers for an index of 13 MB")


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_dead_head(cluster: Flint, plain: PlainDisk, kind: Kind) -> None:
    primary = restart_primary(cluster, **SETTINGS)
    kind.create_dead_head(primary)
    replica, stock = cluster.start("replica", **SETTINGS), stock_standby(cluster, plain, **SETTINGS)
    stock.catch_up(primary)
    touched = {"Flint replica, first scan": kind.head_buffers(replica, runs=1)}
    touched["its third scan"] = kind.head_buffers(replica, runs=2)
    evict_buffers(replica)
    touched["the same after eviction"] = kind.head_buffers(replica, runs=1)
    touched["stock standby"] = kind.head_buffers(stock)
    touched["the primary"] = kind.head_buffers(primary)
    report(f"Dead head, {kind}", "buffers", {name: [n] for name, n in touched.items()})


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_first_scan_past_marked_entries(cluster: Flint, kind: Kind) -> None:
    primary = restart_primary(cluster, **SETTINGS)
    kind.create_dead_head(primary)
    touched = {"the hinted primary": kind.head_buffers(primary)}
    touched["a new replica"] = kind.head_buffers(cluster.start("replica", **SETTINGS), runs=1)
    touched["the restarted primary"] = kind.head_buffers(primary.restart(), runs=1)
    report(f"First scan, {kind}", "buffers", {name: [n] for name, n in touched.items()})


@pytest.mark.parametrize(("scale", "clients"), [(1, 16), (20, 1), (20, 16)])
def test_wal_of_hints(cluster: Flint, scale: int, clients: int) -> None:
    primary = cluster.primary
    primary.sql("create extension pg_walinspect")
    run("pgbench", "-i", "-q", "-s", scale, primary.url)
    start = primary.flush_wal()
    run("pgbench", "-n", "-M", "prepared", "-c", clients, "-t", 16_000 // clients, primary.url)
    # The janitor logs the hints that it has put off within a second of the last write.
    primary.sql("select pg_sleep(2)")
    [(hints, total)] = primary.sql(
        f"""select coalesce(sum(combined_size) filter (where kind = 'XLOG/NOOP'), 0),
                   sum(combined_size)
            from pg_get_wal_stats('{start}', '{primary.flush_wal()}', true) stats (kind)"""
    )
    title = f"Hint records in pgbench's WAL, scale {scale}, clients: {clients}"
    report(title, "bytes", {"all WAL": [float(total)], "hints": [float(hints)]})


def test_unhinted_scan(cluster: Flint, plain: PlainDisk) -> None:
    standbys: dict[str, Sql] = {
        "Flint replica": cluster.start("replica", shared_buffers="16MB"),
        "stock standby": stock_standby(cluster, plain, shared_buffers="16MB"),
    }
    create_unhinted(cluster.primary, 300_000)
    for standby in standbys.values():
        standby.catch_up(cluster.primary)
    sides = {name: partial(log_lookups_of_a_scan, standby) for name, standby in standbys.items()}
    for scan in "first", "second":
        report(f"Unhinted scan, the {scan}", "look-ups", alternate(sides, 1))
