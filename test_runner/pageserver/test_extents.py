"""The object store as the home of pages, with the page server's disk as a cache."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import psycopg
import pytest

from fixtures.computes import NO_CACHES, main_branch, restart_primary, upload
from fixtures.history import forget_the_past, mark, megabytes, up_with_quick_uploads
from fixtures.hosts import unreachable
from fixtures.passwords import password_of
from fixtures.paths import stock_pg
from fixtures.postgres import value
from fixtures.transfer import start_tenant
from fixtures.wait import format_lsn, parse_lsn, wait_until

OUTAGE = "and will keep trying"
DIGEST = "select count(*), sum(hashtext(filler::text)) from {}"


def load(primary, table, size_mb):
    """The rows do not compress."""
    primary.sql(
        f"create table if not exists {table} (filler bytea)",
        f"""insert into {table} select string_agg(sha512(random()::text::bytea), '')
            from generate_series(1, {size_mb * 560}) k, generate_series(1, 28) part group by k""",
    )
    return primary.sql(DIGEST.format(table))


def folder_of(cluster, tenant="default"):
    return cluster.dir / "objects/v1/tenants" / main_branch(cluster, tenant).tenant


def metric(cluster, name, server="pageserver-1"):
    return cluster.metric(server, f"flint_pageserver_{name}")


def damage(path):
    with path.open("r+b") as file:
        file.seek(min(600_000, path.stat().st_size // 2))
        file.write(b"damage")


def largest_extent(cluster):
    return max(folder_of(cluster).glob("extents/*"), key=lambda path: path.stat().st_size)


def scrub(cluster):
    status, found = cluster.http("pageserver-1", "POST", "/v1/scrub")
    assert status == 200, found
    return found["repaired"], found["lost"], found["removed"]


def test_a_tenant_is_ten_times_the_disk_and_waits_out_the_object_store(flint):
    # With less memory, the changes that wait for a seal do not always fit in a memtable.
    cluster = flint.configure(disk_megabytes=8, memory_mb=512).up()
    primary = restart_primary(cluster, autovacuum="off", **NO_CACHES)
    disk, done, sizes = cluster.dir / "pageserver-1", threading.Event(), []

    def watch():
        while not done.wait(0.05):
            sizes.append(megabytes(disk / "cache", disk / "recent", disk / "store"))

    with ThreadPoolExecutor() as threads:
        threads.submit(watch)
        try:
            digest = load(primary, "big", 84)
            primary.sql("create table small as select 7")
            assert upload(cluster) == (204, None)
            assert cluster.start("replica").sql(DIGEST.format("big")) == digest
        finally:
            done.set()
    assert megabytes(folder_of(cluster)) > 80
    # A chunk is written before another makes room for it.
    assert max(sizes) <= 8 + 2

    with cluster.restarted("pageserver-1"):
        pass
    cluster.allow_log(OUTAGE, "canceling statement due to user request")
    with primary.connect() as cold, primary.connect() as warm, ThreadPoolExecutor() as threads:
        read_small = "select pg_buffercache_evict_relation('small'); table small"
        for session in cold, warm:
            session.execute(DIGEST.format("big") + " where ctid = '(0,1)'")
            session.execute(read_small)
        with unreachable(cluster.dir / "objects"):
            scan = threads.submit(cold.execute, DIGEST.format("big"))
            wait_until(lambda: "waiting for page server" in primary.log(), "the scan to wait")
            warm.execute(read_small)
            assert value(warm, "table small") == 7 and not scan.done()
            cold.cancel()
            assert isinstance(scan.exception(), psycopg.errors.QueryCanceled)
            scan = threads.submit(cold.execute, DIGEST.format("big"))
        assert scan.result().fetchall() == digest


def test_an_empty_disk_serves_at_once_and_without_the_controller(cluster):
    primary = restart_primary(cluster, autovacuum="off", **NO_CACHES)
    digest = load(primary, "big", 30)
    assert upload(cluster) == (204, None)
    primary.sql("create table small as select 7")
    cluster.kill("controller")
    with cluster.restarted("pageserver-1"):
        cluster.wipe("pageserver-1")
    primary.sql("select pg_buffercache_evict_all()")
    assert primary.value("table small") == 7
    assert metric(cluster, "fetched_bytes_total") < 8e6
    assert primary.sql(DIGEST.format("big")) == digest


def test_the_scrubber_repairs_either_copy_and_removes_what_nothing_names(cluster):
    primary = restart_primary(cluster, autovacuum="off", **NO_CACHES)
    digest = load(primary, "t", 5)
    assert upload(cluster) == (204, None)
    folder, cache = folder_of(cluster), cluster.dir / "pageserver-1/cache"
    extent = largest_extent(cluster)
    chunk, good = cache / f"{extent.name[17:]}-1", extent.read_bytes()
    assert scrub(cluster) == (0, 0, 0)

    cluster.allow_log("was damaged or missing", "has no good copy")
    for harm in damage, lambda path: path.unlink():
        harm(extent)
        harm(max(folder.glob("manifests/*")))
        assert scrub(cluster) == (2, 0, 0) and extent.read_bytes() == good
    damage(chunk)
    assert scrub(cluster) == (1, 0, 0) and not chunk.exists()

    # A dead server has left extents for an old manifest, for the next, and for a deleted tenant.
    number = int(max(folder.glob("manifests/*")).name, 16)
    strays = [folder / f"extents/{it:016X}-{1:016X}" for it in (1, number + 1)]
    strays.append(folder.with_name("0" * 32) / f"extents/{1:016X}-{1:016X}")
    for stray in strays:
        stray.parent.mkdir(parents=True, exist_ok=True)
        stray.touch()
    assert scrub(cluster) == (0, 0, 3) and not any(it.exists() for it in strays)

    damage(extent)
    assert scrub(cluster) == (0, 1, 0) and metric(cluster, "lost_extents") == 1
    cluster.allow_log("fails its checksum")
    with cluster.restarted("pageserver-1"):
        cluster.wipe("pageserver-1")
    with pytest.raises(psycopg.errors.IoError, match="fails its checksum"):
        primary.sql(DIGEST.format("t"))
    extent.write_bytes(good)
    cluster.allow_log("had a damaged copy")
    assert primary.sql(DIGEST.format("t")) == digest


def test_a_lost_block_holds_up_neither_seals_nor_merges(flint):
    cluster = up_with_quick_uploads(flint)
    primary = restart_primary(cluster, autovacuum="off")
    load(primary, "t", 0.6)
    assert upload(cluster) == (204, None)
    with cluster.restarted("pageserver-1"):
        damage(largest_extent(cluster))
        cluster.wipe("pageserver-1")
    cluster.allow_log("fails its checksum")

    # The primary still has the pages, and each gets enough records for an image.
    primary.sql(*["select from t for update"] * 20)
    for _ in range(6):
        load(primary, "dropped", 0.6)
        upload(cluster)
    primary.sql("drop table dropped")
    forget_the_past(cluster, primary)
    wait_until(lambda: megabytes(folder_of(cluster)) < 2.5, "the dropped pages to go")


def test_a_stalled_export_keeps_no_extent(flint):
    cluster = up_with_quick_uploads(flint)
    primary, branch = restart_primary(cluster, autovacuum="off"), main_branch(cluster)
    load(primary, "dropped", 40)
    branch.wait_for(end := mark(primary))
    url = f"http://{branch.server.http}{branch.path}/export?lsn={format_lsn(end)}"
    with urlopen(Request(url, headers={"Authorization": f"Bearer {branch.server.token}"})) as tar:
        # This is amid the table, and the rest of it is more than the buffers on the way hold.
        tar.read(25 << 20)
        primary.sql("drop table dropped")
        forget_the_past(cluster, primary)
        wait_until(lambda: megabytes(folder_of(cluster)) < 5, "the table's extents to go")


def test_page_servers_share_one_copy_and_each_can_carry_on_alone(flint):
    cluster = up_with_quick_uploads(flint, "--pageservers", 2)
    primary = restart_primary(cluster, autovacuum="off", **NO_CACHES)
    load(primary, "dropped", 10)
    assert upload(cluster) == (204, None)
    assert cluster.http("pageserver-2", "POST", "/v1/upload")[0] == 204
    assert main_branch(cluster).usage()["stored_bytes"] < 25e6

    # The second comes back behind a manifest, and with extents that are gone.
    with cluster.restarted("pageserver-2"):
        shutil.rmtree(cluster.dir / "pageserver-2/cache")
        for _ in range(5):
            digest = load(primary, "t", 1)
            assert upload(cluster) == (204, None)
    cluster.up()
    primary.sql("drop table dropped")
    forget_the_past(cluster, primary)
    wait_until(lambda: megabytes(folder_of(cluster)) < 12, "the dropped table's extents to go")
    cluster.kill("pageserver", "pageserver-1")
    assert primary.sql(DIGEST.format("t")) == digest


def test_one_branchs_missing_wal_holds_up_no_other_tenants_upload(plain, pageserver, follow):
    pageserver.stop()
    pageserver.flags = ("--upload-seconds=1",)
    pageserver.start()
    servers = [plain.initdb(name, stock_pg()) for name in ("stuck", "other")]
    stuck = follow(servers[0])
    shutil.rmtree(plain.dir / "first-state")
    other = follow(servers[1])

    def is_uploaded(branch, lsn):
        history = pageserver.call("GET", "/v1/histories").json()[branch.id]
        return parse_lsn(history["uploaded_lsn"]) >= lsn

    [tail] = pageserver.object_store.glob(f"v1/wal/{stuck.id}/tails/*")
    tail.unlink()
    ends = []
    for server, branch in zip(servers, [stuck, other], strict=True):
        server.sql("create table t as select 1")
        branch.wait_for(end := parse_lsn(server.flush_wal()))
        ends.append(end)
    wait_until(lambda: is_uploaded(other, ends[1]), "the other's upload")
    assert not is_uploaded(stuck, ends[0])
    tail.touch()
    wait_until(lambda: is_uploaded(stuck, ends[0]), "its own upload")


def test_new_tenants_share_initdbs_pages_and_nothing_else(flint):
    cluster = up_with_quick_uploads(flint)
    cluster.run("tenant", "create", "other")
    first, second = cluster.primary, start_tenant(cluster, "other")
    for query in [
        "select system_identifier from pg_control_system()",
        "select rolpassword from pg_authid where rolname = 'postgres'",
    ]:
        assert None is not first.value(query) != second.value(query) is not None
    cluster.allow_log("password authentication failed")
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        second.connect(password=password_of(first))
    second.sql("create table t as select 1")
    assert first.value("select to_regclass('t')") is None
    assert upload(cluster) == (204, None)
    assert megabytes(folder_of(cluster, "other")) < 0.5

    # The pages that they share outlive the first tenant that used them.
    cluster.run("tenant", "delete", "default", "--now")
    assert cluster.http("pageserver-1", "POST", "/v1/scrub")[1]["lost"] == 0
    with cluster.restarted("pageserver-1"):
        cluster.wipe("pageserver-1")
    cluster.up()
    assert start_tenant(cluster, "other", "replica").value("table t") == 1


def test_an_idle_tenants_store_is_closed_and_a_start_leaves_it_so(flint):
    cluster = up_with_quick_uploads(flint)
    primary = cluster.primary
    digest, branch = load(primary, "t", 1), main_branch(cluster)
    primary.stop()
    wait_until(lambda: "rests until" in cluster.service_log("pageserver-1"), "ingest to rest")
    wait_until(lambda: metric(cluster, "open_tenants") == 0, "the store to close")
    assert not list((cluster.dir / "pageserver-1/recent").iterdir())
    known = branch.usage(), branch.status(), branch.server.call("GET", "/v1/histories").json()

    cluster.kill("controller")
    with cluster.restarted("pageserver-1"):
        pass
    wait_until(branch.status, "the page server", despite=(OSError,))
    now = branch.usage(), branch.status(), branch.server.call("GET", "/v1/histories").json()
    assert now == known and metric(cluster, "open_tenants") == 0
    assert cluster.up().start("replica").sql(DIGEST.format("t")) == digest
