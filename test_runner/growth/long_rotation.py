"""Rotation under load, after kills, and by hand."""

import re
import select
import shutil
import ssl
import subprocess

import pytest
from psycopg import pq

from fixtures.computes import NO_CACHES, run
from fixtures.controllers import own_controllers
from fixtures.flint import Routed
from fixtures.rotation import pgbench_throughout, rotate_every_secret, samples, services, verified
from fixtures.wait import wait_until

EXPIRY = "flint_certificate_expiry_seconds"


def describe(file):
    """The fingerprint and the expiry of a certificate, according to OpenSSL."""
    command = ["openssl", "x509", "-noout", "-fingerprint", "-sha256", "-enddate", "-in", file]
    digits, end = re.findall("=(.*)", subprocess.check_output(command, text=True))
    return digits.replace(":", "").lower()[:16], ssl.cert_time_to_seconds(end)


def in_use(cluster, service, token, file):
    found = samples(cluster, service, token, EXPIRY)
    return [(it.labels["fingerprint"], it.value) for it in found if it.labels["file"] == str(file)]


@pytest.mark.timeout(900)
def test_no_query_fails_and_nothing_restarts(flint):
    cluster = flint.up("--tls", "--safekeepers=3", "--pageservers=2", "--agents=2", "--routers=2")
    primary, replica = cluster.primary, cluster.start("replica", **NO_CACHES)
    run("pgbench", "-iq", "-s2", primary.url)
    replica.catch_up(primary)
    writers = primary, cluster.routed("--write"), cluster.routed("--write", "--pooled")
    readers = replica, cluster.routed("--read", "--fresh"), cluster.routed("--read", "--pooled")
    loads = [
        (script, *connecting, verified(cluster, server))
        for script, servers in [("-btpcb-like", writers), ("-S", readers)]
        for server in servers
        for connecting in [("-R20",), ("-R5", "-C")]
    ]
    processes = cluster.processes()
    with pgbench_throughout(*loads):
        rotate_every_secret(cluster)
        for secret in "storage-token", "password-key", "api-token", "certificates":
            cluster.run("rotate", secret)
        assert cluster.processes() == processes
        cluster.run("endpoint", "start", "late", "--replica")

    # The services that were left running have to connect to the restarted one.
    for name in services(cluster):
        if name.startswith(("safekeeper", "pageserver")):
            cluster.kill(name.split("-")[0], name)
            cluster.up()
            primary.sql("delete from pgbench_history where delta = 0")
    replica.catch_up(primary)
    sums = "select sum(abalance) = (select sum(delta) from pgbench_history) from pgbench_accounts"
    assert replica.value(sums)


def test_a_killed_rotation_is_finished_by_the_next_and_waits_for_everything(flint):
    cluster = flint.up("--tls")
    file, url = cluster.dir / "storage-token", cluster.routed("--write").url
    [old] = file.read_text().split()
    with cluster.frozen("agent"):
        command = cluster.background("rotate", "all")
        wait_until(lambda: len(file.read_text().split()) == 2, "the first step")
        token = cluster.run("token", "metrics").stdout.strip()
        pending = "flint_rotation_pending"
        wait_until(lambda: samples(cluster, "controller", token, pending), "the controller")
        with pytest.raises(subprocess.TimeoutExpired):
            command.wait(3)
        command.kill()
        command.wait()
    first, new = file.read_text().split()
    assert first == old

    command = cluster.background("rotate", "all")
    wait_until(lambda: file.read_text().split() == [new, old], "the second step")
    command.kill()
    command.wait()
    # Everything can start in the middle.
    cluster.down()
    assert "run `flint up` first" in cluster.error("rotate", "all")
    cluster.up().run("rotate", "all")
    assert file.read_text().split() == [new]

    # The passwords were encrypted anew while the controller ran.
    cluster.run("rotate", "storage-token", "password-key")
    cluster.down()
    assert cluster.up().routed("--write").url == url
    assert cluster.routed("--write").value("select 1") == 1


class Login:
    """A login that goes only as far as it is told."""

    def __init__(self, url):
        self.connection = pq.PGconn.connect_start(url.encode())
        self.wants = pq.PollingStatus.WRITING

    def go_on_to(self, status, with_tls):
        connection = self.connection
        while connection.status != status or connection.ssl_in_use != with_tls:
            sockets = [connection.socket]
            is_reading = self.wants == pq.PollingStatus.READING
            select.select(sockets * is_reading, sockets * (not is_reading), [])
            self.wants = connection.connect_poll()
            assert self.wants != pq.PollingStatus.FAILED, connection.error_message


def test_renewal_by_hand_and_files_that_are_not_in_order(flint, work_dir):
    sql, key = flint.dir / "tls/sql", work_dir / "authority.key"
    flint.run("certificate", sql, "--host=db.example.com", "--host=::1", "--authority-key", key)
    cluster = flint.up("--tls")
    token, crt = cluster.run("token", "metrics").stdout.strip(), sql / "tls.crt"
    servers = cluster.primary, cluster.routed("--write")
    authority, first = describe(sql / "ca.crt"), describe(crt)
    for service in "agent-1", "router-1":
        assert in_use(cluster, service, token, sql / "ca.crt") == [authority]
    for service in services(cluster):
        files = [it.labels["file"] for it in samples(cluster, service, token, EXPIRY)]
        assert any(it.endswith("/ca.crt") for it in files), service

    def check_logins():
        for server in servers:
            login = Login(verified(cluster, server))
            login.go_on_to(pq.ConnStatus.OK, True)
            login.connection.finish()

    def await_certificate(wanted):
        for service in "agent-1", "router-1":
            wait_until(lambda it=service: in_use(cluster, it, token, crt) == [wanted], service)
        pending = "flint_rotation_pending"
        wait_until(lambda: not samples(cluster, "agent-1", token, pending), "the compute")

    copy = shutil.copytree(sql, work_dir / "copy")
    cluster.run("certificate", copy, "--renew", "--authority-key", key)
    names = ["openssl", "x509", "-noout", "-ext", "subjectAltName", "-in"]
    assert len({subprocess.check_output([*names, it / "tls.crt"]) for it in (sql, copy)}) == 1

    # A key without its certificate, and half of a token file.
    cluster.allow_log("keeping what it read before")
    shutil.copy(copy / "tls.key", sql)
    tokens = {file: file.read_text() for file in cluster.dir.glob("*-token")}
    del tokens[cluster.dir / "api-token"]
    for file in tokens:
        file.write_text("")

    def warnings(service, about):
        return len(re.findall(f"keeping what it read .*{about}", cluster.service_log(service)))

    complaints = [("agent-1", "tls.key"), ("router-1", "tls.key"), ("agent-1", "token")]
    complaints += [("router-1", "token"), ("safekeeper-1", "token"), ("pageserver-1", "token")]
    wait_until(lambda: all(warnings(*it) for it in complaints), "the warnings")
    await_certificate(first)
    check_logins()
    for file, text in tokens.items():
        file.write_text(text)
    assert cluster.start("replica").value("select 1") == 1

    # One client has been forked for, and one has been shown the router's certificate.
    logins = [Login(verified(cluster, it)) for it in servers]
    logins[0].go_on_to(pq.ConnStatus.SSL_STARTUP, False)
    select.select([logins[0].connection.socket], [], [])
    logins[1].go_on_to(pq.ConnStatus.MADE, True)
    shutil.copy(copy / "tls.crt", sql)
    await_certificate(describe(crt))
    for login in logins:
        login.go_on_to(pq.ConnStatus.OK, True)
        login.connection.finish()
    assert describe(crt) != first and describe(sql / "ca.crt") == authority
    check_logins()
    assert {warnings(*it) for it in complaints} == {1}

    assert "take --step add" in cluster.error("certificate", sql, "--step=switch")
    cluster.run("certificate", sql, "--step=add")
    assert "take --step switch" in cluster.error("certificate", sql, "--step=drop")
    renew = "certificate", "--renew", "--authority-key", key
    assert "finish that with --step" in cluster.error(*renew, sql)
    assert "does not have the key" in cluster.error(*renew, cluster.dir / "tls/api")


def test_storage_token_by_hand_with_the_routers_a_step_ahead(flint):
    storage, routers = flint.dir / "storage-token", flint.dir / "router-token"
    cluster = flint.configure(router_token_file=routers).up()
    primary, routed = cluster.primary, cluster.routed("--write")
    [old], new = storage.read_text().split(), "a-new-token"
    credential = (primary.dir / "flint_token").read_text()
    scraper = cluster.run("token", "metrics").stdout.strip()

    def fingerprints(service):
        found = cluster.metrics(service, scraper)
        secret = "flint_secret_info", "storage-token"
        [it] = [it for it in found if (it.name, it.labels.get("secret")) == secret]
        return it.labels["fingerprints"]

    def take_step(*lines):
        before = fingerprints("controller")
        storage.write_text("\r\n".join(lines))
        wait_until(lambda: fingerprints("controller") != before, "the controller")
        (cluster.dir / "agent-1-token").write_text(cluster.run("node", "token", "agent-1").stdout)
        names = services(cluster)
        wait_until(lambda: len(set(map(fingerprints, names))) == 1, "every service")

        def pending():
            return [it for it in cluster.metrics("controller", scraper) if "rotation" in it.name]

        wait_until(lambda: not pending(), "the compute")
        assert routed.value("select 1") == 1

    take_step(old, new)
    both = routers.read_text().split()
    routers.write_text("\n".join(reversed(both)))
    wait_until(lambda: fingerprints("router-1") != fingerprints("controller"), "the router")
    assert routed.value("select 1") == 1

    take_step(new, old)
    scraper = cluster.run("token", "metrics").stdout.strip()
    assert cluster.http("pageserver-1", "GET", "/v1/branches", token=credential)[0] == 403
    take_step(new)
    assert cluster.http("pageserver-1", "GET", "/v1/branches", token=credential)[0] == 401
    assert routers.read_text().split() == both[1:]
    assert primary.dir.joinpath("flint_router_keys").stat().st_size == 128


def test_a_standby_takes_over_with_the_new_keys(cluster):
    url = cluster.routed("--write").url
    with own_controllers(cluster) as controllers:
        leader, standby = controllers.start(2)
        cluster.run("rotate", "storage-token", "password-key")
        leader.kill()
        standby.wait_until_leading()
        assert controllers.flint("branch", "url", "main", "--write") == url
        controllers.flint("endpoint", "start", "replica")
        assert Routed(controllers.flint("branch", "url", "main", "--read")).value("select 1") == 1
