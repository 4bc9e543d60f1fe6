"""What tools and applications ask of any Postgres about its standbys, with no extension."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from psycopg.rows import dict_row

from fixtures.computes import run, stock_standby
from fixtures.paths import stock_pg
from fixtures.postgres import snapshot, value
from fixtures.wait import wait_until


def test_pg_stat_replication_lists_the_standbys(flint, plain):
    cluster = flint.up("--safekeepers", "3")
    primary = cluster.primary
    primary.sql("create table t (k int)", "create role guest")
    replicas = [cluster.start(f"replica-{n}", wal_receiver_status_interval=1) for n in range(2)]
    stock_standby(cluster, plain, cluster_name="stock")

    def rows(condition="true"):
        query = f"select * from pg_stat_replication where {condition}"
        with primary.connect(row_factory=dict_row) as session:
            return {row["application_name"]: row for row in session.execute(query)}

    end = primary.flush_wal()
    wait_until(lambda: len(rows(f"replay_lsn >= '{end}'")) == 3, "every standby to be listed")
    assert rows().keys() == {"replica-0", "replica-1", "stock"}
    for row in rows().values():
        assert (row["state"], row["sync_state"]) == ("streaming", "async")
        assert str(row["client_addr"]) == "127.0.0.1" and row["reply_time"] > row["backend_start"]
    assert len(rows("sent_lsn >= write_lsn and write_lsn >= flush_lsn")) == 3

    with snapshot(replicas[0]) as session:
        xmin = value(session, "select pg_snapshot_xmin(pg_current_snapshot())::text")
        replicas[0].sql("select pg_wal_replay_pause()")
        primary.sql("insert into t values (1)")
        end = primary.flush_wal()
        behind = f"replay_lsn < '{end}' and flush_lsn >= '{end}' and replay_lag > '2 s'"
        [stuck] = wait_until(lambda: rows(behind), "its lag to show").values()
        assert (stuck["application_name"], stuck["backend_xmin"]) == ("replica-0", xmin)
        assert (stuck["flush_lag"] or timedelta(0)) < stuck["replay_lag"]

    details = "select distinct state, client_addr from pg_stat_replication"
    seen = primary.sql("set role guest", details)
    assert seen == [(None, None)]
    replicas[1].stop()
    wait_until(lambda: "replica-1" not in rows(), "it to be gone")


def test_any_role_can_wait_for_an_lsn_and_a_dump_restores_on_stock(cluster, plain, work_dir):
    primary, replica = cluster.primary, cluster.start("replica")
    primary.sql(
        "create role guest",
        "create table t (k int)",
        "create view caught_up as select flint_wait_for_lsn('0/1')",
    )
    replica.catch_up(primary)
    with replica.connect() as session, ThreadPoolExecutor() as threads:
        session.execute("select pg_wal_replay_pause()")
        session.execute("set role guest")
        primary.sql("insert into t values (1)")
        lsn = primary.value("select pg_current_wal_lsn()::text")
        assert value(session, "select flint_wait_for_lsn(%s, '10 ms')", lsn) is False
        assert value(session, "select flint_wait_for_lsn(timeout => '0', lsn => '0/1')") is True
        assert value(session, "select * from flint_wait_for_lsn(null)") is None
        waiting = threads.submit(value, session, "select flint_wait_for_lsn(%s, '1 min')", lsn)
        replica.sql("select pg_wal_replay_resume()")
        assert waiting.result() is True
    assert replica.sql("table t") == [(1,)] and replica.value("table caught_up") is True

    stock = plain.primary("stock", stock_pg())
    run("pg_dump", "-f", work_dir / "dump.sql", primary.url)
    run("psql", "-Xv", "ON_ERROR_STOP=1", "-f", work_dir / "dump.sql", stock.url)
    procedures = "select count(*) from pg_proc"
    assert stock.sql("table t") == [(1,)] and stock.value(procedures) == primary.value(procedures)
