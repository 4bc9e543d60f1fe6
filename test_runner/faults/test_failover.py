"""Losing a primary's host, a page server, or the controller in the middle of an operation."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from fixtures.computes import evict, main_branch, output_of, restart_primary, run, running
from fixtures.postgres import value
from fixtures.processes import freeze, is_alive, send_signal
from fixtures.wait import parse_lsn, wait_until

IN_RECOVERY = "select pg_is_in_recovery()"


def roles(cluster):
    endpoints = cluster.api("GET", "/endpoints")["items"]
    return {it["name"]: (it["role"], it["state"]) for it in endpoints}


def test_frozen_primary_is_replaced_and_shows_nothing_when_it_thaws(flint):
    cluster = flint.configure(failover_seconds=1).up("--agents", 2)
    cluster.allow_log("fenced", "has stayed away", "SIGQUIT", "immediate shutdown")
    primary = restart_primary(cluster, autovacuum="off")
    primary.sql("create table t as select 1 as k", "create table cold as select 1 as k")
    replica, postmaster = cluster.start("replica"), primary.pid
    urls = [cluster.run("branch", "url", "main", it).stdout.strip() for it in ("--write", "--read")]

    def ports():
        return [int(run("psql", "-XAtc", "show port", url)) for url in urls]

    assert ports() == [primary.port, replica.port]
    with (
        primary.connect() as writer,
        primary.connect() as reader,
        replica.connect() as survivor,
        ThreadPoolExecutor() as threads,
    ):
        value(writer, "select count(*) from t"), value(reader, "table cold")
        evict(primary, "cold")
        with cluster.frozen("compute", "primary"), cluster.frozen("agent", "agent-1"):
            write = threads.submit(writer.execute, "insert into t values (2)")
            wait_until(lambda: not value(survivor, IN_RECOVERY), "the promotion")
            survivor.execute("insert into t values (3); update cold set k = 3")
            lsn = parse_lsn(replica.flush_wal())
            wait_until(lambda: main_branch(cluster).ingested() >= lsn, "ingest")
            read = threads.submit(value, reader, "table cold")
        assert isinstance(write.exception(), psycopg.OperationalError)
        assert isinstance(read.exception(), psycopg.OperationalError)
    wait_until(lambda: not is_alive(postmaster), "the old primary to stop")
    wanted = {"primary": ("replica", "running"), "replica": ("primary", "running")}
    wait_until(lambda: roles(cluster) == wanted, "it to come back as a replica")
    assert primary.sql("table t") == [(1,), (3,)]
    assert ports()[0] == replica.port
    # The routes follow the controller's survey, which the status does not wait for.
    wait_until(lambda: ports() == [replica.port, primary.port], "reads to go to the new replica")


def test_fenced_primary_stops_itself_without_its_agent_or_the_controller(flint):
    cluster = flint.configure(failover_seconds=1).up("--agents", 2)
    cluster.allow_log("fenced", "has stayed away")
    replica, postmaster = cluster.start("replica"), cluster.primary.pid
    cluster.kill("agent", "agent-1")
    with cluster.frozen("compute", "primary"):
        wait_until(lambda: not replica.value(IN_RECOVERY), "the promotion")
        cluster.kill("controller")
    wait_until(lambda: not is_alive(postmaster), "the old primary to stop")


def test_primary_that_has_only_lost_its_agent_stays(flint):
    cluster = flint.configure(failover_seconds=1).up("--agents", 2)
    cluster.allow_log("has stayed away", "fenced")
    primary, replica = cluster.primary, cluster.start("replica")
    # A second tenant on the same hosts does lose its primary, which shows when the time is up.
    cluster.run("tenant", "create", "other")
    cluster.start("first", "--primary", "--tenant", "other")
    witness = cluster.start("second", "--tenant", "other")
    with primary.connect() as session:
        cluster.kill("agent", "agent-1")
        cluster.kill("compute", "first")
        wait_until(lambda: not witness.value(IN_RECOVERY), "the other tenant's failover")
        session.execute("create table t ()")
    assert replica.value(IN_RECOVERY)


def test_record_that_its_primary_never_finished_leaves_no_trace(flint):
    cluster = flint.up("--safekeepers", 3)
    primary = restart_primary(cluster, autovacuum="off", wal_buffers="1MB")
    primary.sql("create table t as select 1 as k")
    replica = cluster.start("replica")
    # Nothing then flushes the record's end. The segments that it fills are flushed anyway.
    freeze(primary.pid_of("walwriter"))
    freeze(primary.pid_of("background writer"))
    with primary.begin("insert into t values (2)") as session:
        session.execute("select pg_logical_emit_message(true, 'test', repeat('x', 40000000))")
        wait_until(lambda: len([*cluster.dir.glob("safekeeper-*/wal/*/*03")]) == 3, "its start")
        leader = re.findall(r"member (\d) leads", cluster.service_log("safekeeper-1"))[-1]
        cluster.kill("safekeeper", f"safekeeper-{leader}")
        cluster.kill("compute", "primary")
        session.close()
    cluster.kill("pageserver")
    cluster.up()
    primary.sql("insert into t values (3)")
    assert parse_lsn(primary.flush_wal()) < 3 << 24
    replica.catch_up(primary)
    assert replica.sql("table t") == cluster.start("new").sql("table t") == [(1,), (3,)]


def test_an_order_that_arrives_late_does_not_fence_the_successor(flint):
    cluster = flint.up("--agents", 2)
    replica = cluster.start("replica")
    _, old = cluster.http("agent-1", "GET", "/v1/computes/default/primary")
    epoch = cluster.primary.value("show flint.epoch")
    cluster.run("endpoint", "promote", "replica")
    cluster.kill("controller")
    path = f"/v1/computes/default/primary?epoch={epoch}"
    status, error = cluster.http("agent-1", "PUT", path, old["spec"])
    assert (status, error["code"]) == (409, "superseded")
    replica.sql("create table t ()")


def test_replica_and_page_server_leave_a_frozen_safekeeper(flint):
    cluster = flint.up("--safekeepers", 3)
    cluster.allow_log("could not .* (WAL stream|primary server)")
    primary, replica = cluster.primary, cluster.start("replica")
    for number in 1, 2, 3:
        with cluster.frozen("safekeeper", f"safekeeper-{number}"):
            primary.sql(f"create table t{number} as select {number}")
            replica.catch_up(primary)
            assert replica.value(f"table t{number}") == number
        cluster.up()


def test_no_query_fails_while_page_servers_fail_in_turn(flint):
    cluster = flint.up("--pageservers", 2)
    cold = {"shared_buffers": "1MB", "flint.local_cache_size": 0}
    primary, replica = restart_primary(cluster, **cold), cluster.start("replica", **cold)
    run("pgbench", "-i", "-s", 2, primary.url)
    replica.catch_up(primary)

    def both_get_on():
        for server in primary, replica:
            assert server.value("select count(*) from pgbench_accounts") == 200_000

    with (
        running("pgbench", "-n", "-T", 600, "-R", 100, primary.url) as writes,
        running("pgbench", "-n", "-T", 600, "-R", 100, "-S", replica.url) as reads,
    ):
        for name in "pageserver-1", "pageserver-2":
            cluster.kill("pageserver", name)
            both_get_on()
            cluster.up()
            with cluster.frozen("pageserver", name):
                both_get_on()
                assert cluster.start(f"while-{name}").value("select 1") == 1
        for pgbench in writes, reads:
            pgbench.send_signal(signal.SIGALRM)
            assert "failed transactions: 0 " in output_of(pgbench)


def has_unread_request(port):
    """Whether a frozen service has been sent a request with a body."""
    lines = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    local = f"0100007F:{port:04X}"
    return any(it[1] == local and it[3] == "01" and int(it[4][9:], 16) > 400 for it in lines)


@pytest.mark.parametrize("operation", ["start", "promote"])
def test_controller_dies_while_an_agent_has_its_order(flint, operation):
    cluster = flint.up("--agents", 2)
    primary, replica = cluster.primary, cluster.start("replica")
    primary.sql("create table t as select 1 as k")
    controller = cluster.process("controller")["pid"]
    with replica.connect() as session:
        if operation == "start":
            obstacle = cluster.process("agent", "agent-1")["pid"]
            freeze(obstacle)
            command = cluster.background("endpoint", "start", "new")
            wait_until(lambda: has_unread_request(cluster.ports("agent-1")["http"]), "the order")
            freeze(controller)
            send_signal(obstacle, signal.SIGCONT)
            wait_until(lambda: "new started" in cluster.service_log("agent-1"), "the orphan")
        else:
            obstacle = primary.pid_of("checkpointer")
            freeze(obstacle)
            command = cluster.background("endpoint", "promote", "replica")
            wait_until(lambda: "fast shutdown" in primary.log(), "the old primary to be stopping")
        send_signal(controller, signal.SIGKILL)
        send_signal(obstacle, signal.SIGCONT)
        assert command.wait() == 1
        cluster.up()
        assert value(session, IN_RECOVERY) == (operation == "start")
        assert value(session, "table t") == 1
    left = {process["name"] for process in cluster.processes("compute")}
    assert left == ({"primary", "replica"} if operation == "start" else {"replica"})


@pytest.mark.parametrize("has_current_replica", [True, False])
def test_failover_does_not_wait_for_a_query_on_a_replica(flint, has_current_replica):
    cluster = flint.configure(failover_seconds=1).up("--agents", 3)
    cluster.allow_log("has stayed away")
    primary = cluster.primary
    primary.sql("create table t as select 1 as k")
    stuck = cluster.start("a", max_standby_streaming_delay=-1)
    successor = cluster.start("b") if has_current_replica else stuck
    with stuck.begin("table t") as session:
        primary.sql("alter table t add v int")
        cluster.kill("agent", "agent-1")
        cluster.kill("compute", "primary")
        # Less than a promotion waits for replay, and then starts afresh after all.
        wait_until(lambda: roles(cluster)[successor.name] == ("primary", "running"), "it", 25)
        assert successor.sql("table t") == [(1, None)]
        if has_current_replica:
            assert value(session, "table t") == 1
        session.close()
