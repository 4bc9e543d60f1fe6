"""Real computes at the safekeepers: their credentials, and what their users hear of a limit."""

import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psycopg
import pytest

from faults.disks import refusal
from fixtures.computes import waits_for
from fixtures.safekeeper import Pusher
from fixtures.wait import wait_until
from fixtures.wire import FrameError


class Ports:
    """The three ways in which a credential can be shown to the cluster's safekeeper."""

    def __init__(self, cluster):
        self.cluster, self.wal_url = cluster, cluster.wal_url()
        self.tenant = cluster.json("tenant", "set", "default")["id"]
        self.branches = {it["name"]: it["id"] for it in cluster.json("branch", "list")}

    def call(self, method, name, rest, secret):
        path = f"/v1/branches/{self.branches[name]}{rest}"
        return self.cluster.http("safekeeper-1", method, path, token=secret)

    def push(self, name, secret):
        epoch = self.call("GET", name, "", None)[1]["epoch"]
        port = self.cluster.ports("safekeeper-1")["push"]
        Pusher(port, secret, self.tenant, self.branches[name], epoch).close()

    def replicate(self, name, secret, command="IDENTIFY_SYSTEM"):
        login = {"user": self.branches[name], "password": secret, "replication": "true"}
        with psycopg.connect(self.wal_url, autocommit=True, **login) as session:
            session.execute(command, prepare=False)


def test_a_credential_opens_one_branch_for_one_role_until_it_expires(flint):
    cluster = flint.configure(credential_seconds=8).up()
    primary, _, replica = cluster.primary, cluster.fork("child"), cluster.start("replica")
    ports, pids = Ports(cluster), (primary.pid, replica.pid)
    files = {"primary": primary.dir / "flint_token", "replica": replica.dir / "flint_token"}
    first, wal_password = files["replica"].read_text(), urlsplit(ports.wal_url).password

    for secret in files["replica"].read_text, lambda: wal_password:
        ports.replicate("main", secret())
        assert ports.call("POST", "main", "/epochs", secret())[0] == 403
        with pytest.raises(FrameError, match="not that of this branch's primary"):
            ports.push("main", secret())
    ports.replicate("main", wal_password, "CREATE_REPLICATION_SLOT standby PHYSICAL")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        ports.replicate("main", files["replica"].read_text(), "DROP_REPLICATION_SLOT standby")

    for secret in files["primary"].read_text, files["replica"].read_text, lambda: wal_password:
        with pytest.raises(psycopg.OperationalError, match="does not exist"):
            ports.replicate("child", secret())
        with pytest.raises(FrameError, match="not that of this branch's primary"):
            ports.push("child", secret())
        for method, name, rest in [
            ("GET", "child", ""),
            ("POST", "child", "/epochs"),
            ("DELETE", "main", ""),
            ("POST", "main", "/expire"),
        ]:
            assert ports.call(method, name, rest, secret())[0] == 403
        for method, path in ("GET", "/v1/usage"), ("PUT", "/v1/refusals"):
            assert cluster.http("safekeeper-1", method, path, {}, secret())[0] == 403

    wait_until(lambda: ports.call("GET", "main", "", first)[0] == 401, "the credential to expire")
    with pytest.raises(psycopg.OperationalError, match="has expired"):
        ports.replicate("main", first)
    with pytest.raises(FrameError, match="has expired"):
        ports.push("main", first)
    # Both must log in again, and every credential with which they started has expired.
    cluster.allow_log("could not (receive|connect)", "shutting down")
    with cluster.restarted("safekeeper-1"):
        pass
    primary.sql("create table t as select 7 as k")
    replica.catch_up(primary)
    assert replica.value("select k from t") == 7 and pids == (primary.pid, replica.pid)


def test_users_hear_of_a_limit_and_can_still_free_space(flint):
    cluster = flint.configure(tenant_connections=1, allowance_megabytes=1).up()
    primary, _ = cluster.primary, cluster.start("replica")
    cluster.allow_log("--tenant-connections", "ERROR:  cannot write")
    cluster.run("branch", "create", "child")
    for role in ["--replica"], ["--primary", "--branch", "child"]:
        error = cluster.error("endpoint", "start", "extra", *role)
        assert "the tenant has 1" in error and "--tenant-connections" in error
        cluster.run("endpoint", "delete", "extra", check=False)

    primary.sql(*(f"create table {name} as select 1" for name in "abc"))
    primary.sql(
        """create function unrefused(bool, text, text, bool) returns pg_lsn
           language internal as 'pg_logical_emit_message_text'"""
    )
    tenant, log = cluster.json("tenant", "set", "default")["id"], primary.log()
    # The controller would replace the refusal with its own.
    with (
        primary.connect() as session,
        cluster.frozen("controller"),
        ThreadPoolExecutor() as threads,
    ):
        refusals = {tenant: {"sentence": "Too much."}}
        slowly = "select pg_logical_emit_message(false, '', repeat('x', 200)), pg_sleep(0.005)"
        endless = threads.submit(primary.sql, f"{slowly} from generate_series(1, 4000)")
        wait_until(lambda: waits_for(primary, "PgSleep"), "the messages to begin")
        assert cluster.http("safekeeper-1", "PUT", "/v1/refusals", refusals)[0] == 204
        wait_until(lambda: "Too much." in refusal(session), "a refusal")
        assert isinstance(endless.exception(30), psycopg.errors.DiskFull)
        with pytest.raises(psycopg.errors.DiskFull):
            session.execute("select pg_logical_emit_message(false, '', '')")
        # The first message is a large record that the trickle would take four minutes for. The
        # others use up the allowance, so the statements behind them depend on the trickle.
        message = "select unrefused(false, '', repeat('x', {}), true)"
        session.execute(message.format(30_000_000))
        drop = threads.submit(session.execute, "drop table c")
        wait_until(drop.done, "the drop behind a large record")
        drop.result()
        began = time.monotonic()
        for _ in range(2):
            session.execute(message.format(650_000))
        for statement in "truncate a", "drop table b", "checkpoint":
            session.execute(statement)
        assert time.monotonic() - began > 0.5
    assert "cannot push WAL" not in primary.log().removeprefix(log)
    primary.stop()
