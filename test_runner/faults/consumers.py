"""A stock subscriber and pg_recvlogical that follow the bank, while its catalogs are rewritten."""

import itertools
import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from faults.bank import MISMATCHES
from fixtures.paths import stock_pg
from fixtures.postgres import Connection, PlainDisk, Sql
from fixtures.wait import wait_until

# Decoding it needs the catalog as it was at each insert, wherever a rewrite has moved those rows.
RENAME_AND_INSERT = """
alter table shapes rename before to after; insert into shapes values ({key}, 1);
alter table shapes rename after to before; insert into shapes values (-{key}, 1)"""
CATALOGS = ["pg_attribute", "pg_class", "pg_type"]
LOST_PRIMARY = [
    "could not (connect to the publisher|receive data from WAL stream|send data to WAL stream)",
    "could not (start WAL streaming|send end-of-streaming|receive database system identifier)",
    "terminating logical replication worker|could not clear search path",
    # A stock apply worker that exits has its successor started before it lets go of its origin.
    "replication origin with ID 1 is already active",
]


def any_router(servers: Sequence[Sql]) -> str:
    """The connection string that tries each of a branch's URLs."""
    each = [conninfo_to_dict(server.url) for server in servers]
    lists = {part: ",".join(str(it[part]) for it in each) for part in ("host", "port")}
    return make_conninfo(servers[0].url, **lists, connect_timeout=2)


class Consumers:
    """Two consumers of logical replication. `servers` has the branch's URL on each router."""

    def __init__(self, servers: Sequence[Sql], plain: PlainDisk) -> None:
        self.conninfo = any_router(servers)
        self.output = plain.dir / "decoded"
        self.keys = itertools.count(1)
        self.rewrites = 0
        servers[0].sql(
            "create table shapes (key int primary key, before int)",
            "create publication bank for table accounts (id, balance), ledger, shapes (key)",
            "select pg_create_logical_replication_slot('decoded', 'test_decoding')",
        )
        plain.allow_log(*LOST_PRIMARY)
        self.subscriber = plain.primary(
            "subscriber", stock_pg(), wal_retrieve_retry_interval="200ms", wal_receiver_timeout="5s"
        )
        self.subscriber.sql(
            "create table accounts (id int primary key, balance bigint)",
            "create table ledger (key int primary key, payer int, payee int, amount int)",
            "create table shapes (key int primary key)",
            f"create subscription bank connection $${self.conninfo}$$ publication bank",
        )
        copying = "select count(*) from pg_subscription_rel where srsubstate <> 'r'"
        wait_until(lambda: self.subscriber.value(copying) == 0, "the first copy")

    def rewrite_a_catalog(self, session: Connection) -> None:
        if session.info.parameter_status("in_hot_standby") == "on":
            session.execute("")
            return
        key = next(self.keys)
        session.execute(RENAME_AND_INSERT.format(key=key))
        session.execute(f"vacuum full {CATALOGS[key % len(CATALOGS)]}")
        self.rewrites += 1

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Starts pg_recvlogical again whenever it ends, as a service manager would."""
        program = stock_pg() / "bin/pg_recvlogical"
        command = [str(program), "-d", self.conninfo, "-S", "decoded", f"-f{self.output}"]
        command += ["--start", "--no-loop", "--fsync-interval=1", "--status-interval=1"]
        stopping = threading.Event()

        def supervise() -> None:
            with self.output.with_suffix(".errors").open("w") as errors:
                while not stopping.wait(0.2):
                    with subprocess.Popen(command, stderr=errors) as process:
                        while process.poll() is None and not stopping.wait(0.1):
                            pass
                        process.kill()

        self.output.touch()
        supervisor = threading.Thread(target=supervise)
        supervisor.start()
        try:
            yield
        finally:
            stopping.set()
            supervisor.join()

    def check(self, primary: Sql) -> None:
        """Call when nothing writes any more. pg_recvlogical may repeat a change, as on stock."""
        primary.sql("insert into shapes values (0, 1)")
        last = "INSERT: key[integer]:0 before"
        wait_until(lambda: last in self.output.read_text(), "pg_recvlogical to catch up")
        has_last = "select count(*) from shapes where key = 0"
        wait_until(lambda: self.subscriber.value(has_last), "the subscriber to catch up")

        for rows in "* from ledger", "id, balance from accounts", "key from shapes":
            query = f"select {rows} order by 1"
            assert self.subscriber.sql(query) == primary.sql(query)
        assert self.subscriber.value(MISMATCHES) == 0

        decoded = re.findall(
            r"^table public.(\w+): INSERT: key\[integer\]:(\S+) (\w+)",
            self.output.read_text(),
            re.M,
        )
        inserted = """select 'ledger', key::text, 'payer' from ledger union all
                      select 'shapes', key::text, case when key > 0 then 'after' else 'before' end
                      from shapes"""
        assert set(decoded) == set(primary.sql(inserted))
