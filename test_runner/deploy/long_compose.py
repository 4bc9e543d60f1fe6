"""Docker Compose on this machine's engine, with a base image that debootstrap makes."""

import contextlib
import json
import os
import secrets
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest

from fixtures.flint import Routed
from fixtures.hostile import Superuser, listeners
from fixtures.hosts import Namespace
from fixtures.http import request
from fixtures.images import output
from fixtures.logs import assert_no_surprises
from fixtures.paths import ROOT
from fixtures.ports import free_port
from fixtures.wait import wait_until

pytestmark = pytest.mark.timeout(1800)


class Compose:
    def __init__(self, folder, image):
        self.folder, self.port = folder, free_port()
        self.program = [ROOT / "scripts/docker-compose", "-p", f"flint{secrets.token_hex(4)}"]
        assert int(output(*self.program, "version", "--short").lstrip("v").split(".")[0]) >= 2
        self.volumes_seen = set()
        shutil.copy(ROOT / "docker-compose.yml", folder)
        self.configure(FLINT_IMAGE=image, FLINT_API_PORT=self.port, FLINT_SQL_PORT=free_port())

    def configure(self, **settings):
        with (self.folder / ".env").open("a") as file:
            file.writelines(f"{name}={value}\n" for name, value in settings.items())

    def __call__(self, *args):
        clean = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("FLINT_", "AWS_"))
        }
        return output(*self.program, *args, cwd=self.folder, env=clean)

    def containers(self):
        return json.loads(output("docker", "inspect", *self("ps", "-q").split()))

    def up(self, *flags):
        self("up", "-d", *flags)
        wait_until(
            lambda: {it["State"]["Health"]["Status"] for it in self.containers()} == {"healthy"},
            "health",
            300,
        )
        self.check_volumes()
        self.controller = self("ps", "-q", "controller")
        wait_until(
            lambda: {it["state"] for it in self.flint("endpoint", "list")} == {"running"},
            "endpoints",
            120,
        )

    def volumes(self):
        """The volumes that the Compose file names, as far as they exist."""
        label = f"label=com.docker.compose.project={self.program[-1]}"
        return set(output("docker", "volume", "ls", "-q", "--filter", label).split())

    def check_volumes(self):
        """Fails if a container has ever had an anonymous volume, which `down` would leave."""
        mounts = [mount for it in self.containers() for mount in it["Mounts"]]
        self.volumes_seen |= {it["Name"] for it in mounts if it["Type"] == "volume"}
        assert all(it.startswith(f"{self.program[-1]}_") for it in self.volumes_seen)
        assert self.volumes_seen == self.volumes()

    def inside(self, *command):
        return output("docker", "exec", self.controller, *command)

    def flint(self, *args):
        return json.loads(self.inside("flint", "--json", *args))

    def sql(self, url, statement):
        return self.inside("psql", "-XqAtc", statement, url)

    def branch(self, kind):
        """The branch `main`, as a client on this machine reaches it."""
        return Routed(self.flint("branch", "url", "main", kind)["url"])

    def check_logs(self):
        log = self.folder / "compose.log"
        log.write_text(self("logs", "--no-color"))
        assert_no_surprises([log])


@pytest.fixture
def compose(work_dir, image):
    project = Compose(work_dir, image)
    yield project
    try:
        project.check_logs()
    finally:
        project("down", "--volumes", "--timeout", 10)
    assert not project.volumes_seen & set(output("docker", "volume", "ls", "-q").split())


def test_compose_keeps_its_data_and_credentials(compose):
    compose.configure(AWS_SESSION_TOKEN="session")
    compose.up()
    assert [it["role"] for it in compose.flint("endpoint", "list")] == ["replica", "primary"]
    token, url = (
        compose.inside("cat", "/data/api-token"),
        compose.flint("endpoint", "url", "primary")["url"],
    )
    writes = compose.branch("--write")
    writes.sql("create table t as select generate_series(1, 1000) k")
    assert compose.branch("--read").value("select pg_is_in_recovery()")
    published = [it for it in compose.containers() if it["HostConfig"]["PortBindings"]]
    services = {it["Config"]["Labels"]["com.docker.compose.service"] for it in published}
    assert services == {"controller", "router"}
    assert "PostgreSQL" in compose.inside("cat", "/opt/flint/NOTICES")
    database = "create database english template template0 locale 'en_US.UTF-8'"
    compose.sql(url, database)
    # An import's copy of its source goes there.
    assert compose.inside("stat", "-f", "-c%T", "/var/tmp") != "tmpfs"
    assert compose.inside("printenv", "AWS_SESSION_TOKEN") == "session"
    for container in compose.containers():
        assert set(output("docker", "top", container["Id"], "-o", "pid,uid").split()[3::2]) == {
            "7400"
        }
        assert token not in json.dumps(container)

    # The new replica counts as the branch's one, so the controller then removes its own.
    hosts = {it["agent"] for it in compose.flint("endpoint", "list")}
    compose.up("--scale", "compute=2")
    # Three safekeepers, a page server, three agents, the controller and the router
    wait_until(lambda: len(compose.flint("node", "list")) == 9, "the new host to be found")
    start = "/v1/tenants/default/endpoints/extra/start"
    answer = request(f"127.0.0.1:{compose.port}", "POST", start, {}, token)
    assert answer.status < 300, answer
    started = answer.json()
    extra = started["url"]
    assert len(hosts | {started["agent"]}) == 3
    # Each host has a folder of its own, on a disk.
    for host in hosts | {started["agent"]}:
        assert output("docker", "exec", host, "stat", "-f", "-c%T", "/data") != "tmpfs"
        assert len(output("docker", "exec", host, "ls", "/data/runs").split()) <= 1
        assert output("docker", "exec", host, "find", "/opt/flint", "-writable") == ""

    compose("stop", "safekeeper-1")
    compose.sql(url, "insert into t values (0)")
    wait_until(lambda: compose.sql(extra, "select count(*) from t") == "1001", "the replica")

    compose.check_logs()
    compose("down")
    assert compose.volumes_seen == compose.volumes()
    compose.up("--scale", "compute=2")
    assert compose.inside("cat", "/data/api-token") == token
    assert compose.flint("endpoint", "url", "primary")["url"] == url
    assert (
        compose.sql(url, "select count(*) from t")
        == compose.sql(extra, "select count(*) from t")
        == "1001"
    )
    compose.flint("endpoint", "promote", "extra")
    assert (
        writes.value("insert into t values (0) returning inet_server_port()")
        == urlsplit(extra).port
    )


@pytest.mark.parametrize("is_sandboxed", [True, False], ids=["default", "off"])
def test_a_hostile_superuser_in_compose(compose, work_dir, is_sandboxed):
    if not is_sandboxed:
        compose.configure(FLINT_SANDBOX="off", FLINT_TRUSTED_TENANTS="true")
    compose.up()
    compose.flint("tenant", "create", "other")
    attacker = compose.flint("--tenant", "other", "endpoint", "start", "db", "--primary")
    [victim] = [it for it in compose.flint("endpoint", "list") if it["agent"] == attacker["agent"]]
    victim = compose.flint(
        "endpoint", "url" if victim["role"] == "primary" else "promote", victim["name"]
    )
    [host] = [it for it in compose.containers() if it["Name"] == f"/{victim['agent']}"]
    assert output("docker", "exec", host["Id"], "ls", "/secrets") == "agent-token"

    with contextlib.closing(Namespace(host["State"]["Pid"])) as network, network.entered():
        theirs, own = (
            psycopg.connect(it["url"], hostaddr="127.0.0.1", autocommit=True)
            for it in (victim, attacker)
        )
        with theirs, own, listeners() as port:
            agent = Path("/secrets/agent-token"), 7000
            outcomes = Superuser(own, work_dir).attack(theirs, victim["pid"], agent, port)
    assert outcomes == dict.fromkeys(outcomes, not is_sandboxed)


def test_compose_with_tls(compose):
    for command in (
        "flint certificate /secrets/services",
        "cp -r /secrets/services/agent /agent-secrets/services",
        "flint certificate /agent-secrets/sql --host=db",
        "flint certificate /secrets/api --host=controller",
        "cp -r /agent-secrets/services /agent-secrets/sql /router-secrets",
        "install -D /secrets/api/ca.crt /router-secrets/api/ca.crt",
    ):
        compose("run", "--rm", "--no-deps", "-T", "controller", *command.split())
    example = (ROOT / ".env.example").read_text().split("# TLS")[1].split("\n\n")[0]
    compose.configure(**dict(line[1:].split("=") for line in example.splitlines()[1:]))
    compose.up()
    query = "select ssl, pg_is_in_recovery() from pg_stat_ssl where pid = pg_backend_pid()"
    assert compose.branch("--read").sql(query, channel_binding="require") == [(True, True)]
