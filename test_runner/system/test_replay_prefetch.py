"""A replica's WAL prefetcher reads ahead in the local cache, and never in storage."""

from fixtures.computes import evict_buffers, run
from fixtures.workloads import build_backlog, prefetches

PAGES = 300


def create(name):
    """Each page has one row, and room for its next versions."""
    return [
        f"create table {name} (k int primary key, v int, pad char(500)) with (fillfactor = 10)",
        f"insert into {name} select k, 0, '' from generate_series(1, {PAGES}) k",
    ]


def keep_only_in_local_cache(replica, *tables):
    replica.sql(*(f"select sum(v) from {table}" for table in tables))
    evict_buffers(replica, *tables)


def resume(replica, end):
    replica.sql("select pg_wal_replay_resume()")
    replica.wait_for_replay(end)


def test_replay_prefetches_cached_pages_and_asks_storage_for_no_more(cluster, primary):
    """There are more relations than the replicas can keep sizes for."""
    absent = [f"absent{number}" for number in range(30)]
    primary.sql(*create("cached"), *(f"create table {it} as select 0 as v" for it in absent))
    primary.sql(*create("large"))
    few_sizes = {"flint.relation_cache_entries": 8}
    replicas = [
        cluster.start("default", **few_sizes),
        cluster.start("without", recovery_prefetch="off", **few_sizes),
    ]
    for replica in replicas:
        keep_only_in_local_cache(replica, "cached")
    updates = [f"update {table} set v = v + 1" for table in ["cached", "large", *absent * 10]]
    end = build_backlog(primary, replicas, *updates)

    def work_of_replay(replica):
        statistics = """select name, value from flint_stat_counters
                        union all select 'prefetch', prefetch from pg_stat_recovery_prefetch
                        union all select 'skip_new', skip_new from pg_stat_recovery_prefetch"""
        for _ in range(2):  # The first time fetches the catalogs' pages.
            before = dict(replica.sql(statistics))
        resume(replica, end)
        return {name: after - before[name] for name, after in replica.sql(statistics)}

    on, off = map(work_of_replay, replicas)
    assert off["prefetch"] == 0
    assert PAGES <= on["prefetch"] <= on["local_cache_hits"]
    assert on["skip_new"] >= PAGES
    # Sessions and the trial login make a few requests of their own.
    for requests in "pages_fetched", "size_requests":
        assert on[requests] < off[requests] + 50
    for replica in replicas:
        assert replica.sql("select v, count(*) from cached group by v") == [(1, PAGES)]


def test_prefetcher_looks_past_changes_to_relations(cluster, primary):
    """It sees each later change while the cache still has the relation's earlier pages."""
    tables = ["extended", "shortened", "emptied", "replaced"]
    primary.sql(*(statement for table in tables for statement in create(table)))
    far_ahead = {"maintenance_io_concurrency": 1000, "wal_decode_buffer_size": "16MB"}
    replica = cluster.start("replica", hot_standby_feedback="off", **far_ahead)
    keep_only_in_local_cache(replica, *tables)

    def refill(table):
        rows = f"select k, 5, '' from generate_series({PAGES + 1}, {2 * PAGES}) k"
        return f"insert into {table} {rows}", f"update {table} set v = v + 1"

    end = build_backlog(
        primary,
        [replica],
        *refill("extended"),
        "delete from shortened where k > 100",
        "vacuum shortened",
        *refill("shortened"),
        "update emptied set v = 1",
        "truncate emptied",
        *refill("emptied"),
        "update replaced set v = 1",
        "drop table replaced",
        *create("replaced"),
        *refill("replaced"),
    )
    assert primary.value("select pg_relation_size('shortened') / 8192") == 100 + PAGES
    resume(replica, end)

    assert prefetches(replica) >= len(tables) * PAGES
    for table in tables:
        contents = f"select pg_relation_size('{table}'), ctid, * from {table} order by k"
        assert replica.sql(contents) == primary.sql(contents)
    assert run("pg_amcheck", "--heapallindexed", "-s", "public", replica.url) == ""
