"""Following a stock primary through what happens to primaries, and cutovers that must not lose."""

import shutil
import signal
import subprocess

import psycopg
import pytest

from fixtures.computes import run
from fixtures.following import (
    CUT_OVER,
    SOURCE_LOG,
    await_error,
    await_no_slot,
    follow,
    missing,
    state,
    writing,
)
from fixtures.paths import give_to_postgres_user, stock_pg
from fixtures.ports import free_port
from fixtures.postgres import snapshot
from fixtures.processes import frozen
from fixtures.transfer import dump, export, start_tenant
from fixtures.upstream import EXPECTED_IN_LOGS, Suites
from fixtures.wait import wait_until

pytestmark = pytest.mark.timeout(900)
AMCHECK = ["pg_amcheck", "--heapallindexed", "--install-missing", "--all", "--maintenance-db"]
ROWS = "select count(*), sum(k) from acknowledged"


@pytest.fixture
def source(plain):
    plain.allow_log(SOURCE_LOG, "replication slot .* is active for PID")
    server = plain.primary("source", stock_pg())
    server.sql("create table acknowledged as select generate_series(-1000, -1) k")
    return server


def insert(server):
    server.sql("insert into acknowledged select -generate_series(1, 1000)")


def import_error(cluster, url):
    error = cluster.error("import", "shop", "--from", url, "--follow")
    assert "shop" not in cluster.run("tenant", "list").stdout
    return error


def kill_the_cutover(cluster, source):
    """Leaves the source closed, and the tenant following it."""
    # The cutover waits for this lock when it has caught up, just before it closes the source.
    sender = source.value("select pid from pg_stat_replication")
    closed = "select current_setting('default_transaction_read_only') = 'on'"
    locks = source.begin("lock pg_file_settings")
    cutover = cluster.background(*CUT_OVER)
    wait_until(lambda: source.sql("select from pg_locks where not granted"), "the cutover")
    with frozen(sender):
        locks.execute("rollback")
        wait_until(
            lambda: source.value(closed), "the source to be closed", despite=(psycopg.Error,)
        )
        cluster.kill("controller")
    assert cutover.wait() != 0
    cluster.up()
    assert "follows the primary" in cluster.error(
        "--tenant", "shop", "endpoint", "start", "p", "--primary"
    )


def test_the_regression_suite_runs_on_the_source(cluster, plain, shared):
    source = plain.primary("source", stock_pg(), max_prepared_transactions=2, wal_level="logical")
    plain.allow_log(EXPECTED_IN_LOGS)
    cluster.run("import", "shop", "--from", source.url, "--follow")
    # The suite's plans depend on what vacuum has done.
    replica = start_tenant(cluster, "shop", "replica", "-c", "hot_standby_feedback=off")
    assert Suites(plain, shared).regression(source).failed == {}
    replica.catch_up(source)
    expected = dump(source, "regression")
    assert dump(replica, "regression") == expected
    cluster.run(*CUT_OVER, "--accept-loss")
    assert run(*AMCHECK, replica.url) == ""
    await_no_slot(source)


def test_a_source_with_a_past_and_a_crash(cluster, plain, work_dir):
    """It has had a failover, and has no checksums, no full-page writes and outside tablespaces."""
    first = plain.initdb("first", stock_pg(), full_page_writes="off", wal_buffers="64kB")
    first.run("pg_checksums", "--disable", "-N", first.dir)
    first.start().sql("create table acknowledged as select generate_series(-1000, -1) k")
    source = plain.backup(first, "source", primary_conninfo="")
    first.stop()
    plain.allow_log(SOURCE_LOG, "could not connect to the primary", "connection to client lost")
    source.start().promote()

    def make_tablespace(name):
        (folder := plain.dir / name).mkdir()
        give_to_postgres_user(folder)
        source.sql(
            f"create tablespace {name} location '{folder}'",
            f"create table {name} tablespace {name} as select generate_series(1, 50000) k",
            f"create index on {name} (k)",
            f"vacuum {name}",
        )

    make_tablespace("early")
    replica = follow(cluster, source.url)
    make_tablespace("late")
    source.sql("delete from early where k > 777", "vacuum early", "checkpoint")
    source.sql("insert into early select generate_series(1, 9000)")

    # The crash takes the end of a record whose start is on the disk.
    replica.catch_up(source)
    with cluster.frozen("controller"):
        end = source.value(
            "select pg_logical_emit_message(false, 'x', repeat('x', 20000000), true)"
        )
        last = source.value(f"select pg_walfile_name('{end}')")
        source.stop(immediate=True)
        (source.dir / "pg_wal" / last).unlink()
        source.start()
    source.wait_for_log("ready to accept connections")
    insert(source)
    replica.catch_up(source)
    assert "OVERWRITE_CONTRECORD" in source.run("pg_waldump", "-n1", source.dir / "pg_wal" / last)
    assert dump(replica) == dump(source)
    assert dump(start_tenant(cluster, "shop", "fresh")) == dump(source)

    copy = export(cluster, plain, replica, "--tenant", "shop")
    # The export has the catalog's password, and the source has none.
    (copy.dir / "pg_hba.conf").write_text("host all all 127.0.0.1/32 trust\n")
    assert dump(copy.start()) == dump(source)
    cluster.run(*CUT_OVER)
    assert run(*AMCHECK, replica.url) == ""
    await_no_slot(source)
    replica.sql("create extension pg_visibility")
    assert replica.sql("select pg_check_visible('early')") == []


def test_the_relay_outlasts_flints_faults_and_a_killed_cutover(flint, source):
    cluster = flint.up("--safekeepers", 3)
    with writing(source) as done:
        replica = follow(cluster, source.url)
        for role, name in [
            ("controller", None),
            *(("safekeeper", f"safekeeper-{n}") for n in "123"),
        ]:
            cluster.kill(role, name)
            # Without the slot, this would remove WAL that Flint lacks.
            source.sql(*["select pg_switch_wal()", "checkpoint"] * 2)
            cluster.up()
            replica.catch_up(source)
        cluster.down()
        cluster.up()
        replica.catch_up(source)

        kill_the_cutover(cluster, source)
        cluster.run(*CUT_OVER)
    assert missing(replica, done) == set()
    await_no_slot(source)
    insert(replica)


def test_a_cutover_that_cannot_finish_opens_the_source_again(cluster, plain):
    source = plain.primary("source", stock_pg(), max_prepared_transactions=1)
    plain.allow_log(SOURCE_LOG, "connection to client lost")
    source.sql("create sequence s", "alter system set synchronous_commit = off")
    replica = follow(cluster, source.url)
    source.sql("begin", "drop sequence s", "prepare transaction 'p'")
    before = sorted((source.dir / "postgresql.auto.conf").read_text().splitlines())
    kill_the_cutover(cluster, source)
    assert "The source takes writes again" in cluster.error(*CUT_OVER)
    assert sorted((source.dir / "postgresql.auto.conf").read_text().splitlines()) == before
    source.sql("rollback prepared 'p'", "create table t as select 1")
    replica.catch_up(source)
    assert replica.sql("table t") == [(1,)]


def test_what_wal_does_not_carry_stops_a_cutover(cluster, plain, source):
    plain.allow_log(
        "subscription was created, but is not connected", "could not connect to the publisher"
    )
    source.sql(
        "create table brin as select generate_series(1, 10000) k",
        "create index early on brin using brin (k)",
        "create unlogged table u (k serial)",
        "insert into u default values",
    )
    assert (
        "unlogged tables" in cluster.run("import", "shop", "--from", source.url, "--follow").stderr
    )
    replica = start_tenant(cluster, "shop", "replica")
    source.sql("create database copied template postgres", dbname="template1")
    source.sql(
        "create subscription s connection 'host=127.0.0.1 port=1' publication p "
        "with (connect = off)",
        "alter subscription s enable",
        "create unlogged sequence ids",
        "create role hasty",
        "alter role hasty in database postgres set synchronous_commit = OFF",
    )
    error = cluster.error(*CUT_OVER)
    assert 'unlogged table public.u in database "postgres"' in error
    assert "unlogged sequence public.ids" in error and "u_k_seq" not in error
    assert "synchronous_commit=off of role hasty" in error
    assert 'subscription "s" in database "postgres"' in error
    assert 'BRIN index public.early in database "copied"' in error
    assert 'BRIN index public.early in database "postgres"' not in error

    source.sql("alter table u set logged", "alter subscription s disable")
    source.sql("alter sequence ids set logged", "drop role hasty")
    source.sql("truncate u", "reindex index early", dbname="copied")
    cluster.run(*CUT_OVER)
    assert replica.sql("table u") == [(1,)]
    await_no_slot(source)


def test_a_replication_role_over_tls_cuts_over_from_a_stopped_source(
    cluster, plain, source, work_dir
):
    for name in "tls", "other":
        cluster.run("certificate", work_dir / name, "--host", "db.example")
    for name in "crt", "key":
        shutil.copy(work_dir / f"tls/tls.{name}", source.dir / f"server.{name}")
    give_to_postgres_user(source.dir)
    source.sql("create role copier login replication password 'p@ss'")
    source.stop()
    source.configure(ssl="on")
    rules = ["host all postgres all trust", "hostssl all,replication copier all scram-sha-256"]
    (source.dir / "pg_hba.conf").write_text("\n".join(rules))
    source.start()
    plain.allow_log("password authentication failed")
    url = source.url.replace("postgres@", "copier:p%40ss@") + "?sslmode=verify-full&sslrootcert="
    assert "certificate" in import_error(cluster, f"{url}{work_dir}/other/ca.crt")
    url += f"{work_dir}/tls/ca.crt"
    assert "password authentication failed" in import_error(cluster, url.replace("p%40ss", "no"))

    command = cluster.command("import", "shop", "--from", url, "--follow")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as importing:
        assert any("next checkpoint" in line for line in importing.stderr)
        source.sql("checkpoint")
        assert importing.wait() == 0, importing.stderr.read()
    replica = start_tenant(cluster, "shop", "replica")
    secrets = [*cluster.dir.glob("controller/*.db*"), *cluster.logs()]
    assert not any(b"p@ss" in file.read_bytes() for file in secrets)
    assert "no superuser" in cluster.error(*CUT_OVER)

    source.stop()
    assert "--stopped-at" in cluster.error(*CUT_OVER)

    # Flint's WAL ends with a shutdown checkpoint, but the source goes on where Flint cannot see it.
    port, url = source.port, source.url
    source.port = free_port()
    source.url = url.replace(str(port), str(source.port))
    insert(source.start())
    expected = source.sql(ROWS)
    source.stop()
    error = cluster.error(*CUT_OVER, "--stopped-at", source.last_checkpoint())
    assert "does not end with a shutdown checkpoint" in error

    source.port, source.url = port, url
    replica.catch_up(source.start())
    source.stop()
    cluster.run(*CUT_OVER, "--stopped-at", source.last_checkpoint())
    assert replica.sql(ROWS) == expected
    cluster.allow_log("cannot remove a slot from a source")
    await_no_slot(source.start())


def test_a_lost_or_replaced_source_needs_consent(cluster, plain, source):
    replica = follow(cluster, source.url)
    standby = plain.backup(source, "standby", primary_conninfo="")
    insert(source)
    replica.catch_up(source)
    source.stop(immediate=True)
    await_error(cluster, "Connection refused")
    assert cluster.metric("controller", "flint_controller_source_up", tenant="shop") == 0
    assert "--accept-loss" in cluster.error(*CUT_OVER)

    plain.allow_log("could not connect to the primary")
    standby.start().promote()
    standby.stop()
    standby.port, standby.url = source.port, source.url
    standby.start()
    await_error(cluster, "has had a failover")
    assert "has had a failover" in cluster.error(*CUT_OVER)
    cluster.allow_log("cannot remove a slot from a source")
    cluster.run(*CUT_OVER, "--accept-loss")
    assert replica.value("select count(*) from acknowledged") == 2000
    insert(standby)


def test_replicas_hold_back_the_sources_vacuum_and_branches_take_writes(cluster, plain, source):
    replica = follow(cluster, source.url)
    old = snapshot(replica)
    xmin = "select xmin is not null from pg_replication_slots"
    wait_until(lambda: source.value(xmin), "the feedback to reach the source")
    source.sql("delete from acknowledged where k < -10", "vacuum (truncate off) acknowledged")
    replica.catch_up(source)
    assert old.execute("select count(*) from acknowledged").fetchall() == [(1000,)]

    cluster.run("--tenant", "shop", "branch", "create", "trial")
    trial = start_tenant(cluster, "shop", "primary", "--branch", "trial")
    insert(trial)
    assert trial.value("select count(*) from acknowledged") == 1010
    assert state(cluster)["error"] is None
    cluster.run("tenant", "delete", "shop")
    await_no_slot(source)
    plain.allow_log("replication slot .* does not exist")
    cluster.run("tenant", "undelete", "shop")
    await_error(cluster, "slot")
    assert replica.value("select count(*) from acknowledged") == 10


def test_an_import_that_fails_leaves_no_slot(cluster, plain, source):
    standby = plain.standby(source)
    assert "give the URL of its primary" in import_error(cluster, standby.url)
    standby.stop()
    source.sql("alter system set synchronous_standby_names = '*'", "select pg_reload_conf()")
    assert "stand in for its real standbys" in import_error(cluster, source.url)
    source.sql("alter system reset synchronous_standby_names", "select pg_reload_conf()")
    assert "one running primary" in import_error(cluster, source.dir)

    plain.allow_log("has a collation version mismatch", "connection to client lost")
    source.sql(
        "create database sorted template template0 locale 'en_US.UTF-8' collation_version '1.0'"
    )
    assert 'database "sorted" sorts text by version 1.0' in import_error(cluster, source.url)
    await_no_slot(source)
    source.sql("drop database sorted", "create role copier login replication")

    # This role cannot ask for the checkpoint that the controller then waits for.
    url = source.url.replace("postgres@", "copier@")
    importing = cluster.background("import", "shop", "--from", url, "--follow")
    relay = (
        "select from pg_stat_replication where application_name = 'flint' and state = 'streaming'"
    )
    wait_until(lambda: source.sql(relay), "the controller to stream")
    importing.send_signal(signal.SIGKILL)
    importing.wait()
    await_no_slot(source)
    wait_until(lambda: not source.sql(relay), "the controller to give up")
    assert "shop" not in cluster.run("tenant", "list").stdout


def test_a_cutover_waits_until_commits_hang_on_the_source(cluster, source):
    """A checkpointer that is busy does not tell the sessions to wait for a standby."""
    replica = follow(cluster, source.url)
    checkpointer = source.value(
        "select pid from pg_stat_activity where backend_type = 'checkpointer'"
    )
    with writing(source, "set default_transaction_read_only = off") as done:
        with frozen(checkpointer):
            assert "The source takes writes again" in cluster.error(*CUT_OVER)
        cluster.run(*CUT_OVER)
    assert missing(replica, done) == set()
    await_no_slot(source)
