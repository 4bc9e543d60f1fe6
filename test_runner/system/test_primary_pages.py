"""WAL says all that is in a page, so a page from storage is as good as the primary's own."""

import shutil

import pytest

from fixtures.paths import stock_pg
from fixtures.transfer import start_tenant


@pytest.mark.parametrize("successor", ["restarted", "promoted"])
def test_copied_sequence_hands_out_no_value_twice(cluster, successor):
    primary, replica = cluster.primary, cluster.start("replica")
    insert = "insert into {} select from generate_series(1, {})"
    primary.sql("create database original")
    primary.sql("create table copied (id serial)", insert.format("copied", 1), dbname="original")
    primary.sql("create database copy template original")
    primary.sql(
        "create unlogged table made_logged (id serial)",
        "create table altered (id serial)",
        insert.format("made_logged", 1),
        insert.format("altered", 1),
        "alter table made_logged set logged",
        "alter sequence altered_id_seq start with 7",
        dbname="copy",
    )
    tables = ["copied", "made_logged", "altered"]
    primary.sql(*(insert.format(table, 20) for table in tables), dbname="copy")

    if successor == "promoted":
        cluster.run("endpoint", "promote", "replica")
    primary = replica if successor == "promoted" else primary.restart()
    insert_one = "insert into {} default values returning id"
    next_ids = {table: primary.value(insert_one.format(table), dbname="copy") for table in tables}
    assert min(next_ids.values()) > 21, next_ids


def test_brin_index_finds_every_row_in_a_database_from_a_template(cluster):
    primary = cluster.primary
    primary.sql("create database original")
    primary.sql(
        "create table t (k int, filler text) with (fillfactor = 50, autovacuum_enabled = off)",
        "insert into t select k, repeat('x', 500) from generate_series(1, 9000) k",
        "create index on t using brin (k) with (pages_per_range = 1)",
        "vacuum t",
        dbname="original",
    )
    visible = "select all_visible from pg_visibility_map_summary('t')"
    primary.sql("create extension pg_visibility", dbname="original")
    primary.sql("create database copy template original")

    primary = primary.restart()
    assert primary.value(visible, dbname="copy") == primary.value(visible, dbname="original") > 0
    found = primary.value(
        "vacuum t",
        "update t set k = -k where k <= 1000",
        "insert into t select k, repeat('x', 500) from generate_series(9001, 30000) k",
        "vacuum t",
        "set enable_seqscan = off",
        "select count(*) from t where k < 0",
        dbname="copy",
    )
    assert found == 1000


def test_vacuums_repair_of_a_corrupt_visibility_map_lasts(cluster, plain):
    source = plain.primary("source", stock_pg(), autovacuum="off")
    source.sql(
        "create extension pg_visibility",
        "create table t (k int primary key) with (autovacuum_enabled = off)",
        "insert into t select generate_series(1, 2000)",
        "vacuum freeze t",
        "checkpoint",
    )
    visibility_map = source.dir / (source.value("select pg_relation_filepath('t')") + "_vm")
    stale = shutil.copy(visibility_map, source.dir.parent)
    source.sql("delete from t where k in (1, 1000)")
    source.stop()
    shutil.copyfile(stale, visibility_map)

    cluster.allow_log("page is not marked all-visible but visibility map bit is set")
    cluster.run("import", "damaged", "--from", source.dir)
    primary = start_tenant(cluster, "damaged")
    count = ["set enable_seqscan = off", "set enable_bitmapscan = off", "select count(k) from t"]
    assert primary.value(*count) == 2000
    primary.sql("vacuum (disable_page_skipping, index_cleanup off) t")
    # Vacuum has no commit, so nothing has waited for its WAL.
    primary.flush_wal()
    for compute in primary, start_tenant(cluster, "damaged", "replica"):
        assert compute.value(*count) == 1998
