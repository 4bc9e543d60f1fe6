"""Deleting a tenant, and bringing it back."""

import psycopg
import pytest

from fixtures.computes import running
from fixtures.flint import Endpoint
from fixtures.paths import stock_pg
from fixtures.tokens import TokenUser
from fixtures.wait import wait_until


def refusal(url, **options):
    with pytest.raises(psycopg.OperationalError) as caught:
        psycopg.connect(url, **options)
    return str(caught.value)


def test_a_deleted_tenant_is_shut_at_once_and_comes_back_whole(cluster, work_dir):
    primary, routed, wal_url = cluster.primary, cluster.routed("--write"), cluster.wal_url()
    primary.sql("create table t as select 1 as k", "create unlogged table u as select 2")
    primary.sql("alter system set work_mem = '7MB'")
    cluster.run("branch", "replicas", "main", 1)
    cluster.run("branch", "create", "dormant")
    cluster.start("stopped").stop()
    user = TokenUser(cluster, "ci", "--tenant=default")
    before = cluster.states(), cluster.json("branch", "list"), cluster.json("tenant", "list")

    cluster.check_logs()
    with running(stock_pg() / "bin/pg_receivewal", "-n", "-d", wal_url, "-D", work_dir) as stream:
        wait_until(lambda: any(work_dir.glob("*.partial")), "streaming")
        assert "flint tenant undelete default" in cluster.run("tenant", "delete", "default").stderr
        assert "the tenant has been deleted" in stream.communicate(timeout=60)[0]
    assert cluster.processes("compute") == cluster.status()["endpoints"] == []
    assert "refused" in refusal(primary.url) and refusal(routed.url)
    assert "has been deleted" in refusal(wal_url, replication="true")
    assert user.http("GET", "/v1/caller").status == 401
    assert cluster.json("tenant", "list") == cluster.json("token", "list") == []
    [deleted] = cluster.json("tenant", "list", "--deleted")
    assert (deleted["name"], deleted["id"]) == ("default", before[2][0]["id"])
    assert "is deleted" in cluster.error("--tenant", f"deleted-{deleted['id']}", "branch", "list")
    assert "tenant purge" in cluster.error("tenant", "delete", "default", "--now")

    for _ in range(2):
        cluster.run("tenant", "undelete", "default")
    after = cluster.states(), cluster.json("branch", "list"), cluster.json("tenant", "list")
    assert after[::2] == before[::2] and [it["id"] for it in after[1]] == [
        it["id"] for it in before[1]
    ]
    assert routed.sql("select *, current_setting('work_mem') from t, u") == [(1, 2, "7MB")]
    assert primary.value("table t") == 1 and user.get("/branches/main")["replicas"]["count"] == 1
    psycopg.connect(wal_url, replication="true").close()
    assert cluster.json("tenant", "list", "--deleted") == []
    messages = [it["message"] for it in user.get("/events")["items"] if it["kind"] == "deletion"]
    assert "was undeleted" in messages[0] and "can be undeleted until" in messages[1]


def test_tenants_that_had_one_name_stay_apart(cluster):
    def make(number):
        cluster.run("tenant", "create", "default")
        cluster.start("primary", "--primary").sql(f"create table t as select {number}")
        return TokenUser(cluster, "ci", "--tenant=default"), cluster.routed("--write")

    def ids():
        return [it["id"] for it in cluster.json("tenant", "list", "--deleted")]

    tokens, urls = {}, {}
    for number in 1, 2, 3:
        tokens[number], urls[number] = make(number)
        if number < 3:
            cluster.run("tenant", "delete", "default")
    first, second = ids()
    assert [tokens[it].http("GET", "/v1/tenants/default").status for it in tokens] == [
        401,
        401,
        200,
    ]
    assert "another tenant has the name" in cluster.error("tenant", "undelete", "default")
    assert "give the --id" in cluster.error("tenant", "purge", "default")
    assert "no deleted tenant" in cluster.error("tenant", "undelete", "nobody")

    assert cluster.json("tenant", "undelete", "default", "--as=second")["id"] == second
    assert refusal(urls[1].url) and [urls[it].value("table t") for it in (2, 3)] == [2, 3]
    own = tokens[2].run("--tenant=second", "endpoint", "url", "primary")
    assert Endpoint(cluster, "primary", own).value("table t") == 2
    assert tokens[2].http("GET", "/v1/tenants/default").status == 403
    assert tokens[3].http("GET", "/v1/tenants/second").status == 403
    names = {it["name"]: it["tenant"] for it in cluster.json("token", "list")}
    assert names == {"ci": "default", "ci-2": "second"}

    assert any((cluster.dir / f"objects/v1/tenants/{first}").glob("**/*"))
    cluster.run("tenant", "purge", "default", "--id", first)
    cluster.run("tenant", "delete", "second", "--now")
    assert ids() == [] and "no deleted tenant" in cluster.error("tenant", "undelete", "second")
    wait_until(
        lambda: len(cluster.http("pageserver-1", "GET", "/v1/branches")[1]) == 1, "the purge"
    )
    assert "was purged" in cluster.json("events")[-1]["message"]
    assert urls[3].value("table t") == 3
