"""Bank transfers that each insert a unique row, readers, and the checks of what they saw."""

import itertools
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from faults.clients import Clients, Work
from fixtures.postgres import Connection, Sql, value

ACCOUNTS = 2000
SCHEMA = f"""
create table accounts (id int primary key, balance bigint, filler char(500) default '');
insert into accounts select generate_series(1, {ACCOUNTS}), 0;
create table ledger (key int primary key, payer int, payee int, amount int);
create function transfer(key int, payer int, payee int, amount int) returns void language sql as $$
    update accounts set balance = balance - amount where id = payer;
    update accounts set balance = balance + amount where id = payee;
    insert into ledger values (key, payer, payee, amount);
$$"""
TRANSFER = """select pg_postmaster_start_time(), pg_current_wal_insert_lsn() - '0/0'
              from transfer(%s, %s, %s, %s)"""
LOOK = """select (select sum(balance) from accounts), (select count(*) from accounts),
                 array(select key from ledger order by key desc limit 50)"""
MISMATCHES = """
select count(*) from accounts left join (
    select id, sum(change)
    from ledger, lateral (values (payer, -amount), (payee, amount)) sides (id, change) group by id
) moved using (id) where balance <> coalesce(sum, 0)"""


@dataclass(frozen=True)
class Commit:
    key: int
    server: object
    lsn: int
    sent: float
    acknowledged: float


class Bank(Clients):
    """`writes` and `reads` are a branch's URLs through routers. Each of the `servers` also gets a
    writer of its own, in case it wrongly takes itself for the primary."""

    def __init__(
        self, servers: Sequence[Sql], writes: Sequence[Sql], reads: Sequence[Sql], seed: int
    ) -> None:
        super().__init__()
        self.servers, self.writes = servers, writes
        self.lookers = [*servers, *reads]
        # When each primary was last sent a read that it answered through a router.
        self.last_reads: list[dict[object, float]] = [{} for _ in writes]
        self.dice = random.Random(seed)
        self.keys = itertools.count()
        self.commits: list[Commit] = []
        self.routed_commits = 0
        self.shown: set[int] = set()
        self.looks = [0] * len(self.lookers)

    def open(self, *chores: Callable[[Connection], None]) -> AbstractContextManager[None]:
        """Each chore runs on every server too, about once a second."""
        work: list[Work] = []
        for server in self.servers:
            work += [(server, self._transfer, 0.05), *((server, chore, 1) for chore in chores)]
        for branch, last_reads in zip(self.writes, self.last_reads, strict=True):
            work.append((branch, partial(self._transfer, is_routed=True), 0.01))
            work.append((branch, partial(self._ask_primary, last_reads), 0.02))
        work += [(it, partial(self._look, number), 0.1) for number, it in enumerate(self.lookers)]
        return self.running(work)

    def _transfer(self, session: Connection, is_routed: bool = False) -> None:
        if not is_routed and session.info.parameter_status("in_hot_standby") == "on":
            session.execute("")
            self.stopping.wait(0.05)
            return
        key, amount = next(self.keys), self.dice.randint(-100, 100)
        # In order, so that no two deadlock.
        accounts = sorted(self.dice.sample(range(1, ACCOUNTS + 1), 2))
        sent = time.monotonic()
        [(server, lsn)] = session.execute(TRANSFER, [key, *accounts, amount]).fetchall()
        self.commits.append(Commit(key, server, int(lsn), sent, time.monotonic()))
        self.routed_commits += is_routed

    def _ask_primary(self, last_reads: dict[object, float], session: Connection) -> None:
        sent = time.monotonic()
        last_reads[value(session, "select pg_postmaster_start_time()")] = sent

    def _look(self, number: int, session: Connection) -> None:
        [(total, accounts, keys)] = session.execute(LOOK).fetchall()
        assert (total, accounts) == (0, ACCOUNTS), "a snapshot has another total"
        self.shown.update(keys)
        self.looks[number] += 1

    def wait_for_commits(self, count: int = 10) -> None:
        goal = self.routed_commits + count
        self.wait_for(lambda: self.routed_commits >= goal, "commits through a router")

    def wait_for_looks(self) -> None:
        self.wait_for_each(self.looks, "a read on each server")

    def check(self, server: Sql) -> None:
        """Call with a server that has every commit so far."""
        acknowledged, shown = list(self.commits), set(self.shown)
        kept = {key for (key,) in server.sql("select key from ledger")}
        lost = {commit.key for commit in acknowledged} - kept
        assert not lost, f"{len(lost)} acknowledged commits are lost"
        assert not shown - kept, f"{len(shown - kept)} commits were shown and then lost"
        assert server.value(MISMATCHES) == 0, "the balances do not follow from the ledger"

        reigns = defaultdict(list)
        for commit in acknowledged:
            reigns[commit.server].append(commit)
        in_order = sorted(reigns.values(), key=lambda commits: commits[0].lsn)
        for old, new in itertools.pairwise(in_order):
            assert max(it.lsn for it in old) < min(it.lsn for it in new), "histories are mixed"
            overlap = max(it.sent for it in old) > min(it.acknowledged for it in new)
            assert not overlap, "an old primary took a commit after its successor's first"
            read = max(it.get(old[0].server, 0) for it in self.last_reads)
            is_stale = read > min(it.acknowledged for it in new)
            assert not is_stale, "a router showed an old primary after its successor's first commit"

    def primaries(self) -> int:
        return len({commit.server for commit in self.commits})
