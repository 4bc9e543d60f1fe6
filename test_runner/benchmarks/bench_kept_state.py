"""What slots, their snapshot files and unlogged rows cost a start, a stop and an idle primary."""

import time
from functools import partial

import pytest

from benchmarks.peers import quiesce, stock_primary
from fixtures.computes import running
from fixtures.flint import Flint
from fixtures.measure import Samples, alternate, report, seconds
from fixtures.postgres import PlainDisk, Sql
from fixtures.wait import parse_lsn

SLOTS, SNAPSHOT_FILES, UNLOGGED_BYTES = 10, 10_000, 1 << 30
LOADED = "10 slots, 10,000 snapshot files, 1 GB unlogged"
FILL = """create unlogged table cache as
          select k, md5(k::text) || repeat(' ', 60) v from generate_series(1, 8500000) k"""
ROUNDS, IDLE_SECONDS = 21, 100


def create_slots(primary: Sql, count: int) -> None:
    primary.sql(
        f"""select pg_create_logical_replication_slot('s' || n, 'test_decoding')
            from generate_series(1, {count}) n"""
    )


def write_snapshot_files(primary: Sql) -> None:
    """Decoding writes one at every running-xacts record that it passes."""
    primary.sql("select count(*) from pg_logical_slot_peek_changes('s1', null, null)")
    assert primary.value("select count(*) from pg_ls_logicalsnapdir()") >= SNAPSHOT_FILES


@pytest.mark.timeout(1800)
def test_start(cluster: Flint, second_cluster: Flint) -> None:
    clusters = {LOADED: cluster, "plain": second_cluster}
    for each in clusters.values():
        each.primary.start(wal_level="logical").sql("create table t as select 1 k")
    primary = cluster.primary
    primary.sql(FILL, "vacuum (freeze, analyze) cache")
    assert primary.value("select pg_relation_size('cache')") >= UNLOGGED_BYTES
    create_slots(primary, SLOTS)
    primary.sql(f"select pg_log_standby_snapshot() from generate_series(1, {SNAPSHOT_FILES})")
    primary.flush_wal()
    stops: Samples = {name: [] for name in clusters}
    first_uses = []

    def start(name: str, changes_rows: bool) -> float:
        server = clusters[name].primary
        if name == LOADED:
            write_snapshot_files(server)
            if changes_rows:
                first_uses.append(seconds(lambda: server.sql("insert into cache values (0)")))
                server.sql("update cache set k = k where ctid = (select min(ctid) from cache)")
        quiesce()
        stops[name].append(seconds(server.stop))
        return seconds(lambda: server.start().value("table t"))

    def new_replica(name: str) -> float:
        taken = seconds(lambda: clusters[name].start("replica").value("table t"))
        clusters[name].run("endpoint", "delete", "replica")
        return taken

    for title, changes_rows in ("changed", True), ("unchanged", False):
        times = alternate({name: partial(start, name, changes_rows) for name in clusters}, ROUNDS)
        report(f"A primary's first row, right after a stop with the rows {title}", "s", times)
        report("That stop", "s", {name: taken[-ROUNDS:] for name, taken in stops.items()})
    report("The first use of the unlogged table after a start", "s", {"Flint": first_uses[1:]})
    times = alternate({name: partial(new_replica, name) for name in clusters}, 51)
    report("A new replica's first row", "s", times)
    assert primary.value("select count(*) from cache") > 8_500_000
    assert primary.value("select count(*) from pg_replication_slots") == SLOTS


@pytest.mark.timeout(1800)
def test_idle_wal(cluster: Flint, plain: PlainDisk) -> None:
    """One slot has a consumer and one has none. The last work's checkpoints come first."""
    cluster.allow_log("connection to client lost|unexpected EOF|reset by peer")
    plain.allow_log("connection to client lost|unexpected EOF|reset by peer")
    settings = {"wal_level": "logical", "checkpoint_timeout": "30s"}
    stock = stock_primary(plain)
    stock.configure(**settings)
    stock.stop()
    servers: dict[str, Sql] = {"Flint": cluster.primary.start(**settings), "stock": stock.start()}
    for server in servers.values():
        create_slots(server, 2)
        server.sql("create table t as select 1 k")

    def ends() -> list[int]:
        end = "select pg_current_wal_insert_lsn()::text"
        return [parse_lsn(server.value(end)) for server in servers.values()]

    consume = partial(running, "pg_recvlogical", "--start", "-Ss1", "-f/dev/null", "-F1", "-s1")
    with consume("-d", servers["Flint"].url), consume("-d", stock.url):
        time.sleep(IDLE_SECONDS)
        before = ends()
        time.sleep(IDLE_SECONDS)
        written = [[float(now - then)] for now, then in zip(ends(), before, strict=True)]
        for server in servers.values():
            assert server.value("select count(*) from pg_replication_slots where active") == 1
    report(f"WAL in {IDLE_SECONDS} idle seconds", "bytes", dict(zip(servers, written, strict=True)))
