"""`flint branch password`, and URLs that have outlived their endpoints."""

import contextlib

import psycopg
import pytest

from fixtures.ports import free_port
from fixtures.wait import wait_until


def test_password_is_set_whatever_state_the_role_is_in(cluster):
    cluster.allow_log("too many clients")
    primary = cluster.primary.restart(max_connections=5, max_worker_processes=3)
    primary.sql("alter database postgres rename to renamed", dbname="template1")
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(primary.connect(dbname="renamed")) for _ in range(5)]
        with pytest.raises(psycopg.OperationalError, match="too many clients"):
            primary.connect(dbname="renamed")
        sessions[0].execute(
            """create role weak;
               alter role postgres nologin valid until '2000-01-01';
               alter role postgres set role = weak;
               alter role postgres set statement_timeout = 1;
               alter role postgres set transaction_timeout = 1;
               alter role postgres set default_transaction_read_only = on"""
        )
        password = cluster.run("branch", "password", "main").stdout.strip()
        sessions[0].execute("alter role postgres reset all")
    assert password in cluster.primary.url
    wait_until(lambda: cluster.primary.readiness() == "ready", "a free connection")
    assert cluster.primary.value("select 1", dbname="renamed") == 1


def test_old_url_does_not_reach_the_branch_that_has_its_port_now(flint):
    first = free_port()
    cluster = flint.configure(endpoint_ports=f"{first}-{first + 2}").up()
    cluster.allow_log("may be that of a deleted endpoint")
    cluster.primary.sql("create role app login password 'app'")

    gone = []
    for branch in "a", "b", "c", "d", "e":
        endpoint = cluster.fork(branch)
        write_url = cluster.run("branch", "url", branch, "--write").stdout.strip()
        psycopg.connect(write_url).close()
        assert endpoint.value("select 1") == 1
        for old in gone:
            with pytest.raises(psycopg.OperationalError):
                old.connect(user="app", password="app")
        # While a port has never been used, no other is taken, and the URL is plain.
        assert endpoint.url.endswith("/postgres") == (len(gone) < 2)
        endpoint.delete()
        gone.append(endpoint)
