"""LP_DEAD hints on a Flint replica."""

import random

import psycopg
import pytest

from fixtures.computes import counter, evict, evict_buffers, restart_primary, small_caches
from fixtures.hints import DEAD_ROWS, KINDS, SETTINGS, delete
from fixtures.postgres import snapshot
from fixtures.seeds import LONG, SEED

each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)
NO_FEEDBACK = {**SETTINGS, "hot_standby_feedback": "off"}


@each_kind
def test_dead_head_costs_what_it_does_on_the_primary(cluster, kind):
    primary = restart_primary(cluster, **SETTINGS)
    following = cluster.start("following", **NO_FEEDBACK)
    kind.create_dead_head(primary)
    following.catch_up(primary)

    costs = []
    for replica in following, cluster.start("new", **NO_FEEDBACK):
        first = kind.head_buffers(replica, runs=1)
        costs.append(kind.head_buffers(replica, runs=2))
        evict_buffers(replica)
        costs.append(kind.head_buffers(replica, runs=1))
        assert counter(replica, "index_hints_set") > 0.99 * DEAD_ROWS
        assert counter(replica, "index_entries_skipped") > 0.99 * 3 * DEAD_ROWS
        assert kind.count(replica) == 10
    assert max(costs) <= 2 * kind.head_buffers(primary) < first
    assert max(costs) < 200


@each_kind
@pytest.mark.parametrize("full_page_writes", ["on", "off"])
@pytest.mark.parametrize("source", ["primary", "promoted"])
def test_old_snapshot_loses_no_row_to_hints_in_an_image(cluster, kind, full_page_writes, source):
    settings = {**NO_FEEDBACK, "full_page_writes": full_page_writes}
    writer = primary = restart_primary(cluster, **settings)
    kind.create_table(primary)
    replays, fetches = (cluster.start(name, **settings) for name in ["replays", "fetches"])
    assert kind.count(replays) == 100
    olds = [snapshot(replica) for replica in (replays, fetches)]

    delete(primary, "k <= 30")
    if source == "promoted":
        writer = cluster.start("heir", **settings)
    assert kind.count(writer) == 70
    assert kind.marks(writer) == (source == "promoted", 30)
    if source == "promoted":
        cluster.run("endpoint", "promote", "heir")

    # The hints are set by now, and the next change logs an image of them.
    writer.start(full_page_writes="on").sql("checkpoint", "insert into t values (0)")

    for replica, old in zip((replays, fetches), olds, strict=True):
        replica.catch_up(writer)
        with old:
            assert kind.count(old) == 100
        assert kind.marks(replica) == (False, 30)
        cleared = source == "promoted" and replica is replays
        assert counter(replica, "standby_safe_flags_cleared") == cleared


def test_replay_into_a_cached_posting_list_revives_it(cluster):
    primary = restart_primary(cluster, **SETTINGS)
    primary.sql("create table t (k int)", "insert into t values (1), (2), (1), (1)")
    delete(primary, "k = 2")
    primary.sql("vacuum t", "create index i on t (k)")
    delete(primary, "k = 1")
    replica, btree = cluster.start("replica", **SETTINGS), KINDS[0]
    assert btree.count(replica) == 0
    assert btree.marks(replica) == (True, 1)
    evict_buffers(replica)

    assert primary.value("insert into t values (1) returning ctid") == "(0,2)"
    replica.catch_up(primary)
    assert btree.count(replica) == 1


COMPARISONS = 100_000 if LONG else 10_000
ROWS, VALUES, SNAPSHOTS_MAX = 2000, 300, 4
INDEXES = ["b", "g", "h"]


class Reader:
    """A replica, and snapshots of it that last until they are replaced or conflict."""

    def __init__(self, replica, dice):
        self.replica, self.dice = replica, dice
        self.snapshots = []

    def renew(self):
        if len(self.snapshots) == SNAPSHOTS_MAX:
            self.snapshots.pop(self.dice.randrange(SNAPSHOTS_MAX))[0].close()
        try:
            self.snapshots.append((snapshot(self.replica), []))
        except (psycopg.OperationalError, psycopg.errors.SerializationFailure) as error:
            # A login reads catalogs, so replay can cancel that snapshot too.
            assert "conflict with recovery" in str(error), error

    def compare(self):
        """Returns how many comparisons it made, and how many the snapshot had made before."""
        while not self.snapshots:
            self.renew()
        session, earlier = chosen = self.dice.choice(self.snapshots)
        ended = f"[{session.info.backend_pid}] FATAL:  terminating connection due to conflict"
        try:
            session.execute(f"set enable_bitmapscan = {self.dice.random() < 0.2}")
            for indexed, unindexed in conditions(self.dice):
                rows = self.dice.choice(["sum(hashtext(ctid::text))", "sum(v)"])
                found, expected = (
                    session.execute(f"select count(*), {rows} from t where {where}").fetchall()
                    for where in (indexed, unindexed)
                )
                assert found == expected, f"{indexed} on {self.replica.name}, seed {SEED}"
                earlier.append(indexed)
        except (psycopg.OperationalError, psycopg.errors.SerializationFailure) as error:
            assert "conflict with recovery" in str(error) or ended in self.replica.log(), error
            session.close()
            self.snapshots.remove(chosen)
            return 0, 0
        return len(KINDS), len(earlier)

    def close(self):
        while self.snapshots:
            self.snapshots.pop()[0].close()


def conditions(dice):
    """For each kind of index, a condition that uses it and the same one that cannot."""
    low = dice.randrange(VALUES)
    high, bucket = low + dice.randrange(60), low % 20
    return [
        (f"v between {low} and {high}", f"v + 0 between {low} and {high}"),
        (f"point(v, 0) <@ box '({low},0),({high},0)'", f"v + 0 between {low} and {high}"),
        (f"v % 20 = {bucket}", f"v % 20 + 0 = {bucket}"),
    ]


def change(dice):
    some = f"k % 97 = {dice.randrange(97)}"
    return dice.choices(
        [
            f"update t set v = (v * 7 + {dice.randrange(VALUES)}) % {VALUES} where {some}",
            f"delete from t where {some}",
            f"insert into t select k, k * 31 % {VALUES} from generate_series(1, {ROWS}) k "
            f"where {some} and k not in (select k from t)",
            f"begin; update t set v = v / 2 where {some}; rollback",
            "; ".join(f"select count(k) from t where {where}" for where, _ in conditions(dice)),
            "checkpoint",
            "vacuum (truncate off) t",
        ],
        weights=[30, 8, 16, 5, 20, 5, 1],
    )[0]


@pytest.mark.has_long_form
@pytest.mark.timeout(300 + COMPARISONS // 50)
def test_index_scans_agree_with_sequential_scans(cluster):
    cluster.allow_log("due to conflict with recovery", "connection to client lost")
    dice = random.Random(SEED)
    settings = {**NO_FEEDBACK, "full_page_writes": "on", "max_standby_streaming_delay": 0}
    primary = restart_primary(cluster, **settings)
    primary.sql(
        f"create table t as select k, k * 31 % {VALUES} v from generate_series(1, {ROWS}) k",
        "create index b on t (v)",
        "create index g on t using gist (point(v, 0))",
        "create index h on t using hash ((v % 20))",
    )
    readers = [Reader(cluster.start(name, **settings, **small_caches(1)), dice) for name in "ab"]
    writer, guard = primary.connect(), None
    comparisons = longest = 0

    while comparisons < COMPARISONS:
        # Half way, pages with a replica's own hints begin to arrive in WAL.
        if comparisons > COMPARISONS / 2 and len(readers) == 2:
            for session in readers[0], writer, guard:
                session and session.close()
            primary, guard = readers.pop(0).replica, None
            cluster.run("endpoint", "promote", primary.name)
            writer = primary.connect()

        writer.execute(change(dice))
        # Snapshots live long while the primary keeps their rows. Otherwise they meet its hints.
        if dice.random() < 0.02:
            guard = guard.close() if guard else snapshot(primary)
        reader = dice.choice(readers)
        if dice.random() < 0.15:
            reader.renew()
        if dice.random() < 0.04:
            dice.choice([evict, evict_buffers])(reader.replica, "t", *INDEXES)
        # The primary then goes on with the marks that storage has.
        if dice.random() < 0.02:
            evict(primary, *INDEXES)
        for _ in range(3):
            made, age = reader.compare()
            comparisons, longest = comparisons + made, max(longest, age)

    [reader] = readers
    for session in reader, writer, guard:
        session and session.close()
    hints = [counter(reader.replica, name) for name in ("index_hints_set", "index_entries_skipped")]
    print(f"\n{comparisons} comparisons, up to {longest} in a snapshot; set and used: {hints}")
    assert min(hints) > COMPARISONS / 10 and longest > 100
    assert counter(primary, "index_hint_records") > COMPARISONS / 500
