"""Replicas that start at arbitrary moments see what a stock standby sees at the same LSN.

The seed fixes each writer's statements and the order of the starts.
"""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from fixtures.computes import counter, evict, restart_primary, small_caches, stock_standby
from fixtures.postgres import snapshot, value
from fixtures.processes import arguments, children, frozen
from fixtures.seeds import LONG, SEED
from fixtures.wait import wait_until

ROUNDS = 200 if LONG else 10
WRITERS = 4
KEYS_PER_WRITER = 1500
REPLICAS_MAX = 3
TINY = small_caches(1)
ROWS = "select count(*), sum(hashtext(concat_ws(' ', ctid, xmin, k, v))) from t"


class Writer:
    """Runs random transactions on keys of its own, so that it never waits for another writer."""

    def __init__(self, primary, number):
        self.session = primary.connect()
        self.random = random.Random(SEED * 100 + number)
        self.number = number
        self.steps = 0

    def change(self, slot):
        """A prepared transaction keeps its locks, so each slot has its own half of the keys."""
        first = (self.number * 2 + slot) * KEYS_PER_WRITER
        key, new = first + self.random.randrange(KEYS_PER_WRITER), self.random.randrange(10**6)
        last = min(key + 5, first + KEYS_PER_WRITER - 1)
        shared = -self.random.randrange(1, 3)
        return self.random.choice(
            [
                f"insert into t values ({key}, {new}) on conflict (k) do update set v = {new}",
                f"insert into t values ({key}, {new}) on conflict do nothing",
                f"update t set v = v + 1 where k between {key} and {last}",
                f"delete from t where k = {key}",
                # All writers lock these rows and the first also updates them, making multixacts.
                f"update t set v = {new} where k = -{slot + 1}"
                if self.number == 0
                else f"select from t where k = {shared} for key share",
            ]
        )

    def transaction(self, slot):
        """Returns whether it was left prepared."""
        self.session.execute("begin")
        depth = 0
        # Some have more subtransactions than Postgres keeps track of in memory.
        for _ in range(self.random.choice([1, 3, 10, 30, 200])):
            dice = self.random.random()
            if dice < 0.5:
                self.session.execute("savepoint s")
                depth += 1
            elif depth and dice < 0.6:
                self.session.execute("rollback to s")
            elif depth and dice < 0.8:
                self.session.execute("release s")
                depth -= 1
            self.session.execute(self.change(slot))
            self.steps += 1
        prepare = f"prepare transaction '{self.number}-{slot}'"
        end = self.random.choice(["commit", "commit", "commit", "rollback", prepare])
        self.session.execute(end)
        return end == prepare

    def run(self, done):
        prepared = [False, False]
        with self.session:
            while not done.is_set():
                slot = self.random.choice([0, 0, 0, 0, 1])
                if prepared[slot]:
                    end = self.random.choice(["commit", "commit", "rollback"])
                    self.session.execute(f"{end} prepared '{self.number}-{slot}'")
                prepared[slot] = self.transaction(slot)
                if self.random.random() < 0.02:
                    self.session.execute("vacuum t")


@contextmanager
def paused_together(servers):
    """Pauses replay on all at one LSN. No new WAL may be on its way to the safekeepers."""

    def pause_all():
        lsns = set()
        for server in servers:
            with server.connect() as session:
                session.execute("select pg_wal_replay_pause()")
                state = "select pg_get_wal_replay_pause_state() = 'paused'"
                wait_until(lambda session=session, state=state: value(session, state), "a pause")
                lsns.add(value(session, "select pg_last_wal_replay_lsn()"))
        if len(lsns) > 1:
            resume_all()
        return len(lsns) == 1

    def resume_all():
        for server in servers:
            server.sql("select pg_wal_replay_resume()")

    wait_until(pause_all, "replay to reach the same LSN everywhere")
    yield
    resume_all()


def scans(session):
    """The table as a sequential scan and an index scan see it."""
    results = []
    for sequential in True, False:
        settings = f"set enable_seqscan = {sequential}; set enable_indexscan = {not sequential}"
        session.execute(settings)
        results += session.execute(f"{ROWS} where k > -10").fetchall()
    return results


def statuses(session, newest):
    query = """select string_agg(pg_xact_status(xid::text::xid8), ',' order by xid)
               from generate_series(greatest(%s::bigint - 600, 3), %s) xid"""
    return value(session, query, newest, newest)


@pytest.mark.has_long_form
@pytest.mark.timeout(300 + 15 * ROUNDS)
def test_replicas_agree_with_a_stock_standby(cluster, plain):
    choices = random.Random(SEED)
    common = {"max_prepared_transactions": 2 * WRITERS, "enable_bitmapscan": "off"}
    primary = restart_primary(cluster, **TINY, **common, vacuum_truncate="off")
    primary.sql(
        "create table t (k int primary key, v int, filler text default repeat('x', 300))",
        "create index on t (v)",
        "insert into t values (-1, 0), (-2, 0)",
    )
    stock = stock_standby(cluster, plain, **common)
    stock.catch_up(primary)
    [pusher] = [pid for pid in children(primary.pid) if "WAL pusher" in arguments(pid)]
    writers = [Writer(primary, number) for number in range(WRITERS)]
    done = threading.Event()
    replicas, olds, guards = [], {}, []
    comparisons = csn_pages = 0
    states = set()

    def start_replica(number):
        if len(replicas) == REPLICAS_MAX:
            gone = replicas.pop(choices.randrange(REPLICAS_MAX))
            olds.pop(gone).close()
            gone.delete()
        replicas.append(cluster.start(f"replica-{number}", **TINY, **common))

    def compare(number):
        """Compares new snapshots, and those that were taken in the round before."""
        nonlocal comparisons, olds
        news = {server: snapshot(server) for server in [stock, *replicas]}
        newest_xid = "select pg_snapshot_xmax(pg_current_snapshot())::text::bigint - 1"
        newest = value(news[stock], newest_xid)
        expected = scans(news[stock]), statuses(news[stock], newest)
        expected_old = scans(olds[stock]) if olds else None
        states.add(expected[0][0])
        for replica in replicas:
            where = f"{replica.name} in round {number} of seed {SEED}"
            if choices.random() < 0.5:
                evict(replica)
            assert (scans(news[replica]), statuses(news[replica], newest)) == expected, where
            comparisons += 3
            if replica in olds:
                assert scans(olds[replica]) == expected_old, where
                comparisons += 2
        for old in olds.values():
            old.close()
        olds = news
        # A snapshot that has been used answers from its visibility cache.
        for replica in choices.sample(replicas, (len(replicas) + 1) // 2):
            olds[replica].close()
            olds[replica] = snapshot(replica)

    with ThreadPoolExecutor(WRITERS) as threads, ExitStack() as cleanup:
        cleanup.callback(done.set)
        running = [threads.submit(writer.run, done) for writer in writers]

        def steps():
            return sum(writer.steps for writer in writers)

        def let_writers_work():
            goal = steps() + choices.randrange(1, 400)
            wait_until(
                lambda: any(run.done() and run.result() for run in running) or steps() >= goal,
                "the writers",
            )

        for number in range(ROUNDS):
            # Feedback comes too late for a snapshot of a paused standby. This one is in time.
            guards.append(snapshot(primary))
            primary.flush_wal()
            let_writers_work()
            under_load = choices.random() < 0.5
            if under_load:
                start_replica(number)
                let_writers_work()

            # The stream now ends wherever it happened to be, amid the writers' transactions.
            with frozen(pusher):
                if not under_load:
                    start_replica(number)
                with paused_together([stock, *replicas]):
                    compare(number)
                    csn_pages += counter(replicas[-1], "csn_pages_fetched")
            if len(guards) > 1:
                guards.pop(0).close()

        for session in [*olds.values(), *guards]:
            session.close()
        done.set()
        for run in running:
            run.result()

    print(f"\n{ROUNDS} starts, {comparisons} comparisons of {len(states)} states, no difference")
    assert comparisons >= 10 * ROUNDS and len(states) > ROUNDS / 2 and csn_pages >= ROUNDS / 2
