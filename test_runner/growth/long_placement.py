"""Services that register themselves, and where the controller puts tenants, WAL and replicas."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from fixtures.computes import NO_CACHES, run
from fixtures.fleet import Fleet
from fixtures.flint import Routed
from fixtures.http import HttpError, request
from fixtures.rotation import pgbench_throughout
from fixtures.wait import wait_until

SUMS = "select sum(abalance) = (select sum(delta) from pgbench_history) from pgbench_accounts"


@pytest.fixture
def allowed():
    return ["could not .* (WAL stream|primary server)"]


@pytest.fixture
def fleet(network, work_dir, allowed):
    """It has no page server yet, and is not started."""
    counts = {"safekeeper": 1, "pageserver": 0, "agent": 1, "router": 1}
    fleet = Fleet(work_dir, network, register=True, **counts)
    yield fleet
    fleet.close(allowed)


def start(fleet, name, role, tenant="default", **more):
    body = {"role": role, "settings": NO_CACHES, **more}
    return Routed(fleet.admin("POST", f"/tenants/{tenant}/endpoints/{name}/start", body)["url"])


def placements(fleet):
    return {it["name"]: set(it["pageservers"]) for it in fleet.admin("GET", "/tenants")["items"]}


def tenants_on(server):
    return {it["tenant_name"] for it in server.call("GET", "/v1/branches").json().values()}


def await_attachments(fleet):
    def agree():
        wanted = placements(fleet)
        return all(
            tenants_on(server) == {name for name in wanted if server.name in wanted[name]}
            for server in fleet.pageservers
        )

    wait_until(agree, "each page server to have just its tenants")


def test_tenants_are_spread_over_zones_and_survive_a_lost_server(fleet):
    fleet.flags["controller"] += ["--lost-seconds=2", "--balance-seconds=1"]
    for zone in "east", "east", "west", "west":
        fleet.add("pageserver", f"--zone={zone}")
    fleet.start()
    zones = {name: it["zone"] for name, it in fleet.listed().items()}

    def is_spread():
        return all(
            sorted(map(zones.get, it)) == ["east", "west"] for it in placements(fleet).values()
        )

    def counts():
        return Counter(name for it in placements(fleet).values() for name in it)

    for name in "default", *(f"t{number}" for number in range(11)):
        fleet.admin("PUT", f"/tenants/{name}")
    assert is_spread() and set(counts().values()) == {6}
    await_attachments(fleet)

    # A tenant with one copy has no other server to fall back on.
    primary = start(fleet, "primary", "primary")
    primary.sql("create table t as select generate_series(1, 100000) k")
    [only] = fleet.api("PATCH", "", {"limits": {"copies": 1}})["pageservers"]
    lost = fleet.named(only)
    with primary.connect() as session:
        lost.kill()
        fleet.admin("PUT", "/tenants/made-meanwhile")
        assert session.execute("select count(*) from t").fetchone() == (100000,)
    fleet.api("PATCH", "", {"limits": {"copies": None}})
    wait_until(lambda: not counts()[only] and is_spread(), "the other tenants to move")

    # It comes back with tenants that are elsewhere now, and one that is gone.
    gone = next(name for name in placements(fleet) if name.startswith("t"))
    gone_id = fleet.admin("GET", f"/tenants/{gone}")["id"]
    fleet.admin("DELETE", f"/tenants/{gone}?now=true")
    fleet.start()
    wait_until(lambda: counts()[only] >= 4, "tenants to move to the lightest server")
    await_attachments(fleet)
    assert is_spread() and not any(
        it.is_file() for it in fleet.objects.glob(f"v1/tenants/{gone_id}/**/*")
    )


def test_a_server_that_was_drained_while_dead_is_emptied_and_its_address_can_be_reused(fleet):
    dead, other = fleet.add("pageserver"), fleet.add("pageserver")
    fleet.start()
    fleet.api("PUT", "")
    dead.kill()
    fleet.admin("POST", f"/nodes/{dead.name}/drain")
    fleet.start()
    wait_until(lambda: not tenants_on(dead), "it to be emptied")
    assert placements(fleet) == {"default": {other.name}}

    fleet.discard(dead)
    new = fleet.add("pageserver")
    new.host, new.http = dead.host, dead.http
    fleet.start()
    wait_until(lambda: new.name in placements(fleet)["default"], "a copy on the new server")
    # Each new tenant's attachment takes a round of the loop that would detach the others.
    for name in "a", "b", "c":
        fleet.admin("PUT", f"/tenants/{name}")
        tenant = fleet.admin("GET", f"/tenants/{name}")["id"]
        new.call("DELETE", f"/v1/tenants/{tenant}/attachment?generation=1")
        await_attachments(fleet)
    assert new.log.read_text().count("detached") == 3


def test_a_node_that_would_register_again_is_not_forgotten_while_it_runs(fleet):
    fleet.add("pageserver")
    nodes = [fleet.add(role) for role in ("pageserver", "safekeeper", "agent")]
    fleet.start()
    for node in nodes:
        with pytest.raises(HttpError, match="still runs"):
            fleet.admin("DELETE", f"/nodes/{node.name}")
        assert fleet.listed()[node.name]["drain"] == "drained"
        fleet.discard(node)
        fleet.admin("DELETE", f"/nodes/{node.name}")
        assert node.name not in fleet.listed()


def test_more_copies_share_the_reads(fleet):
    servers = [fleet.add("pageserver") for _ in range(3)]
    fleet.start()
    tenant = fleet.api("PUT", "")["id"]
    primary = start(fleet, "primary", "primary")
    run("pgbench", "-iq", primary.url)
    replica = start(fleet, "replica", "replica")
    assert len(fleet.api("PATCH", "", {"limits": {"copies": 3}})["pageservers"]) == 3

    def reads():
        loads = [it.call("GET", "/v1/load").json().get(tenant, {}) for it in servers]
        return [it.get("read_pages", 0) for it in loads]

    before = reads()
    run("pgbench", "-nS", "-c12", "-t200", replica.url)
    shares = [after - it for it, after in zip(before, reads(), strict=True)]
    assert min(shares) > sum(shares) / 6, shares


def test_the_old_server_stays_until_every_compute_has_switched(fleet):
    fleet.flags["controller"] += ["--tenant-copies=1", "--failover-seconds=0"]
    old, new = fleet.add("pageserver"), fleet.add("pageserver")
    fleet.start()
    assert fleet.api("PUT", "")["pageservers"] == [old.name]
    primary = start(fleet, "primary", "primary")
    primary.sql("create table t as select generate_series(1, 100000) k")
    fleet.agents[0].kill(with_computes=False)
    with pytest.raises(HttpError, match="default/primary has yet to learn"):
        fleet.api("POST", "/move", {"to": new.name})
    fleet.controller.kill()
    fleet.controller.start()
    fleet.controller.wait_until_ready()
    with pytest.raises(HttpError, match="will be drained once it can"):
        fleet.admin("POST", f"/nodes/{old.name}/drain")
    assert tenants_on(old) == {"default"} and primary.value("select count(*) from t") == 100000

    fleet.start()
    wait_until(lambda: fleet.listed()[old.name]["drain"] == "drained", "the drain to finish")
    assert not tenants_on(old)
    fleet.discard(old)
    assert primary.value("select count(*) from t") == 100000


def test_a_new_leader_takes_no_copy_away_while_the_other_hangs(fleet):
    leaving, hanging = fleet.add("pageserver"), fleet.add("pageserver")
    fleet.start()
    fleet.api("PUT", "")
    with ThreadPoolExecutor() as threads, hanging.frozen():
        up = b'flint_controller_pageserver_up{pageserver="pageserver-2"} 0'
        wait_until(lambda: up in fleet.controller.call("GET", "/metrics").body, "it to be missed")
        threads.submit(fleet.admin, "POST", f"/nodes/{leaving.name}/drain")
        wait_until(lambda: fleet.listed()[leaving.name]["drain"], "the drain to be recorded")
        fleet.controller.kill()
        fleet.controller.start()
        log = fleet.controller.log
        wait_until(lambda: "cannot take tenant" in log.read_text() or not tenants_on(leaving), "it")
        assert tenants_on(leaving) == {"default"}
    wait_until(lambda: fleet.listed()[leaving.name]["drain"] == "drained", "the drain")


def test_a_branch_does_not_move_under_a_primary_that_is_stopping(fleet):
    fleet.add("pageserver"), fleet.add("safekeeper", group="second")
    fleet.start()
    fleet.api("PUT", "")
    primary = start(fleet, "primary", "primary")
    with ThreadPoolExecutor() as threads, primary.connect() as session:
        session.execute("begin; create table t ()")
        stop = threads.submit(fleet.api, "POST", "/endpoints/primary/stop?drain_seconds=60")
        wait_until(lambda: fleet.api("GET", "/endpoints/primary")["state"] == "draining", "that")
        with pytest.raises(HttpError, match="is being started or stopped"):
            fleet.api("POST", "/branches/main/move", {"to": "second"})
        session.execute("commit")
        stop.result()
    fleet.api("POST", "/branches/main/move", {"to": "second"})
    assert start(fleet, "primary", "primary").sql("table t") == []


def test_groups_share_new_tenants_and_a_branch_moves_between_them(fleet):
    fleet.add("pageserver")
    first, second = fleet.safekeepers[0], fleet.add("safekeeper", group="second")
    fleet.start()

    def group(tenant, branch="main"):
        return fleet.admin("GET", f"/tenants/{tenant}/branches/{branch}")["safekeeper_group"]

    fleet.api("PUT", "")
    primary = start(fleet, "primary", "primary")
    for name in "a", "b":
        fleet.admin("PUT", f"/tenants/{name}")
    assert list(map(group, ["default", "a", "b"])) == ["default", "second", "second"]
    run("pgbench", "-iq", primary.url)
    replica = start(fleet, "replica", "replica")
    fleet.api("PUT", "/branches/child")
    with pytest.raises(HttpError, match="no WAL of its own"):
        fleet.api("POST", "/branches/child/move", {"to": "second"})
    with pytest.raises(HttpError, match='404: there is no group of safekeepers "third"'):
        fleet.api("POST", "/branches/main/move", {"to": "third"})

    computes, [fresh] = fleet.agents[0].computes(), fleet.routed("read", "fresh=true")
    [writes] = fleet.routed()
    with pgbench_throughout(("-R100", writes.url), ("-S", "-R100", fresh.url)):
        for to in "second", "default", "second", "default":
            assert fleet.api("POST", "/branches/main/move", {"to": to})["safekeeper_group"] == to
            replica.catch_up(primary)
        assert fleet.agents[0].computes() == computes
        child = start(fleet, "child", "primary", branch="child")
        # The last member of a group takes its branches with it.
        fleet.admin("POST", f"/nodes/{first.name}/drain")
        fleet.discard(first)
        assert group("default") == group("default", "child") == "second"
        child.sql("delete from pgbench_tellers")
        # The routers get their leases from the new group.
        fleet.controller.kill()
        writes.sql("select pg_sleep(1.5)", "update pgbench_branches set filler = ''")
    replica.catch_up(primary)
    assert replica.value(SUMS) and set(computes) < set(fleet.agents[0].computes())
    assert len(second.call("GET", "/v1/usage").json()) == 4


def test_a_dead_safekeeper_is_replaced_and_a_drain_outlasts_the_controller(fleet):
    fleet.add("pageserver")
    fleet.start()
    fleet.api("PUT", "")
    primary = start(fleet, "primary", "primary")
    run("pgbench", "-iq", primary.url)

    def voters():
        return set(map(int, fleet.safekeepers[-1].call("GET", "/v1/members").json()["voters"]))

    with pgbench_throughout(("-R100", primary.url)):
        fleet.add("safekeeper"), fleet.add("safekeeper")
        fleet.start()
        wait_until(lambda: voters() == {1, 2, 3}, "three voters")
        dead = fleet.leader()
        fleet.discard(dead)
        fleet.add("safekeeper")
        fleet.start()
        with ThreadPoolExecutor() as threads, fleet.safekeepers[0].frozen():
            # With two of four away there is no quorum, so the drain cannot finish yet.
            threads.submit(fleet.admin, "POST", f"/nodes/{dead.name}/drain")
            wait_until(lambda: fleet.listed()[dead.name]["drain"], "the drain to be recorded")
            fleet.controller.kill()
        fleet.start()
        wait_until(lambda: fleet.listed()[dead.name]["drain"] == "drained", "the drain")
        assert voters() == {1, 2, 3, 4} - {dead.number}
    assert primary.value(SUMS)


def test_a_founder_that_comes_back_empty_at_another_address_rejoins(fleet):
    fleet.add("pageserver")
    fleet.start()
    fleet.api("PUT", "")
    primary, [founder] = start(fleet, "primary", "primary"), fleet.safekeepers
    flags = [it for it in fleet.flags_of(founder) if not it.startswith("--member")]
    second, _ = fleet.add("safekeeper"), fleet.add("safekeeper")
    fleet.start()
    wait_until(lambda: len(second.call("GET", "/v1/members").json()["voters"]) == 3, "that")
    primary.sql("create table t as select 7 as n")

    founder.wipe()
    old, founder.host = founder.host, fleet.network.add_host()
    founder.http = founder.at("http")
    fleet.flags_of = lambda _: [
        it.replace(f"={old.address}:", f"={founder.host.address}:") for it in flags
    ]
    founder.start()
    founder.wait_until_ready()
    assert len({it.call("GET", "/v1/identity").json()["group"] for it in fleet.safekeepers}) == 1
    second.kill()
    primary.sql("insert into t values (8)")


def test_a_registration_that_would_do_harm_is_refused(fleet, allowed):
    fleet.add("pageserver")
    fleet.start()
    allowed.append("cannot register")
    known = fleet.listed().keys()

    def refusal(role, *changes):
        node = fleet.add(role)
        node.joins, node.group = False, "elsewhere"
        changed = dict(it.split("=") for it in changes)
        flags = [it for it in fleet.flags_of(node) if it.split("=")[0] not in changed]
        fleet.flags_of, original = lambda _: [*flags, *changes], fleet.flags_of
        node.start()
        fleet.flags_of = original
        wait_until(lambda: "cannot register" in node.log.read_text(), "the refusal")
        fleet.discard(node)
        return node.log.read_text()

    assert '"pageserver-1" has the same --id' in refusal("pageserver", "--id=1")
    assert "has that name, and answers" in refusal("pageserver", "--id=1", "--name=pageserver-1")
    assert "the agent at" in refusal("pageserver", "--name=agent-1")
    assert "start it with --join" in refusal("safekeeper", "--group=default")

    # A compute host must not be able to pose as storage, or as another host.
    storage = {"role": "pageserver", "id": 9, "http": "10.77.0.99:1", "pages": "10.77.0.99:2"}
    host = {"role": "agent", "http": fleet.agents[0].http}
    for name, body, token in [
        ("agent-1", storage, fleet.agents[0].token),
        ("agent-2", host, fleet.agents[0].token),
        ("pageserver-9", storage, fleet.routers[0].token_file.read_text().strip()),
        ("pageserver-9", storage, ""),
    ]:
        call = "PUT", f"/node/{name}", body, token, {"Content-Type": "application/json"}
        assert request(fleet.controller.http, *call).status == 401
    # Nor can it have any other node drained.
    for name in known - {"agent-1"}:
        for method in "POST", "DELETE":
            call = method, f"/node/{name}/drain", None, fleet.agents[0].token
            assert request(fleet.controller.http, *call).status == 401
    assert fleet.listed().keys() == known


def test_replicas_spread_to_a_new_host_unless_in_use_and_a_drain_empties_one(fleet):
    fleet.flags["controller"] += ["--balance-seconds=1"]
    fleet.add("pageserver")
    fleet.start()
    fleet.api("PUT", "")
    start(fleet, "primary", "primary", settings={}).sql("create table t as select 7 as n")
    fleet.api("PUT", "/branches/main/replicas", {"count": 1})

    def hosts():
        return {it["name"]: it["agent"] for it in fleet.api("GET", "/endpoints")["items"]}

    with fleet.routed("read")[0].connect() as session:
        fleet.add("agent")
        fleet.start()
        wait_until(lambda: "it is in use" in fleet.controller.log.read_text(), "an attempt")
        assert session.execute("table t").fetchall() == [(7,)]
    wanted = {"primary": "agent-1", "main-replica-2": "agent-2"}
    wait_until(lambda: hosts() == wanted, "the replica to move")

    script = fleet.dir / "insert.sql"
    script.write_text("insert into t values (1)")
    with pgbench_throughout(("-R50", f"-f{script}", fleet.routed(query="pooled=true")[0].url)):
        fleet.admin("POST", "/nodes/agent-1/drain")
        assert not fleet.agents[0].computes() and set(hosts().values()) == {"agent-2"}
    with pytest.raises(HttpError, match="is the last agent"):
        fleet.admin("POST", "/nodes/agent-2/drain")
