"""A suite on a primary with 1 MB of buffers, held against a replica and the page oracle."""

import json
import random
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg

from fixtures.computes import main_branch, new_stock_standby, run
from fixtures.flint import Endpoint, Flint
from fixtures.oracle import PageOracle
from fixtures.paths import PATCHED_PG
from fixtures.postgres import PlainDisk, Postgres
from fixtures.transfer import dump
from fixtures.upstream import EXPECTED_IN_LOGS, Outcome
from fixtures.wait import parse_lsn
from formats.waldump import flint_waldump

# Every line in which Flint's output may differ from upstream's.
EXCEPTIONS = {
    # A location outside the data directory is refused before Postgres looks for it.
    "tablespace": [
        '-ERROR:  directory "/no/such/location" does not exist',
        "+ERROR:  tablespaces outside the data directory are not supported on Flint",
        "+DETAIL:  Relations are stored by the page server, not on this host.",
        '+HINT:  Set "allow_in_place_tablespaces" and give an empty location.',
    ],
}
# Stock, built as Flint is, gives these variants too.
STOCK_VARIANTS = {"collate.windows.win1252", "numa"}
ALWAYS_NATIVE = {
    *(f"Heap/{name}" for name in ["INSERT", "INSERT+INIT", "DELETE", "UPDATE", "HOT_UPDATE"]),
    *(f"Heap2/{name}" for name in ["MULTI_INSERT", "PRUNE_ON_ACCESS", "PRUNE_VACUUM_CLEANUP"]),
    *(f"Btree/{name}" for name in ["INSERT_LEAF", "INSERT_POST", "SPLIT_L", "SPLIT_R"]),
}
MARK_INTERVAL_BYTES = 100 << 20
RELATIONS = """select oid::regclass::text from pg_class
               where relkind = 'r' and relpersistence = 'p' and oid >= 16384"""


def assert_as_upstream(outcome: Outcome) -> None:
    wrong = {name: lines for name, lines in outcome.failed.items() if lines != EXCEPTIONS.get(name)}
    report = [f"{name}:\n" + "\n".join(lines[:40]) for name, lines in wrong.items()]
    assert not wrong, "\n".join(report)


def keep_reading(replica: Endpoint, database: str, done: threading.Event) -> int:
    """Returns how many tables it has read. They and their database come and go."""
    dice, tables_read = random.Random(1), 0
    while not done.wait(0.5):
        try:
            with replica.connect(dbname=database, options="-c lock_timeout=100") as session:
                tables = session.execute(RELATIONS).fetchall()
                for (table,) in dice.sample(tables, min(len(tables), 10)):
                    session.execute(f"select count(*) from only {table}")
                    tables_read += 1
        except psycopg.Error as error:
            assert not (error.sqlstate or "").startswith(("XX", "58")) or "OID" in str(error)
    return tables_read


def compare_redo(standby: Postgres, base: Path) -> dict[str, dict[str, int]]:
    """Replays the standby's WAL on `base` with the page server's own redo and with Postgres's.

    Fails if any byte differs. Gives the changes to pages, native and all, by kind.
    """
    # The copy belongs to our user, and the server's user may not read it.
    start = run("pg_controldata", base).partition("Latest checkpoint location:")[2].split()[0]
    last = standby.last_checkpoint()
    options = ["--replay", base, "--into", base.with_name("redo-result"), "--pg-dir", PATCHED_PG]
    done = flint_waldump(standby.dir / "pg_wal", start, last, *options)
    assert done.returncode == 0, done.stderr
    return dict(json.loads(done.stdout))


def run_watched(
    cluster: Flint,
    plain: PlainDisk,
    suite: Callable[[Endpoint], Outcome],
    database: str,
    cache: str,
) -> Outcome:
    cluster.allow_log(EXPECTED_IN_LOGS)
    settings = {"shared_buffers": "1MB", "flint.local_cache_size": cache}
    primary = cluster.primary.restart(**settings, max_prepared_transactions=10)
    # Feedback would change what the suites' vacuums remove.
    replica = cluster.start("replica", "--replica", **settings, hot_standby_feedback="off")
    standby = new_stock_standby(
        cluster, plain, max_prepared_transactions=10, allow_in_place_tablespaces="on"
    )
    redo_base = shutil.copytree(standby.dir, standby.dir.with_name("redo-base"))
    standby.configure(wal_keep_size="100GB")
    oracle = PageOracle(standby)
    plain.allow_log("unexpected directory entry .* found in pg_tblspc")
    branch, done = main_branch(cluster), threading.Event()
    marks, children = [branch.record_end(branch.ingested())], {}

    def mark() -> None:
        primary.sql("checkpoint")
        marks.append(branch.record_end(parse_lsn(primary.flush_wal())))
        children[marks[-1]] = branch.fork(marks[-1])
        # The page server keeps only the branches' points from before the replica's position.
        replayed = parse_lsn(replica.value("select pg_last_wal_replay_lsn()::text"))
        branch.retain(max((lsn for lsn in marks[:-1] if lsn <= replayed), default=0), [])

    def keep_marking() -> None:
        while not done.wait(1):
            if branch.ingested() > marks[-1] + MARK_INTERVAL_BYTES:
                mark()

    with ThreadPoolExecutor() as threads:
        reader = threads.submit(keep_reading, replica, database, done)
        marker = threads.submit(keep_marking)
        try:
            outcome = suite(primary)
        finally:
            done.set()
        marker.result()
        assert reader.result() > 20
    assert_as_upstream(outcome)

    mark()
    replica.catch_up(primary)
    assert dump(replica, database) == dump(primary, database)
    print(f"\nThe page server has {branch.usage()['stored_bytes'] >> 20} MB in the object store")
    for lsn, child in children.items():
        with child.connect() as client:
            oracle.compare_at(client, lsn)
    print(f"\n{oracle.blocks_compared} blocks at {len(marks) - 1} LSNs equal stock's")

    kinds = compare_redo(standby, redo_base)
    native, total = (sum(kind[it] for kind in kinds.values()) for it in ("native", "all"))
    print(f"native redo gives Postgres's bytes for {native} of {total} changes to pages: {kinds}")
    for name in ALWAYS_NATIVE & kinds.keys():
        assert kinds[name]["native"] == kinds[name]["all"], name
    assert native > total / 3
    return outcome
