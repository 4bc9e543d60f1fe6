"""The page server and a stock server in recovery replay the same WAL, and must agree."""

import re
import shutil
import struct

import pytest

from fixtures.oracle import PageOracle, files_in
from fixtures.pageserver import PAGE_SIZE, Fork, Rel, Slru
from fixtures.paths import give_to_postgres_user, stock_pg
from fixtures.postgres import value
from fixtures.wait import format_lsn, parse_lsn, wait_until
from fixtures.wire import FrameError

STATE_FILE = re.compile(r".*pg_filenode\.map|.*PG_VERSION|pg_twophase/.*")


@pytest.fixture
def pageserver(pageserver):
    """Its disk holds a small part of the data, so that most reads go to the object store."""
    pageserver.stop()
    pageserver.flags = ("--disk-megabytes=8", "--upload-seconds=1")
    return pageserver.start()


class Oracle(PageOracle):
    """Stock recovery from the first state, taken from one LSN to the next."""

    def __init__(self, plain, primary, branch):
        self.primary, self.branch = primary, branch
        server = plain.new("oracle", stock_pg())
        (plain.dir / "first-state").rename(server.dir)
        super().__init__(server)
        (self.server.dir / "recovery.signal").touch()
        give_to_postgres_user(self.server.dir)
        server.configure(restore_command=f"cp {primary.dir}/pg_wal/%f %p 2>/dev/null")
        self.bundles = []

    def mark(self):
        """Picks an LSN to compare at. Recovery writes its files only after a checkpoint."""
        self.primary.sql("checkpoint")
        self.bundles.append(self.branch.bundle(parse_lsn(self.primary.flush_wal())))

    def compare_all(self):
        """By now the page server retains only the chosen LSNs, and every other is a branch's."""
        self.branch.wait_for(parse_lsn(self.primary.flush_wal()))
        lsns = [bundle.lsn for bundle in self.bundles]
        children = {lsn: self.branch.fork(lsn) for lsn in lsns[1::2]}
        self.branch.retain(lsns[-1], lsns[::2])
        self.branch.await_collection(lsns[-1])
        for bundle in self.bundles:
            assert not self.branch.status()["halted"]
            with children.get(bundle.lsn, self.branch).connect() as client:
                self.compare_at(client, bundle.lsn)
            self.compare_bundle(bundle)

    def compare_bundle(self, bundle):
        files = files_in(self.server.dir)
        expected = {n: path.read_bytes() for n, path in files.items() if STATE_FILE.fullmatch(n)}
        assert {n: data for n, data in bundle.files.items() if STATE_FILE.fullmatch(n)} == expected
        folders = {name for name, path in files.items() if path.is_dir()}
        assert set(bundle.directories) - {"pg_csn"} == folders
        origins = "pg_logical/replorigin_checkpoint"
        assert bundle.files.get(origins, b"")[:-4][4:] == files[origins].read_bytes()[4:-4]

        unpacked = self.server.dir.with_name("bundle")
        (unpacked / "global").mkdir(parents=True, exist_ok=True)
        (unpacked / "global/pg_control").write_bytes(bundle.files["global/pg_control"])
        ours = self.server.control_data(unpacked)
        theirs = self.server.control_data()
        assert ours["Database cluster state"] == "shut down"
        assert ours["Latest checkpoint's REDO location"] == format_lsn(bundle.lsn)
        # A checkpoint of a stock primary has its own idea of these.
        own = "state|last modified|location|REDO|NextOID|oldestActiveXID|Min recovery"
        compared = [name for name in theirs if not re.search(own, name)]
        assert {name: ours[name] for name in compared} == {name: theirs[name] for name in compared}


def share_locks(primary, table, rows):
    """Makes a multixact for each row."""
    with primary.connect() as first, primary.connect() as second:
        first.execute(f"begin; select from {table} for key share")
        second.execute(
            f"do $$ begin for i in 1..{rows} loop"
            f" perform from {table} where id = i for share; commit; end loop; end $$"
        )


@pytest.mark.parametrize(
    "settings",
    [{"full_page_writes": "off"}, {"wal_compression": "pglz"}],
    ids=["records", "compressed-images"],
)
def test_pages_sizes_slrus_and_bundles_equal_stock_recovery(plain, follow, settings):
    features = {"max_prepared_transactions": 5, "track_commit_timestamp": "on"}
    features["allow_in_place_tablespaces"] = "on"
    primary = plain.initdb("primary", stock_pg(), **features, **settings)
    plain.allow_log("unexpected directory entry .* found in pg_tblspc")
    primary.start().sql(
        "create tablespace early location ''",
        "create table old tablespace early as select generate_series(1, 1000) as id",
        "create unlogged table old_unlogged as select generate_series(1, 1000) as id",
        "select pg_replication_origin_create('old'), pg_replication_origin_advance('old', '1/8')",
        "begin; insert into old values (0); prepare transaction 'early'",
    )
    primary.stop()
    branch = follow(primary, reverse="wal_compression" in settings)
    oracle = Oracle(plain, primary, branch)

    primary.sql(
        "create table t (id int primary key, words text[], at point, n int, body text)",
        "create index on t using gin (words)",
        "create index on t using gist (at)",
        "create index on t using spgist (at)",
        "create index on t using hash (n)",
        "create index on t using brin (n)",
        "insert into t select i, array[(i % 97)::text], point(i, i % 13), i % 500"
        " from generate_series(1, 4000) i",
        "update t set body = (select string_agg(md5(i::text), '') from generate_series(1, 300) i)"
        " where id <= 5",
        "create unlogged table unlogged (id serial primary key)",
        "create sequence s; select nextval('s') from generate_series(1, 100)",
        "create table doomed as select generate_series(1, 5000) as id",
        "vacuum freeze t, doomed",
        "begin; insert into doomed values (1); savepoint s; insert into doomed values (2);"
        " prepare transaction 'late'",
    )
    share_locks(primary, "t", 2100)
    oracle.mark()

    primary.sql(
        "commit prepared 'early'",
        "rollback prepared 'late'",
        "update t set n = n + 1 where id % 3 = 0",
        "delete from t where id > 1500",
        "vacuum t",
        "drop table doomed",
        "begin; create table never as select 1; rollback",
        "vacuum full pg_class",
        "vacuum full pg_database",
        "create tablespace later location ''",
        "alter table old set tablespace later",
        "create database logged strategy wal_log",
        "select pg_replication_origin_create('new'), pg_replication_origin_session_setup('new')",
        "begin; select pg_replication_origin_xact_setup('2/10', now());"
        " insert into old values (1); commit",
        "select pg_switch_wal()",
    )
    primary.sql(
        "create table t as select generate_series(1, 3000) as id",
        "create unlogged table u (id int primary key)",
        dbname="logged",
    )
    primary.sql("create database copied template logged strategy file_copy")
    primary.sql("delete from t", dbname="logged")
    oracle.mark()

    primary.sql(
        "insert into t select i, '{x}', point(i, i), i from generate_series(5000, 7000) i",
        "drop database logged",
        "drop tablespace early",
        "alter database copied set tablespace later",
        "select pg_replication_origin_drop('old')",
    )
    primary.sql("update t set id = -id", dbname="copied")
    oracle.mark()
    oracle.compare_all()


def test_truncated_slrus_and_limits_equal_stock_recovery_across_wraparound(plain, follow):
    """Starts a little before the end of a segment, and of the range, of every counter."""
    primary = plain.initdb("primary", stock_pg(), track_commit_timestamp="on")
    plain.allow_log("must be vacuumed within", "as a failsafe", "cutoff for removing and freezing")

    def freeze_all():
        primary.run("vacuumdb", "--all", "--freeze", "--maintenance-db", primary.url)

    primary.start().sql("alter database template0 allow_connections true")
    for xid in [2**31 - 2**25, 2**32 - 2**26, 2**32 - 300]:
        freeze_all()
        primary.stop()
        oldest = primary.control_data()["Latest checkpoint's oldestXID"]
        primary.run("pg_resetwal", "-x", xid, "-u", oldest, "-c", f"{xid},{xid}", primary.dir)
        for folder, per_segment in [("pg_xact", 2**20), ("pg_commit_ts", 819 * 32)]:
            (primary.dir / folder / f"{xid // per_segment:04X}").write_bytes(bytes(32 * PAGE_SIZE))
        give_to_postgres_user(primary.dir)
        primary.configure(autovacuum_freeze_max_age=2_000_000_000)
        primary.start()
    primary.stop()
    multi, offset = 65536 - 100, 1636 * 32 - 100
    primary.run("pg_resetwal", "-m", f"{multi},{multi}", "-O", offset, primary.dir)
    for folder in ["offsets", "members"]:
        (primary.dir / "pg_multixact" / folder / "0000").write_bytes(bytes(32 * PAGE_SIZE))
    branch = follow(primary)
    oracle = Oracle(plain, primary, branch)

    primary.sql("create table t as select generate_series(1, 600) as id")
    with primary.begin() as session:
        before = int(value(session, "select pg_current_xact_id()::text"))
        session.execute("commit")
    share_locks(primary, "t", 600)
    after = int(primary.value("select pg_current_xact_id()::text"))
    assert before < 2**32 < after
    oracle.mark()
    freeze_all()
    oracle.mark()
    oracle.compare_all()

    old, new = (bundle.lsn for bundle in oracle.bundles)
    with branch.connect() as client:
        assert 0 < client.csn(before, old) < client.csn(after, old) <= old
        # The CSN log is cut with the commit log.
        assert (client.csn(before, new), client.csn(after, new)) == (0, client.csn(after, old))
        for slru, entry, per_page in [
            (Slru.XACT, before, 32768),
            (Slru.COMMIT_TS, before, 819),
            (Slru.MULTIXACT_OFFSETS, multi, 2048),
            (Slru.MULTIXACT_MEMBERS, offset, 1636),
        ]:
            assert client.slru_page(slru, entry // per_page, old), slru
            assert client.slru_page(slru, entry // per_page, new) is None, slru


def next_and_oldest_running(bundle):
    return struct.unpack_from("<I52xI", bundle.files["global/pg_control"], 64)


def test_csns_locks_and_the_oldest_running_xid(plain, follow):
    primary = plain.initdb("primary", stock_pg(), max_prepared_transactions=5)
    primary.start().sql("create table a (); create table b (); create table c (i int)")
    a, b, c = (primary.value(f"select '{name}'::regclass::int") for name in "abc")
    current_xid = "select pg_current_xact_id()::text::int"
    primary.sql("begin; lock a; prepare transaction 'a'")
    early = primary.value("select transaction::text::int from pg_prepared_xacts")
    committed_early = primary.value(current_xid)
    primary.stop()
    branch = follow(primary)

    def now():
        return branch.bundle(parse_lsn(primary.flush_wal()))

    first = now()
    assert first.locks() == {(early, 5, a)}
    assert next_and_oldest_running(first)[1] == early

    with primary.begin() as big, primary.connect() as doomed:
        top = value(big, current_xid)
        big.execute("savepoint s; lock b; rollback to s; release s")
        big.execute(
            "do $$ begin for i in 1..3000 loop begin insert into c values (i);"
            " exception when others then end; end loop; end $$"
        )
        last = value(big, "select max(xmin::text::int) from c")
        doomed.execute("begin; savepoint s; lock b")
        primary.sql("commit prepared 'a'")
        during = now()
        assert during.locks() == {(last + 2, 5, b)}
        assert next_and_oldest_running(during) == (last + 3, top)

        big.execute("commit")
        committed = now()
        assert next_and_oldest_running(committed) == (last + 3, last + 1)
        doomed.execute("prepare transaction 'b'")

    # This transaction goes down with its server, and never gets an abort record.
    crashed = primary.begin("lock c")
    assert now().locks() == {(last + 1, 5, b), (last + 3, 5, c)}
    plain.allow_log("terminating connection", "was not properly shut down")
    primary.stop(immediate=True)
    crashed.close()
    primary.start()
    restarted = now()
    assert restarted.locks() == {(last + 1, 5, b)}
    assert next_and_oldest_running(restarted) == (last + 4, last + 1)
    primary.sql("rollback prepared 'b'")
    idle = now()
    assert (idle.locks(), next_and_oldest_running(idle)) == (set(), (last + 4, last + 4))

    wal = primary.dir / "pg_wal"
    span = ["-s", format_lsn(during.lsn), "-e", format_lsn(committed.lsn)]
    records = primary.run("pg_waldump", "-p", wal, *span).splitlines()
    [at] = [at for at, line in enumerate(records) if "desc: COMMIT" in line]
    commit_end = parse_lsn(re.search(r"lsn: (\S+),", records[at + 1])[1])
    commit_end -= 24 if commit_end % PAGE_SIZE == 24 else 0
    with branch.connect() as client:
        for xid in [top, top + 1500, last]:
            assert client.csn(xid, commit_end - 8) == 0
            assert client.csn(xid, commit_end) == client.csn(xid, idle.lsn) == commit_end
        for never_committed in [top + 1, last + 1, last + 100_000]:
            assert client.csn(never_committed, idle.lsn) == 0
        # It crashed while an older one was prepared.
        assert client.csn(last + 3, idle.lsn) == 2**64 - 1
        assert 0 < client.csn(committed_early, first.lsn) < first.lsn
        assert first.lsn < client.csn(early, idle.lsn) < during.lsn
        with pytest.raises(FrameError, match="FAILED: .* history begins at"):
            client.csn(top, 8)


def test_sigkill_and_a_lost_disk_lose_nothing(plain, follow, pageserver):
    primary = plain.initdb("primary", stock_pg(), full_page_writes="off")
    branch = follow(primary)
    oracle = Oracle(plain, primary, branch)
    pageserver.stop()
    pageserver.flags = ("--memory-mb=64",)
    pageserver.start()
    start = branch.ingested()

    def resumed_at():
        def found():
            run = pageserver.log.read_text().rpartition("stopping\n")[2]
            starts = run.count("serving pages")
            return re.findall(r"following \S+ from (\S+)", run)[starts - 1 :]

        return parse_lsn(wait_until(found, "ingest")[-1])

    primary.sql("create table t (id int, body text)")
    for step in range(2):
        primary.sql("insert into t select i, repeat('x', 1500) from generate_series(1, 4000) i")
        branch.wait_for(parse_lsn(primary.flush_wal()))
        pageserver.call("POST", "/v1/upload")
        primary.sql(f"update t set id = id + 1 where id % 100 = {step}")
        branch.wait_for(parse_lsn(primary.flush_wal()))
        pageserver.stop(kill=True)
        pageserver.start()
    assert start < resumed_at() < parse_lsn(primary.flush_wal())
    oracle.mark()

    lsn = oracle.bundles[-1].lsn
    pageserver.stop()
    # The comparison waits for a collection, which takes an upload interval.
    pageserver.flags += ("--upload-seconds=1",)
    pageserver.start()
    assert resumed_at() >= lsn
    oracle.compare_all()

    pageserver.stop()
    shutil.rmtree(pageserver.dir)
    pageserver.start().attach(branch.tenant, branch.id, [f"127.0.0.1:{primary.port}"])
    branch.wait_for(lsn)
    with branch.connect() as client:
        oracle.compare_relations(client, lsn)


def records_applied(pageserver):
    metrics = pageserver.call("GET", "/metrics").body.decode()
    return int(metrics.partition("\nflint_pageserver_redo_records_total ")[2].split()[0])


def test_a_long_chain_of_records_leaves_an_image(plain, follow, pageserver):
    primary = plain.initdb("primary", stock_pg(), full_page_writes="off")
    branch = follow(primary)
    primary.sql("create table t (i int)")
    table = Rel(1663, 5, primary.value("select pg_relation_filenode('t')"))
    primary.sql("insert into t select generate_series(1, 50)")
    earlier = parse_lsn(primary.flush_wal())
    primary.sql("insert into t select generate_series(51, 100)")
    later = parse_lsn(primary.flush_wal())

    def read(lsn):
        with branch.connect() as client:
            return client.read(table, Fork.MAIN, 0, 1, lsn)[0]

    page = read(later)
    assert records_applied(pageserver) >= 100
    pageserver.stop()
    pageserver.start()
    assert read(later) == page
    assert records_applied(pageserver) == 0
    (lower,) = struct.unpack_from("<H", read(earlier), 12)
    assert (lower - 24) // 4 == 50
