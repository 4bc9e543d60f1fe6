"""How long each kind of failure holds things up. Stock Postgres has nothing to compare with."""

import signal
from functools import partial

import pytest

from fixtures.computes import restart_primary, run, upload
from fixtures.flint import Endpoint, Flint
from fixtures.measure import Samples, report, seconds
from fixtures.processes import send_signal
from fixtures.wait import wait_until

ROUNDS = 9
ONE_ROW = "select abalance from pgbench_accounts where aid = 12345"

pytestmark = pytest.mark.timeout(1800)


def report_with_worst(title: str, samples: Samples) -> None:
    for name, values in samples.items():
        report(f"{title}, at worst {max(values):.3f}", "s", {name: values})


def test_leader_is_lost(flint: Flint) -> None:
    primary = flint.up("--safekeepers", 3).primary
    flint.allow_log("could not .* (WAL stream|primary server)")
    primary.sql("create table t (k int)")
    samples: Samples = {"killed": [], "frozen": []}
    with primary.connect() as session:
        commit = partial(session.execute, "insert into t values (1)")
        for how in ["killed", "frozen"] * 2 * ROUNDS:
            commit()
            leader = flint.http("safekeeper-1", "GET", "/v1/members")[1]["leader"]
            pid = flint.process("safekeeper", f"safekeeper-{leader}")["pid"]
            send_signal(pid, signal.SIGKILL if how == "killed" else signal.SIGSTOP)
            samples[how].append(seconds(commit))
            send_signal(pid, signal.SIGCONT)
            flint.up()
    report_with_worst("From losing the Raft leader to the next commit", samples)


def test_promotion(flint: Flint) -> None:
    flint.up("--safekeepers", 3, "--agents", 2)
    flint.allow_log("has stayed away", "fenced")
    old, new = flint.primary, flint.start("replica")
    run("pgbench", "-i", "-s", 10, old.url)
    write = "update pgbench_branches set bbalance = 0 where bid = 1"

    def promote(replica: Endpoint) -> None:
        flint.run("endpoint", "promote", replica.name)
        replica.sql(write)

    def fail_over(replica: Endpoint) -> None:
        wait_until(lambda: not replica.value("select pg_is_in_recovery()"), "the failover")
        replica.sql(write)

    samples: Samples = {"flint endpoint promote": [], "from losing the primary's host": []}
    for number in range(2 * ROUNDS):
        run("pgbench", "-n", "-t", 500, "-c", 4, old.url)
        if number % 2 == 0:
            samples["flint endpoint promote"].append(seconds(partial(promote, new)))
            old.start("--replica")
        else:
            agent = "agent-1" if old.name == "primary" else "agent-2"
            flint.kill("agent", agent)
            flint.kill("compute", old.name)
            samples["from losing the primary's host"].append(seconds(partial(fail_over, new)))
            flint.up()
        old, new = new, old
    report_with_worst("To a commit on the new primary", samples)


def test_page_server_is_lost(cluster: Flint) -> None:
    primary = restart_primary(cluster, autovacuum="off")
    run("pgbench", "-i", "-s", 100, primary.url)
    print(
        "\nThe database has", primary.value("select pg_size_pretty(pg_database_size('postgres'))")
    )

    def until_it_serves() -> None:
        # A new replica needs all WAL so far to have been ingested.
        cluster.up()
        cluster.start("replica").value(ONE_ROW)

    tenant = cluster.api("GET", "")["id"]
    losses = {
        "a restart": [],
        "losing its disk": ["pageserver-1"],
        "losing its uploads too": ["pageserver-1", f"objects/v1/tenants/{tenant}/manifests"],
    }
    samples: Samples = {name: [] for name in losses}
    for _ in range(3):
        for name, folders in losses.items():
            assert upload(cluster)[0] == 204
            run("pgbench", "-n", "-t", 5000, "-c", 4, primary.url)
            cluster.kill("pageserver")
            cluster.wipe(*folders)
            samples[name].append(seconds(until_it_serves))
            cluster.run("endpoint", "delete", "replica")
    report_with_worst("To a new replica's first row, after", samples)
