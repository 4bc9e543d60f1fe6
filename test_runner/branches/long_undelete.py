"""A deleted tenant through restarts, takeovers, drains, a restore and the passing of time."""

import contextlib
import json
import shutil
import socket

import psycopg
import pytest

from fixtures.controllers import own_controllers
from fixtures.flint import Flint
from fixtures.history import await_collection, mark, up_with_quick_uploads
from fixtures.tokens import TokenUser
from fixtures.transfer import start_tenant
from fixtures.wait import parse_lsn, wait_until


def deleted_names(cluster):
    return [it["name"] for it in cluster.json("tenant", "list", "--deleted")]


def test_it_outlasts_the_replacement_of_every_node(cluster):
    routed, wal_url = cluster.routed("--write"), cluster.wal_url()
    routed.sql("create table t as select 1")
    cluster.fork("child").sql("insert into t values (2)")
    cluster.run("tenant", "delete", "default")

    cluster.up("--safekeepers=2", "--pageservers=2", "--agents=2")
    for name in "agent-1", "pageserver-1", "safekeeper-1":
        cluster.run("node", "drain", name)
        cluster.kill(name=name)
    assert cluster.processes("compute") == []
    cluster.kill()
    cluster.up()
    assert cluster.processes("compute") == [] and deleted_names(cluster) == ["default"]

    # A safekeeper remembers it without the controller.
    cluster.kill("controller")
    with cluster.restarted("safekeeper-2"):
        pass

    def is_refused():
        with pytest.raises(psycopg.OperationalError) as caught:
            psycopg.connect(
                wal_url, port=cluster.ports("safekeeper-2")["replication"], replication="1"
            )
        return "has been deleted" in str(caught.value)

    wait_until(is_refused, "the safekeeper to answer")
    cluster.up()
    cluster.run("tenant", "undelete", "default")
    assert routed.sql("table t") == [(1,)]
    assert cluster.endpoint("child").sql("table t") == [(1,), (2,)]


def test_a_standby_controller_takes_deletions_over(cluster):
    routed, user = cluster.routed("--write"), TokenUser(cluster, "ci", "--tenant=default")
    routed.sql("create table t as select 1")
    with own_controllers(cluster) as controllers:
        first, second = controllers.start(2)
        controllers.flint("tenant", "delete", "default")
        first.kill()
        second.wait_until_leading()
        first.start()
        assert user.http("GET", "/v1/caller").status == 401
        controllers.flint("tenant", "undelete", "default")
        second.kill()
        first.wait_until_leading()
        assert user.get("/endpoints/primary")["state"] == "running"
        assert wait_until(lambda: routed.value("table t"), "a route", 60, (psycopg.Error,)) == 1


def test_the_object_store_alone_brings_it_back(work_dir):
    location = work_dir / "objects"
    with contextlib.closing(Flint(work_dir / "old")) as old:
        old.configure(undelete_seconds=3600).up("--object-store", location)
        old.primary.sql("create table t as select 1")
        secret = TokenUser(old, "ci", "--tenant=default").secret
        old.run("tenant", "delete", "default")
        [before] = old.json("tenant", "list", "--deleted")
    shutil.rmtree(old.dir)
    with contextlib.closing(Flint(work_dir / "new")) as new:
        new.allow_log("new superuser password")
        new.up("--object-store", location)
        [after] = new.json("tenant", "list", "--deleted")
        # The object store may lack an undeletion, so the tenant gets more time.
        assert after["id"] == before["id"] and after["purge_at"] > before["purge_at"]
        new.run("tenant", "undelete", "default")
        assert new.primary.value("table t") == 1
        assert new.http("controller", "GET", "/v1/tenants/default", token=secret)[0] == 200


def test_retention_and_expiry_leave_it_alone(flint):
    cluster = up_with_quick_uploads(flint)
    cluster.run("tenant", "create", "shop")
    shop = start_tenant(cluster, "shop")
    shop.sql("create table t as select 1")
    shop.sql("drop table t")
    mark(shop)
    branch = cluster.json("--tenant=shop", "branch", "list")[0]
    for name in "shop", "default":
        cluster.run("tenant", "set", name, "--history=8s")
    cluster.run("--tenant=shop", "branch", "create", "brief", "--expires=8s")
    cluster.run("tenant", "delete", "shop")

    # The other tenant shows when retention has passed those commits, twice over.
    for _ in range(2):
        await_collection(cluster, mark(cluster.primary))
    collected = cluster.metric(
        "pageserver-1", "flint_pageserver_collected_lsn", branch=branch["id"]
    )
    assert (collected or 0) <= parse_lsn(branch["origin"]["lsn"])
    assert not any(it["branch"] == "brief" for it in cluster.json("events"))
    cluster.run("tenant", "undelete", "shop")
    assert shop.value("select to_regclass('t')") is None


def test_it_is_purged_when_its_time_is_over(flint):
    cluster = flint.configure(undelete_seconds=2).up()
    cluster.primary.sql("create table t as select 1")
    names = f"tenants/{cluster.api('GET', '')['id']}", "wal"
    cluster.run("tenant", "delete", "default")
    wait_until(lambda: not deleted_names(cluster), "the purge")

    def is_cleared():
        folders = [cluster.dir / "objects/v1" / name for name in names]
        return not any(it.is_file() for folder in folders for it in folder.glob("**/*"))

    wait_until(is_cleared, "the object store to be cleared", despite=(OSError,))
    assert "time to undelete it was over" in cluster.json("events")[-1]["message"]
    assert "no deleted tenant" in cluster.error("tenant", "undelete", "default")


def test_the_next_tenant_gets_no_log_from_an_agent_that_was_away(cluster):
    cluster.primary.sql("do $$ begin raise log 'swordfish'; end $$")
    assert "swordfish" in cluster.primary.log()
    cluster.primary.stop()
    cluster.kill("agent")
    wait_until(lambda: cluster.states() == {"primary": "unknown"}, "the agent to be missed")
    cluster.run("tenant", "delete", "default")
    cluster.up().run("tenant", "create", "default")
    assert "swordfish" not in cluster.start("primary", "--primary").log()


def test_a_request_that_waits_does_not_reach_the_next_tenant(cluster):
    user = TokenUser(cluster, "ci", "--tenant=default")
    cluster.run("tenant", "create", "spare")
    spare = cluster.json("tenant", "list")[1]["id"]
    cluster.run("tenant", "delete", "spare")
    cluster.primary.stop()
    body = json.dumps({"history_seconds": 1}).encode()
    with socket.create_connection(("127.0.0.1", cluster.ports("controller")["http"])) as slow:
        head = f"PATCH /v1/tenants/default HTTP/1.1\r\nAuthorization: Bearer {user.secret}\r\n"
        slow.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
        wait_until(lambda: cluster.json("audit")[-1]["method"] == "PATCH", "the request to begin")
        # Its token is valid again when the body comes, but another tenant has the name.
        cluster.run("tenant", "delete", "default")
        cluster.run("tenant", "undelete", "default", "--as=old")
        cluster.run("tenant", "undelete", "spare", "--as=default")
        slow.sendall(body)
        assert b" 401 " in slow.recv(100)
    assert (cluster.api("GET", "")["id"], cluster.api("GET", "")["history_seconds"]) == (
        spare,
        86400,
    )
