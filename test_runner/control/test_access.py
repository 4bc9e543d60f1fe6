"""Who may do what: tokens, computes' credentials, host rules, passwords and TLS."""

import json
import re
import socket
import ssl
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest

from fixtures.computes import NO_CACHES, run
from fixtures.history import now
from fixtures.pageserver import PageClient
from fixtures.wait import wait_until
from fixtures.wire import FrameError, Frames


def test_every_route_refuses_a_missing_token_and_another_tenants(cluster):
    cluster.run("tenant", "create", "default2")
    other, own = (
        cluster.run("token", "create", name, "--tenant", name).stdout.strip()
        for name in ["default2", "default"]
    )
    scraper = cluster.run("token", "metrics").stdout.strip()
    _, document = cluster.http("controller", "GET", "/openapi.json", token="")
    names = dict(tenant="default", branch="main", endpoint="primary", node="n", token="t")
    names["id"] = "0" * 32
    routes = [
        (method.upper(), path.format(**names))
        for path, methods in document["paths"].items()
        for method in methods
    ]
    assert len(routes) >= 30
    refusals = [("", 401), (cluster.storage_token, 401), (scraper, 401), (other, 403)]
    for route in routes:
        for token, status in refusals:
            expected = 200 if (route, token) == (("GET", "/v1/caller"), other) else status
            assert cluster.http("controller", *route, b"{", token=token)[0] == expected, route

    def status(method, path):
        return cluster.http("controller", method, f"/v1/tenants/{path}", token=own)[0]

    assert status("GET", "default") == status("POST", "default/endpoints/r/start") == 200
    assert status("GET", "default2") == status("DELETE", "default") == 403
    assert status("PUT", "default") == status("POST", "default/import") == 403
    assert status("GET", "default/../default2") == 404
    assert cluster.http("controller", "GET", "/metrics", token=own)[0] == 403
    assert cluster.primary.value("select 1") == 1


def test_tokens_rotate_without_a_restart(cluster):
    def opens(token):
        return cluster.http("controller", "GET", "/v1/tenants/default", token=token)[0] == 200

    first, second = (cluster.json("token", "create", "ops", "--admin")["secret"] for _ in range(2))
    assert not opens(first) and opens(second)
    assert cluster.json("token", "list") == [{"name": "ops", "tenant": None}]
    assert "another scope" in cluster.error("token", "create", "ops", "--tenant", "default")
    # The token also ends for a request that was let in, and has held its body back.
    with socket.create_connection(("127.0.0.1", cluster.ports("controller")["http"]), 30) as raw:
        head = f"PATCH /v1/tenants/default HTTP/1.1\r\nAuthorization: Bearer {second}\r\n"
        raw.sendall(f"{head}Host: x\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n".encode())
        assert raw.recv(4096).startswith(b"HTTP/1.1 100")
        cluster.run("token", "delete", "ops")
        raw.sendall(b"{}")
        assert raw.recv(4096).startswith(b"HTTP/1.1 401")
    assert not opens(second)

    old = cluster.api_token
    (cluster.dir / "api-token").write_text("\ufeffa-new-token\r\n")
    assert opens("a-new-token") and not opens(old)

    cluster.run("tenant", "create", "shop")
    token = cluster.json("token", "create", "shop", "--tenant", "shop")["secret"]
    cluster.run("tenant", "delete", "shop")
    cluster.run("tenant", "create", "shop")
    assert cluster.http("controller", "GET", "/v1/tenants/shop", token=token)[0] == 401


def test_computes_credential_reaches_only_its_own_tenant(cluster):
    cluster.run("tenant", "create", "other")
    compute = cluster.json("--tenant", "other", "endpoint", "start", "theirs", "--primary")
    token = Path(compute["dir"], "flint_token").read_text()
    ids = {}
    for name in "default", "other":
        [branch] = cluster.json("--tenant", name, "branch", "list")
        ids[name] = (cluster.json("tenant", "set", name)["id"], branch["id"])
    wal_url = cluster.run("--tenant", "other", "branch", "url", "main", "--wal").stdout.strip()

    def read_pages(tenant, branch, secret=token):
        with PageClient(cluster.address("pageserver-1", "pages")) as client:
            client.hello(tenant, branch, secret)

    def read_wal(branch, secret=token):
        psycopg.connect(wal_url, user=branch, password=secret, replication="true").close()

    def push(tenant, branch, secret=token):
        with Frames(cluster.ports("safekeeper-1")["push"]) as client:
            client.send_hello(b"FLWP", 2, tenant, branch, epoch=9, token=secret)
            return client.input.read()

    (tenant, branch), (own_tenant, own_branch) = ids["default"], ids["other"]
    read_pages(own_tenant, own_branch)
    read_wal(own_branch)
    assert b"never begun" in push(own_tenant, own_branch)
    for claim in (tenant, branch), (own_tenant, branch):
        with pytest.raises(FrameError, match="not for this branch"):
            read_pages(*claim)
        assert b"not that of this branch's primary" in push(*claim)
    forged = token.replace(own_tenant, tenant).replace(own_branch, branch)
    for secret, cause in [(token, "does not exist"), (forged, "failed")]:
        with pytest.raises(psycopg.OperationalError, match=cause):
            read_wal(branch, secret)
    assert b"token is wrong" in push(tenant, branch, forged)
    wal_password = urlsplit(wal_url).password
    assert b"not that of this branch's primary" in push(own_tenant, own_branch, wal_password)
    statuses = {"safekeeper-1": 403, "pageserver-1": 403, "agent-1": 401, "controller": 401}
    for service, status in statuses.items():
        assert cluster.http(service, "GET", "/v1/branches", token=token)[0] == status


def test_host_rules_change_with_a_reload_and_outlive_a_restart(cluster):
    cluster.allow_log("pg_hba.conf")
    primary, replica = cluster.primary, cluster.start("replica")
    primary.sql("create role app login password 'app'", "create role guest login password 'guest'")
    replica.catch_up(primary)
    pids = [primary.pid, replica.pid]
    rules = ["user=guest,address=10.0.0.0/8", "user=guest,reject", "user=app,address=127.0.0.1"]
    cluster.run("tenant", "set", "default", *(f"--host-rule={rule}" for rule in rules))
    assert [primary.pid, replica.pid] == pids

    cluster.up()
    for server in primary, replica, replica.restart():
        assert server.value("select 1", user="app", password="app") == 1
        for login in {"user": "guest", "password": "guest"}, {}:
            with pytest.raises(psycopg.OperationalError, match="pg_hba.conf"):
                server.connect(**login)
    # Being locked out does not keep the operator from changing a password.
    cluster.run("branch", "password", "main")
    cluster.run("tenant", "set", "default", "--host-rule=all")
    assert cluster.primary.value("select 1") == 1


def test_password_changes_and_urls_follow_it_through_time(cluster):
    cluster.allow_log("password authentication failed")
    old = cluster.start("primary", log_statement="all")
    before = now(old)
    password = "p@ss/wörd: 100%"
    command = cluster.command("branch", "password", "main", "--stdin")
    subprocess.run(command, input=f"{password}\r\n", text=True, check=True)
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        old.connect()
    assert cluster.primary.value("select 1") == old.value("select 1", password=password) == 1
    assert "SCRAM" not in old.log()

    cluster.run("branch", "create", "early", "--at", before)
    cluster.run("branch", "create", "late")
    points = {"a": ["--at", before], "b": ["--branch=early"], "c": ["--branch=late"]}
    for name, flags in points.items():
        assert cluster.start(name, *flags).value("select 1") == 1
    assert "has no primary" in cluster.error("branch", "password", "late")
    assert 'no role "nobody"' in cluster.error("branch", "password", "main", "--role=nobody")


def test_tls_for_the_api_for_sql_and_between_services(flint, work_dir):
    cluster = flint.up("--safekeepers", 3)
    cluster.primary.sql("create table t as select generate_series(1, 100000) k")
    assert "run `flint down` first" in cluster.error("up", "--tls")
    cluster.down()
    cluster.up("--tls")

    primary, replica = cluster.primary, cluster.start("replica", **NO_CACHES)
    primary.sql("update t set k = k + 1")
    replica.catch_up(primary)
    verified = {"sslmode": "verify-full", "sslrootcert": cluster.dir / "tls/sql/ca.crt"}
    assert replica.value("select min(k) from t", **verified) == 2
    assert "sslmode=verify-ca" in replica.value("show primary_conninfo")
    cluster.allow_log("no pg_hba.conf entry .* no encryption")
    with pytest.raises(psycopg.OperationalError, match="no encryption"):
        primary.connect(sslmode="disable")
    wal = cluster.wal_url()
    assert run("psql", "-Atc", "show flint.epoch", f"{wal}&replication=true").strip() == "2"
    with pytest.raises(psycopg.OperationalError, match="requires TLS"):
        psycopg.connect(wal, replication="true", sslmode="disable")

    for service in "controller", "safekeeper-1", "pageserver-1":
        folder, name = ("api", "localhost") if service == "controller" else ("services", "flint")
        context = ssl.create_default_context(cafile=cluster.dir / f"tls/{folder}/ca.crt")
        for kind, port in cluster.ports(service).items():
            if kind != "replication":
                connection = socket.create_connection(("127.0.0.1", port))
                context.wrap_socket(connection, server_hostname=name).close()

    def remote(*flags):
        return cluster.remote(*flags, "--json", "tenant", "list", FLINT_TOKEN=cluster.api_token)

    assert (
        json.loads(remote("--ca-file", cluster.dir / "tls/api/ca.crt").stdout)[0]["name"]
        == "default"
    )
    assert re.search("certificate", remote("--ca-file", cluster.dir / "tls/sql/ca.crt").stderr)

    # A page server with another authority's certificate gets no token, and gives no page.
    cluster.run("certificate", work_dir / "stranger")
    with replica.connect() as session:
        session.execute("select count(*) from t")
        with cluster.restarted("pageserver-1") as command:
            command[command.index("--tls") + 1] = str(work_dir / "stranger")
        refusal = "no WAL from .*certificate"
        wait_until(lambda: re.search(refusal, cluster.service_log("pageserver-1")), "a refusal")
        cluster.allow_log("statement timeout")
        # A wait logs its first cause, and that of the first wait is the old connection's end.
        for _ in range(2):
            with pytest.raises(psycopg.errors.QueryCanceled):
                session.execute("set statement_timeout = '1s'; select count(*) from t")
        assert re.search("waiting for page server .*: TLS failed: .*certificate", replica.log())
        cluster.kill("pageserver")
        cluster.up()
    assert replica.value("select count(*) from t") == 100000
