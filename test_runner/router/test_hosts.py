"""Routers on hosts of their own: the client's address, cancel requests, and fenced primaries."""

import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest
from psycopg.errors import QueryCanceled

from fixtures.computes import waits_for
from fixtures.postgres import value
from fixtures.wait import wait_until


def test_servers_see_the_client_and_any_router_cancels(fleet):
    first, second = fleet.routed()
    pooled, _ = fleet.routed(query="pooled=true")
    assert first.value("select host(inet_client_addr())") == "10.77.0.1"

    # Each connection's cancel request goes to the address that it has dialled.
    with ThreadPoolExecutor() as threads, socket.create_server(("127.0.0.1", 0)) as relay:
        for branch, version in (first, "3.0"), (first, "3.2"), (pooled, "3.0"), (pooled, "3.2"):
            check_cancel(threads, relay, fleet, branch, version, second)

    rules = [{"address": "10.77.0.1", "reject": True}, {}]
    fleet.api("PATCH", "", {"host_rules": rules})
    for branch in first, pooled:
        with pytest.raises(
            psycopg.OperationalError, match='rejects connection for host "10.77.0.1"'
        ):
            wait_until(lambda branch=branch: branch.sql("select") and False, "the rules")
        with fleet.routers[0].host.entered():
            assert branch.value("select 1") == 1


def check_cancel(threads, relay, fleet, branch, version, observer):
    """The session goes through the first router, and its cancel request through the second."""

    def forward(router):
        near, _ = relay.accept()
        far = socket.create_connection((router.host.address, 5432))

        def copy(source, target):
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

        with near, far:
            answers = threads.submit(copy, far, near)
            copy(near, far)
            answers.result()

    threads.submit(forward, fleet.routers[0])
    place = dict(zip(("host", "port"), relay.getsockname(), strict=True))
    with branch.connect(**place, max_protocol_version=version) as session:
        sleep = threads.submit(session.execute, "select pg_sleep(600)")
        wait_until(lambda: waits_for(observer, "PgSleep"), "the query to run")

        with socket.create_connection((fleet.routers[1].host.address, 5432)) as stranger:
            stranger.sendall(struct.pack(">IIII", 16, 80877102, session.info.backend_pid, 1))
            assert stranger.recv(1) == b""
        assert waits_for(observer, "PgSleep")

        threads.submit(forward, fleet.routers[1])
        session.cancel_safe()
        assert isinstance(sleep.exception(), QueryCanceled)
        assert value(session, "select 1") == 1


def test_a_router_that_is_cut_off_shows_nothing_of_a_fenced_primary(fleet):
    """The second router reaches only the old primary, which nothing else reaches."""
    near, far = fleet.routed()
    _, far_pool = fleet.routed(query="pooled=true")
    near.sql("create table t as select 1 as k")
    host, router = fleet.primary_host(), fleet.routers[1]
    others = [node.host for node in fleet.nodes if node not in (host, router)]

    def read_until_an_error(session):
        """When the last query that saw the old value was sent."""
        sent = None
        with pytest.raises(psycopg.OperationalError, match="new primary|closed the connection"):
            while True:
                now = time.monotonic()
                assert value(session, "select k from t") == 1
                sent = now
        return sent

    with ExitStack() as sessions, ThreadPoolExecutor() as threads:
        readers = [sessions.enter_context(far.connect()), sessions.enter_context(far_pool.begin())]
        idle = sessions.enter_context(near.connect())
        # A session's first query needs pages that the primary cannot fetch once it is cut off.
        assert [value(it, "select k from t") for it in readers] == [1, 1]
        reads = [threads.submit(read_until_an_error, it) for it in readers]
        with fleet.network.cut(host.host, others):
            with fleet.network.cut(router.host, others):
                wait_until(
                    lambda: fleet.api("GET", "/endpoints/b")["role"] == "primary", "failover"
                )
                near.sql("update t set k = 2")
                committed = time.monotonic()
                with pytest.raises(psycopg.OperationalError):
                    idle.execute("select 1")
                # This is long enough for a reader that is not held to send its next query.
                fleet.api("GET", "/status")
            assert all(read.result() < committed for read in reads)
            assert far.value("select k from t") == 2


def test_routers_go_on_without_the_controller(fleet):
    [first, second], [_, pooled] = fleet.routed(), fleet.routed(query="pooled=true")
    [_, reads] = fleet.routed("read")
    saved = fleet.routers[1].dir / "routes.json"
    wait_until(lambda: saved.read_text().count('"address"') == 2, "it", despite=(OSError,))
    with first.connect() as session:
        fleet.controller.kill()
        fleet.routers[1].kill()
        fleet.routers[1].start()
        fleet.routers[1].wait_until_ready()
        second.sql("create table t as select 1 as k")
        assert value(session, "table t") == pooled.value("table t") == 1
        assert reads.value("select pg_is_in_recovery()")
