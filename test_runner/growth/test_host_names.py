"""Storage that is known by host names, while their lookups hang and their addresses change."""

import psycopg
import pytest

from fixtures.computes import NO_CACHES
from fixtures.flint import Routed
from fixtures.names import ADDRESS, NamedFleet
from fixtures.processes import frozen
from fixtures.wait import wait_until

# A statement that waits for a lookup fails.
SETTINGS = NO_CACHES | {"flint.fresh_reads": "on", "statement_timeout": "30s"}
EXPECTED_IN_LOGS = ["could not (receive data from WAL|connect to the primary)", "program .* failed"]


@pytest.fixture
def fleet(network, work_dir):
    fleet = NamedFleet(work_dir, network, pageserver=1, agent=2, router=1)
    try:
        fleet.start()
        fleet.api("PUT", "")
        yield fleet
    finally:
        fleet.close(EXPECTED_IN_LOGS)


def start(fleet, name, role):
    order = {"role": role, "settings": SETTINGS}
    return Routed(fleet.api("POST", f"/endpoints/{name}/start", order)["url"])


def computes(fleet):
    return [agent.computes() for agent in fleet.agents]


def write_and_read(primary, replica):
    """Each call has new sessions, which make new connections to storage."""
    count = primary.value("update t set k = k + 1 returning k")
    assert replica.value("select k from t") == count


@pytest.fixture
def pair(fleet):
    primary, replica = start(fleet, "a", "primary"), start(fleet, "b", "replica")
    primary.sql("create table t as select 0 as k")
    return primary, replica


def test_the_name_of_a_lost_safekeeper_holds_up_nothing(fleet, pair):
    before = computes(fleet)
    lost = fleet.leader()
    fleet.name_server.serve([it for it in fleet.nodes if it is not lost])
    # For a moment there is no majority, so the primary tries every member.
    for member in fleet.safekeepers:
        member.kill()
    for member in set(fleet.safekeepers) - {lost}:
        member.start()
    write_and_read(*pair)
    assert computes(fleet) == before

    # A new agent on a new host has never had an answer for that name.
    fleet.discard(lost)
    agent = fleet.add("agent")
    fleet.start()
    write_and_read(pair[0], start(fleet, "c", "replica"))
    assert agent.computes()


def test_a_leader_is_replaced_and_queries_go_on_while_the_name_server_is_down(fleet, pair):
    before = computes(fleet)
    with frozen(fleet.name_server.pid):
        write_and_read(*pair)
        fleet.leader().kill()
        write_and_read(*pair)

        # New agents rewrite their computes' maps, which must keep the addresses.
        maps = {it: it.stat().st_mtime_ns for it in fleet.dir.glob("agent-*/data/*/*/storage")}
        for agent in fleet.agents:
            agent.kill(with_computes=False)
            agent.start()
        wait_until(lambda: all(it.stat().st_mtime_ns > maps[it] for it in maps), "new maps")
        assert len(maps) == 2 and not any(b"unresolved" in it.read_bytes() for it in maps)
        write_and_read(*pair)
    assert computes(fleet) == before


def test_computes_follow_a_name_to_its_new_address(fleet, pair):
    primary, _ = pair
    before, [server] = computes(fleet), fleet.pageservers
    old_address = server.at("pages")
    for node in server, *fleet.safekeepers:
        node.kill()
        node.host = fleet.network.add_host()
        node.http = node.at("http")
    fleet.name_server.serve(fleet.nodes)
    fleet.start()
    write_and_read(*pair)
    assert computes(fleet) == before
    assert primary.value("show flint.pageservers") == "pageserver-1.test:7004"

    def connect(address):
        opening = f"exec 3<>/dev/tcp/{address.replace(':', '/')}"
        primary.sql(f"""copy (select where false) to program 'bash -c "{opening}"'""")

    connect(server.at("pages"))
    for address in old_address, f"{ADDRESS}:53":
        with pytest.raises(psycopg.Error):
            connect(address)
        logs = "".join(it.read_text() for it in fleet.dir.glob("agent-*/logs/*/a.log"))
        assert f"the sandbox refused a connection to {address}" in logs
