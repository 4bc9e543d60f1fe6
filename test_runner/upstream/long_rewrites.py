"""Storage serves what the primary has, after each command that copies or rewrites a relation."""

from fixtures.primary_pages import compare_with_storage, stop_autovacuum

ROWS = """insert into t (n, a, p, note)
          select k % 50, array[k % 7, k], point(k, k % 31),
                 repeat(md5(k::text), 1 + k % 100 / 99 * 400)
          from generate_series(1, 1500) k"""
CHANGES = [ROWS, "update t set n = n + 1 where k % 5 = 0", "delete from t where k % 3 = 0"]
SCHEMA = [
    "create extension bloom",
    "create extension pg_surgery",
    "create extension pg_visibility",
    "create table t (k serial primary key, n int, a int[], p point, note text)",
    "alter table t alter note set storage external",
    "create index by_n on t (n)",
    "create index on t using hash (k)",
    "create index on t using gin (a)",
    "create index on t using gist (p)",
    "create index on t using spgist (p)",
    "create index on t using brin (k) with (pages_per_range = 1)",
    "create index on t using bloom (k)",
    "create materialized view m as select k, n from t",
    "create unique index on m (k)",
    "create unlogged table u (k serial primary key, p point)",
    "create index on u using gist (p)",
    "insert into u (p) values (point(1, 1))",
]
MOVE = "alter {} all in tablespace {} set tablespace {}"
REWRITES = [
    ["alter table t set unlogged"],
    ["alter table t set logged", "alter table u set logged"],
    ["alter sequence t_k_seq start with 7", "alter sequence u_k_seq increment by 3"],
    ["alter table t alter a type bigint[]", "alter sequence t_k_seq as bigint"],
    ["vacuum full"],
    ["cluster t using by_n"],
    ["reindex table t"],
    ["reindex table concurrently t"],
    [MOVE.format(kind, "pg_default", "other") for kind in ("table", "index", "materialized view")],
    ["refresh materialized view m"],
    ["update t set n = 0", "refresh materialized view concurrently m"],
    ["create table c as table t", "select pg_truncate_visibility_map('t')"],
    ["begin", "truncate c", "copy c (k) from program 'seq 3000' (freeze)", "commit"],
    ["select heap_force_freeze('c', '{\"(0,1)\"}'), heap_force_kill('c', '{\"(1,1)\"}')"],
    ["delete from c where k > 700", "vacuum c"],
    ["truncate t restart identity"],
]


def test_storage_serves_the_primarys_pages_after_every_copy_and_rewrite(cluster):
    primary = cluster.primary
    stop_autovacuum(primary)
    primary.sql(
        "set allow_in_place_tablespaces = on",
        "create tablespace other location ''",
        "create database original",
    )
    primary.sql(*SCHEMA, *CHANGES, "vacuum", dbname="original")
    assert compare_with_storage(primary, "original") > 1000

    for database, command in [
        ("wal_log", "create database wal_log template original strategy wal_log"),
        ("file_copy", "create database file_copy template original strategy file_copy"),
        ("wal_log", "alter database wal_log set tablespace other"),
    ]:
        primary.sql(command)
        compare_with_storage(primary, database)
        primary.sql(*CHANGES, "vacuum t", dbname=database)
        compare_with_storage(primary, database)

    for statements in REWRITES:
        # Each command finds a sequence with values logged in advance, and maps that are in use.
        primary.sql(CHANGES[0].replace("1500", "100"), "vacuum t", *statements, dbname="original")
        try:
            compare_with_storage(primary, "original")
        except AssertionError as error:
            error.add_note(f"after {statements}")
            raise
