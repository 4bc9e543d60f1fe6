"""The main job under load: a database twenty times the size of the computes' buffers."""

import pytest

from fixtures.computes import (
    counter,
    output_of,
    relation_files,
    restart_primary,
    run,
    running,
    small_caches,
    transactions,
)

BALANCES = """
    select (select sum(abalance) from pgbench_accounts),
           (select sum(tbalance) from pgbench_tellers),
           (select sum(bbalance) from pgbench_branches),
           (select coalesce(sum(delta), 0) from pgbench_history),
           (select count(*) from pgbench_history)
"""
ACCOUNTS = "select count(*), sum(hashtext(a::text)) from pgbench_accounts a"


@pytest.mark.timeout(900)
def test_pgbench_with_a_replica_serving_reads(cluster):
    primary = restart_primary(cluster, **small_caches(16))
    replica = cluster.start("replica", **small_caches(16))
    run("pgbench", "-i", "-s", 20, primary.url)
    replica.catch_up(primary)

    snapshots = []
    with (
        running("pgbench", "-n", "-c", 4, "-T", 60, "-M", "prepared", primary.url) as writers,
        running("pgbench", "-n", "-c", 2, "-T", 60, "-S", replica.url) as readers,
    ):
        while writers.poll() is None:
            snapshots += replica.sql(BALANCES)
        written = transactions(output_of(writers))
        assert transactions(output_of(readers)) > 0

    assert all(len(set(sums)) == 1 for *sums, _ in snapshots), snapshots
    assert len({count for *_, count in snapshots}) > 1, "the replica did not follow"

    replica.catch_up(primary)
    [(*sums, count)] = primary.sql(BALANCES)
    assert len(set(sums)) == 1 and count == written
    assert replica.sql(BALANCES) == [(*sums, count)]
    assert replica.sql(ACCOUNTS) == primary.sql(ACCOUNTS)
    assert counter(replica, "replay_blocks_skipped") > 0
    assert counter(replica, "read_ahead_pages_used") > 0

    for compute in primary, replica:
        assert run("pg_amcheck", "--heapallindexed", compute.url) == ""
        assert relation_files(compute) == []
