"""What CSN snapshots cost, beside a stock standby that replays the same WAL."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from fixtures.computes import open_subtransactions, run, running, stock_standby
from fixtures.flint import Endpoint, Flint
from fixtures.measure import Samples, alternate, pgbench_rate, pin, report, seconds
from fixtures.paths import PATCHED_PG, stock_pg
from fixtures.postgres import Connection, PlainDisk, Postgres, Sql, value
from fixtures.processes import children

ROWS = 100_000
Begin = Callable[[], Connection]


def delete_by(primary: Sql, begin: Begin, xids: int, gap: int, nested: bool) -> None:
    """Leaves every row deleted by an open xid. Neighbouring rows have different ones."""
    primary.sql(f"insert into t select generate_series(1, {ROWS})", "vacuum freeze t")
    session = begin()
    for number in range(xids):
        if nested:
            session.execute("savepoint s")
        elif number:
            session = begin()
        session.execute(f"delete from t where k % {xids} = {number}")
        primary.sql(
            "set synchronous_commit = off",
            f"do $$ begin for i in 1..{gap} loop perform txid_current(); commit; end loop; end $$",
        )


def insert_by_one_transaction(primary: Sql, begin: Begin) -> None:
    begin().execute(f"insert into t select generate_series(1, {ROWS})")


def insert_by_transactions(primary: Sql, begin: Begin) -> None:
    for _ in range(1000):
        begin().execute("insert into t values (1)")


SCENARIOS: dict[str, Callable[[Sql, Begin], None]] = {
    "large-xact": insert_by_one_transaction,
    "few-xacts": partial(delete_by, xids=4, gap=0, nested=False),
    "many-xacts": partial(delete_by, xids=100, gap=0, nested=False),
    "many-xacts-wide-apart": partial(delete_by, xids=100, gap=1000, nested=False),
    "few-subxacts": partial(delete_by, xids=4, gap=0, nested=True),
    "many-subxacts": partial(delete_by, xids=100, gap=0, nested=True),
    "many-subxacts-wide-apart": partial(delete_by, xids=100, gap=1000, nested=True),
    "insert-xids": insert_by_transactions,
    "insert-subxids": lambda _, begin: open_subtransactions(begin(), 1000),
}


def ms_per_scan(session: Connection, scans: int) -> float:
    """The loop is on the server, and takes a new snapshot for each scan."""
    loop = f"do $$ begin for i in 1..{scans} loop perform count(*) from t; end loop; end $$"
    return 1000 * seconds(lambda: session.execute(loop)) / scans


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_open_transactions(cluster: Flint, plain: PlainDisk, scenario: str) -> None:
    primary = cluster.primary.restart(max_connections=1100, autovacuum="off")
    primary.sql("create table t (k int)")
    standbys: dict[str, Sql] = {
        "Flint replica": cluster.start("replica"),
        "stock standby": stock_standby(cluster, plain, max_connections=1100),
    }
    with ExitStack() as sessions:

        def begin() -> Connection:
            return sessions.enter_context(primary.begin())

        SCENARIOS[scenario](primary, begin)
        # Without a later commit, a snapshot's xmax alone would hide the open xids.
        primary.sql("select txid_current()")
        sides: dict[str, Callable[[], float]] = {}
        for name, standby in standbys.items():
            standby.catch_up(primary)
            session = sessions.enter_context(standby.connect())
            backend = session.info.backend_pid
            pin(standby.host_pid(backend) if isinstance(standby, Endpoint) else backend)
            ms_per_scan(session, 1)  # The first scan fetches the pages, and must not set the pace.
            sides[name] = partial(ms_per_scan, session, 1 + int(30 / ms_per_scan(session, 3)))
        report(scenario, "ms a scan", alternate(sides, 61))


@pytest.mark.timeout(1800)
def test_plain_disk(plain: PlainDisk) -> None:
    primary = plain.primary(
        "primary",
        stock_pg(),
        wal_keep_size="2GB",
        max_wal_size="4GB",
        max_standby_streaming_delay=-1,
    )
    run("pgbench", "-i", "-s", 5, primary.url)
    standbys = {
        "patched standby": plain.standby(primary, "patched", PATCHED_PG),
        "stock standby": plain.standby(primary, "stock"),
    }
    for standby in standbys.values():
        for pid in [standby.pid, *children(standby.pid)]:
            pin(pid)
    with running("pgbench", "-n", "-M", "prepared", "-R", 500, "-T", 1000, primary.url):
        sides = {name: partial(pgbench_rate, each.url, "-S") for name, each in standbys.items()}
        report("pgbench -S under 500 writes a second", "a second", alternate(sides, 31))
    plain.allow_log("connection to client lost")

    def replay(standby: Postgres, transactions: int, end: str) -> float:
        with standby.connect() as session:

            def wait_for(condition: str) -> None:
                # A loop on the server would hold a snapshot, and replay would wait for that.
                while not value(session, f"select pg_last_wal_replay_lsn() {condition}"):
                    time.sleep(0.002)

            # The first record ends the pause, which is looked at only once a second.
            paused_at = value(session, "select pg_last_wal_replay_lsn()::text")
            session.execute("select pg_wal_replay_resume()")
            wait_for(f"> '{paused_at}'")
            return transactions / seconds(lambda: wait_for(f">= '{end}'"))

    rates: Samples = {name: [] for name in standbys}
    for number in range(16):
        for standby in standbys.values():
            standby.catch_up(primary)
            standby.sql("select pg_wal_replay_pause()")
        run("pgbench", "-n", "-M", "prepared", "-c", 2, "-t", 10_000, primary.url)
        end = primary.flush_wal()
        for name in list(standbys)[:: -1 if number % 2 else 1]:
            rates[name].append(replay(standbys[name], 20_000, end))
    report("Replay of pgbench", "transactions a second", rates)


UPDATE_IN_SAVEPOINTS = """
    create procedure update_in_savepoints(transactions int) language plpgsql as $$
    declare chosen int;
    begin
        for i in 1..transactions loop
            for j in 1..100 loop
                chosen := random(1, 100000);
                begin update t set v = v + 1 where k = chosen;
                exception when others then raise; end;
            end loop;
            commit;
        end loop;
    end $$"""


@pytest.mark.timeout(1800)
def test_long_transaction_with_savepoints(cluster: Flint, plain: PlainDisk, work_dir: Path) -> None:
    """The same writes, 100 savepoints to a transaction, with and without one that stays open."""
    primary = cluster.primary.restart(autovacuum="off")
    standbys: dict[str, Sql] = {
        "Flint replica": cluster.start("replica"),
        "stock standby": stock_standby(cluster, plain),
    }
    primary.sql("create table t (k int primary key, v int)", UPDATE_IN_SAVEPOINTS)
    (read := work_dir / "read.sql").write_text(
        "\\set k random(1, 100000)\nselect v from t where k = :k;\n"
    )
    (write := work_dir / "write.sql").write_text("call update_in_savepoints(1)")
    cluster.allow_log("connection to client lost")
    phases = {"long transaction open": True, "none open": False}
    rates: dict[str, Samples] = {name: {phase: [] for phase in phases} for name in standbys}

    def measure(phase: str) -> float:
        primary.sql("truncate t", f"insert into t select generate_series(1, {ROWS}), 0")
        with primary.begin() as long:
            if phases[phase]:
                long.execute("select txid_current()")
            primary.sql("set synchronous_commit = off", "call update_in_savepoints(1500)")
            with running("pgbench", "-n", "-f", write, "-R", 20, "-T", 1000, primary.url):
                for standby in standbys.values():
                    standby.catch_up(primary)
                    standby.sql("set enable_seqscan = off", "select sum(v) from t where k > 0")
                sides = {
                    name: partial(pgbench_rate, standby.url, "-f", read)
                    for name, standby in standbys.items()
                }
                for name, values in alternate(sides, 3).items():
                    rates[name][phase] += values
        return 0

    alternate({phase: partial(measure, phase) for phase in phases}, 5)
    for name, samples in rates.items():
        report(f"{name}: reads of one row", "a second", samples)
