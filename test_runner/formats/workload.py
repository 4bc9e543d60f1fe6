"""Makes stock Postgres write every type of WAL record that it can, in little WAL."""

import hashlib
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fixtures.paths import give_to_postgres_user, stock_pg
from fixtures.postgres import Connection, PlainDisk, Postgres, value
from fixtures.wait import wait_until

# Just short of a new segment of pg_xact and of pg_commit_ts, and of new multixact pages.
FIRST_XID = 1_048_300
FIRST_MULTI = 2_040
FIRST_MEMBER = 1_630

# Hexadecimal text that does not compress. Wide keys make deep trees out of few rows.
NOISE = """
create function noise(seed int, size int) returns text immutable language sql return (
    select left(string_agg(md5(seed || '.' || i), ''), size) from generate_series(0, size / 32) i)
"""


@dataclass
class History:
    """A stopped server's WAL, from one shutdown checkpoint to another."""

    server: Postgres
    base: Path  # the data directory as it was at `start`
    start: str
    last: str

    @property
    def wal(self) -> Path:
        return self.server.dir / "pg_wal"


def record_history(disk: PlainDisk, **settings: object) -> History:
    server = disk.initdb(
        "source",
        stock_pg(),
        autovacuum="off",
        wal_level="logical",
        wal_keep_size="10GB",
        max_wal_size="10GB",
        max_prepared_transactions=4,
        track_commit_timestamp="on",
        allow_in_place_tablespaces="on",
        enable_seqscan="off",
        enable_bitmapscan="off",
        jit="off",
    )
    multis = f"{FIRST_MULTI},{FIRST_MULTI}"
    server.run("pg_resetwal", "-x", FIRST_XID, "-m", multis, "-O", FIRST_MEMBER, server.dir)
    with (server.dir / "pg_xact/0000").open("r+b") as segment:
        segment.truncate(32 * 8192)
    server.start().sql(NOISE, "create extension bloom")
    server.stop()
    base = disk.dir / "base"
    shutil.copytree(server.dir, base, ignore=shutil.ignore_patterns("0000000100*"))
    give_to_postgres_user(base)
    start = server.last_checkpoint()

    server.configure(max_locks_per_transaction=60, **settings)
    server.start()
    steps = [control, heap, btree, hash_index, gin, gist, spgist, brin, other_storage]
    for step in [*steps, locks, transactions, databases, truncate_slrus, leave_prepared]:
        with server.connect() as session:
            step(server, session)
    server.stop()
    return History(server, base, start, server.last_checkpoint())


def run(session: Connection, script: str) -> None:
    for statement in script.split(";\n"):
        session.execute(statement)


def compress_with(session: Connection, method: str) -> None:
    """Images of pages that were there before a checkpoint follow, if they are on."""
    run(session, f"set wal_compression = {method};\n checkpoint")


def control(server: Postgres, session: Connection) -> None:
    def checkpoint_has(setting: bool) -> bool:
        session.execute("checkpoint")
        return bool(
            value(session, "select full_page_writes from pg_control_checkpoint()") == setting
        )

    wanted = value(session, "show full_page_writes") == "on"
    for setting in [not wanted, wanted]:
        run(session, f"alter system set full_page_writes = {setting};\n select pg_reload_conf()")
        wait_until(partial(checkpoint_has, setting), "full_page_writes to change")
    run(
        session,
        """select pg_create_restore_point('point');
        select pg_backup_start('backup', true);
        select pg_backup_stop(false);
        select pg_logical_emit_message(false, 'large', repeat('x', 100000));
        select pg_switch_wal()""",
    )


def heap(server: Postgres, session: Connection) -> None:
    run(
        session,
        """create table heap (id int primary key, n int, pad text) with (fillfactor = 70);
        insert into heap select i, 0, noise(i, 400) from generate_series(1, 150) i;
        vacuum freeze heap""",
    )
    compress_with(session, "pglz")
    run(
        session,
        """select from heap where id = 40 for update;
        update heap set n = 1 where id < 30;
        update heap set n = 2 where id < 30;
        update heap set id = id + 1000 where id between 60 and 110;
        insert into heap values (1, 0, ''), (500, 0, '') on conflict (id) do update set n = 3;
        vacuum freeze heap;
        insert into heap values (501, 0, noise(1, 9000));
        delete from heap where id > 90;
        vacuum heap;
        create table shrunk as select i, noise(i, 1500) from generate_series(1, 100) i;
        vacuum shrunk;
        delete from shrunk where i > 23;
        vacuum shrunk;
        insert into heap select i, 0, noise(i, 400) from generate_series(2000, 2100) i;
        create table copied (id int, pad text)""",
    )
    rows = "".join(f"{i}\t{hashlib.sha512(bytes([i])).hexdigest()}\n" for i in range(200))
    for before, options in [("truncate copied", "(freeze)"), ("select", "")]:
        with session.transaction():
            session.execute(before)
            with session.cursor().copy(f"copy copied from stdin {options}") as copy:
                copy.write(rows)
    run(
        session,
        """select pg_create_logical_replication_slot('slot', 'test_decoding');
        create table catalog (id int) with (user_catalog_table = true);
        insert into catalog values (1);
        update catalog set id = 2;
        vacuum full catalog;
        select pg_drop_replication_slot('slot')""",
    )


def btree(server: Postgres, session: Connection) -> None:
    run(
        session,
        """create table btree (id int, key text);
        create index on btree (id, key);
        create index on btree (key);
        insert into btree select i, noise(i, 1200) from generate_series(1, 200) i""",
    )
    compress_with(session, "zstd")
    run(
        session,
        """delete from btree where id < 199;
        vacuum btree;
        select txid_current();
        vacuum btree;
        select txid_current();
        vacuum btree;
        insert into btree select i, noise(i, 1200) from generate_series(300, 400) i;
        create table duplicates (id int, key int);
        create index on duplicates (key);
        insert into duplicates select i, i % 2 from generate_series(1, 900) i;
        delete from duplicates where id % 7 = 0;
        vacuum duplicates;
        insert into duplicates select i, i % 2 from generate_series(1, 100) i""",
    )
    kill_and_refill(session, "btree", "int", "i", "key > 0", 350)


def kill_and_refill(
    session: Connection, method: str, kind: str, key: str, test: str, rows: int
) -> None:
    """A scan marks a page's entries dead, and inserts then need their space."""
    table = f"killed_{method}"
    fill = f"insert into {table} select {key} from generate_series(1, {rows}) i"
    run(
        session,
        f"""create table {table} (key {kind});
        create index on {table} using {method} (key);
        {fill};
        delete from {table};
        select ctid from {table} where {test};
        {fill}""",
    )


def hash_index(server: Postgres, session: Connection) -> None:
    run(
        session,
        """create table hashed (id int, key int);
        vacuum hashed;
        create index on hashed using hash (key) with (fillfactor = 50);
        insert into hashed select i, case when i % 6 = 0 then i else 1 end
            from generate_series(1, 2000) i""",
    )
    compress_with(session, "lz4")
    run(
        session,
        """delete from hashed where id % 5 = 0;
        vacuum hashed;
        insert into hashed select i, i from generate_series(1, 500) i;
        delete from hashed where key = 1;
        vacuum hashed""",
    )
    kill_and_refill(session, "hash", "int", "1", "key = 1", 350)


def gin(server: Postgres, session: Connection) -> None:
    run(
        session,
        """create table words (id int, words text[]);
        create index words_gin on words using gin (words);
        insert into words select i, array[noise(i, 900), 'all'] from generate_series(1, 120) i;
        select gin_clean_pending_list('words_gin');
        delete from words where id % 2 = 0;
        vacuum words;
        create table postings (id int, keys int[])""",
    )
    # A posting tree of several pages takes many rows, whose own records need no images.
    session.execute("set wal_consistency_checking = ''")
    with session.cursor().copy("copy postings from stdin") as copy:
        copy.write("".join(f"{i}\t{{1}}\n" for i in range(17000)))
    run(
        session,
        """create index postings_gin on postings using gin (keys);
        insert into postings select 0, '{1,2}' from generate_series(1, 3000);
        delete from postings where id between 5000 and 16500;
        reset wal_consistency_checking;
        select gin_clean_pending_list('postings_gin');
        vacuum postings""",
    )


def gist(server: Postgres, session: Connection) -> None:
    fill = "insert into points select point(i, i), noise(i, 900) from generate_series(1, 150) i"
    run(
        session,
        f"""create table points (p point, pad text);
        create index on points using gist (p) include (pad);
        {fill};
        checkpoint;
        delete from points where p[0] > 20;
        vacuum points;
        select txid_current();
        vacuum points;
        {fill}""",
    )
    # Stock recovery fails its own check of a GiST DELETE record, over an unused flag.
    session.execute("set wal_consistency_checking = ''")
    kill_and_refill(session, "gist", "point", "point(i, i)", "key <@ box '(0,0),(999,999)'", 500)
    session.execute("vacuum killed_gist")


def spgist(server: Postgres, session: Connection) -> None:
    run(
        session,
        """create table trie (id int, key text);
        create index on trie using spgist (key);
        insert into trie values (0, 'root'), (0, null);
        delete from trie;
        vacuum trie;
        insert into trie select i, 'prefix' || noise(i, 600) from generate_series(1, 500) i;
        checkpoint;
        insert into trie select i, 'pre' || noise(i, 600) from generate_series(1, 100) i;
        delete from trie where id % 2 = 0;
        vacuum trie;
        select txid_current();
        vacuum trie""",
    )


def brin(server: Postgres, session: Connection) -> None:
    run(
        session,
        """create table ranges (id int, key text, pad text) with (fillfactor = 50);
        create index ranges_brin on ranges using brin (key) with (pages_per_range = 1);
        insert into ranges select i, noise(i, 100), noise(i, 1500) from generate_series(1, 140) i;
        select brin_summarize_new_values('ranges_brin');
        checkpoint;
        update ranges set key = 'z' || noise(id, 1000), pad = '' where id % 2 = 0;
        select brin_desummarize_range('ranges_brin', 3)""",
    )


def other_storage(server: Postgres, session: Connection) -> None:
    run(
        session,
        """create table blooms (a int, b int);
        create index on blooms using bloom (a, b);
        insert into blooms select i, i from generate_series(1, 50) i;
        delete from blooms where a < 20;
        vacuum blooms;
        create sequence counter;
        select nextval('counter') from generate_series(1, 70);
        create unlogged table scratch (id serial primary key, p point, keys int[]);
        create index on scratch using hash (id);
        create index on scratch using brin (id);
        create index on scratch using gist (p);
        create index on scratch using spgist (p);
        create index on scratch using gin (keys);
        vacuum full pg_tablespace""",
    )


def locks(server: Postgres, session: Connection) -> None:
    run(session, "create table locked (id int primary key, n int)")
    run(session, "insert into locked select i, 0 from generate_series(1, 20) i")
    with server.connect() as other, other.transaction():
        run(other, "select from locked where id > 1 for key share")
        run(other, "update locked set n = 1 where id = 1")
        for row in range(1, 21):
            run(session, f"select from locked where id = {row} for key share")
        run(session, "update locked set n = 2 where id = 2")
        run(other, "savepoint a;\n lock copied;\n insert into locked values (0, 0)")
        run(session, "checkpoint")


def transactions(server: Postgres, session: Connection) -> None:
    subtransactions = """do $$ begin for i in 1..70 loop
        begin insert into copied values (i); exception when others then end; end loop; end $$"""
    run(
        session,
        """select pg_replication_origin_create(unnest('{kept,dropped,moved}'::text[]));
        select pg_replication_origin_advance('dropped', '1/1');
        select pg_replication_origin_advance('moved', '5/5');
        select pg_replication_origin_advance('moved', '4/4');
        select pg_replication_origin_drop('dropped');
        select pg_replication_origin_session_setup('kept')""",
    )
    endings = ["commit", "rollback"]
    endings += [f"prepare transaction 'gid';\n {ending} prepared 'gid'" for ending in endings]
    for number, ending in enumerate(endings, 1):
        run(session, f"create table dropped_{number} (id int primary key)")
        session.execute("begin")
        session.execute(subtransactions)
        run(
            session,
            f"""select pg_replication_origin_xact_setup('{number}/A0', '2020-01-0{number}');
            drop table dropped_{number};
            create table created_{number} (id int);
            {ending}""",
        )


def databases(server: Postgres, session: Connection) -> None:
    run(
        session,
        """create tablespace space location '';
        create tablespace unused location '';
        drop tablespace unused;
        alter index btree_key_idx set tablespace space;
        create database logged strategy wal_log;
        create database copied template logged strategy file_copy;
        alter database copied set tablespace space;
        drop database logged""",
    )


def truncate_slrus(server: Postgres, session: Connection) -> None:
    run(session, "alter database template0 allow_connections true")
    for (database,) in session.execute("select datname from pg_database").fetchall():
        server.sql("vacuum freeze", dbname=database)


def leave_prepared(server: Postgres, session: Connection) -> None:
    run(
        session,
        """begin;
        savepoint a;
        drop table locked;
        create table prepared (id int);
        prepare transaction 'left'""",
    )
