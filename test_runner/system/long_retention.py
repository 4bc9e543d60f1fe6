"""Storage stops growing under a steady load, once history leaves the window."""

import statistics

from fixtures.history import await_collection, mark, megabytes, up_with_quick_uploads
from fixtures.padded import STATE, create
from fixtures.wait import parse_lsn


def test_disk_use_levels_off(flint):
    """Each round waits until the one before has expired, so the window has two rounds of WAL."""
    cluster = up_with_quick_uploads(flint.configure(log_megabytes=4))
    primary = cluster.primary
    create(primary, 150_000)
    cluster.run("tenant", "set", "default", "--history", "1s")
    ends, disks, objects = [mark(primary)], [], []
    for number in range(20):
        primary.sql(f"update t set v = v + 1 where k % 2 = {number % 2}", "vacuum t", "checkpoint")
        ends.append(parse_lsn(primary.value("select pg_logical_emit_message(true, '', '')::text")))
        await_collection(cluster, ends[-2])
        disks.append(int(megabytes(cluster.dir / "pageserver-1", cluster.dir / "safekeeper-1")))
        objects.append(int(megabytes(cluster.dir / "objects")))

    data = primary.value("select sum(pg_database_size(oid))::float / 2^20 from pg_database")
    window, total = (ends[-1] - ends[-3]) / 2**20, (ends[-1] - ends[0]) / 2**20
    print(f"data {data:.0f} MB, window {window:.0f} MB, WAL {total:.0f} MB\n{disks=}\n{objects=}")
    assert total > 4 * data + window
    # A sample can fall into a compaction or an upload, which have the old files beside the new.
    for sizes in disks, objects:
        early, late = statistics.median(sizes[:8]), statistics.median(sizes[-8:])
        assert late < min(4 * data + window, early + 2 * data)
    assert cluster.start("replica").sql(STATE) == [(150_000, 10, 10)]
