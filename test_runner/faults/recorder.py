"""Eight writers and some readers, whose snapshots are recorded for the checker."""

import time
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial

from faults.checker import Snapshot, disagreements, prefixes, stale_reads
from faults.clients import STATES_AMID_FAULTS, Clients, Work
from fixtures.postgres import Connection, Sql

WRITERS = 8
LOOK = "select array_agg(n order by writer) from counters"
COUNTERS = f"""
create extension flint;
create table counters as select generate_series(0, {WRITERS - 1}) writer, 0 n;
create table increments (writer int, xid xid8);
create function increment(who int) returns void language sql as $$
    update counters set n = n + 1 where writer = who;
    insert into increments values (who, pg_current_xact_id());
$$;
create function looks(count int) returns setof int[] language plpgsql as $$ begin
    for k in 1..count loop return next ({LOOK}); end loop;
end $$"""

# The ways to commit
PLAIN = "begin; select increment({0}); commit"
SUBTRANSACTIONS = """begin; savepoint a; select increment({0}); rollback to a;
                     savepoint b; select increment({0}); release b; commit"""
TWO_PHASE = ["begin; select increment({0}); prepare transaction '{0}'", "commit prepared '{0}'"]


class Recorder(Clients):
    """A round begins every `period` seconds. All writers then commit at once, so that their commits
    share a flush and can overtake each other."""

    def __init__(
        self, period: float, expected_states: Collection[str | None] = STATES_AMID_FAULTS
    ) -> None:
        super().__init__(expected_states)
        self.period = period
        self.history: list[Snapshot] = []
        self.work: list[Work] = []
        # How many steps each client has finished.
        self.steps: list[int] = []

    def add_writers(
        self, servers: Sequence[Sql], ways: Sequence[Sequence[str]] = ([PLAIN],)
    ) -> None:
        for writer in range(WRITERS):
            queries = [it.format(writer) for it in ways[writer % len(ways)]]
            # Right after its own commit, a session is likeliest to miss an earlier one.
            if len(queries) == 1:
                queries[0] += f"; {LOOK}"
            else:
                queries.append(LOOK)
            self._add(f"writer {writer}", servers[writer % len(servers)], queries, False, 0)

    def add_reader(self, name: str, server: Sql, snapshots: int) -> None:
        """It takes this many snapshots in a row while the writers commit."""
        self._add(name, server, [f"select distinct looks({snapshots})"], False, 0)

    def add_fresh_reader(
        self, name: str, server: Sql, has_fresh_url: bool = False, pause: float | None = None
    ) -> None:
        """By default it reads twice in each round."""
        pause = self.period / 2 if pause is None else pause
        query = LOOK if has_fresh_url else f"set flint.fresh_reads = on; {LOOK}"
        self._add(f"{name}, fresh", server, [query], True, pause)

    def _add(
        self, name: str, server: Sql, queries: list[str], is_fresh: bool, pause: float
    ) -> None:
        self.work.append(
            (server, partial(self._step, len(self.work), name, queries, is_fresh), pause)
        )
        self.steps.append(0)

    def _step(
        self, number: int, name: str, queries: list[str], is_fresh: bool, session: Connection
    ) -> None:
        if not is_fresh:
            time.sleep(-time.monotonic() % self.period)
        sent = time.monotonic()
        *_, cursor = map(session.execute, queries)
        answered = time.monotonic()
        while cursor.nextset():
            pass
        self.history += [Snapshot(name, tuple(it), sent, answered, is_fresh) for (it,) in cursor]
        self.steps[number] += 1

    def open(self) -> AbstractContextManager[None]:
        return self.running(self.work)

    def wait_for_steps(self) -> None:
        self.wait_for_each(self.steps, "a step by each of the recorder's clients")

    def check(self, primary: Sql) -> None:
        """Call when the clients have stopped. A replica shows most prefixes of the WAL too briefly
        for a reader to catch them, so the snapshots are also compared with the WAL itself."""
        in_wal = primary.sql("select writer from increments order by flint_commit_lsn(xid)")
        order = prefixes("the WAL", (writer for (writer,) in in_wal), WRITERS)
        found: dict[str, Sequence[object]] = {
            "stale fresh reads": stale_reads(self.history),
            "disagreements between snapshots": disagreements(self.history),
            "disagreements with the WAL": disagreements([*order, *self.history]),
        }
        fresh_reads = sum(it.is_fresh for it in self.history)
        states = len({it.counters for it in self.history})
        summary = f"{len(order)} commits, {states} states seen, {fresh_reads} fresh reads"
        faults = [f"{len(all)} {what}, such as {all[0]}" for what, all in found.items() if all]
        assert not faults, "\n".join([summary, *faults])
        print(summary)
