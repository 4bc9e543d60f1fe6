"""What an idle controller costs, and how long a takeover takes."""

import sqlite3
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import pytest

from fixtures.controllers import DEPOSED, own_controllers
from fixtures.flint import Flint
from fixtures.history import up_with_quick_uploads
from fixtures.measure import cpu_milliseconds, memory_mb, seconds
from fixtures.processes import frozen
from fixtures.wait import wait_until

ROUNDS = 9
TENANTS = 10_000
# Retention and the check for lost branches each run once a minute.
IDLE_SECONDS = 125
# Starting and stopping so many endpoints would take an hour, so one's row is copied.
COPY = """
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 500)
    INSERT INTO endpoints (tenant, name, branch, role, agent, port, settings, should_run, managed)
    SELECT tenant, name || n, branch, role, agent, :port + n, settings, should_run, managed
    FROM endpoints, numbers WHERE tenant = :tenant AND name = 'stopped'
"""


@pytest.mark.timeout(900)
def test_ten_thousand_stopped_endpoints(cluster: Flint) -> None:
    def report_idle_cpu() -> None:
        states = [it["state"] for it in cluster.status()["endpoints"]]
        before = cpu_milliseconds()["controller"]
        time.sleep(IDLE_SECONDS)
        share = (cpu_milliseconds()["controller"] - before) / 1000 / IDLE_SECONDS
        print(f"\n{states.count('stopped'):,} stopped endpoints: {share:.2%} of a core")

    cluster.start("replica")
    tenants = [f"t{number}" for number in range(20)]
    for tenant in tenants:
        cluster.run("tenant", "create", tenant)
        for verb in "start", "stop":
            cluster.run("--tenant", tenant, "endpoint", verb, "stopped")
    report_idle_cpu()
    cluster.kill("controller")
    with closing(sqlite3.connect(cluster.dir / "controller/controller.db")) as db, db:
        db.executemany(COPY, [{"tenant": it, "port": 500 * n} for n, it in enumerate(tenants)])
    cluster.up()
    report_idle_cpu()


@pytest.mark.timeout(3600)
def test_ten_thousand_tenants(flint: Flint) -> None:
    cluster = up_with_quick_uploads(flint, "--pageservers", 3)

    def create(number: int) -> float:
        began = time.perf_counter()
        assert cluster.http("controller", "PUT", f"/v1/tenants/t{number}")[0] == 200
        return time.perf_counter() - began

    def loads() -> list[int]:
        return [it["tenants"] for it in cluster.json("node", "list") if it["tenants"]]

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(create, range(TENANTS)))
    last = statistics.median(map(create, range(TENANTS, TENANTS + 20)))
    print(f"\nCreating one more tenant: {last:.3f} s; the page servers have {loads()}")
    is_open = partial(cluster.metric, "pageserver-1", "flint_pageserver_open_tenants")
    wait_until(lambda: (is_open() or 0) <= 1, "the stores to close", 600)
    before = cpu_milliseconds()["controller"]
    time.sleep(IDLE_SECONDS)
    share = (cpu_milliseconds()["controller"] - before) / 1000 / IDLE_SECONDS
    memory = memory_mb(cluster.process("controller")["pid"])
    print(f"An idle controller: {share:.1%} of a core and {memory:.0f} MB")
    count, drain = loads()[0], seconds(lambda: cluster.run("node", "drain", "pageserver-1"))
    print(f"Draining {count} tenants: {drain:.0f} s; the others now have {loads()}")


@pytest.mark.parametrize("fault", ["kill", "freeze", "stop"])
def test_takeover(cluster: Flint, fault: str) -> None:
    """From the fault to the end of a command that changes something."""
    cluster.allow_log(DEPOSED)
    times = []
    with own_controllers(cluster) as controllers:
        controllers.start(2)
        for number in range(ROUNDS):
            leader = controllers.leader()
            with ExitStack() as thaw:
                began = time.monotonic()
                if fault == "freeze":
                    thaw.enter_context(frozen(leader.pid))
                else:
                    leader.stop(kill=fault == "kill")
                controllers.flint("branch", "create", f"b{number}")
                times.append(time.monotonic() - began)
            if fault != "freeze":
                leader.launch()
            leader.wait_until_ready()
    print(f"\nTakeover, {fault}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")
