"""The controller's and the agent's HTTP APIs: credentials, bad input, and `flint --api`."""

import json
import random
import socket
import subprocess
from urllib.parse import quote, urlsplit

import psycopg
import psycopg.sql
import pytest

from fixtures.flint import Endpoint, occupied
from fixtures.paths import BIN, PATCHED_PG
from fixtures.ports import free_port
from fixtures.processes import arguments, children

PRIMARY = "/v1/tenants/default/endpoints/primary"
ROUTES = {
    "controller": ["GET /metrics", "GET /v1/no-such-route"],
    "agent-1": [
        "GET /metrics",
        "GET /v1/computes",
        "GET /v1/computes/default/primary",
        "PUT /v1/computes/default/primary",
        "DELETE /v1/computes/default/primary",
        "GET /v1/computes/default/primary/log",
    ],
}


def test_every_route_but_health_needs_its_own_token(cluster):
    before = cluster.steady_status()
    others = {"controller": cluster.storage_token, "agent-1": cluster.api_token}
    for service, routes in ROUTES.items():
        assert cluster.http(service, "GET", "/health", token="")[0] == 200
        for route in routes:
            for token in ["", "wrong", others[service]]:
                status, error = cluster.http(service, *route.split(), b"{", token=token)
                assert (status, error["code"]) == (401, "unauthorized"), route
    assert cluster.steady_status() == before


def test_sql_needs_the_password_and_no_secret_leaks(cluster):
    cluster.allow_log("password authentication failed")
    primary, replica = cluster.primary, cluster.start("replica")
    for endpoint in [primary, replica]:
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            endpoint.connect(password="wrong")
    assert primary.sql(
        "select distinct auth_method from pg_hba_file_rules where type = 'host'"
    ) == [("md5",)]
    # With such a password that method is SCRAM.
    assert primary.value("select rolpassword from pg_authid where oid = 10").startswith("SCRAM")

    pids = [process["pid"] for process in cluster.processes()]
    public = [arguments(pid) for parent in pids for pid in [parent, *children(parent)]]
    public += [log.read_text() for log in cluster.logs()]
    public += [json.dumps(cluster.status()), str(replica.sql("show all"))]
    secrets = [cluster.api_token, cluster.storage_token, urlsplit(primary.url).password]
    secrets += [(replica.dir / "flint_token").read_text()]
    secrets += [cluster.run("token", "create", "t", "--admin").stdout.strip()]
    secrets += [cluster.run("branch", "password", "main").stdout.strip()]
    public += [log.read_text() for log in cluster.logs()]
    assert len(set(secrets)) == 6
    for secret in secrets:
        assert not any(secret in text for text in public)
    files = [*cluster.dir.glob("*-token"), *cluster.dir.glob("controller/controller.db*")]
    files += [
        cluster.dir / "password-key",
        replica.dir / "flint_token",
        replica.dir / "flint_passfile",
    ]
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}


def test_garbage_gets_an_error_and_harms_nothing(cluster):
    before = cluster.steady_status()
    noise = random.Random(1).randbytes(4096)
    for service, method, path in [
        ("controller", "POST", f"{PRIMARY}/start"),
        ("agent-1", "PUT", "/v1/computes/default/primary"),
    ]:
        with socket.create_connection(("127.0.0.1", cluster.ports(service)["http"])) as raw:
            raw.sendall(noise)
            assert raw.recv(100).startswith(b"HTTP/1.1 400")
        for request, statuses, cause in [
            ((method, path, noise), {400}, "JSON"),
            ((method, path, {"setings": {}}), {400, 422}, "setings"),
            ((method, path, b" " * (2 << 20)), {413}, ""),
            ((method, path.replace("primary", "..%2F..%2Fx"), {}), {400}, "not a valid name"),
            (("GET", "/v1/nothing"), {404}, "no route GET /v1/nothing"),
            (("PATCH", path), {405}, "no route PATCH"),
        ]:
            status, error = cluster.http(service, *request)
            assert status in statuses and error["code"] and cause in error["message"], error
    assert cluster.steady_status() == before


def test_the_command_works_through_the_api(cluster):
    remote = cluster.remote
    token = {"FLINT_TOKEN": cluster.api_token}
    url = remote("endpoint", "start", "far", **token).stdout.strip()
    assert Endpoint(cluster, "far", url).value("select pg_is_in_recovery()")
    assert "ready to accept" in remote("logs", "far", **token).stdout
    status = remote("--token-file", cluster.dir / "api-token", "status", "--json")
    assert json.loads(status.stdout)["processes"] == cluster.processes("compute")

    assert "set FLINT_TOKEN" in remote("status").stderr
    assert "the token is wrong" in remote("status", FLINT_TOKEN="wrong").stderr
    assert "takes no --api" in remote("down", **token).stderr


def test_a_second_tenant_and_calls_that_are_repeated(cluster):
    cluster.primary.sql("create table t ()")
    created = cluster.http("controller", "PUT", "/v1/tenants/other")
    assert created[0] == 200 and cluster.http("controller", "PUT", "/v1/tenants/other") == created

    start = ("controller", "POST", "/v1/tenants/other/endpoints/primary/start")
    request = {"role": "primary", "settings": {"work_mem": "5MB"}}
    started = cluster.http(*start, request)
    assert started[0] == 200 and cluster.http(*start, request) == cluster.http(*start) == started
    url = cluster.run("--tenant", "other", "endpoint", "url", "primary").stdout.strip()
    other = Endpoint(cluster, "primary", url)
    assert other.sql("select to_regclass('t'), current_setting('work_mem')") == [(None, "5MB")]
    cluster.http(*start, {"settings": {"work_mem": None}})
    assert other.value("show work_mem") == "4MB"


def test_a_service_reads_flags_then_the_environment_then_its_file(work_dir):
    ports = {source: free_port() for source in ["file", "environment", "flag"]}
    config = work_dir / "agent.toml"
    lines = [f"dir = '{work_dir}/agent'", f"token_file = '{work_dir}/token'"]
    lines += [f"pg_dir = '{PATCHED_PG}'", f"listen_http = '127.0.0.1:{ports['file']}'"]
    config.write_text("\ufeff" + "\r\n".join(lines))

    def complaint(*flags, **environment):
        command = [BIN / "flint-agent", "--config", config, *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode != 0
        return done.stderr

    environment = {"FLINT_LISTEN_HTTP": f"127.0.0.1:{ports['environment']}"}
    flag = f"--listen-http=127.0.0.1:{ports['flag']}"
    with occupied(ports["file"]), occupied(ports["environment"]), occupied(ports["flag"]):
        assert f"listen on 127.0.0.1:{ports['file']}" in complaint()
        assert f"listen on 127.0.0.1:{ports['environment']}" in complaint(**environment)
        assert f"listen on 127.0.0.1:{ports['flag']}" in complaint(flag, **environment)
    config.write_text("lisen_http = 'x'")
    assert 'unknown setting "lisen_http"' in complaint()


def test_lists_are_paged(cluster):
    names = sorted(["main", *(f"b{number}" for number in range(7))])
    for name in names[:-1]:
        cluster.api("PUT", f"/branches/{name}")
    pages = [cluster.api("GET", "/branches?limit=4")]
    pages.append(cluster.api("GET", f"/branches?limit=4&after={pages[0]['next']}"))
    assert [item["name"] for page in pages for item in page["items"]] == names
    assert pages[1]["next"] is None
    assert cluster.http("controller", "GET", "/v1/tenants?limit=0")[0] == 400


def test_names_and_values_are_refused_or_stay_text(cluster):
    for name in ["a'b", 'a"b', "a/b", "..", "a.b", "<b>x</b>", "a b", "a\nb", "x" * 64]:
        for path in "tenants/{}", "tenants/default/endpoints/{}", "tokens/{}", "nodes/{}":
            route = "/v1/" + path.format(quote(name, ""))
            method = "DELETE" if "endpoints" in path else "PUT"
            status, error = cluster.http("controller", method, route, {})
            assert status == 400 and "not a valid name" in error["message"], (name, path)

    text = """it's "<b>" \\' # \\"""
    assert cluster.start("r", application_name=text).value("show application_name") == text
    for settings in [{"work_mem": "1MB'\nfsync = 'on"}, {"work_mem = '1MB'\nfsync": "on"}]:
        body = {"settings": settings}
        status, error = cluster.http("controller", "POST", f"{PRIMARY}/start", body)
        assert (status, error["code"]) == (400, "bad_setting")
    for rule in [
        {"user": 'a" all trust #'},
        {"database": "a\nlocal"},
        {"user": "/.*"},
        {"address": "all trust"},
    ]:
        assert (
            cluster.http("controller", "PATCH", "/v1/tenants/default", {"host_rules": [rule]})[0]
            == 400
        )

    role = """o'"; drop role x; -- \\g :x"""
    cluster.primary.sql(f"create role {psycopg.sql.Identifier(role).as_string()} login")
    cluster.api("PUT", "/branches/main/password", {"role": role, "password": text})
    assert cluster.primary.value("select current_user::text", user=role, password=text) == role


def test_a_long_body_is_refused_before_it_is_sent(cluster):
    with socket.create_connection(("127.0.0.1", cluster.ports("controller")["http"])) as raw:
        head = f"POST {PRIMARY}/start HTTP/1.1\r\nHost: x\r\nContent-Length: {(256 << 10) + 1}\r\n"
        raw.sendall(f"{head}Authorization: Bearer {cluster.api_token}\r\n\r\n".encode())
        assert raw.recv(100).startswith(b"HTTP/1.1 413")
