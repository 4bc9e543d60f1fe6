"""Replication slots outlive their primary, with the WAL and the catalog rows that they need."""

import psycopg
import pytest

from fixtures import events
from fixtures.computes import new_stock_standby, run, running, waits_for
from fixtures.history import forget_the_past, history_start, holders, mark, up_with_quick_uploads
from fixtures.paths import stock_pg
from fixtures.wait import parse_lsn, wait_until

CREATE = "select pg_create_logical_replication_slot('s', 'test_decoding')"
CHANGES = """select data from pg_logical_slot_get_changes(
                 's', null, null, 'include-xids', 'off', 'skip-empty-xacts', 'on')"""
SLOTS = "select slot_name from pg_replication_slots order by 1"


def leave_changes_pending(server, round):
    """The slot ends up at a point where a transaction runs, so it needs its snapshot file. The
    transaction after it changes catalog rows that are then moved, so it needs the mappings."""
    with server.begin() as first, server.begin() as second:
        first.execute(f"insert into t (k) values ({round})")
        server.sql("select pg_log_standby_snapshot()")
        second.execute(f"insert into t (k) values (-{round})")
        first.execute("commit")
        seen = []
        for _ in range(2):
            server.sql("select pg_log_standby_snapshot()")
            seen += server.sql(CHANGES)
        second.execute("commit")
    server.sql(
        "begin",
        f"alter table t add column c{round} int default {round}",
        "insert into t (k) values (0)",
        f"alter table t rename column c{round} to d{round}",
        "insert into t (k) values (0)",
        "commit",
        "vacuum full pg_attribute",
        "vacuum full pg_class",
        f"alter table t drop column d{round}",
        "vacuum pg_attribute",
        "checkpoint",
    )
    return seen


def test_slot_misses_no_change_whatever_ends_its_primary(flint, plain):
    cluster = flint.configure(failover_seconds=1).up("--agents", "2")
    primary = cluster.primary.start(wal_level="logical")
    stock = plain.primary("stock", stock_pg(), wal_level="logical")
    for server in primary, stock:
        server.sql("create table t (k int)", CREATE)
    for round, event in enumerate(events.ALL, 1):
        seen, expected = (leave_changes_pending(server, round) for server in (primary, stock))
        primary = event(cluster, primary)
        primary.sql("vacuum")
        seen, expected = seen + primary.sql(CHANGES), expected + stock.sql(CHANGES)
        assert seen == expected and len(seen) == 10, event.__name__


@pytest.mark.parametrize("reads", ["before the promotion", "after it"])
def test_promoted_replica_keeps_the_catalog_rows_of_a_slot(cluster, reads):
    """Those rows are dead to the replica's sessions, which mark index entries and prune pages."""
    primary = cluster.primary.start(wal_level="logical", autovacuum="off")
    # The page with the old column's row gets full, and so worth pruning.
    columns = ", ".join(f"c{number} int" for number in range(200))
    primary.sql("create table t (old int)", f"create table filler ({columns})", CREATE)
    primary.sql("create table dead (k int primary key)", "insert into t values (1)")
    primary.sql(
        "alter table t rename old to new", "insert into dead values (1)", "delete from dead"
    )
    heir = cluster.start("heir", enable_seqscan="off", enable_bitmapscan="off")
    with heir.connect() as session:
        session.execute("select * from dead where k = 1")
        if reads == "before the promotion":
            session.execute("table t")
        cluster.run("endpoint", "promote", "heir")
        session.execute("table t")
    assert ("table public.t: INSERT: old[integer]:1",) in heir.sql(CHANGES)


def test_slots_are_the_branchs_own_and_change_only_with_the_quorum(cluster):
    primary = cluster.primary.start(wal_level="logical")
    primary.sql(CREATE, "select pg_create_physical_replication_slot('dropped', true)")
    with primary.connect() as session:
        session.execute("select pg_create_logical_replication_slot('temp', 'test_decoding', true)")
        cluster.run("branch", "create", "child")
        replica = cluster.start("replica")
        for statement in [
            "select pg_drop_replication_slot('dropped')",
            "select pg_create_physical_replication_slot('made')",
        ]:
            with cluster.frozen("safekeeper"), running("psql", "-Xc", statement, primary.url):
                wait_until(lambda: waits_for(primary, "FlintQuorum"), "it to wait")
            primary.flush_wal()
            wait_until(lambda: not waits_for(primary, "FlintQuorum"), "the wait to end")
        cluster.allow_log("could not send data|connection to client lost")
        assert events.crash(cluster, primary).sql(SLOTS) == [("made",), ("s",)]

    child = cluster.start("child", "--branch", "child", "--primary")
    assert child.sql(SLOTS) == replica.sql(SLOTS) == []
    child.sql("select pg_create_physical_replication_slot('own')")
    assert child.restart().sql(SLOTS) == [("own",)]
    cluster.allow_log("only temporary replication slots")
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="on the primary"):
        replica.sql(CREATE)

    cluster.allow_log("could not start with that change")
    for change in "set wal_level = replica", "reset all", "set max_replication_slots = 1":
        with pytest.raises(psycopg.errors.InvalidParameterValue, match="eplication slot"):
            primary.sql(f"alter system {change}")
    cluster.allow_log('slot "s" exists, but', "did not start|exited with exit code")
    assert '"s" exists' in cluster.error("branch", "set", "main", "-c", "wal_level=replica")
    assert primary.sql(SLOTS) == [("made",), ("s",)]


def fill_segments(primary, count):
    for number in range(count):
        primary.sql(f"insert into t values ({number})")
        end = mark(primary)
    return end


def test_slot_holds_history_up_to_its_limit(flint):
    cluster = up_with_quick_uploads(flint)
    primary = cluster.primary.start(wal_level="logical", max_slot_wal_keep_size="128MB")
    primary.sql("create table t (k int)", CREATE)
    restart_lsn = parse_lsn(primary.value("select restart_lsn::text from pg_replication_slots"))
    cluster.run("tenant", "set", "default", "--history", "0s")
    fill_segments(primary, 4)
    wait_until(lambda: holders(cluster) == {("slot", "s")}, "only the slot to hold history")
    assert history_start(cluster) <= restart_lsn
    assert "held back by slot s at" in cluster.run("status").stdout
    held = cluster.metric("controller", "flint_controller_history_hold_lsn", holder="s")
    assert held == restart_lsn

    # Only the object store still has its first segment.
    first = f"00000001{restart_lsn >> 32:08X}{restart_lsn >> 24 & 0xFF:08X}"
    wait_until(lambda: not [*cluster.dir.glob(f"safekeeper-1/wal/*/{first}")], "the trim")
    assert not (primary.dir / "pg_wal" / first).exists()
    peek = CHANGES.replace("get_changes", "peek_changes")
    assert len(primary.sql(peek)) == len(primary.restart().sql(peek)) >= 4 * 3

    fill_segments(primary, 6)
    forget_the_past(cluster, primary)
    state = "select wal_status, invalidation_reason from pg_replication_slots"
    assert events.crash(cluster, primary).sql(state) == [("lost", "wal_removed")]


def test_stock_tools_have_physical_slots_on_the_safekeepers(flint, plain, work_dir):
    cluster = up_with_quick_uploads(flint, "--safekeepers", "3")
    primary = cluster.primary.start(max_slot_wal_keep_size="128MB")
    primary.sql("create table t (k int)")
    url = cluster.wal_url()

    def command(text):
        return run("psql", "-XAtc", text, f"{url}&replication=true").strip()

    def refusal(text):
        with running("psql", "-Xc", text, f"{url}&replication=true") as psql:
            return psql.communicate()[0]

    for _ in range(2):
        run("pg_receivewal", "-d", url, "-S", "archive", "--create-slot", "--if-not-exists")
    command("CREATE_REPLICATION_SLOT standby PHYSICAL (RESERVE_WAL)")
    assert command("READ_REPLICATION_SLOT archive") == "physical||"
    assert "does not exist" in refusal("START_REPLICATION SLOT other 0/1000000")
    standby = new_stock_standby(cluster, plain, primary_slot_name="standby").start()
    standby.catch_up(primary)
    assert "is active" in refusal("DROP_REPLICATION_SLOT standby")
    standby.stop()

    archive = work_dir / "archive"
    archive.mkdir()

    def receive():
        end, _ = primary.flush_wal(), primary.flush_wal()
        run("pg_receivewal", "-d", url, "-S", "archive", "-D", archive, "--endpos", end, "-n")

    receive()
    cluster.run("tenant", "set", "default", "--history", "0s")
    fill_segments(primary, 3)
    both = {("slot", "archive"), ("slot", "standby")}
    wait_until(lambda: holders(cluster) == both, "the slots to hold history")
    cluster.down()
    cluster.up()
    standby.start().catch_up(primary)
    assert standby.value("select count(*) from t") == 3
    wait_until(lambda: holders(cluster) == {("slot", "archive")}, "the standby's slot to follow")
    standby.stop()
    run("pg_receivewal", "-d", url, "-S", "standby", "--drop-slot")
    assert command("READ_REPLICATION_SLOT standby") == "||"

    # With an empty folder it begins where the slot is.
    last = max(file.name[:24] for file in archive.iterdir())
    for file in archive.iterdir():
        file.unlink()
    receive()
    assert min(file.name[:24] for file in archive.iterdir()) <= last

    fill_segments(primary, 9)
    forget_the_past(cluster, primary)
