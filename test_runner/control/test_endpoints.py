"""`flint endpoint`."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from fixtures.flint import occupied


def states(flint):
    return {endpoint["name"]: endpoint["state"] for endpoint in flint.status()["endpoints"]}


def test_life_of_a_replica(cluster):
    primary = cluster.primary
    primary.sql("create table t as select 7 as n")
    done = cluster.run("endpoint", "start", "read-only-1")
    replica = cluster.endpoint("read-only-1")
    assert done.stdout == replica.url + "\n"
    assert replica.sql("select n, pg_is_in_recovery() from t") == [(7, True)]
    primary.sql("update t set n = 8")
    replica.catch_up(primary)
    assert replica.value("table t") == 8

    pid = replica.pid
    assert replica.start().pid == pid
    replica.stop()
    replica.stop()
    with pytest.raises(psycopg.OperationalError, match="refused"):
        replica.connect()
    listed = [line.split() for line in cluster.run("endpoint", "list").stdout.splitlines()]
    address = f"127.0.0.1:{replica.port}"
    assert listed[2] == ["read-only-1", "main", "replica", address, "-", "stopped"]

    assert replica.start(work_mem="5MB").url == replica.url
    assert replica.log().count("ready to accept read-only connections") == 2
    cluster.run("endpoint", "delete", "read-only-1")
    assert states(cluster) == {"primary": "running"}
    assert cluster.processes(name="read-only-1") == []
    assert cluster.start("read-only-1").value("show work_mem") == "4MB"


def test_unknown_and_malformed_names(cluster):
    for command in ["url", "stop", "delete"]:
        assert 'there is no endpoint "nope"' in cluster.error("endpoint", command, "nope")
    assert 'there is no endpoint "nope"' in cluster.error("logs", "nope")
    assert 'no branch "nope"' in cluster.error("endpoint", "start", "r", "--branch", "nope")
    assert 'no tenant "nope"' in cluster.error("--tenant", "nope", "endpoint", "start", "r")
    assert 'is on branch "main"' in cluster.error("endpoint", "start", "primary", "--branch", "b")
    for name in ["", "a/b", "..", "a b", "a'b", "é", "x" * 64]:
        assert "is not a valid name" in cluster.error("endpoint", "start", name)
    assert states(cluster) == {"primary": "running"}
    assert cluster.start("x" * 63).value("select 1") == 1


def test_a_branch_has_one_primary(cluster):
    first = cluster.primary
    error = cluster.error("endpoint", "start", "second", "--primary")
    assert 'already has the primary "primary"' in error
    first.sql("create table t as select 7 as n")

    first.stop()

    def start(name):
        return cluster.run("endpoint", "start", name, "--primary", check=False)

    with ThreadPoolExecutor() as pool:
        outcomes = dict(zip("abc", pool.map(start, "abc"), strict=True))
    [winner] = [name for name, done in outcomes.items() if done.returncode == 0]
    for name in outcomes.keys() - {winner}:
        assert f'already has the primary "{winner}"' in outcomes[name].stderr
    cluster.endpoint(winner).sql("update t set n = 8")
    assert f'already has the primary "{winner}"' in cluster.error("endpoint", "start", "primary")
    assert first.start("--replica").sql("select n, pg_is_in_recovery() from t") == [(8, True)]


def test_settings_are_remembered_and_restart_only_if_they_must(cluster):
    text = r"it's \ # $x; 'y'"
    pid = cluster.primary.pid
    primary = cluster.start("primary", Work_Mem="5MB", **{"my.note": text})
    assert primary.value("show work_mem") == "5MB"
    assert primary.start(work_mem="5MB").pid == primary.start().pid == pid

    assert primary.start(shared_buffers="20MB").value("show shared_buffers") == "20MB"
    assert primary.pid != pid

    primary.restart(shared_preload_libraries="pg_stat_statements", full_page_writes="on")
    cluster.down()
    cluster.up()
    assert primary.value("show work_mem") == "5MB"
    assert primary.value("show my.note") == text
    assert primary.value("show shared_preload_libraries") == "flint,pg_stat_statements"
    assert primary.value("show full_page_writes") == "on"


def test_a_replica_takes_the_primarys_minimums(cluster):
    raised = {
        "max_connections": 120,
        "max_worker_processes": 9,
        "max_wal_senders": 11,
        "max_prepared_transactions": 3,
        "max_locks_per_transaction": 70,
    }
    cluster.start("primary", **raised).sql("create table t ()")
    replica = cluster.start("replica", max_connections=130)
    shown = {name: int(replica.value(f"show {name}")) for name in raised}
    assert shown == raised | {"max_connections": 130}


def test_a_bad_setting_changes_and_stops_nothing(cluster):
    before = cluster.steady_status()
    for setting, complaint in [
        ("wrok_mem=1MB", 'settings: unrecognized configuration parameter "wrok_mem"\n'),
        ("work_mem=lots", 'invalid value for parameter "work_mem": "lots"'),
        ("max_connections=0", "outside the valid range"),
        ("work_mem", "SETTING=VALUE"),
        ("wal_level=Minimal", "storage is built from the WAL"),
        ("PORT=5432", "Flint chooses an endpoint's address"),
        ("flint.epoch=9", "Flint connects an endpoint to its storage"),
        ("include=other.conf", "Flint writes an endpoint's files"),
        ("application_name=a\nport = 1", "line break"),
        ("a b=1", "not the name of a setting"),
    ]:
        for name in ["primary", "new"]:
            assert complaint in cluster.error("endpoint", "start", name, "-c", setting)
    assert cluster.steady_status() == before


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("shared_preload_libraries=missing", 'could not access file "missing"'),
        ("flint.no_such_thing=1", 'invalid configuration parameter name "flint.no_such_thing"'),
    ],
)
def test_a_setting_that_fails_at_start_is_not_remembered(cluster, setting, complaint):
    cluster.allow_log(complaint)
    primary = cluster.start("primary", work_mem="5MB")
    primary.sql("create table t as select 7 as n")
    for name in ["new", "primary"]:
        assert complaint in cluster.error("endpoint", "start", name, "-c", setting)
    [endpoint] = cluster.status()["endpoints"]
    assert (endpoint["state"], endpoint["settings"]) == ("running", {"work_mem": "5MB"})
    assert primary.value("table t") == 7
    assert 'there is no endpoint "new"' in cluster.error("logs", "new")


def test_a_taken_endpoint_port_is_named_and_harms_nothing(cluster):
    primary = cluster.primary
    primary.sql("create table t as select 7 as n")
    primary.stop()
    with occupied(primary.port):
        assert f"127.0.0.1:{primary.port}" in cluster.error("endpoint", "start", "primary")
    assert states(cluster) == {"primary": "stopped"}
    assert primary.start().value("table t") == 7

    cluster.down()
    with occupied(primary.port):
        assert f"127.0.0.1:{primary.port}" in cluster.error("up")
    cluster.up()
    assert primary.value("table t") == 7
