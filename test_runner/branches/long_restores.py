"""Restores under kills, and what they leave in storage."""

import contextlib
import itertools
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psycopg
import pytest

from fixtures.computes import run
from fixtures.flint import Routed
from fixtures.history import forget_the_past, megabytes, now, up_with_quick_uploads
from fixtures.http import request
from fixtures.ports import free_port
from fixtures.processes import arguments, is_alive, processes_in, send_signal
from fixtures.restores import branches, restore, rows
from fixtures.tokens import TokenUser
from fixtures.wait import wait_until
from fixtures.workloads import start_publisher, subscribe_to

# Each step that the controller records, as a condition on the row that the restore makes.
STEPS = {
    "the new row": "true",
    "its waking": "stage > 0",
    "its being awake": "stage = 2",
    "the old primary's stop": None,
    "the swap": "presence = 0",
    "the new writer": "presence = 0 and writer notnull",
    "the new epoch": "epoch > 0",
    "the stored password": "presence = 0 and own_password ->> 'stored_at' notnull",
}
# Twenty megabytes that do not compress.
LOAD = """create table {} as select (select string_agg(md5(random()::text || k || g), '')
          from generate_series(1, 50) g) from generate_series(1, 12000) k"""


def database(cluster):
    path = cluster.dir / "controller/controller.db"
    return contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True))


def stored_branches(cluster):
    return len(cluster.http("pageserver-1", "GET", "/v1/branches")[1])


@contextlib.contextmanager
def writing(servers, numbers):
    """Yields the acknowledged numbers. Each comes with the id of the branch that took it."""
    acknowledged, done = [], threading.Event()

    def write(server):
        while not done.is_set():
            with contextlib.suppress(psycopg.OperationalError), server.connect() as session:
                while not done.is_set():
                    number = next(numbers)
                    query = "insert into t values (%s) returning current_setting('flint.branch')"
                    acknowledged.append((number, session.execute(query, [number]).fetchone()[0]))
            done.wait(0.01)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, server) for server in servers]
        try:
            wait_until(lambda: len(acknowledged) > 10, "some writes")
            yield acknowledged
        finally:
            done.set()
        for writer in writers:
            writer.result()


def kill_at(cluster, step, victims, point):
    """Begins a restore, and kills the victims as soon as it has taken the step."""
    pids, postmaster = [cluster.process(role)["pid"] for role in victims], cluster.primary.pid
    programs = set(map(arguments, pids))
    with database(cluster) as db:
        [last] = db.execute("select max(rowid) from branches").fetchone()
        query = f"select 1 from branches where rowid > {last} and {STEPS[step]}"
        with cluster.background("branch", "restore", "main", "--at", point) as command:
            deadline = time.monotonic() + 60
            while not (db.execute(query).fetchall() if STEPS[step] else not is_alive(postmaster)):
                assert time.monotonic() < deadline, step
            for pid in pids:
                send_signal(pid, signal.SIGKILL)
    # A child that an agent has just forked is the same program, until it becomes a compute.
    wait_until(
        lambda: programs.isdisjoint(processes_in(cluster.dir).values()), "the victims to die"
    )
    return command.returncode == 0


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "victims", [["controller"], ["agent"], ["controller", "agent"]], ids="+".join
)
def test_a_kill_at_any_step_leaves_the_old_state_or_the_new(cluster, victims):
    cluster.allow_log("was fenced", "has been fenced", "is fenced", "has stayed away")
    cluster.run("branch", "replicas", "main", 1)
    main, direct, replica = (
        cluster.routed("--write"),
        cluster.primary,
        cluster.endpoint("main-replica-1"),
    )
    main.sql("create table t (n int)")
    numbers, outcomes = itertools.count(), set()
    for step in STEPS:
        main.sql("truncate t")
        point, before = main.flush_wal(), branches(cluster)
        old = before["main"]["id"]
        with writing([main, direct], numbers) as acknowledged:
            has_answered = kill_at(cluster, step, victims, point)
            cluster.up()
            count = len(acknowledged)
            wait_until(lambda: len(acknowledged) > count + 10, "writes to go on")  # noqa: B023

        after = branches(cluster)
        new, added = after["main"]["id"], after.keys() - before.keys()
        on = {it: {number for number, branch in acknowledged if branch == it} for it in (old, new)}
        assert [after[name]["id"] for name in added] == ([] if new == old else [old]), step
        assert new != old or not has_answered
        outcomes.add(new != old)
        replica.catch_up(main)
        present = set(rows(main))
        assert on[new] <= present == set(rows(direct)) == set(rows(replica)), step
        for backup in added:
            assert not on[old] & present, step
            reader = cluster.start("reader", "--branch", backup, "--at=now")
            assert on[old] <= set(rows(reader)), step
            reader.delete()
        wait_until(lambda: stored_branches(cluster) == len(after), "no stray branch")  # noqa: B023
    # Without an agent the controller goes on, and fences the primary that it cannot stop.
    assert outcomes == ({True} if victims == ["agent"] else {True, False})


def test_a_primary_that_cannot_be_stopped_acknowledges_nothing_afterwards(flint):
    cluster = flint.configure(failover_seconds=0).up()
    cluster.allow_log("fenced")
    main, direct = cluster.routed("--write"), cluster.primary
    main.sql("create table t as select 1")
    point = main.flush_wal()
    main.sql("insert into t values (2)")
    session, routed = direct.connect(), main.connect()
    cluster.kill("agent")
    assert "the branch is restored, with its earlier state in" in cluster.error(
        "branch", "restore", "main", "--at", point
    )
    for it, query in (routed, "table t"), (session, "insert into t values (3)"):
        with pytest.raises(psycopg.OperationalError):
            it.execute(query)
    cluster.up()
    assert rows(main) == rows(direct) == [1]


def test_a_fenced_primary_starts_again_if_the_restore_is_not_recorded(flint):
    cluster = flint.configure(failover_seconds=0).up()
    cluster.allow_log("fenced")
    main, controller = cluster.routed("--write"), cluster.process("controller")["pid"]
    main.sql("create table t as select 1")
    postmaster, before = cluster.primary.pid, branches(cluster).keys()
    cluster.kill("agent")
    with database(cluster) as db, cluster.background("branch", "restore", "main", "--at=now"):
        fenced = "select 1 from branches where writer ->> 'fence' > 0"
        wait_until(lambda: db.execute(fenced).fetchall(), "the fence")
        send_signal(controller, signal.SIGKILL)
    wait_until(lambda: not is_alive(postmaster), "the primary to learn of it")
    cluster.up()
    main.sql("insert into t values (2)")
    assert branches(cluster).keys() == before


def test_clients_that_connect_meanwhile_wait_and_get_the_restored_branch(cluster):
    main = cluster.routed("--write")
    main.sql("create table t as select 1")
    point = main.flush_wal()
    main.sql("insert into t values (2)")
    # The stop waits for the checkpointer.
    checkpointer = cluster.primary.pid_of("checkpointer")
    pooled = cluster.routed("--write", "--pooled")
    status = cluster.primary.dir / "postmaster.pid"
    send_signal(checkpointer, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        restoring = pool.submit(restore, cluster, "--at", point)
        wait_until(lambda: "stopping" in status.read_text(), "the stop to begin")
        clients = [pool.submit(rows, it) for it in (main, pooled)]
        held = lambda: cluster.metric("router-1", "flint_router_connections") == 2  # noqa: E731
        wait_until(held, "the clients to be held")
        send_signal(checkpointer, signal.SIGCONT)
        assert [it.result() for it in clients] == [[1], [1]] and restoring.result()


@pytest.mark.timeout(900)
def test_deleting_the_backup_gives_its_space_back(flint, work_dir):
    cluster = up_with_quick_uploads(flint, "--pageservers=2")
    cluster.allow_log("storage limit")
    main = cluster.routed("--write")
    cluster.run("role", "create", "app")
    main.sql(LOAD.format("kept"), "create table t as select 1")
    point = now(main)
    main.sql("insert into t values (2)")
    reader = cluster.start("reader", "--at=now")
    cluster.run("branch", "create", "child")
    main.sql(*(LOAD.format(f"mistake{it}") for it in range(6)), "update kept set string_agg = 'x'")
    cluster.run("branch", "password", "main", "--role=app")

    def stored():
        return cluster.json("tenant", "usage", "default")["stored_bytes"] >> 20

    def refusal():
        return cluster.json("tenant", "usage", "default")["refusal"]

    cluster.run("tenant", "set", "default", "--storage=150MB")
    wait_until(refusal, "the limit to hold")
    backup = restore(cluster, "--at", point)
    assert refusal() and cluster.routed("--write", "--role=app").value("select 1") == 1
    cluster.run("branch", "delete", backup)
    cluster.run("tenant", "set", "default", "--history=4s")
    wait_until(lambda: stored() < 110, "the space", 180)
    wait_until(lambda: megabytes(cluster.dir / "objects") < 110, "the objects to go", 180)
    wait_until(lambda: not refusal(), "the limit to end")
    usage = cluster.json("tenant", "usage", "default")
    assert [(it["name"], it["stored_bytes"]) for it in usage["branches"]] == [
        ("main", usage["stored_bytes"])
    ]
    assert (
        list(branches(cluster)) == ["child", "main"]
        and "deleted/" not in cluster.run("status").stdout
    )

    # What others need of it is still there, for page servers that have lost their disks too.
    cluster.run("export", work_dir / "export")
    forget_the_past(cluster, main)
    for wipe in [], ["pageserver-1", "pageserver-2"]:
        cluster.down()
        cluster.wipe(*wipe)
        cluster.up()
        assert rows(main) == [1] and rows(reader) == [1, 2]
        assert main.value("select sum(length(string_agg)) from kept") == 12000 * 1600
    assert rows(cluster.start("child", "--primary", "--branch=child")) == [1, 2]
    run("pg_amcheck", "--install-missing", "--heapallindexed", main.url)
    cluster.check_logs()
    cluster.run("tenant", "delete", "default", "--now")
    wait_until(lambda: stored_branches(cluster) == 0, "the tenant to go")


def test_many_resets_leave_few_branches_and_no_chain(cluster):
    main, trial = cluster.primary, cluster.fork("trial")
    main.sql("create table t (n int)")
    for number in range(12):
        main.sql(f"insert into t values ({number})")
        cluster.run("branch", "reset", "trial")
        assert rows(trial) == list(range(number + 1))
        trial.sql("insert into t values (-1)")
    wait_until(lambda: len(branches(cluster)) == stored_branches(cluster) == 5, "three backups")
    parents = [
        it["parent"] for it in cluster.http("pageserver-1", "GET", "/v1/branches")[1].values()
    ]
    assert {it["branch"] for it in parents if it} == {branches(cluster)["main"]["id"]}

    # Its backups do not keep it from expiring.
    cluster.run("branch", "set", "trial", "--expires=1ms")
    wait_until(lambda: len(branches(cluster)) == stored_branches(cluster) == 1, "the expiry")


def test_a_branch_that_is_dormant_suspended_or_stopped_stays_so(cluster):
    main = cluster.primary
    cluster.run("branch", "create", "a/b")
    cluster.run("branch", "set", "a/b", "--suspend-after=1s")
    main.sql("create table t as select 1")
    cluster.run("branch", "reset", "a/b")
    routed = cluster.routed("--write", branch="a/b")
    assert rows(routed) == [1]
    wait_until(lambda: "suspended" in cluster.states().values(), "the suspension")
    main.sql("insert into t values (2)")
    point = now(main)
    cluster.run("branch", "reset", "a/b")
    assert "suspended" in cluster.states().values() and rows(routed) == [1, 2]

    main.sql("drop table t")
    main.stop()
    restore(cluster, "--at", point)
    assert cluster.states()["primary"] == "stopped" and rows(main.start()) == [1, 2]


def test_a_url_that_names_its_branch_and_a_password_from_sql_stay(flint):
    first = free_port()
    cluster = flint.configure(endpoint_ports=f"{first}-{first + 1}").up()
    cluster.fork("a").delete()
    second = cluster.fork("b")
    assert "expected_branch" in second.url
    app = Routed(cluster.run("role", "create", "app", "--branch=b").stdout.strip())
    second.sql("select pg_logical_emit_message(true, '', '')", "alter role app password 'from-sql'")
    point = now(second)
    cluster.run("role", "create", "later", "--branch=b")
    for _ in range(2):
        restore(cluster, "--at", point, branch="b")
        assert second.value("select count(*) from pg_roles where rolname = 'later'") == 0
        assert app.value("select 1", password="from-sql") == 1
        assert cluster.endpoint("b").url == second.url


def test_subscriptions_stop_on_both_sides_and_slots_stay_behind(cluster, plain):
    plain.allow_log("walsender", "could not (send|receive) data")
    publisher, main = start_publisher(plain), cluster.primary
    subscribe_to(publisher, main)
    main.sql("select pg_create_physical_replication_slot('mine', true)")
    point = now(main)
    publisher.sql("insert into t values (1)")
    wait_until(lambda: rows(main) == [1], "the row")

    done = cluster.run("branch", "restore", "main", "--at", point)
    assert 'subscription "s" in database "postgres" is disabled' in done.stderr
    [backup] = branches(cluster).keys() - {"main"}
    earlier = cluster.start("earlier", "--primary", "--branch", backup)
    for server, slots in (main, 0), (earlier, 1):
        assert server.value("select subenabled from pg_subscription") is False
        assert server.value("select count(*) from pg_replication_slots") == slots
    # The slot on the publisher is main's own, so main may drop it.
    main.sql("drop subscription s")
    assert publisher.value("select count(*) from pg_replication_slots") == 0


def test_an_old_wal_url_stays_refused_after_a_restart_without_the_controller(flint):
    cluster = flint.configure(safekeepers=1).up()
    old = cluster.wal_url()
    restore(cluster, "--at=now")
    new = cluster.wal_url()
    cluster.kill("controller")
    with cluster.restarted("safekeeper-1"):
        pass

    def serves():
        with contextlib.suppress(psycopg.OperationalError):
            psycopg.connect(new, replication="true").close()
            return True

    wait_until(serves, "the safekeeper to serve")
    with pytest.raises(psycopg.OperationalError, match="the branch has been restored"):
        psycopg.connect(old, replication="true")


def test_a_backup_is_safe_from_expiry_once_written_and_from_tokens_for_patterns(cluster):
    cluster.run("branch", "set", "main", "--protected=yes")
    old_password = urlsplit(cluster.wal_url()).password
    backup = restore(cluster, "--at=now")
    route = "/base-backup?label=a&wal=Fetch&encodes_paths=false"
    answer = request(cluster.address("controller"), "GET", route, token=old_password)
    assert answer.status == 401

    job = TokenUser(cluster, "job", "--tenant=default", "--branches=main*")
    for command in ["delete", backup], ["set", backup, "--expires=1s"]:
        assert "protected one's backup" in job.error("branch", *command)

    assert branches(cluster)[backup]["expires_at"] is not None
    replica = cluster.start("heir", "--replica", "--branch", backup)
    cluster.run("endpoint", "promote", "heir")
    replica.sql("create table t as select 1")
    assert branches(cluster)[backup]["expires_at"] is None
    refusal = cluster.error("branch", "restore", "main", "--from", backup, "--at=now")
    assert "is protected" in refusal
