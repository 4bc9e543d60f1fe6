"""The power fails under a service at a named point, and takes what was not synced."""

import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from faults.power_loss import Disk
from fixtures.computes import main_branch, run, upload
from fixtures.processes import is_alive
from fixtures.seeds import SEED
from fixtures.wait import parse_lsn, wait_until

POINTS = {
    "safekeeper": {
        "a commit is written and not synced": "before 40 */log/*.log",
        "a commit is synced and not acknowledged": "after 40 */log/*.log",
        "a new log file has no name yet": "before 3 */log",
        "a snapshot's WAL is not synced": "before 3 */wal/*/0*",
        "a snapshot is written and not in place": "before 3 */safekeeper-1",
        "a snapshot is in place and the log not purged": "after 3 */safekeeper-1",
        "bulk WAL has been copied out of the log": "after 10 */safekeeper-1",
    },
    "pageserver": {
        "a generation has no name yet": "before 2 */recent",
        "a manifest is published and not in the catalog": "before 2 */store/*.log",
        "a generation is sealed and not removed": "after 2 */store/*.log",
    },
}
CASES = [
    pytest.param(role, POINTS[role][name], id=name) for role in POINTS for name in POINTS[role]
]


@pytest.mark.parametrize("torn", [False, True], ids=["all lost", "some sectors kept"])
@pytest.mark.parametrize(("role", "point"), CASES)
def test_no_acknowledged_commit_is_lost(flint, work_dir, role, point, torn):
    disk = Disk(flint.dir / f"{role}-1", work_dir)
    flint.popen["env"] = {**os.environ, **disk.environment}
    flint.configure(log_megabytes=1, memory_mb=64).up()
    primary, victim = flint.primary, flint.process(role)["pid"]
    primary.sql("create table t (k int primary key, filler text)")
    primary.sql("alter table t alter filler set storage external")
    row_bytes = 20_000 if role == "safekeeper" else 300_000
    acknowledged, branch = [], main_branch(flint)

    def insert_until_killed():
        with primary.connect() as session, pytest.raises(psycopg.OperationalError):
            while True:
                key = len(acknowledged)
                session.execute(f"insert into t values ({key}, repeat('x', {row_bytes}))")
                acknowledged.append(key)

    # The safekeepers trim by what the page server says is durable.
    durable = 0
    if role == "pageserver":
        upload(flint)
        durable = parse_lsn(branch.status()["durable_lsn"])
    with ThreadPoolExecutor() as threads:
        writer = threads.submit(insert_until_killed)
        try:
            disk.fail_at(point)
            wait_until(lambda: not is_alive(victim), "the crash point")
        finally:
            flint.allow_log("could not .* (WAL stream|primary server)")
            flint.kill()
        writer.result()
    disk.drop_unsynced(random.Random(SEED) if torn else None)

    flint.popen["env"], logged = dict(os.environ), len(flint.service_log("pageserver-1"))
    flint.up()
    whole = f"select k from t where md5(filler) = md5(repeat('x', {row_bytes}))"
    assert acknowledged and set(acknowledged) <= {key for (key,) in primary.sql(whole)}
    # A scrub logs any WAL that the safekeeper's files have lost.
    assert flint.http("safekeeper-1", "POST", "/v1/scrub")[0] == 204
    run("pg_amcheck", "--install-missing", "--heapallindexed", "-t", "t", primary.url)
    log = flint.service_log("pageserver-1")
    assert log.count("attached at") == 1
    assert parse_lsn(re.findall(r"following \S+ from (\S+)", log[logged:])[0]) >= durable
