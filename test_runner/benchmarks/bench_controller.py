"""What an idle controller costs, and how long a takeover takes."""

import sqlite3
import statistics
import time
from contextlib import ExitStack, closing

import pytest

from fixtures.controllers import DEPOSED, own_controllers
from fixtures.flint import Flint
from fixtures.measure import cpu_milliseconds
from fixtures.processes import frozen

ROUNDS = 9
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
