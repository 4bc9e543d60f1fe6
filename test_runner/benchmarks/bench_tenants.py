"""What a tenant costs: to create, to leave idle, and to delete."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from fixtures.flint import Flint
from fixtures.history import megabytes, up_with_quick_uploads
from fixtures.measure import peak_memory_mb, seconds, written_bytes
from fixtures.pageserver import PageServer
from fixtures.safekeeper import SEGMENT_SIZE, SafekeeperGroup
from fixtures.transfer import start_tenant
from fixtures.wait import parse_lsn, wait_until
from fixtures.wire import new_id

pytestmark = pytest.mark.timeout(3600)
SMALL_TABLE = "create table t as select k, md5(k::text) from generate_series(1, 1000) k"
FIVE_MEGABYTES = """create table t as select string_agg(sha512(random()::text::bytea), '')
    from generate_series(1, 2800) k, generate_series(1, 28) part group by k"""


def settle(cluster: Flint) -> None:
    """Waits until every tenant's store is closed, and the safekeeper has no WAL."""
    is_open = partial(cluster.metric, "pageserver-1", "flint_pageserver_open_tenants")
    wal = cluster.dir / "safekeeper-1/wal"
    wait_until(lambda: not is_open() and not any(wal.glob("*/*")), "the tenants to rest", 300)


def use(cluster: Flint, tenant: str, statement: str) -> None:
    start_tenant(cluster, tenant).sql(statement)
    cluster.run("--tenant", tenant, "endpoint", "stop", "primary")


def test_two_hundred_tenants(flint: Flint) -> None:
    cluster = up_with_quick_uploads(flint)
    cluster.primary.stop()
    times = [seconds(partial(cluster.run, "tenant", "create", f"t{it}")) for it in range(180)]
    print(f"\nCreating a tenant: median {statistics.median(times):.3f} s, worst {max(times):.3f} s")

    settle(cluster)
    before = megabytes(cluster.dir)
    for number in range(20):
        cluster.run("tenant", "create", f"small{number}")
        use(cluster, f"small{number}", SMALL_TABLE)
    settle(cluster)
    after = megabytes(cluster.dir)
    print(f"An idle small tenant: {(after - before) / 20:.2f} MB; all 200 take {after:.0f} MB")

    for number in range(5):
        use(cluster, f"t{number}", FIVE_MEGABYTES)
    settle(cluster)
    times, written = [], written_bytes()
    for number in range(5):
        times.append(seconds(partial(cluster.run, "tenant", "delete", f"t{number}", "--now")))
        # The controller's backup and the safekeeper's removal of WAL follow the call.
        time.sleep(3)
    each = {name: round(size / 5e6, 2) for name, size in (written_bytes() - written).items()}
    print(f"Deleting a 5 MB tenant: median {statistics.median(times):.3f} s, MB written {each}")


def test_ten_thousand_idle_tenants(cluster: Flint, work_dir: Path) -> None:
    """They are made on a page server and a safekeeper of their own, from Flint's template."""
    count, template = 10_000, work_dir / "template"
    cluster.run("tenant", "create", "unused")
    cluster.run("--tenant", "unused", "export", template)
    start = cluster.json("--tenant", "unused", "branch", "list")[0]["history_start"]["lsn"]
    cluster.down()
    control = (template / "global/pg_control").read_bytes()
    system_id, end = int.from_bytes(control[:8], "little"), parse_lsn(start)
    wal = next(template.glob("pg_wal/0*")).read_bytes()[: end % SEGMENT_SIZE]
    tenants = cluster.dir / "objects/v1/tenants"
    [shared] = [it.name for it in tenants.iterdir() if not (it / "first-state/manifest").exists()]

    server = PageServer(cluster.dir, cluster.storage_token, "--upload-seconds=5")
    with closing(SafekeeperGroup(cluster.dir, token_file=server.token_file)) as group:
        group.start()
        server.start()

        def create(_: int) -> None:
            tenant, branch = new_id(), new_id()
            checkpoint = int.from_bytes(control[32:40], "little")
            group.members[0].create_branch(tenant, branch, system_id, checkpoint, end, wal)
            server.call("PUT", f"/v1/tenants/{tenant}/first-state/like/{shared}", control)
            path = server.attach(tenant, branch, group.replication_addresses()).path
            server.call("PUT", path, {"safekeepers": group.replication_addresses(), "idle": True})

        def open_tenants() -> int:
            metrics = server.call("GET", "/metrics").body.decode()
            return int(metrics.partition("\nflint_pageserver_open_tenants ")[2].split()[0])

        with closing(server), ThreadPoolExecutor(4) as threads:
            list(threads.map(create, range(count)))
            wait_until(lambda: not open_tenants(), "every store to close", 300)
            print(f"\nPeak memory while they were made: {peak_memory_mb(server.pid):.0f} MB")
            starts = []
            for _ in range(5):
                server.stop()
                starts.append(seconds(server.start))
            assert len(server.call("GET", "/v1/histories").json()) == count
            print(f"A start: median {statistics.median(starts):.2f} s, worst {max(starts):.2f} s")
            print(f"Memory: {peak_memory_mb(server.pid):.0f} MB; open stores: {open_tenants()}")
