"""Pooled clients share sessions, and none can tell."""

import asyncio
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import asyncpg
import psycopg
import pytest
from psycopg import errors

from fixtures.computes import run, running
from fixtures.postgres import explain, value
from fixtures.seeds import SEED
from fixtures.wait import wait_until

PID = "select pg_backend_pid()"


def test_state_stays_with_its_client(cluster):
    pooled = cluster.routed("--write", "--pooled")
    cluster.allow_log("is not yet defined in this session", "does not exist", "division by zero")
    cluster.allow_log("invalid input syntax", "cannot perform COPY FREEZE")
    pooled.sql("create role bob", "create sequence s")
    state = """select current_user, current_setting('search_path'), current_setting('timezone'),
               coalesce(current_setting('app.user', true), '')"""
    with pooled.connect() as one, pooled.connect() as two:
        clean, session = two.execute(state).fetchone(), value(two, PID)
        one.execute('set search_path = "é\'\\"; set role bob')
        one.execute("select set_config('app.user', 'ü', false)")
        for change, end in [
            ("set local timezone = 'Asia/Tokyo'", "commit"),
            ("select set_config('timezone', 'Asia/Tokyo', true)", "commit"),
            ("set timezone = 'Asia/Tokyo'", "rollback"),
            ("reset role; reset all", "rollback"),
        ]:
            for statement in "begin", change, end:
                one.execute(statement)
            assert two.execute(state).fetchone() == clean
            assert one.execute(state).fetchone()[2] == "UTC"
        for _ in range(2):
            assert two.execute(state).fetchone() == clean
            assert one.execute(state).fetchone() == ("bob", '"é\'\\"', "UTC", "ü")
        assert value(one, PID) == value(two, PID) == session
        one.execute("discard all")
        assert one.execute(state).fetchone() == clean

        # A statement's literals and columns are fixed when it is parsed.
        epoch = "select extract(epoch from '1970-01-01'::timestamptz)::int"
        one.pgconn.exec_(b"set timezone = 'Asia/Tokyo'")
        for client in one, two:
            client.pgconn.prepare(b"epoch", epoch.encode())
        times = [it.pgconn.exec_prepared(b"epoch", None).get_value(0, 0) for it in (one, two)]
        assert times == [b"-32400", b"0"]

        one.execute("select nextval('s')")
        with pytest.raises(errors.ObjectNotInPrerequisiteState):
            two.execute("select lastval()")

        one.execute("begin; create temp table gone (k serial) on commit drop; commit")
        assert value(two, PID) == session

    for statement, use in [
        ("create temp table own as select 1", "table own"),
        ("explain analyze create temp table own as select 1", "table own"),
        ("create domain pg_temp.own int", "select 1::own"),
        (f"set app.long = '{'1' * 70_000}'", "select left(current_setting('app.long'), 1)::int"),
        ("prepare own as select 1", "execute own"),
        ("declare own cursor with hold for select 1", "fetch own"),
        ("select pg_advisory_lock(1)", "select pg_advisory_unlock(1)"),
    ]:
        with pooled.connect() as one, pooled.connect() as two:
            one.execute(statement)
            assert value(two, PID) != value(one, PID)
            assert value(one, use) == 1

    check_prepared_statements(pooled)
    asyncio.run(check_copy_in_the_extended_protocol(pooled))
    check_last_words_and_changes_of_a_role(cluster, pooled)
    # Idle sessions do not keep a database from being dropped.
    pooled.sql("create database brief")
    pooled.sql("select", dbname="brief")
    pooled.sql("drop database brief")


def check_last_words_and_changes_of_a_role(cluster, pooled):
    with pooled.begin("insert into copied values (2)") as hasty:
        os.write(hasty.fileno(), b"Q\0\0\0\x0bcommit\0X\0\0\0\x04")
        wait_until(lambda: pooled.value("select max(k) from copied") == 2, "the commit")
        hasty.close()

    cluster.run("role", "create", "leaver")
    cluster.allow_log("its password has changed")
    pooled_leaver = cluster.routed("--write", "--pooled", "--role", "leaver")
    with pooled_leaver.connect() as leaver:
        session = value(leaver, PID)
        for owner, path in ("database postgres", "one"), ("role leaver", "two"):
            pooled.sql(f"alter {owner} set search_path = {path}, public")
            assert pooled_leaver.value("show search_path") == f"{path}, public"
        pooled.sql("alter database postgres reset all")
        cluster.run("branch", "password", "main", "--role", "leaver")
        pooled.sql(f"select pg_terminate_backend({session}, 60000)")
        with pytest.raises(psycopg.OperationalError, match="its password has changed"):
            leaver.execute("select")


def check_prepared_statements(pooled):
    """Two clients give the same names to different statements, and compare with a server's own."""
    dice = random.Random(SEED)
    direct = pooled.url.replace("-pooled", "")

    def step(link, action, name, text):
        """Each step is a pipeline of two batches, the first of which may fail."""
        link.enter_pipeline_mode()
        if action == "fail":
            link.send_query_params(b"select 1 / 0", None)
        if action == "prepare":
            link.send_close_prepared(name)
            link.send_prepare(name, text)
        elif action == "deallocate":
            link.send_query_params(b"deallocate all", None)
        else:
            link.send_query_prepared(name, None)
        link.pipeline_sync()
        if action == "fail":
            link.send_query_prepared(name, None)
        link.pipeline_sync()
        results = []
        while sum(it[0] == psycopg.pq.ExecStatus.PIPELINE_SYNC for it in results) < 2:
            if result := link.get_result():
                row = result.get_value(0, 0) if result.ntuples else None
                results.append((result.status, row, result.error_field(ord("C"))))
        link.exit_pipeline_mode()
        return results

    with ExitStack() as stack:
        pairs = [
            [stack.enter_context(psycopg.connect(url, autocommit=True)).pgconn for url in urls]
            for urls in [(pooled.url, direct)] * 2
        ]
        for _ in range(1500):
            [action] = dice.choices(["prepare", "run", "fail", "deallocate"], [10, 20, 5, 1])
            name, text = b"s%d" % dice.randrange(3), b"select %d" % dice.randrange(400)
            ours, theirs = (step(link, action, name, text) for link in dice.choice(pairs))
            assert ours == theirs

        # The unnamed statement can be prepared in one transaction and used in the next.
        [(one, _), (two, _)] = pairs
        one.prepare(b"", b"select 'one'"), two.prepare(b"", b"select 'two'")
        assert [it.exec_prepared(b"", None).get_value(0, 0) for it in (one, two)] == [
            b"one",
            b"two",
        ]
        one.prepare(b"named", b"select 1")
        assert one.exec_(b"deallocate named").status == psycopg.pq.ExecStatus.COMMAND_OK
        assert one.exec_prepared(b"named", None).error_field(ord("C")) == b"26000"


async def check_copy_in_the_extended_protocol(pooled):
    pooled.sql("create table copied (k int)")
    other = await asyncpg.connect(pooled.url)
    with pooled.connect() as session:
        link = session.pgconn
        link.exec_params(b"copy copied from stdin", None)
        link.put_copy_data(b"1\n"), link.put_copy_end()
        assert link.get_result().command_tuples == 1 and not link.get_result()
        # One copy fails at its data, and one before the server has read the first Sync.
        for command in b"copy copied from stdin", b"copy copied from stdin (freeze)":
            link.exec_params(command, None)
            link.put_copy_data(b"x\n"), link.put_copy_end()
            assert link.get_result().error_message and not link.get_result()
            assert await other.fetchval("select $1::int", 7) == 7
        assert pooled.value("select count(*) from copied") == 1
        assert await other.fetchval("select count(*) from copied where k = $1", 1) == 1
    await other.close()


def test_clients_wait_for_a_session_and_can_cancel_that(cluster):
    cluster.run("branch", "set", "main", "-c", "max_connections=16")
    pooled = cluster.routed("--write", "--pooled")
    with ExitStack() as stack, ThreadPoolExecutor(40) as threads:
        clients = [
            stack.enter_context(it) for it in threads.map(lambda _: pooled.connect(), range(40))
        ]
        pids = threads.map(
            lambda it: value(it, "select pg_backend_pid() from pg_sleep(0.05)"), clients
        )
        assert len(set(pids)) == 8

        for client in clients[:8]:
            client.execute("begin")
        waiting = threads.submit(clients[8].execute, "select %s", [1])
        wait_until(lambda: clients[8].cancel_safe() or waiting.done(), "the cancel request")
        assert isinstance(waiting.exception(), errors.QueryCanceled)
        waiting = threads.submit(value, clients[8], "select 2")
        clients[0].close()
        assert waiting.result() == 2


def test_planned_changes_give_a_pause_and_no_error(flint):
    cluster = flint.up("--routers", 2, "--agents", 2)
    writes, reads = (cluster.routed(kind, "--pooled") for kind in ("--write", "--read"))
    cluster.allow_log("conflict with recovery")
    run("pgbench", "-i", "-q", writes.url)
    writes.sql("create table warm as select generate_series(1, 200000)")
    old, new = cluster.primary, cluster.start("replica")
    history = "select count(*) from pgbench_history"

    def is_warm(server):
        with server.connect() as session:
            return explain(session, "select count(*) from warm")["Plan"]["Shared Read Blocks"] == 0

    with ExitStack() as stack:
        writer = stack.enter_context(running("pgbench", "-nMprepared", "-c8", "-T600", writes.url))
        reader = stack.enter_context(running("pgbench", "-nMprepared", "-c4", "-ST600", reads.url))

        def goes_on():
            before = writes.value(history)
            wait_until(lambda: writes.value(history) > before + 20, "more transactions")
            clients = cluster.metric("router-1", "flint_router_connections") or 0
            clients += cluster.metric("router-2", "flint_router_connections") or 0
            assert (writer.poll(), reader.poll()) == (None, None) and clients >= 12

        wait_until(lambda: writes.value(history), "pgbench to begin")
        for _ in range(3):
            goes_on()
            cluster.run("endpoint", "promote", new.name)
            assert is_warm(new)
            old, new = new, old.start("--replica")
        goes_on()
        cluster.run("branch", "set", "main", "-c", "shared_buffers=100MB")
        assert writes.value("show shared_buffers") == reads.value("show shared_buffers") == "100MB"
        wait_until(lambda: not old.describe()["warming"], "the primary to be warm")
        assert is_warm(old)
        goes_on()
        cluster.run("endpoint", "delete", new.name)
        goes_on()
        for process in writer, reader:
            process.kill()
            assert "error" not in process.communicate()[0]
    balances = """select (select sum(abalance) from pgbench_accounts),
                         (select sum(delta) from pgbench_history)"""
    [(accounts, moved)] = writes.sql(balances)
    assert accounts == moved
