"""`flint import --follow` and the cutover. `moving_in/long_follow.py` has the rarer cases."""

import psycopg
import pytest

from fixtures.computes import open_subtransactions, run, running
from fixtures.following import (
    CUT_OVER,
    HANGING,
    SOURCE_LOG,
    await_no_slot,
    follow,
    missing,
    state,
    writing,
)
from fixtures.paths import stock_pg
from fixtures.transfer import dump, start_tenant
from fixtures.wait import wait_until

BALANCES = """select (select sum(abalance) from pgbench_accounts),
    (select sum(tbalance) from pgbench_tellers), (select sum(delta) from pgbench_history)"""
FRESH = ["set flint.fresh_reads = on", "select 1"]


def test_a_busy_primary_is_followed_and_cut_over_without_loss(cluster, plain):
    source = plain.primary("source", stock_pg(), max_prepared_transactions=2)
    plain.allow_log(SOURCE_LOG, "connection to client lost")
    run("pgbench", "-i", "-q", source.url)
    source.sql(
        "create table t (k int)",
        "create table locked as select 1 k",
        "create table acknowledged (k int)",
        "create sequence s",
        "select nextval('s')",
        *["begin", "insert into t values (-1)", "prepare transaction 'p'"],
    )
    # These are open from before the copy until after the import.
    nested = source.begin("create role newcomer")
    open_subtransactions(nested, 100)
    locking = source.begin("truncate locked")

    with running("pgbench", "-c2", "-T600", source.url):
        wait_until(lambda: source.value("select count(*) from pgbench_history"), "pgbench")
        replica = follow(cluster, source.url)
        assert len(set(replica.sql(BALANCES)[0])) == 1
        assert replica.value("select count(*) from t") == 0
        cluster.allow_log("lock timeout", "cannot give fresh reads")
        with pytest.raises(psycopg.errors.LockNotAvailable):
            replica.sql("set lock_timeout = 10", "table locked")
        nested.execute("commit")
        locking.execute("rollback")
        replica.catch_up(source)
        assert replica.sql("table locked") == [(1,)]
        for query in "select count(*) from t", "select array_agg(rolname order by 1) from pg_roles":
            assert replica.value(query) == source.value(query)

        assert state(cluster)["address"] == f"127.0.0.1:{source.port}"
        assert "follows the primary at" in cluster.run("status").stdout
        assert cluster.metric("controller", "flint_controller_source_up", tenant="shop") == 1
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="fresh reads"):
            replica.sql(*FRESH)
        refusal = cluster.error("--tenant", "shop", "endpoint", "start", "p", "--primary")
        assert "flint endpoint promote" in refusal
        restore = ["--tenant", "shop", "branch", "restore", "main", "--at=now"]
        assert "cannot be restored" in cluster.error(*restore)
        other = start_tenant(cluster, "shop", "other")

        insisting = "set default_transaction_read_only = off"
        with (
            writing(source) as ordinary,
            writing(source, "set synchronous_commit = off", first=10**8) as asynchronous,
            writing(source, insisting, first=2 * 10**8) as stubborn,
        ):
            cluster.run(*CUT_OVER)
            wait_until(lambda: source.sql(f"select {HANGING}"), "a commit to hang on the source")
    assert missing(replica, ordinary + asynchronous + stubborn) == set()
    assert replica.sql(BALANCES) == source.sql(BALANCES)
    assert replica.value("select nextval('s')") == 2
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        source.sql("insert into t values (0)")

    replica.sql("commit prepared 'p'", "truncate acknowledged")
    refused = (psycopg.errors.ObjectNotInPrerequisiteState,)
    wait_until(lambda: other.sql(*FRESH), "fresh reads", despite=refused)
    assert other.value(FRESH[0], "select min(k) from t") == -1
    assert dump(other) == dump(replica)
    assert cluster.status()["following"] == []
    await_no_slot(source)
