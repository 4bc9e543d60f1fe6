"""A replica opens at once and is right, whatever the primary is in the middle of."""

import psycopg
import pytest

from fixtures.computes import counter, open_subtransactions, restart_primary
from fixtures.postgres import snapshot, value
from fixtures.wait import format_lsn, parse_lsn

SUBTRANSACTIONS = 100_000
COUNT = "select count(*) from t"


def test_replica_opens_amid_open_subtransactions(cluster, primary):
    primary.sql("create table t (k int)", "insert into t values (0)")
    with primary.begin() as writer:
        open_subtransactions(writer, SUBTRANSACTIONS)
        # A commit makes sure that the replica starts after all of their rows.
        primary.sql("insert into t values (0)")
        assert value(writer, "select count(distinct xmin::text) from t") == SUBTRANSACTIONS + 2

        replica = cluster.start("replica")
        with snapshot(replica) as old:
            assert value(old, COUNT) == 2
            assert counter(replica, "csn_pages_fetched") > 0

            writer.execute("commit")
            replica.catch_up(primary)
            assert value(old, COUNT) == 2
            assert replica.value(COUNT) == SUBTRANSACTIONS + 2
            assert value(old, COUNT) == 2


def test_replica_opens_with_the_primary_killed(cluster):
    primary = cluster.primary
    primary.sql("create table t (k int)")
    writer = primary.begin("insert into t values (1)")
    primary.sql("insert into t values (2)")

    with primary.killed():
        replica = cluster.start("replica")
        assert replica.sql("select k from t") == [(2,)]
        assert [process["name"] for process in cluster.processes("compute")] == ["replica"]
    writer.close()

    # The next primary knows that the open transaction is gone, and the replica follows it.
    cluster.up()
    cluster.primary.sql("insert into t values (3)")
    replica.catch_up(cluster.primary)
    assert replica.sql("select k from t order by k") == [(2,), (3,)]


def test_commit_lsn_of_transactions_from_before_the_start(cluster, primary):
    primary.sql("create extension pg_walinspect", "create table t (k int)")
    start = primary.flush_wal()

    def transaction(session, end):
        session.execute("begin")
        session.execute("insert into t values (1)")
        xid = value(session, "select pg_current_xact_id()::text")
        if end:
            session.execute(end)
        return xid

    with primary.connect() as session, primary.connect() as other:
        still_open = transaction(other, None)
        committed = [transaction(session, "commit") for _ in range(3)]
        aborted = transaction(session, "rollback")
        # The later ones are on another page of the CSN log.
        session.execute(
            "do $$ begin for i in 1..1100 loop perform txid_current(); rollback; end loop; end $$"
        )
        committed.append(transaction(session, "commit"))
        query = f"""select xid::text, end_lsn::text from pg_get_wal_records_info('{start}', 'FF/0')
                    where record_type = 'COMMIT'"""
        logged = dict(primary.sql(query))

        replica = cluster.start("replica")

        def commit_lsn(xid):
            return replica.value(f"select flint_commit_lsn('{xid}')::text")

        before = counter(replica, "csn_pages_fetched")
        assert [commit_lsn(xid) for xid in committed] == [logged[xid] for xid in committed]
        assert counter(replica, "csn_pages_fetched") > before
        assert [commit_lsn(xid) for xid in [aborted, still_open, 2**40]] == [None] * 3

        other.execute("commit")
        replica.catch_up(primary)
        assert parse_lsn(commit_lsn(still_open)) > parse_lsn(commit_lsn(committed[-1]))
        assert commit_lsn(still_open) == primary.value(
            f"select flint_commit_lsn('{still_open}')::text"
        )


@pytest.mark.parametrize("prepared", [False, True])
def test_exclusive_lock_from_before_the_start_is_held(cluster, prepared):
    cluster.allow_log("canceling statement due to lock timeout")
    primary = restart_primary(cluster, max_prepared_transactions=2)
    primary.sql("create table t as select 1 as k", "create table other as select 1 as k")
    with primary.begin("truncate t") as session:
        if prepared:
            session.execute("prepare transaction 'p'")
        primary.sql("insert into other values (2)")

        replica = cluster.start("replica")
        assert replica.value("select count(*) from other") == 2
        with pytest.raises(psycopg.errors.LockNotAvailable):
            replica.sql("set lock_timeout = '50ms'", COUNT)

        session.execute("commit prepared 'p'" if prepared else "commit")
    replica.catch_up(primary)
    assert replica.value(COUNT) == 0


def write_record(session, size):
    emit = f"select pg_logical_emit_message(false, 'p', repeat('x', {size}), true)::text"
    return value(session, emit)


def fill_wal_page(session):
    """Writes WAL until a record ends exactly at the end of a page."""
    for _ in range(20):
        position = parse_lsn(value(session, "select pg_current_wal_insert_lsn()::text"))
        room = -position % 8192
        # The record's headers and its prefix take 55 bytes.
        end = write_record(session, room - 55 if room > 400 else 1000)
        if parse_lsn(end) % 8192 == 0:
            return end
    raise AssertionError("no record ended at a page boundary")


def switch_segment(session):
    end = parse_lsn(value(session, "select pg_switch_wal()::text"))
    return format_lsn(end + -end % (16 << 20))


def write_huge_record(session):
    return write_record(session, "20 << 20")


@pytest.mark.parametrize("position", [fill_wal_page, switch_segment, write_huge_record])
def test_computes_start_at_an_awkward_position(cluster, position):
    primary = restart_primary(cluster, autovacuum="off", bgwriter_delay="10s")
    primary.sql("create table t as select 1 as k")
    witness = cluster.start("witness")
    with primary.connect() as session:
        witness.wait_for_replay(position(session))

    with primary.killed():
        replica = cluster.start("replica")
    cluster.up()
    primary = cluster.primary
    primary.sql("insert into t values (2)")
    replica.catch_up(primary)
    assert replica.value(COUNT) == primary.value(COUNT) == 2
