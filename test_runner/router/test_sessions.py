"""A session through a router is like one without, and a stranger gets nothing from the router."""

import socket
import struct
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import parse_qs, urlsplit

import psycopg
import pytest

from fixtures.computes import run, running
from fixtures.flint import Routed
from fixtures.paths import PATCHED_PG
from fixtures.postgres import value
from fixtures.processes import frozen
from fixtures.wait import wait_until


def refusal(branch, **options):
    with pytest.raises(psycopg.OperationalError) as caught:
        branch.connect(**options)
    return str(caught.value)


def test_what_works_without_a_router_works_with_tls(flint, work_dir):
    # The routers' certificate is not the computes', which channel binding must not mind.
    cluster = flint.up("--tls")
    cluster.run("branch", "set", "main", "-c", "wal_level=logical")
    cluster.run("certificate", work_dir / "other", "--host", "db.example.com")
    with cluster.restarted("router-1") as command:
        command[command.index("--sql-tls") + 1] = str(work_dir / "other")
    cluster.up()
    flags = "--write", "--sslrootcert", str(work_dir / "other/ca.crt")
    direct, pooled = cluster.routed(*flags), cluster.routed(*flags, "--pooled")
    cluster.allow_log("password authentication failed")
    for branch in direct, pooled:
        for negotiation in "postgres", "direct":
            query = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
            assert branch.value(query, channel_binding="require", sslnegotiation=negotiation)
        assert "password authentication failed" in refusal(branch, password="wrong")
        assert "needs TLS" in refusal(branch, sslmode="disable")

    label = parse_qs(urlsplit(pooled.url).query)["options"][0].partition("=")[2]
    by_name = {"host": f"{label}.db.example.com", "hostaddr": "127.0.0.1", "options": ""}
    assert pooled.value("select 1", **by_name) == 1

    direct.sql("create table t (k int, filler text)")
    for branch in direct, pooled:
        check_copy_pipeline_and_listen(branch, direct)

    direct.sql("create role bob login password 'secret'", "create database other")
    (passwords := work_dir / "passwords").touch(0o600)
    passwords.write_text(f"*:*:*:bob:secret\n*:*:*:postgres:{urlsplit(direct.url).password}\n")
    who = "select current_user || ' ' || current_database()"
    script = ["-c", r"\c other", "-c", who, "-c", r"\c - bob", "-c", who]
    output = run("psql", "-XAtq", f"{direct.url}&passfile={passwords}", *script)
    assert output == "postgres other\nbob other\n"

    slot = ["-d", pooled.url, "--slot", "s"]
    run("pg_recvlogical", *slot, "--create-slot", "--plugin", "test_decoding")
    direct.sql("insert into t values (-1)")
    with running("pg_recvlogical", *slot, "--start", "--file", "-") as consumer:
        assert any("INSERT: k[integer]:-1" in line for line in consumer.stdout)


def check_copy_pipeline_and_listen(branch, other):
    rows = [(k, "x" * 1000) for k in range(5000)]
    with branch.connect() as session, session.cursor() as cursor:
        session.execute("truncate t")
        with cursor.copy("copy t from stdin") as copy:
            for row in rows:
                copy.write_row(row)
        with cursor.copy("copy t to stdout") as copy:
            assert list(copy.rows()) == [(str(k), filler) for k, filler in rows]
        with session.pipeline():
            results = [session.execute("select %s::text", [row[1]]) for row in rows]
        assert [it.fetchone()[0] for it in results] == [row[1] for row in rows]
        assert value(session, "select %s::text", "y" * 5_000_000) == "y" * 5_000_000

        session.execute("listen news")
        other.sql("notify news, 'hello'")
        assert next(session.notifies()).payload == "hello"


def test_reads_are_spread_over_the_replicas_that_are_ready(flint):
    cluster = flint.up("--routers", 2)
    primary, reads = cluster.primary, cluster.routed("--read")
    cluster.allow_log("read-only transaction", "recovery has paused")
    assert reads.port() == primary.port
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        reads.sql("create table t ()")

    one, two = cluster.start("one"), cluster.start("two")
    cluster.start("delayed", recovery_min_apply_delay="1h")
    with ExitStack() as stack:
        sessions = [stack.enter_context(reads.connect()) for _ in range(20)]
        ports = Counter(int(value(it, "show port")) for it in sessions)
    assert ports.keys() == {one.port, two.port} and min(ports.values()) >= 6

    # The URL works while any router runs.
    cluster.kill("router", "router-1")
    with two.killed():
        assert {reads.port() for _ in range(5)} == {one.port}
    two.delete()

    one.sql("select pg_wal_replay_pause()")
    primary.sql("create table t ()")
    wait_until(lambda: reads.port() == primary.port, "the replica to be too far behind")
    one.sql("select pg_wal_replay_resume()")
    wait_until(lambda: reads.port() == one.port, "the replica to be used again")


def answer_to(cluster, packet):
    with socket.create_connection(("127.0.0.1", cluster.ports("router-1")["sql"]), 30) as client:
        client.sendall(packet)
        return b"".join(iter(lambda: client.recv(4096), b""))


def test_bad_startups_and_limits(flint):
    cluster = flint.configure(router_connections=8, router_tenant_connections=5).up()
    branch, port = cluster.routed("--write", "--pooled"), cluster.ports("router-1")["sql"]
    silent = socket.create_connection(("127.0.0.1", port), 30)

    def startup(body, code=3 << 16):
        return struct.pack(">II", 8 + len(body), code) + body

    for packet, cause in [
        (b"GET / HTTP/1.1\r\n\r\n", b"has 8 to 10000 bytes"),
        (struct.pack(">I", 10_001), b"has 8 to 10000 bytes"),
        (startup(b"user\0postgres"), b"malformed"),
        (startup(b"", 2 << 16), b"only protocol 3"),
        (startup(b"", 80877103) + b"early", b"before the answer"),
    ]:
        assert cause in answer_to(cluster, packet)
    options = [b"", b"options\0-cflint.route=main\0", b"flint.route\0" + b"0" * 24 + b"\0"]
    [unknown] = {answer_to(cluster, startup(b"user\0postgres\0" + it + b"\0")) for it in options}
    assert b"C08004\0" in unknown and b"names no branch" in unknown
    with silent:
        assert b"no startup packet has come" in silent.recv(4096)

    cluster.run("tenant", "create", "other")
    other = Routed(cluster.run("--tenant=other", "branch", "url", "main", "--write").stdout.strip())
    assert "the branch has no primary" in refusal(other)
    cluster.run("--tenant=other", "endpoint", "start", "primary", "--primary")
    with ExitStack() as stack:
        # Strangers that say nothing keep nobody out.
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        sessions = [stack.enter_context(branch.connect()) for _ in range(5)]
        assert "a limit of 5 connections for each tenant" in refusal(branch)
        sessions += [stack.enter_context(other.connect()) for _ in range(3)]
        assert "a limit of 8 connections in all" in refusal(other)
        assert [value(it, "select 1") for it in sessions] == [1] * 8
        assert cluster.metric("router-1", "flint_router_connections", tenant="other") == 3

        cluster.run("tenant", "delete", "other")
        assert "names no branch" in refusal(other)


def test_a_restarted_router_turns_nobody_away_on_its_old_routes(cluster):
    cluster.run("branch", "create", "known")
    known, saved = cluster.routed("--write", branch="known"), cluster.dir / "router-1/routes.json"
    wait_until(lambda: saved.read_text().count('"key"') == 2, "the file", despite=(OSError,))

    def is_listening():
        return cluster.http("router-1", "GET", "/health")[0] == 200

    with ThreadPoolExecutor() as threads, ExitStack() as outage:
        with cluster.restarted("router-1"):
            cluster.start("known", "--primary", "--branch", "known")
            cluster.fork("new")
            branches = [known, cluster.routed("--write", branch="new")]
            controller = cluster.process("controller")["pid"]
            outage.enter_context(frozen(controller))
        wait_until(is_listening, "the router", despite=(OSError,))
        for text in threads.map(refusal, branches):
            assert "cannot reach the controller" in text
        answers = [threads.submit(it.value, "select 1") for it in branches]
        wait_until(lambda: cluster.metric("router-1", "flint_router_connections"), "a client")
        outage.close()
        assert [it.result() for it in answers] == [1, 1]


def test_router_and_compute_each_prove_themselves(cluster):
    branch, primary = cluster.routed("--write"), cluster.primary
    cluster.allow_log("invalid introduction by a router")

    def packet(code, body):
        return struct.pack(">IHH", 8 + len(body), 1234, code) + body

    # Without the routers' key, nobody gets one of the pool's sessions, which need no password.
    with socket.create_connection(("127.0.0.1", primary.port), 30) as client:
        introduction = packet(7401, bytes(64) + b"\x01127.0.0.1\x001\0")
        client.sendall(packet(7400, bytes(32)) + introduction)
        assert b"the signature is wrong" in b"".join(iter(lambda: client.recv(4096), b""))

    # Whoever has the port after the primary gets a challenge, and never a client's login.
    with cluster.frozen("agent"):
        cluster.kill("compute", "primary")
        command = [PATCHED_PG / "bin/psql", "-XAtc", "select 42", branch.url]
        with socket.create_server(("127.0.0.1", primary.port)) as impostor:
            psql = subprocess.Popen(command, stdout=subprocess.PIPE)
            for answer in b"R\0\0\0\x08\0\0\0\x03", b"F\0\0\0\x4c" + b"\1" * 72:
                with impostor.accept()[0] as router:
                    assert router.recv(4096)[:8] == packet(7400, bytes(32))[:8]
                    router.sendall(answer)
                    assert router.recv(4096) == b""
    assert psql.communicate()[0] == b"42\n"


def test_roles_and_databases_are_made_once_and_have_urls(cluster):
    made = cluster.json("role", "create", 'a "role"; --')
    assert Routed(made["url"]).value("select current_user") == 'a "role"; --'
    assert cluster.json("role", "create", made["role"]) == made | {"is_new": False}
    url = cluster.run("database", "create", "shop/1", "--owner", made["role"]).stdout.strip()
    assert Routed(url).value("create table t ()", "select current_database()") == "shop/1"
    assert "there is no role" in cluster.error("database", "create", "x", "--owner", "nobody")
    assert "reserved" in cluster.error("role", "create", "pg_x")
    assert "1 to 63 bytes" in cluster.error("role", "create", "x" * 64)

    cluster.primary.sql("create role own login password 'its own'")
    assert cluster.json("role", "create", "own")["password"] is None
    assert cluster.routed("--write", "--role", "own").value("select 1", password="its own") == 1
    cluster.run("branch", "password", "main", "--role", "own")
    assert cluster.routed("--write", "--role", "own").value("select 1") == 1

    # A role's password also opens the parent, so a child's URLs do not give it away.
    cluster.run("branch", "create", "child")
    assert urlsplit(cluster.routed("--write", "--role", "own", branch="child").url).password is None
    assert made["password"].encode() not in b"".join(
        file.read_bytes() for file in cluster.dir.glob("controller/controller.db*")
    )
