"""A tenant that fills the page server's disk stops only its own writes."""

import psycopg
import pytest

from faults.disks import on_small_disk, refusal
from fixtures.history import up_with_quick_uploads
from fixtures.hosts import filled, unreachable
from fixtures.transfer import start_tenant
from fixtures.wait import wait_until

# 10 MB that do not compress
LOAD = """insert into big select string_agg(sha512(random()::text::bytea), '')
          from generate_series(1, 5000) k, generate_series(1, 28) part group by k"""


def test_the_largest_tenant_stops_first_and_comes_back(flint):
    """Only what the object store cannot take fills the disk."""
    flint.allow_log("is full", "and will keep trying")
    with on_small_disk(flint, "pageserver-1", 700) as disk:
        cluster = up_with_quick_uploads(flint.configure(memory_mb=128))
        cluster.run("tenant", "create", "hog")
        with start_tenant(cluster, "hog").connect() as hog, cluster.primary.connect() as neighbour:
            hog.execute("create table big (filler bytea)")
            with unreachable(cluster.dir / "objects"):

                def stays_stopped():
                    with pytest.raises(psycopg.errors.DiskFull, match='tenant "hog" holds'):
                        while True:
                            hog.execute(LOAD)
                            assert not refusal(neighbour)
                    cluster.http("pageserver-1", "POST", "/v1/upload")
                    return refusal(hog)

                wait_until(stays_stopped, "the disk to get tight", 120)
                neighbour.execute("create table t as select generate_series(1, 100000)")
                assert cluster.metric("pageserver-1", "flint_pageserver_disk_full") == 0

                with filled(disk, 200):
                    error = wait_until(lambda: refusal(neighbour), "all writes to stop")
                    assert 'tenant "default" holds' in error and "hog" not in error
                wait_until(lambda: not refusal(neighbour), "the neighbour's writes to resume")
            wait_until(lambda: not refusal(hog), "its own writes to resume", 120)
