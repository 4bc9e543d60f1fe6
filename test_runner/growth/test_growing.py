"""A Flint of `flint up` that gains and loses storage while it serves."""

from fixtures.computes import NO_CACHES, run
from fixtures.rotation import pgbench_throughout
from fixtures.wait import wait_until


def test_storage_is_added_and_replaced_under_load(cluster):
    primary, replica = cluster.primary, cluster.start("replica", **NO_CACHES)
    run("pgbench", "-iq", primary.url)
    replica.catch_up(primary)
    computes = cluster.processes("compute")
    for role in "pageserver", "safekeeper":
        assert f"is the last {role}" in cluster.error("node", "drain", f"{role}-1")

    def servers():
        return set(cluster.api("GET", "")["pageservers"])

    with pgbench_throughout(("-R100", primary.url), ("-S", "-R100", replica.url)):
        cluster.up("--pageservers=3", "--safekeepers=3")
        wait_until(lambda: len(servers()) == 2, "a second copy")
        [spare] = {"pageserver-2", "pageserver-3"} - servers()
        cluster.run("tenant", "move", "default", "--to", spare, "--from=pageserver-1")
        assert servers() == {"pageserver-2", "pageserver-3"}
        assert cluster.http("pageserver-1", "GET", "/v1/branches") == (200, {})
        for name in "pageserver-2", "pageserver-3", "safekeeper-1":
            cluster.run("node", "drain", name)
            cluster.kill(name=name)
        assert servers() == {"pageserver-1"}
        assert cluster.http("safekeeper-2", "GET", "/v1/members")[1]["voters"].keys() == {"2", "3"}
        replica.catch_up(primary)
    assert cluster.processes("compute") == computes
    moves = [it["message"] for it in cluster.json("events") if it["kind"] == "move"]
    assert f"from page server pageserver-1 to {spare}, on request" in moves[1]
    assert "because pageserver-3 was being drained" in moves[-1]

    assert "`flint node drain`" in cluster.error("up", "--safekeepers=1")
    cluster.down()
    names = {it["name"] for it in cluster.up().processes() if it["name"][-1].isdigit()}
    assert names == {"safekeeper-2", "safekeeper-3", "pageserver-1", "agent-1", "router-1"}
    sums = "select sum(abalance) = (select sum(delta) from pgbench_history) from pgbench_accounts"
    assert cluster.endpoint("replica").value(sums)
