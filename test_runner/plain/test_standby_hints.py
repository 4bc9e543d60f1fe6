"""LP_DEAD hints that a hot standby with a plain disk sets in indexes."""

import pytest

from fixtures.hints import BTREE, DEAD_ROWS, HASH, KINDS, SETTINGS, delete, last_run_buffers
from fixtures.postgres import PlainDisk, Postgres, snapshot, value

each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)


def start_primary(plain: PlainDisk, checksums: bool = True, **settings: object) -> Postgres:
    streaming = {"wal_keep_size": "256MB", "wal_retrieve_retry_interval": "50ms"}
    primary = plain.initdb("primary", **streaming, **SETTINGS, **settings)
    if not checksums:
        primary.run("pg_checksums", "--disable", "--no-sync", primary.dir)
    primary.start().sql("create extension pageinspect", "create extension amcheck")
    return primary


@pytest.fixture
def primary(plain):
    return start_primary(plain)


@pytest.fixture
def standby(plain, primary):
    return plain.standby(primary)


def allow_hints(primary: Postgres, standby: Postgres) -> None:
    """Catches up, and moves minRecoveryPoint past all changes so far."""
    primary.sql("select pg_log_standby_snapshot()")
    standby.catch_up(primary)


@each_kind
@pytest.mark.parametrize(
    ("checksums", "pruned"), [(True, False), (False, False), (True, True)], ids=str
)
def test_dead_head_is_skipped(plain, kind, checksums, pruned):
    primary = start_primary(plain, checksums)
    standby = plain.standby(primary)
    kind.create_dead_head(primary)
    if pruned:
        primary.sql("vacuum (index_cleanup off) t")
    allow_hints(primary, standby)

    off = "set standby_index_hints = off"
    unhinted = kind.head_buffers(standby, off)
    assert kind.marks(standby) == (False, 0)
    assert kind.head_buffers(standby) <= kind.head_buffers(primary) < unhinted / 2
    assert kind.count(standby) == 10
    assert kind.head_buffers(standby, off) == unhinted


def test_planner_probes_set_and_use_hints(primary, standby):
    BTREE.create_dead_head(primary)
    allow_hints(primary, standby)

    # Each probe of the index's low end gives up after 100 heap pages, and the next goes on.
    probing = "select from t where k < 2 limit 0"
    for _ in range(DEAD_ROWS // 100 + 10):
        standby.sql(f"explain {probing}")
    assert 0 < last_run_buffers(standby, probing, part="Planning") < 100


def test_posting_lists_take_hints(primary, standby):
    primary.sql(
        "create table t as select k % 10 + 1 as k from generate_series(1, 1000) k",
        "create index i on t (k)",
    )
    delete(primary, "k <= 3 or k = 4 and ctid < '(2,1)'")
    allow_hints(primary, standby)
    assert BTREE.count(standby) == BTREE.count(standby) == BTREE.count(primary)
    assert BTREE.marks(standby) == (True, 3)


@each_kind
def test_hints_pass_the_consistency_check(plain, kind):
    primary = start_primary(plain, wal_consistency_checking=kind.method)
    standby = plain.standby(primary)
    kind.create_table(primary)
    delete(primary, "k <= 30")
    allow_hints(primary, standby)
    assert kind.count(standby) == 70
    primary.sql("insert into t values (101)")
    standby.catch_up(primary)
    assert kind.marks(standby) == (True, 30)
    assert kind.count(standby) == 71


def test_amcheck_and_pageinspect_know_the_flag(primary, standby):
    BTREE.create_table(primary)
    primary.sql(
        "create index g on t using gist (point(k, k))", "create index h on t using hash ((k * 0))"
    )
    standby.catch_up(primary)
    check = "select bt_index_check('i', heapallindexed => true)"
    with snapshot(standby) as old:
        delete(primary, "k <= 30")
        primary.sql("checkpoint")
        assert BTREE.count(primary) == 70
        allow_hints(primary, standby)
        assert BTREE.marks(standby) == (False, 30)
        old.execute(check)

    assert [kind.count(standby) for kind in KINDS] == [70] * 3
    standby.sql(check)
    assert standby.value("select btpo_flags from bt_page_stats('i', 1)") & BTREE.flag
    gist_flags = standby.value("select flags from gist_page_opaque_info(get_raw_page('g', 0))")
    assert "standby_safe" in gist_flags
    hash_flags = """select bit_or((hash_page_stats(page)).hasho_flag)
                    from generate_series(1, pg_relation_size('h') / 8192 - 1) n,
                         get_raw_page('h', n) page
                    where hash_page_type(page) = 'bucket'"""
    assert standby.value(hash_flags) & HASH.flag


@each_kind
def test_own_hints_respect_an_old_snapshot(primary, standby, kind):
    kind.create_table(primary)
    delete(primary, "k <= 10")
    standby.catch_up(primary)
    old = snapshot(standby)
    delete(primary, "k <= 30")
    allow_hints(primary, standby)

    assert kind.count(standby) == 70
    assert kind.marks(standby) == (True, 10)
    assert kind.count(old) == 90


@each_kind
def test_hints_of_the_primary_are_ignored_then_cleared(primary, standby, kind):
    kind.create_table(primary)
    delete(primary, "k <= 10")
    standby.catch_up(primary)
    old = snapshot(standby)
    delete(primary, "k <= 30")
    primary.sql("checkpoint")
    assert kind.count(primary) == 70
    allow_hints(primary, standby)

    assert kind.marks(standby) == (False, 30)
    assert kind.count(old) == 90
    assert kind.marks(standby) == (True, 10)
    assert kind.count(old) == 90


@pytest.mark.parametrize(
    "logs_an_image", ["insert into t values (0)", "alter index i set tablespace elsewhere"]
)
@each_kind
def test_flagged_image_from_a_promoted_standby(plain, kind, logs_an_image):
    primary = start_primary(plain, allow_in_place_tablespaces="on")
    middle = plain.standby(primary, "middle")
    standby = plain.standby(middle)
    primary.sql("create tablespace elsewhere location ''")
    kind.create_table(primary)
    standby.catch_up(primary)
    old = snapshot(standby)
    delete(primary, "k <= 30")
    allow_hints(primary, middle)
    assert kind.count(middle) == 70

    middle.promote()
    middle.sql("checkpoint", logs_an_image)
    standby.catch_up(middle)
    assert kind.marks(middle) == (True, 30)
    assert kind.count(old) == 100


@each_kind
def test_primary_drops_the_flag_when_it_hints(primary, standby, kind):
    kind.create_table(primary)
    delete(primary, "k <= 10")
    allow_hints(primary, standby)
    old = snapshot(standby)
    assert kind.count(old) == 90

    standby.promote()
    delete(standby, "k <= 30")
    assert kind.count(standby) == 70
    assert kind.marks(standby) == (True, 10)
    assert kind.count(old) == 90
    old.execute("commit")
    assert kind.count(standby) == 70
    assert kind.marks(standby) == (False, 30)


@each_kind
def test_snapshot_from_before_promotion_ignores_inherited_hints(primary, standby, kind):
    kind.create_table(primary)
    standby.catch_up(primary)
    old = snapshot(standby)
    name = value(old, "select pg_export_snapshot()")
    delete(primary, "k <= 30")
    primary.sql("checkpoint")
    assert kind.count(primary) == 70
    standby.catch_up(primary)

    standby.promote()
    assert kind.marks(standby) == (False, 30)
    assert kind.count(old) == 100
    with standby.connect() as importer:
        importer.execute("begin isolation level repeatable read")
        importer.execute(f"set transaction snapshot '{name}'")
        assert kind.count(importer) == 100

    # An insert into a full page would rather delete its marked entries than split it.
    standby.sql("insert into t select generate_series(101, 1000)")
    assert kind.count(old) == 100


def test_posting_list_split_revives_a_hinted_entry(plain):
    primary = start_primary(plain, wal_consistency_checking="btree")
    standby = plain.standby(primary)
    primary.sql("create table t (k int)", "insert into t values (1), (2), (1), (1)")
    delete(primary, "k = 2")
    primary.sql("vacuum t", "create index i on t (k)")
    delete(primary, "k = 1")
    allow_hints(primary, standby)
    assert BTREE.count(standby) == 0
    assert BTREE.marks(standby) == (True, 1)

    assert primary.value("insert into t values (1) returning ctid") == "(0,2)"
    standby.catch_up(primary)
    assert BTREE.count(standby) == 1


def test_pinned_scan_does_not_hint_a_recycled_tid(primary, standby):
    primary.sql(
        # One row to a heap page.
        "create table t (k int, pad text default repeat('x', 500)) with (fillfactor = 10)",
        "create index i on t (k)",
        "insert into t values (1000), (1001), (-2), (-1)",
    )
    delete(primary, "k = 1000")
    allow_hints(primary, standby)
    reader = standby.begin("declare c cursor for select k from t where k >= 1000 order by k")
    assert value(reader, "fetch c") == 1001
    # Keeps vacuum from marking the new rows all-visible, which would cancel the reader.
    holder = snapshot(primary)

    # The dead entry moves off the pinned page and is vacuumed; its TID comes back to that page.
    primary.sql("insert into t select generate_series(1, 500)", "vacuum (index_cleanup on) t")
    assert primary.value("insert into t values (0) returning ctid") == "(0,1)"
    standby.catch_up(primary)
    reader.execute("close c")
    assert standby.value("select count(*) from t where k = 0") == 1
    holder.close()


@each_kind
def test_standby_that_restarts_before_a_deletion_finds_the_rows(plain, kind):
    primary = start_primary(plain, checksums=False)
    primary.sql("create extension pg_buffercache")
    kind.create_table(primary)
    # Off for the server, so that running-xacts records leave minRecoveryPoint alone.
    standby = plain.standby(primary, standby_index_hints="off")
    primary.sql("select pg_create_restore_point('before')")
    delete(primary, "k <= 30")
    primary.sql("vacuum (index_cleanup off, truncate off) t")
    standby.catch_up(primary)
    assert (
        standby.value(
            "set standby_index_hints = on", f"select count(k) from t where {kind.every_row}"
        )
        == 70
    )
    standby.sql("select pg_buffercache_evict_relation('i')")

    standby.stop(immediate=True)
    standby.configure(standby_index_hints="on", recovery_target_name="before")
    assert kind.count(standby.start()) == 100


@each_kind
def test_rewound_standby_keeps_no_hints_from_the_lost_timeline(plain, primary, standby, kind):
    successor = plain.standby(primary, "successor")
    kind.create_table(primary)
    primary.sql("checkpoint")
    successor.catch_up(primary)
    successor.promote()
    successor.sql("checkpoint")
    delete(primary, "k <= 30")
    allow_hints(primary, standby)
    assert kind.count(standby) == 70
    assert kind.marks(standby) == (True, 30)

    standby.stop()
    standby.run("pg_rewind", "-D", standby.dir, "--source-server", successor.url, "-R", "-N")
    standby.start().catch_up(successor)
    assert kind.count(standby) == 100


@pytest.mark.parametrize("promoted", [False, True])
def test_hash_split_loses_no_marked_entry(plain, promoted):
    primary = start_primary(plain, enable_hashjoin="off", enable_mergejoin="off")
    middle = plain.standby(primary, "middle")
    standby = plain.standby(middle)
    primary.sql(
        "create table t as select k from generate_series(1, 100) k",
        "create index i on t using hash (k) with (fillfactor = 20)",
    )
    standby.catch_up(primary)
    lookups = "select sum((select count(*) from t where k = n)) from generate_series(1, 100) n"
    with snapshot(standby) as old:
        delete(primary, "k <= 30")
        allow_hints(primary, middle)
        writer = middle if promoted else primary
        assert writer.value(lookups) == 70
        assert HASH.marks(writer) == (promoted, 30)
        if promoted:
            middle.promote()
        size = writer.value("select pg_relation_size('i')")
        writer.sql("checkpoint", "insert into t select generate_series(101, 8000)")
        assert writer.value("select pg_relation_size('i')") > 2 * size
        standby.catch_up(writer)
        assert value(old, lookups) == 100
