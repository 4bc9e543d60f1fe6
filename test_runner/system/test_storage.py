"""Relations on remote storage: sizes, truncation, unlogged tables and whole databases."""

import psycopg
import pytest

from fixtures import events
from fixtures.computes import counter, evict, relation_files, restart_primary, running
from fixtures.postgres import value


def test_sizes_survive_a_tiny_relation_cache(cluster):
    tiny = {"flint.relation_cache_entries": 1}
    primary = restart_primary(cluster, **tiny)
    replica = cluster.start("replica", **tiny)
    tables = [f"t{number}" for number in range(20)]
    with primary.connect() as session:
        for table in tables:
            session.execute(f"create table {table} (k int)")
        for _ in range(2):
            for table in tables:
                # COPY extends by more blocks than it fills, and WAL does not tell.
                with session.cursor().copy(f"copy {table} from stdin") as copy:
                    copy.write("1\n" * 5000)
    assert list((primary.dir / "flint/sizes").iterdir())

    replica.catch_up(primary)
    evict(primary)
    for compute in primary, replica:
        assert [compute.value(f"select count(*) from {name}") for name in tables] == [10000] * 20


def test_truncated_blocks_do_not_come_back(cluster, primary):
    primary.sql("create extension pg_visibility")
    primary.sql("create table t as select k from generate_series(1, 50000) k", "vacuum t")
    replica = cluster.start("replica", hot_standby_feedback="off")
    assert replica.value("select count(*) from t") == 50000
    size = primary.value("select pg_relation_size('t')")

    primary.sql("delete from t where k > 1000", "vacuum t")
    assert primary.value("select pg_relation_size('t')") < size / 10
    primary.sql("insert into t select -k from generate_series(1, 20000) k")
    replica.catch_up(primary)

    evict(primary)
    for compute in primary, replica, cluster.start("new"):
        assert compute.sql("select count(*), max(k) from t") == [(21000, 1000)]
        assert compute.sql("select * from pg_check_visible('t')") == []


def test_free_space_is_remembered_across_a_restart(cluster, primary):
    primary.sql(
        "create table t as select k from generate_series(1, 50000) k",
        "delete from t where k % 2 = 0",
        "vacuum t",
    )
    size = primary.value("select pg_relation_size('t')")
    primary = restart_primary(cluster)
    primary.sql("insert into t select generate_series(1, 20000)")
    assert primary.value("select pg_relation_size('t')") == size


def test_unlogged_and_temporary_tables_are_local(cluster):
    primary = restart_primary(cluster)
    with primary.connect() as session:
        session.execute("create unlogged table t (k serial primary key, v text)")
        session.execute("create temporary table scratch as select generate_series(1, 10000)")
        session.execute("insert into t (v) select 'old' from scratch")
        evict(primary)
        assert value(session, "select count(*) from t where k > 0") == 10000
    assert relation_files(primary)

    events.crash(cluster, primary)
    assert primary.sql("insert into t (v) values ('new')", "select * from t") == [(1, "new")]
    primary.sql("alter table t set logged")
    assert restart_primary(cluster).sql("select * from t where k = 1") == [(1, "new")]


@pytest.mark.parametrize("strategy", ["wal_log", "file_copy"])
def test_create_and_drop_database(cluster, strategy):
    primary = cluster.primary
    replica = cluster.start("replica")
    primary.sql("create database original")
    primary.sql("create table t as select generate_series(1, 1000) k", dbname="original")
    primary.sql(f"create database copy template original strategy {strategy} oid 50000")
    primary.sql("delete from t", dbname="original")
    primary.sql("insert into t values (0)", dbname="copy")
    replica.catch_up(primary)
    for compute in primary, replica:
        assert compute.value("select count(*) from t", dbname="copy") == 1001
        assert compute.value("select pg_database_size('copy')") > 5 << 20

    # Nothing of the first database with this OID may show in the second.
    primary.sql("drop database copy")
    primary.sql(f"create database copy template original strategy {strategy} oid 50000")
    replica.catch_up(primary)
    for compute in replica, restart_primary(cluster):
        assert compute.value("select count(*) from t", dbname="copy") == 0


@pytest.mark.parametrize("io_method", ["sync", "worker", "io_uring"])
def test_sequential_scan_is_ranged_and_read_ahead(cluster, io_method):
    cluster.primary.sql("create table t as select generate_series(1, 400000) k", "vacuum t")
    primary = restart_primary(cluster, io_method=io_method, max_parallel_workers_per_gather=0)
    pages = primary.value("select pg_relation_size('t') / 8192")
    before = counter(primary, "page_requests")
    assert primary.value("select count(*) from t") == 400000
    assert counter(primary, "page_requests") - before < pages / 8
    assert counter(primary, "read_ahead_pages_used") > pages * 0.9


def test_index_scan_in_the_tables_order_is_read_ahead(cluster):
    cluster.primary.sql(
        "create table t as select generate_series(1, 400000) k, 1 n", "create index on t (k)"
    )
    by_index = {"enable_seqscan": "off", "enable_bitmapscan": "off"}
    primary = restart_primary(cluster, **by_index, max_parallel_workers_per_gather=0)
    pages = primary.value("select pg_total_relation_size('t') / 8192")
    before = counter(primary, "page_requests")
    assert primary.value("select sum(n) from t where k > 0") == 400000
    assert counter(primary, "page_requests") - before < pages / 8


@pytest.mark.parametrize(
    "statement", ["select sum(k) from t where k % 1000 = 0", "vacuum (index_cleanup on) t"]
)
def test_scattered_blocks_are_read_ahead(cluster, statement):
    cluster.primary.sql(
        "create table t with (autovacuum_enabled = off) as select generate_series(1, 2000000) k",
        "create index on t (k) where k % 1000 = 0",
        "vacuum (freeze) t",
        "delete from t where k % 20000 = 0",
    )
    bitmap_only = {"enable_seqscan": "off", "enable_indexscan": "off"}
    primary = restart_primary(cluster, **bitmap_only, max_parallel_workers_per_gather=0)
    primary.sql(statement)
    assert counter(primary, "read_ahead_pages_used") > (80 if "vacuum" in statement else 1900)


def test_page_that_changed_after_it_was_read_ahead(cluster):
    cluster.primary.sql(
        "create extension pg_prewarm",
        "create table t with (fillfactor = 40) as select generate_series(1, 1000) k, 0 as v",
    )
    primary = restart_primary(cluster, autovacuum="off")
    with primary.connect() as reader:
        # Replies come in order, so the second statement has the first one's pages received.
        reader.execute("select pg_prewarm('t', 'prefetch')")
        reader.execute("select pg_database_size('postgres')")
        primary.sql("update t set v = 1")
        evict(primary, "t")
        assert value(reader, "select sum(v) from t") == 1000


def test_row_locks_and_commit_times_are_read_from_storage(cluster):
    primary = restart_primary(cluster, track_commit_timestamp="on")
    primary.sql("create table t (k int primary key, v int)", "insert into t values (1, 0)")
    with primary.begin("select from t for key share"):
        # The old row's xmax is now a multixact, and only its members tell that it is dead.
        primary.sql("update t set v = 1")
        row = "select v, pg_xact_commit_timestamp(xmin) from t"
        expected = primary.sql(row)
        assert expected[0][1] is not None
        assert cluster.start("replica").sql(row) == expected
    assert restart_primary(cluster).sql(row) == expected


def test_what_would_be_lost_is_refused(cluster):
    primary = cluster.primary
    for statement, cause in {
        "create tablespace s location '/nonexistent'": "tablespaces outside the data directory",
        "select pg_backup_start('backup', true)": "cannot take a base backup",
    }.items():
        cluster.allow_log(cause)
        with pytest.raises(psycopg.errors.FeatureNotSupported, match=cause):
            primary.sql(statement)

    # A connection for logical replication takes the physical commands too.
    cluster.allow_log("cannot stream physical WAL")
    start = primary.value("select pg_current_wal_flush_lsn()::text")
    for command in "BASE_BACKUP", f"START_REPLICATION PHYSICAL {start}":
        with pytest.raises(psycopg.errors.FeatureNotSupported, match="remote storage"):
            primary.sql(command, replication="database")
    assert "pg_receivewal" in cluster.error("endpoint", "start", "primary", "-c", "archive_mode=on")


def test_dropping_an_unlogged_table_that_was_not_used_since_the_start(cluster):
    tables = [f"t{number}" for number in range(30)]
    creations = [f"create unlogged table {name} (k serial primary key)" for name in tables]
    cluster.primary.sql(*creations)
    primary = restart_primary(cluster)
    for name in tables:
        primary.sql(f"drop table {name}")
    assert primary.value("select count(*) from pg_class where relpersistence = 'u'") == 0


def test_base_backup_of_a_compute_is_refused(cluster, work_dir):
    cluster.allow_log("no pg_hba.conf entry for replication")
    with running("pg_basebackup", "-d", cluster.primary.url, "-D", work_dir / "backup") as backup:
        assert "replication connection" in backup.communicate()[0]
