"""How long each kind of failure holds things up. Stock Postgres has nothing to compare with."""

import os
import re
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest
from psycopg import OperationalError

from fixtures.computes import NO_CACHES, restart_primary, run, running, transactions, upload
from fixtures.flint import Endpoint, Flint
from fixtures.measure import Samples, report, seconds
from fixtures.postgres import Sql
from fixtures.processes import frozen, kill_trees, send_signal
from fixtures.wait import wait_until

ROUNDS = 9
LOAD_SECONDS = int(os.environ.get("FLINT_LOAD_SECONDS", 3600))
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
    """A lost host's time is that of a client with a session at the router, which it opens again."""
    flint.up("--safekeepers", 3, "--agents", 2)
    flint.allow_log("has stayed away", "fenced", "SIGQUIT", "immediate shutdown")
    old, new = flint.primary, flint.start("replica")
    run("pgbench", "-i", "-s", 10, old.url)
    branch = flint.routed("--write")
    write = "update pgbench_branches set bbalance = 0 where bid = 1"

    def promote(replica: Endpoint) -> None:
        flint.run("endpoint", "promote", replica.name)
        replica.sql(write)

    def commit() -> bool:
        branch.sql(write)
        return True

    samples: Samples = {"flint endpoint promote": [], "host killed": [], "host frozen": []}
    for how in [*samples] * ROUNDS:
        run("pgbench", "-n", "-t", 500, "-c", 4, old.url)
        if how == "flint endpoint promote":
            samples[how].append(seconds(partial(promote, new)))
            old.start("--replica")
        else:
            agent = flint.process("agent", "agent-1" if old.name == "primary" else "agent-2")
            host = [agent["pid"], old.pid]
            with branch.connect() as session, ExitStack() as thaw:
                began = time.monotonic()
                if how == "host killed":
                    kill_trees(host)
                else:
                    thaw.enter_context(frozen(*host, with_children=True))
                with pytest.raises(OperationalError):
                    session.execute(write)
                wait_until(commit, "a commit", despite=(OperationalError,))
                samples[how].append(time.monotonic() - began)
            flint.up()
            is_replica = partial(old.value, "select pg_is_in_recovery()")
            wait_until(is_replica, "the old primary's return", despite=(OperationalError,))
        old, new = new, old
    report_with_worst("To a commit on the new primary", samples)


def longest_pause(server: Sql, query: str, change: Callable[[], object]) -> float:
    """The longest that one of a session's queries takes, from before the change until after it."""
    with server.connect() as session, ThreadPoolExecutor() as threads:
        session.execute(query)
        task, times = threads.submit(change), [0.0]
        while not task.done():
            times.append(seconds(lambda: session.execute(query)))
        task.result()
        return max(times + [seconds(lambda: session.execute(query)) for _ in range(100)])


def test_moves(flint: Flint) -> None:
    """With one copy and no caches, every read goes to the page server that the tenant leaves."""
    flint.configure(tenant_copies=1).up("--pageservers", 2, "--safekeepers", 3)
    flint.allow_log("could not .* (WAL stream|primary server)")
    primary = flint.primary
    run("pgbench", "-i", "-s", 10, primary.url)
    replica = flint.start("replica", **NO_CACHES)
    read = "select abalance from pgbench_accounts where aid = (select random(1, 1000000))"
    write = "update pgbench_branches set bbalance = 0 where bid = 1"

    def move() -> None:
        [other] = {"pageserver-1", "pageserver-2"} - set(flint.api("GET", "")["pageservers"])
        flint.api("POST", "/move", {"to": other})

    def replace_leader() -> None:
        newest = len(list(flint.up("--safekeepers", 4).dir.glob("safekeeper-*")))
        leader = flint.http(f"safekeeper-{newest}", "GET", "/v1/members")[1]["leader"]
        flint.run("node", "drain", f"safekeeper-{leader}")
        flint.kill("safekeeper", f"safekeeper-{leader}")

    reads: Samples = {"while the tenant moves": [], "in a second without a move": []}
    with running("pgbench", "-n", "-T3600", "-R200", primary.url):
        for _ in range(2 * ROUNDS):
            moving, still = reads.values()
            moving.append(longest_pause(replica, read, move))
            still.append(longest_pause(replica, read, partial(time.sleep, 1)))
    report_with_worst("The slowest read", reads)
    commits = [longest_pause(primary, write, replace_leader) for _ in range(ROUNDS)]
    report_with_worst("The slowest commit", {"while the Raft leader is replaced": commits})


@pytest.mark.timeout(LOAD_SECONDS + 600)
def test_no_false_failover_under_load(flint: Flint) -> None:
    flint.up("--safekeepers", 3, "--pageservers", 2, "--agents", 2, "--controllers", 2)
    primary, replica = flint.primary, flint.start("replica")
    run("pgbench", "-i", "-s", 10, primary.url)
    flint.run("tenant", "set", "default", "--history=5m")

    def terms() -> list[object]:
        elections = re.findall(r"member \d leads", flint.service_log("safekeeper-1"))
        controllers = flint.metric("controller", "flint_controller_term")
        return [elections, controllers, flint.processes(), flint.api("GET", "")["pageservers"]]

    before = terms()
    with ExitStack() as load:
        for _ in range(2 * len(os.sched_getaffinity(0))):
            load.enter_context(running("/bin/sh", "-c", "while :; do :; done"))
        load.enter_context(running("pgbench", "-nS", "-c4", f"-T{LOAD_SECONDS}", replica.url))
        count = transactions(run("pgbench", "-n", "-c8", f"-T{LOAD_SECONDS}", primary.url))
    assert terms() == before and replica.value("select pg_is_in_recovery()")
    print(f"\nNo election, takeover or failover in {LOAD_SECONDS} s and {count} commits")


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
