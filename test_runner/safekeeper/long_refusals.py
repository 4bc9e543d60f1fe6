"""Real computes whose WAL the safekeepers take only slowly, or not at all."""

import os
import signal

import psycopg
import pytest

from faults.disks import on_small_disk, refusal
from fixtures.wait import wait_until


def test_a_stop_that_depends_on_the_trickle_keeps_unlogged_tables(flint):
    cluster = flint.configure(allowance_megabytes=1).up()
    cluster.allow_log("ERROR:  cannot write", "exited unexpectedly")
    primary, tenant = cluster.primary, cluster.json("tenant", "set", "default")["id"]
    # The trickle needs about 20 s for what the allowance leaves of these rows.
    primary.sql("create unlogged table u as select uuidv4() from generate_series(1, 200000)")
    with primary.connect() as session, cluster.frozen("controller"):
        refusals = {tenant: {"sentence": "Too much."}}
        assert cluster.http("safekeeper-1", "PUT", "/v1/refusals", refusals)[0] == 204
        wait_until(lambda: "Too much." in refusal(session), "a refusal")
        log = primary.log()
        os.kill(primary.pid, signal.SIGINT)
        wait_until(lambda: "is shut down" in primary.log().removeprefix(log), "the stop")
    wait_until(lambda: primary.value("select 1"), "a restart", despite=(psycopg.OperationalError,))
    assert primary.value("select count(*) from u") == 200000


def test_a_stop_at_the_storage_limit_saves_unlogged_tables_without_the_trickle(flint):
    cluster = flint.configure(allowance_megabytes=1).up()
    cluster.allow_log("storage limit")
    primary = cluster.primary
    # These do not compress, so the trickle would need longer for them than a test may take.
    primary.sql(
        """create unlogged table u as select string_agg(sha512(random()::text::bytea), '')
           from generate_series(1, 50000) k, generate_series(1, 28) part group by k"""
    )
    primary.sql("create table logged as table u limit 20000")
    cluster.run("tenant", "set", "default", "--storage=32MB")
    with primary.connect() as session:
        wait_until(lambda: "storage limit" in refusal(session), "a refusal")
    assert primary.restart().value("select count(*) from u") == 50000
    # That read has set hint bits, so this stop saves the table again.
    cluster.run("branch", "set", "main", "-c", "shared_buffers=64MB")
    assert primary.value("show shared_buffers") == "64MB"
    assert primary.value("select count(*) from u") == 50000


def test_a_record_that_no_disk_can_hold_is_cut_off(flint):
    flint.allow_log("is full", "exited unexpectedly", "no room for a WAL record")
    with on_small_disk(flint, "safekeeper-1", 160):
        primary = flint.configure(reserve_megabytes=64, log_megabytes=2).up().primary
        primary.sql("create table t as select 1 k")
        with pytest.raises(psycopg.OperationalError):
            primary.sql("select pg_logical_emit_message(true, '', repeat('x', 200000000))")
        insert = "insert into t values (2) returning k"
        wait_until(lambda: primary.value(insert), "a commit", despite=(psycopg.OperationalError,))
        assert primary.value("select min(k) from t") == 1
        assert "restarting because a safekeeper's disk has no room" in primary.log()
