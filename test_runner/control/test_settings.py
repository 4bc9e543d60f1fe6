"""Postgres settings belong to the branch."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import psycopg
import pytest

from fixtures import events
from fixtures.postgres import snapshot, value
from fixtures.wait import wait_until


def show(server, *names):
    return server.sql("select " + ", ".join(f"current_setting('{name}')" for name in names))[0]


def branch_set(cluster, **settings):
    pairs = [word for name, value in settings.items() for word in ("-c", f"{name}={value}")]
    cluster.run("branch", "set", "main", *pairs)


def recorded(cluster, branch="main"):
    return cluster.api("GET", f"/branches/{branch}")["settings"]


def test_every_endpoint_has_the_branchs_settings(cluster):
    primary = cluster.primary
    replica = cluster.start("replica", work_mem="1MB", timezone="Asia/Tokyo", shared_buffers="8MB")
    primary.start(wal_level="logical", default_transaction_isolation="serializable")
    branch_set(cluster, TimeZone="Europe/Berlin", shared_preload_libraries="pg_stat_statements")
    primary.sql("alter system set statement_timeout = '1h'")
    cluster.run("branch", "create", "child")

    names = "timezone", "wal_level", "statement_timeout", "shared_preload_libraries", "work_mem"
    expected = "Europe/Berlin", "logical", "1h", "flint,pg_stat_statements", "4MB"
    child = cluster.start("child", "--branch", "child", "--primary")
    for server in cluster.start("new"), cluster.start("reader", "--at", primary.flush_wal()), child:
        assert show(server, *names) == expected
    wait_until(lambda: show(replica, "statement_timeout") == ("1h",), "the replica to reload")
    assert show(replica, *names) == ("Asia/Tokyo", *expected[1:4], "1MB")
    assert replica.describe()["settings"]["wal_level"] == "logical"
    child.sql("alter system reset all")
    assert show(child.restart(), "timezone", "wal_level") == ("UTC", "replica")
    assert recorded(cluster, "child") == {} and len(recorded(cluster)) == 5

    with replica.connect() as session:
        cluster.run("endpoint", "promote", "replica")
        assert value(session, "show timezone") == "Europe/Berlin"
    assert show(replica, *names, "transaction_isolation") == (*expected, "serializable")

    # This one cannot have them without a restart.
    other = cluster.start("other", wal_level="replica")
    cluster.run("endpoint", "promote", "other")
    assert show(other, *names) == expected


def test_alter_system_is_durable_without_the_controller_and_restarts_nothing(cluster):
    primary, replica = cluster.primary, cluster.start("replica")
    branch_set(cluster, work_mem="5MB", jit="off")
    cluster.kill("controller")
    primary.sql("alter system set work_mem = '6MB'", "alter system reset jit")
    cluster.kill("compute", "primary")
    wait_until(lambda: cluster.processes("compute", "primary"), "the agent to restart it")
    assert show(primary, "work_mem", "jit") == ("6MB", "on")

    cluster.up()
    pids = primary.pid, replica.pid
    primary.sql("alter system set shared_buffers = '9MB'", "alter system set work_mem = '7MB'")
    wait_until(lambda: show(replica, "work_mem") == ("7MB",), "the replica to reload")
    assert show(primary, "work_mem") == ("6MB",)
    branch_set(cluster, lock_timeout="1h")
    assert (primary.pid, replica.pid) == pids
    pending = "select name from pg_settings where pending_restart"
    assert primary.sql(pending) == [("shared_buffers",)]
    assert show(primary.restart(), "shared_buffers", "work_mem") == ("9MB", "7MB")
    wait_until(lambda: replica.describe()["pid"] not in (None, pids[1]), "its restart")
    assert show(replica, "shared_buffers") == ("9MB",)

    # The later change wins, also while no endpoint runs.
    primary.sql("alter system set work_mem = '8MB'")
    for endpoint in primary, replica:
        endpoint.stop()
    branch_set(cluster, work_mem="9MB")
    assert show(primary.start(), "work_mem") == ("9MB",)
    primary.sql("alter system set work_mem = '10MB'")
    assert show(events.crash(cluster, primary), "work_mem") == ("10MB",)


def test_what_would_stop_the_branch_is_refused(cluster):
    primary, replica = cluster.primary, cluster.start("replica")
    cluster.allow_log("cannot set|ALTER SYSTEM on a replica|permission denied|bytes in all")
    for assignment in [
        "port = 1",
        "Flint.Safekeepers = ''",
        "recovery_target_lsn = '0/0'",
        "recovery_min_apply_delay = 1",
        "wal_level = minimal",
        "archive_mode = always",
        "max_worker_processes = 2",
        "a.b.c = 1",
    ]:
        with pytest.raises(psycopg.errors.CantChangeRuntimeParam, match="cannot set"):
            primary.sql(f"alter system set {assignment}")
    cluster.allow_log("could not start with that change|typo")
    for assignment, cause in {
        "shared_preload_libraries = typo": 'could not access file "typo"',
        "max_connections = 3": "must be less than",
    }.items():
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=cause):
            primary.sql(f"alter system set {assignment}")
    assert primary.sql("select * from pg_file_settings where sourcefile ~ 'auto'") == []
    with pytest.raises(psycopg.errors.ProgramLimitExceeded):
        primary.sql(f"alter system set a.b = '{'x' * 70000}'")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        primary.sql("create role guest", "set role guest", "alter system set jit = off")
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        replica.sql("alter system set jit = off")

    cluster.allow_log('could not access file "missing"')
    for running in True, False:
        for assignment, cause in {
            "port=1": "cannot set",
            "recovery_min_apply_delay=1": "every replica",
            "work_mem=lots": "invalid value",
            "work_mom=1": "unrecognized",
        }.items():
            assert cause in cluster.error("branch", "set", "main", "-c", assignment)
        if running:
            library = "shared_preload_libraries=missing"
            assert "missing" in cluster.error("branch", "set", "main", "-c", library)
            assert show(primary, "jit") == show(replica, "jit") == ("on",)
            for endpoint in primary, replica:
                endpoint.stop()
    assert recorded(cluster) == {}

    # Text stays text.
    text = "it's = \\ #\" ü"
    primary.start().sql(f"alter system set a.b = $${text}$$")
    assert show(primary.restart(), "a.b") == (text,) and recorded(cluster) == {"a.b": text}


def test_a_reload_is_judged_whatever_users_have_set(flint):
    # The socket's path is too long for a socket address, and the log says nothing.
    flint.dir /= "long" * 25
    primary = flint.up().primary.start(log_min_messages="panic")
    pid = primary.pid
    with primary.connect() as session:
        session.execute(
            """create role weak;
               create view pg_file_settings as select 'flint.disk_reserve' name, 'x' error;
               create function trap() returns event_trigger language plpgsql
                 as $$ begin raise 'trapped'; end $$;
               create event trigger trap on login execute function trap();
               alter database template1 allow_connections false;
               alter database postgres set search_path = public, pg_catalog;
               alter database postgres set local_preload_libraries = missing;
               alter role postgres set role = weak;
               alter role postgres set statement_timeout = 1;
               alter role postgres set transaction_timeout = 1"""
        )
        branch_set(flint, **{"flint.disk_reserve": "1MB"})
        error = flint.error("branch", "set", "main", "-c", "flint.disk_reserve=it's")
        assert """invalid value for parameter "flint.disk_reserve": "it's\"""" in error
        assert value(session, "show flint.disk_reserve") == "1MB" and primary.pid == pid


def test_settings_change_while_every_connection_is_taken(cluster):
    cluster.allow_log("too many clients")
    primary = cluster.primary.restart(max_connections=5)
    with ExitStack() as stack:
        sessions = [stack.enter_context(primary.connect()) for _ in range(5)]
        branch_set(cluster, work_mem="5MB")
        assert value(sessions[0], "show work_mem") == "5MB"
        branch_set(cluster, max_connections=9)
    assert show(primary, "max_connections") == ("9",)


def test_replicas_restart_one_at_a_time_and_drained(cluster):
    replicas = [cluster.start(name) for name in ("a", "b")]
    pids = [replica.pid for replica in replicas]

    def have(states):
        return [replica.describe()["state"] for replica in replicas] == states

    with ThreadPoolExecutor() as threads:
        sessions = [snapshot(replica) for replica in replicas]
        setting = threads.submit(branch_set, cluster, max_locks_per_transaction=100)
        stages = [["draining", "running"], ["running", "draining"]]
        for session, expected in zip(sessions, stages, strict=True):
            wait_until(partial(have, expected), f"{expected}")
            session.execute("commit")
            session.close()
        setting.result()
    for replica, pid in zip(replicas, pids, strict=True):
        assert replica.pid != pid and show(replica, "max_locks_per_transaction") == ("100",)


def test_replica_keeps_its_sessions_until_the_primarys_locks_outgrow_it(cluster):
    primary = cluster.primary.start(max_connections=10, max_locks_per_transaction=10)
    replica = cluster.start("replica")
    with replica.connect() as session:
        primary.start(max_connections=500)
        primary.sql("create table t as select 1 k")
        replica.catch_up(primary)
        assert value(session, "select current_setting('max_connections') || k from t") == "101"

    pid = replica.pid
    with primary.begin() as session:
        session.execute(
            """do $$ begin
                 for k in 1..4000 loop execute format('create sequence s%s', k); end loop;
               end $$"""
        )
        primary.flush_wal()
        wait_until(lambda: replica.describe()["pid"] not in (None, pid), "its restart")
        session.execute("commit")
    replica.catch_up(primary)
    assert show(replica, "max_connections") == ("500",)
    assert replica.value("select count(*) from pg_sequence") == 4000
