"""What sessions see while a disk is full, and the ways out."""

import contextlib
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from faults.disks import on_small_disk, refusal
from fixtures.hosts import filled
from fixtures.postgres import value
from fixtures.transfer import start_tenant
from fixtures.wait import wait_until


def can_write(session):
    try:
        session.execute("insert into t select k, repeat('x', 500) from generate_series(1, 100) k")
    except psycopg.errors.DiskFull as error:
        return str(error).splitlines()[0]
    return True


@pytest.mark.parametrize(
    ("service", "name", "left"),
    [
        ("safekeeper-2", "safekeeper 2", 100),
        ("safekeeper-2", "safekeeper 2", 0),
        ("pageserver-1", "page server 1", 100),
        ("pageserver-1", "page server 1", 0),
        ("agent-1", "this compute", 100),
    ],
)
def test_full_disk_stops_writes_until_there_is_space(flint, service, name, left):
    flint.allow_log("is full", "No space left on device")
    with on_small_disk(flint, service, 600) as disk:
        cluster = flint.up("--safekeepers", 3)
        primary = cluster.primary
        primary.sql("create table t (k int, filler text)")
        pids = cluster.processes()
        with primary.connect() as session, primary.connect() as open_transaction:
            assert can_write(session) is True
            open_transaction.execute("begin; insert into t values (0)")
            with filled(disk, left):
                refusal = f"cannot write because the disk of {name} is full"
                wait_until(lambda: can_write(session) == refusal, "a refusal")
                writes = (open_transaction, "commit"), (session, "create table u ()")
                for other, statement in writes:
                    with pytest.raises(psycopg.errors.DiskFull):
                        other.execute(statement)
                rows = value(session, "select count(*) from t")
            wait_until(lambda: can_write(session) is True, "writes to resume")
        assert cluster.start("replica").value("select count(*) from t") == rows + 100
        assert all(process in cluster.processes() for process in pids)


def test_only_safekeeper_waits_for_space_and_loses_nothing(flint):
    flint.allow_log("is full")
    with on_small_disk(flint, "safekeeper-1", 100) as disk, ThreadPoolExecutor() as threads:
        primary = flint.configure(reserve_megabytes=0).up().primary
        with filled(disk):
            create = "create table t as select generate_series(1, 50000)"
            commit = threads.submit(primary.sql, create)
            wait_until(lambda: "so commits wait" in flint.service_log("safekeeper-1"), "a warning")
            assert not commit.done()
        commit.result()
        assert flint.start("replica").value("select count(*) from t") == 50000


def test_primary_with_no_room_for_its_wal_comes_back_when_there_is(flint):
    flint.allow_log("No space left on device", "is full", "exited unexpectedly", "signal 6")
    with on_small_disk(flint, "agent-1", 600) as disk:
        primary = flint.up().primary
        primary.sql("create table t as select 7 as k, null as filler")
        crashed = primary.pid
        with filled(disk), pytest.raises(psycopg.OperationalError):
            primary.sql("select pg_switch_wal()", "insert into t values (8)")
        wait_until(
            lambda: {it["pid"] for it in flint.processes("compute")} - {crashed}, "a restart"
        )
        with primary.connect() as session:
            wait_until(lambda: can_write(session) is True, "writes to resume")
        assert primary.sql("select k from t where filler is null") == [(7,)]


def test_controller_with_a_full_disk_refuses_changes_and_keeps_what_runs(flint):
    flint.allow_log("disk is full")
    with on_small_disk(flint, "controller", 200) as disk:
        flint.up()
        with filled(disk):
            assert "disk is full" in flint.error("endpoint", "start", "replica")
            assert [process["name"] for process in flint.processes("compute")] == ["primary"]
        assert flint.start("replica").value("select 1") == 1


def test_temporary_table_that_fills_the_disk_stops_no_neighbour_and_can_go(flint):
    flint.allow_log("is full", "its share")
    with on_small_disk(flint, "agent-1", 480) as disk:
        cluster = flint.up()
        cluster.run("tenant", "create", "hog")
        hog = start_tenant(cluster, "hog")
        named = 'this tenant holds .* mostly in temporary tables of endpoint "primary"'
        rows = "select repeat('x', 1900) from generate_series(1, 900) a, generate_series(1, 900) b"
        for way_out in "drop table big", "discard temp", "truncate big", None:
            with cluster.primary.connect() as neighbour, hog.connect() as session:
                wait_until(lambda s=session: not refusal(s), "its own writes to resume")
                session.execute("create temp table big (filler text)")
                with pytest.raises(psycopg.errors.DiskFull, match="its share of this host's disk"):
                    session.execute(f"insert into big {rows}")
                assert shutil.disk_usage(disk).free > 256 << 20 and not refusal(neighbour)

                with filled(disk, 250):
                    wait_until(lambda s=session: re.search(named, refusal(s)), "its table", 10)
                    theirs = wait_until(lambda s=neighbour: refusal(s), "the neighbour's refusal")
                    assert "hog" not in theirs and "temporary" not in theirs
                    wait_until(lambda: '"hog" holds' in flint.service_log("agent-1"), "its name")
                    session.execute(way_out) if way_out else session.close()
                    wait_until(lambda s=neighbour: not refusal(s), "writes to resume")


def test_autovacuum_drops_an_orphaned_temporary_table_while_writes_are_refused(flint):
    flint.allow_log("is full")
    with on_small_disk(flint, "pageserver-1", 600) as disk:
        primary = flint.up().primary.restart(autovacuum="off", autovacuum_naptime=1)
        # In the slot of a session that the next primary will not have.
        with contextlib.ExitStack() as stack:
            sessions = [stack.enter_context(primary.connect()) for _ in range(9)]
            sessions[-1].execute("create temp table orphan as select 1")
            flint.kill(("agent", "compute"))
            for session in sessions:
                session.close()
        flint.up()
        count = "select count(*) from pg_class where relname = 'orphan'"
        with filled(disk, 100), primary.connect() as session:
            wait_until(lambda: refusal(session), "a refusal")
            assert value(session, count) == 1
            primary.start(autovacuum="on")
            wait_until(lambda: value(session, count) == 0, "autovacuum", 30)
