"""What a primary keeps for its standbys, and what a delayed one keeps for its users."""

import re
import signal

import pytest

from fixtures.computes import restart_primary, running
from fixtures.history import await_collection, mark, up_with_quick_uploads
from fixtures.postgres import snapshot, value
from fixtures.processes import is_alive, send_signal
from fixtures.wait import wait_until

PUSHER = "from pg_stat_activity where backend_type = 'flint WAL pusher'"
STREAM_ERRORS = "could not (receive data from|send data to) WAL stream|could not connect to the"


def keeps_dead_rows(primary, table):
    primary.sql(f"vacuum {table}")
    return primary.value(f"select pg_relation_size('{table}') > 0")


def await_feedback(primary):
    """Returns once the standby's xmin is what keeps the rows of a new table."""

    def is_held():
        primary.sql("create table probe as select 1", "delete from probe")
        held = keeps_dead_rows(primary, "probe")
        primary.sql("drop table probe")
        return held

    wait_until(is_held, "the replica's feedback")


@pytest.mark.parametrize("safekeepers", [1, 3])
def test_query_on_a_replica_outlives_a_restart_of_the_services(flint, safekeepers):
    cluster = flint.up("--safekeepers", safekeepers)
    cluster.allow_log(STREAM_ERRORS)
    primary = restart_primary(cluster, autovacuum="off")
    primary.sql("create table t with (vacuum_truncate = off) as select generate_series(1, 1000) k")
    settings = {"max_standby_streaming_delay": 0, "wal_receiver_status_interval": "1s"}
    replica = cluster.start("replica", wal_retrieve_retry_interval="2s", **settings)
    replica.catch_up(primary)
    with snapshot(replica) as session:
        await_feedback(primary)
        primary.sql("delete from t")
        with cluster.background("restart") as restart:
            while restart.poll() is None:
                primary.sql("vacuum t")
        replica.catch_up(primary)
        receiver = replica.pid_of("walreceiver")
        send_signal(receiver, signal.SIGTERM)
        wait_until(lambda: not is_alive(receiver), "the stream to end")
        primary.sql("vacuum t")
        replica.catch_up(primary)
        assert restart.returncode == 0 and value(session, "select count(*) from t") == 1000


def test_who_holds_vacuum_back_is_named_and_loses_that_with_its_lease(flint):
    cluster = up_with_quick_uploads(flint)
    cluster.allow_log("history begins at")
    primary = restart_primary(cluster, autovacuum="off")
    primary.sql("create table t as select 1")
    replica = cluster.start("slow", wal_receiver_status_interval="1s")
    replica.sql("select pg_wal_replay_pause()")
    await_feedback(primary)
    primary.sql("delete from t")
    assert keeps_dead_rows(primary, "t")
    assert primary.sql(f"select application_name, backend_xmin is null {PUSHER}") == [
        ("slow", False)
    ]
    line = r'Vacuum on default/main is held back \d+ transactions by standby "slow"'
    wait_until(lambda: re.search(line, cluster.run("status").stdout), "its name")

    cluster.run("tenant", "set", "default", "--history", "0s", "--replica-lease", "0s")
    await_collection(cluster, mark(primary))
    replica.await_readiness("outlasted its lease")
    wait_until(lambda: not keeps_dead_rows(primary, "t"), "vacuum to be free")


def test_delayed_replica_stays_behind_across_restarts(cluster):
    primary = cluster.primary
    primary.sql("create table t as select 1 as k", "create table precious as select 7")
    delayed = cluster.start("delayed", recovery_min_apply_delay="1h")
    primary.sql("update t set k = 2", "drop table precious")
    # It has to have these before it replays their change, or it would stop there for ever.
    primary.restart(max_connections=150)

    def is_behind():
        return delayed.value("table t") == 1 and delayed.value("table precious") == 7

    assert delayed.restart() and is_behind()
    pid = cluster.kill("compute", "delayed")[0]["pid"]
    wait_until(lambda: delayed.describe()["pid"] not in (None, pid), "its agent to restart it")
    assert is_behind() and delayed.value("show max_connections") == "150"

    delayed.restart(recovery_min_apply_delay="0")
    assert delayed.value("table t") == 2


def test_full_page_writes_are_on_while_stock_may_replay_the_wal(cluster, primary, work_dir):
    primary.sql("create extension pg_walinspect", "create table t as select 1 as k")
    cluster.start("replica").catch_up(primary)
    pid = primary.pid

    def logs_an_image():
        start = primary.flush_wal()
        primary.sql("update t set k = k + 1")
        records = f"pg_get_wal_records_info('{start}', '{primary.flush_wal()}')"
        return primary.value(f"select sum(fpi_length) > 0 from {records} where xid <> 0")

    primary.sql("checkpoint")
    assert not logs_an_image()
    url = cluster.wal_url()
    with running("pg_receivewal", "-d", url, "-D", work_dir):
        # With no CHECKPOINT, although the page has changed since the last.
        wait_until(logs_an_image, "an image of the page", 30)
    assert primary.pid == pid and "connect_timeout=" in url

    # It may be back, and would then replay what was written meanwhile.
    cluster.down()
    assert cluster.up().primary.value("show full_page_writes") == "on"
    cluster.run("tenant", "set", "default", "--history", "0s")
    wait_until(lambda: primary.value("show full_page_writes") == "off", "it to be forgotten")
