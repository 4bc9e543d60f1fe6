"""CSN snapshots on a hot standby with a plain disk."""

import psycopg
import pytest

from fixtures.paths import stock_pg
from fixtures.postgres import Connection, Postgres, snapshot, value
from fixtures.wait import wait_until

# A standby complains of these while its source is away.
SOURCE_AWAY = [
    "could not receive data from WAL stream",
    "could not send end-of-streaming message",
    "could not connect to the primary server",
]
XIDS_PER_SEGMENT = 32 * 1024
COUNT = "select count(*) from t"


@pytest.fixture
def primary(plain):
    streaming = {"wal_keep_size": "256MB", "wal_retrieve_retry_interval": "50ms"}
    primary = plain.primary(autovacuum="off", max_prepared_transactions=4, **streaming)
    primary.sql("create table t (n int)")
    return primary


@pytest.fixture
def standby(plain, primary):
    return plain.standby(primary)


def insert_in_subtransactions(connection: Connection, rows: int) -> None:
    """Gives each row an xid of its own, and rolls one more row back."""
    connection.execute(
        f"""do $$ begin
            for i in 0..{rows} loop
                begin
                    insert into t values (i);
                    if i = 1 then raise division_by_zero; end if;
                exception when division_by_zero then null;
                end;
            end loop;
        end $$"""
    )


def begin(server: Postgres, subtransactions: int = 0) -> tuple[Connection, str]:
    """An open transaction and its xid."""
    connection = server.begin()
    xid = value(connection, "select pg_current_xact_id()::text")
    if subtransactions:
        insert_in_subtransactions(connection, subtransactions)
    return connection, xid


def status(server: Postgres, xid: str) -> str:
    return server.value(f"select pg_xact_status('{xid}')")


def xmin(server: Postgres) -> int:
    return int(server.value("select pg_snapshot_xmin(pg_current_snapshot())::text"))


def locked_tables(standby: Postgres) -> list[str]:
    query = """select relname from pg_locks join pg_class on relation = oid
           where mode = 'AccessExclusiveLock' order by 1"""
    return [name for (name,) in standby.sql(query)]


def restartpoint(primary: Postgres, standby: Postgres) -> None:
    primary.sql("checkpoint")
    standby.catch_up(primary)
    standby.sql("checkpoint")


def csn_segments(server: Postgres) -> list[str]:
    return sorted(file.name for file in (server.dir / "pg_csn").iterdir())


@pytest.mark.parametrize(("end", "rows"), [("commit", 40_001), ("rollback", 1)])
def test_standby_opens_amid_overflowed_subtransactions(plain, primary, end, rows):
    writer, xid = begin(primary, subtransactions=40_000)
    primary.sql("insert into t values (-1)")

    # So few buffers that the CSN log does not fit in memory.
    standby = plain.standby(primary, shared_buffers="1MB")
    assert standby.sql("select n from t") == [(-1,)]
    assert status(standby, xid) == "in progress"
    old = snapshot(standby)

    writer.execute(end)
    standby.catch_up(primary)
    assert standby.value(COUNT) == rows
    assert status(standby, xid) == status(primary, xid)
    assert xmin(standby) == xmin(primary)
    assert value(old, COUNT) == 1
    reads = "select blks_read from pg_stat_slru where name = 'csn'"
    wait_until(lambda: standby.value(reads), "reads of the CSN log to be counted")


@pytest.mark.parametrize("immediate", [False, True])
def test_commits_before_the_restartpoint_are_visible(primary, standby, immediate):
    writer, _ = begin(primary, subtransactions=100)
    committer, _ = begin(primary, subtransactions=2000)
    committer.execute("commit")
    restartpoint(primary, standby)

    standby.stop(immediate)
    standby.start()
    assert standby.value(COUNT) == 2000
    writer.execute("commit")
    standby.catch_up(primary)
    assert standby.value(COUNT) == 2100


def test_lock_taken_before_the_backup_blocks_readers(plain, primary):
    plain.allow_log("canceling statement due to lock timeout")
    writer, _ = begin(primary, subtransactions=100)
    writer.execute("lock table t")

    standby = plain.standby(primary)
    with pytest.raises(psycopg.errors.LockNotAvailable):
        standby.sql("set lock_timeout = 1", COUNT)
    writer.execute("commit")
    assert standby.value(COUNT) == 100


def test_start_from_a_shutdown_checkpoint_with_prepared_transactions(plain, primary):
    plain.allow_log(*SOURCE_AWAY)
    primary.sql("create table locked ()")
    standby = plain.standby(primary)
    writer, xid = begin(primary, subtransactions=100)
    writer.execute("lock table locked")
    writer.execute("prepare transaction 'p'")
    primary.sql("insert into t values (-1)")
    standby.catch_up(primary)

    primary.stop()
    checkpoint = primary.last_checkpoint()
    replayed = f"select pg_last_wal_replay_lsn() > '{checkpoint}'"
    wait_until(lambda: standby.value(replayed), "the shutdown checkpoint")
    standby.stop()
    standby.start()
    assert standby.value(COUNT) == 1
    assert status(standby, xid) == "in progress"
    assert locked_tables(standby) == ["locked"]

    primary.start().sql("commit prepared 'p'")
    standby.catch_up(primary)
    assert standby.value(COUNT) == 101
    assert locked_tables(standby) == []


@pytest.mark.parametrize("successor", ["restarted", "promoted"])
def test_transactions_of_a_crashed_primary_are_retired(plain, primary, successor):
    plain.allow_log(*SOURCE_AWAY)
    primary.sql("create table of_early (); create table of_prepared (); create table of_late ()")
    source = primary if successor == "restarted" else plain.standby(primary, "middle")
    standby = plain.standby(source)
    sessions, xids = {}, {}
    for name in ["early", "prepared", "late"]:
        sessions[name], xids[name] = begin(primary, subtransactions=100)
        sessions[name].execute(f"lock table of_{name}")
    sessions["prepared"].execute("prepare transaction 'p'")
    standby.catch_up(primary)
    assert locked_tables(standby) == ["of_early", "of_late", "of_prepared"]

    primary.stop(immediate=True)
    if successor == "restarted":
        source.start()
    else:
        source.promote()
    standby.catch_up(source)
    assert [status(standby, xid) for xid in xids.values()] == ["aborted", "in progress", "aborted"]
    assert locked_tables(standby) == ["of_prepared"]
    assert xmin(standby) == int(xids["prepared"])
    assert standby.value(COUNT) == 0

    source.sql("commit prepared 'p'", "insert into t values (-1)")
    standby.catch_up(source)
    assert standby.value(COUNT) == 101
    assert locked_tables(standby) == []
    assert xmin(standby) == xmin(source)


def test_snapshot_lives_across_promotion(primary, standby):
    lost, _ = begin(primary, subtransactions=100)
    prepared, _ = begin(primary, subtransactions=200)
    prepared.execute("prepare transaction 'p'")
    late, _ = begin(primary, subtransactions=400)
    primary.sql("insert into t values (-1)")
    standby.catch_up(primary)
    old = snapshot(standby)
    late.execute("commit")
    standby.catch_up(primary)

    standby.promote()
    assert standby.value(COUNT) == 401
    standby.sql("commit prepared 'p'", "delete from t where n = -1", "vacuum t", "checkpoint")
    assert standby.value(COUNT) == 600
    assert old.execute("select n from t").fetchall() == [(-1,)]
    lost.close()


def test_parallel_workers_and_importers_share_the_snapshot(primary, standby):
    writer, _ = begin(primary, subtransactions=100)
    primary.sql("insert into t values (-1)")
    standby.catch_up(primary)
    old = snapshot(standby)
    name = value(old, "select pg_export_snapshot()")
    writer.execute("commit")
    standby.catch_up(primary)
    assert standby.value(COUNT) == 101

    importing = ["begin isolation level repeatable read", f"set transaction snapshot '{name}'"]
    assert standby.sql(*importing, "select n from t") == [(-1,)]

    old.execute("set debug_parallel_query = on")
    [explained] = value(old, "explain (analyze, format json) select n from t")
    assert explained["Plan"]["Workers Launched"] == 1
    assert explained["Plan"]["Actual Rows"] == 1


def test_current_snapshot_and_feedback_follow_the_oldest_transaction(plain, primary):
    standby = plain.standby(primary, hot_standby_feedback="on", wal_receiver_status_interval=1)
    (first, _), (second, second_xid), (third, _), (fourth, _) = (begin(primary) for _ in range(4))
    current = "select pg_current_snapshot()::text"
    for connection, end in [(fourth, "commit"), (third, "rollback"), (first, "rollback")]:
        connection.execute(end)
        standby.catch_up(primary)
        assert standby.value(current) == primary.value(current)

    old = snapshot(standby)
    before = value(old, current)
    second.execute("commit")
    standby.catch_up(primary)
    assert value(old, current) == before != standby.value(current)

    feedback = "select backend_xmin::text from pg_stat_replication"
    wait_until(lambda: primary.value(feedback) == second_xid, "feedback of the old snapshot")
    old.close()
    wait_until(lambda: primary.value(feedback) == str(xmin(primary)), "feedback to move on")


def test_log_is_trimmed_but_not_under_a_snapshot(plain, primary):
    standby = plain.standby(primary, shared_buffers="1MB")
    writer, _ = begin(primary, subtransactions=100)
    primary.sql("insert into t values (-1)")
    standby.catch_up(primary)
    old = snapshot(standby)
    insert_in_subtransactions(writer, 2 * XIDS_PER_SEGMENT)
    writer.execute("commit")

    restartpoint(primary, standby)
    assert "0000" in csn_segments(standby)
    assert value(old, COUNT) == 1

    old.execute("commit")
    restartpoint(primary, standby)
    assert set(csn_segments(standby)) <= {"0002"}

    standby.promote()
    standby.sql("checkpoint")
    assert csn_segments(standby) == []


def test_transaction_across_xid_wraparound(plain, primary):
    primary.sql("vacuum freeze")
    primary.stop()
    first = 2**32 - XIDS_PER_SEGMENT
    primary.run("pg_resetwal", "-x", first, "-u", first, primary.dir)
    primary.start()
    follower = plain.standby(primary, "follower")
    writer, xid = begin(primary, subtransactions=XIDS_PER_SEGMENT + 2000)
    primary.sql("insert into t values (-1)")
    latecomer = plain.standby(primary, "latecomer")

    for standby in [follower, latecomer]:
        standby.catch_up(primary)
        assert standby.value(COUNT) == 1
        assert xmin(standby) == int(xid)
    writer.execute("commit")
    for standby in [follower, latecomer]:
        restartpoint(primary, standby)
        assert standby.value(COUNT) == XIDS_PER_SEGMENT + 2001
        assert xmin(standby) == xmin(primary) > 2**32


def test_stock_data_directory_and_stock_standby(plain):
    primary = plain.primary(install=stock_pg())
    primary.sql("create table t (n int)")
    primary.stop()
    primary.install = plain.new("unused").install
    primary.start()
    standbys = [plain.standby(primary, "patched"), plain.standby(primary, "stock", stock_pg())]

    writer, _ = begin(primary, subtransactions=200)
    primary.sql("insert into t values (-1)")
    for standby in standbys:
        standby.catch_up(primary)
        assert standby.value(COUNT) == 1
    writer.execute("commit")
    for standby in standbys:
        standby.catch_up(primary)
        assert standby.value(COUNT) == 201
