"""What the object store has, and what can be brought back from it."""

import contextlib
import shutil
import signal
import subprocess
from functools import partial

import pytest

from fixtures import seaweedfs
from fixtures.computes import evict, main_branch, restart_primary, upload, with_offloading
from fixtures.flint import Flint
from fixtures.hosts import unreachable
from fixtures.http import request
from fixtures.ports import free_port
from fixtures.processes import arguments, is_alive, kill_trees, send_signal
from fixtures.wait import parse_lsn, wait_until

DIGEST = "select count(*), sum(hashtext(t::text)) from t"
OUTAGE = "and will keep trying|before the object store has the newest WAL"


def load(primary, megabytes):
    primary.sql(
        "create table if not exists t (k int, filler text)",
        "insert into t select k, repeat(md5(random()::text), 30)"
        f" from generate_series(1, {megabytes * 1000}) k",
    )


def local_segments(cluster):
    folder = cluster.dir / "safekeeper-1/wal" / cluster.primary.value("show flint.branch")
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("store", ["folder", "S3"])
def test_the_object_store_alone_brings_back_every_tenant(network, work_dir, store):
    with contextlib.ExitStack() as stack:
        location, options = work_dir / "objects", {}
        if store == "S3":
            location = seaweedfs.URL
            options["env"] = stack.enter_context(seaweedfs.seaweedfs(work_dir / "s3"))
        old = stack.enter_context(contextlib.closing(Flint(work_dir / "old", **options)))
        old.configure(keep_megabytes=0)
        old.up("--safekeepers", 3, "--agents", 2, "--object-store", location)
        for tenant in "second", "unused", "deleted":
            old.run("tenant", "create", tenant)
        old.start("other", "--primary", "--tenant", "second").sql("create table u as select 7")
        load(old.primary, 40)
        assert upload(old) == (204, None)
        wait_until(lambda: not local_segments(old)[0].endswith("01"), "the first segment to go")
        old.run("tenant", "delete", "deleted")
        load(old.primary, 20)
        old.start("replica", work_mem="7MB")
        digest, port = old.primary.sql(DIGEST), old.primary.port
        old.down()
        old.check_logs()
        shutil.rmtree(old.dir)

        new = stack.enter_context(contextlib.closing(Flint(work_dir / "new", **options)))
        new.up("--object-store", location)
        assert "restored" in new.service_log("pageserver-1")
        assert len(new.http("pageserver-1", "GET", "/v1/branches")[1]) == 3
        assert new.primary.port == port and new.primary.sql(DIGEST) == digest
        replica = new.endpoint("replica")
        assert (replica.sql(DIGEST), replica.value("show work_mem")) == (digest, "7MB")
        assert new.start("other", "--tenant", "second").value("table u") == 7
        assert new.start("first", "--primary", "--tenant", "unused").value("select 1") == 1
        assert "deleted" not in new.run("tenant", "list").stdout

        load(new.primary, 1)
        digest = new.primary.sql(DIGEST)
        assert new.primary.restart().sql(DIGEST) == digest


def test_a_restore_that_could_lose_commits_needs_consent(cluster):
    cluster.allow_log("have lost branch", "does not exist")
    primary = cluster.primary
    primary.sql("create table t as select 1 as k")
    assert upload(cluster) == (204, None)
    with unreachable(cluster.dir / "objects"):
        cluster.allow_log(OUTAGE)
        primary.sql("insert into t values (2)")
        cluster.down()
    cluster.wipe("safekeeper-1")

    assert "may have gone with it" in cluster.error("up")
    assert "past the object store's" in cluster.error("up", "--accept-loss")
    assert cluster.processes("compute") == []
    cluster.down()
    cluster.wipe("pageserver-1")
    cluster.up("--accept-loss")
    primary.sql("insert into t values (3)")
    assert cluster.start("replica").sql("table t") == [(1,), (3,)]


def test_a_run_that_the_object_store_missed_is_not_taken_for_none(cluster):
    cluster.allow_log("have lost branch", OUTAGE)
    cluster.down()
    with unreachable(cluster.dir / "objects"):
        cluster.up().primary.sql("create table t ()")
        cluster.kill()
    cluster.wipe("safekeeper-1", "pageserver-1")
    assert "may have gone with it" in cluster.error("up")


def test_a_controller_that_lost_its_disk_disturbs_nothing(cluster):
    cluster.start("replica")
    computes = cluster.processes("compute")
    backups = cluster.dir / "objects/v1/controller"
    wait_until(lambda: b"replica" in max(backups.glob("*[0-9A-F]")).read_bytes(), "the backup")
    cluster.kill("controller")
    cluster.wipe("controller")
    assert cluster.up().processes("compute") == computes


@pytest.mark.parametrize("flaw", [None, "damaged"])
def test_page_server_uploads_only_what_is_new_and_rebuilds_itself(cluster, primary, flaw):
    files = cluster.dir / "objects/v1/pageservers/1/files"
    load(primary, 30)
    assert upload(cluster) == (204, None)
    first = {path: path.stat().st_mtime_ns for path in files.glob("*.sst")}
    largest = max(first, key=lambda path: path.stat().st_size)
    # The second upload is by another process, which must know what the first one sent.
    cluster.kill("pageserver")
    cluster.up()
    load(primary, 1)
    assert upload(cluster) == (204, None)
    assert largest.stat().st_mtime_ns == first[largest]
    assert sum(it.stat().st_size for it in files.iterdir() if it not in first) < 5 << 20

    load(primary, 1)
    digest = primary.sql(DIGEST)
    with cluster.restarted("pageserver-1"):
        cluster.wipe("pageserver-1")
        if flaw:
            cluster.allow_log("is of no use")
            largest.write_bytes(largest.read_bytes().replace(b"0", b"1", 1))
    evict(primary)
    assert primary.sql(DIGEST) == digest
    assert ("is of no use" if flaw else "restored") in cluster.service_log("pageserver-1")


def test_two_uploaders_with_one_id_do_not_damage_each_other(flint, work_dir):
    cluster = flint.configure(upload_seconds=3600).up()
    primary = restart_primary(cluster, autovacuum="off")
    load(primary, 5)
    assert upload(cluster) == (204, None)
    folder = cluster.dir / "objects/v1/pageservers/1"

    def assert_newest_is_whole():
        manifest = max((folder / "manifests").iterdir()).read_bytes()
        assert manifest.count(b"/files/") == sum(
            f"/files/{file.name}".encode() in manifest for file in (folder / "files").iterdir()
        )

    # The twin starts from the first one's upload, and goes on counting on its files.
    http, pages = (f"127.0.0.1:{free_port()}" for _ in range(2))
    command = arguments(cluster.process("pageserver")["pid"]).split()
    for flag, value in ("dir", work_dir / "twin"), ("listen-http", http), ("listen-pages", pages):
        command[command.index(f"--{flag}") + 1] = str(value)
    process = subprocess.Popen(command)

    def twin_uploads():
        with contextlib.suppress(ConnectionError):
            call = partial(request, http, "POST", "/v1/upload", token=cluster.storage_token)
            return with_offloading(cluster, call).status == 204

    try:
        wait_until(twin_uploads, "the twin's upload")
        # This compacts the first one's store, so that it wants to delete its old files.
        cluster.run("tenant", "create", "other")
        cluster.run("tenant", "delete", "other")
        for _ in range(5):
            load(primary, 1)
            status, answer = upload(cluster)
            assert status == 204 or "another page server uploads" in answer["message"]
            assert_newest_is_whole()
            twin_uploads()
            assert_newest_is_whole()
    finally:
        kill_trees([process.pid])
        process.wait()
    digest = primary.sql(DIGEST)
    cluster.kill("pageserver")
    cluster.wipe("pageserver-1")
    assert cluster.up().primary.restart().sql(DIGEST) == digest


def test_wal_is_trimmed_only_when_it_is_offloaded_and_durable_as_pages(flint):
    cluster = flint.configure(keep_megabytes=0, upload_seconds=3600).up()
    cluster.allow_log(OUTAGE)
    primary = restart_primary(cluster, autovacuum="off")
    oldest = local_segments(cluster)[0]

    def rounds_pass():
        """Each new epoch is offloaded in a round of its own, which ends with trimming."""
        for _ in range(2):
            tails = set(cluster.dir.glob("objects/v1/wal/*/tails/*"))
            primary.restart()
            wait_until(lambda t=tails: set(cluster.dir.glob("objects/v1/wal/*/tails/*")) - t, "it")

    load(primary, 35)
    rounds_pass()
    durable = parse_lsn(main_branch(cluster).status()["durable_lsn"])
    assert int(local_segments(cluster)[0][-8:], 16) <= durable >> 24

    offloaded = max(path.name for path in cluster.dir.glob("objects/v1/wal/*/segments/*"))
    with unreachable(cluster.dir / "objects"):
        load(primary, 50)
        digest = primary.restart().sql(DIGEST)
        assert cluster.start("replica").sql(DIGEST) == digest
        # That fails, but only after it has made the pages durable.
        assert cluster.http("pageserver-1", "POST", "/v1/upload")[0] == 503
        wait_until(lambda: local_segments(cluster)[0] > offloaded, "what is safe to be trimmed")
        assert int(local_segments(cluster)[0], 16) == int(offloaded, 16) + 1
    wait_until(lambda: len(local_segments(cluster)) <= 2, "the rest to be trimmed")
    assert oldest < local_segments(cluster)[0]

    # With no upload to start from, a page server needs all of it again.
    cluster.kill("pageserver")
    cluster.wipe("pageserver-1")
    assert cluster.up().primary.restart().sql(DIGEST) == digest


def test_restore_brings_back_branches_readers_and_the_shape(work_dir):
    location = work_dir / "objects"
    with contextlib.closing(Flint(work_dir / "old")) as old:
        old.up("--safekeepers", 3, "--agents", 2, "--tls", "--object-store", location)
        old.primary.sql("create table t as select 1 as k")
        old.start("reader", "--at", old.primary.flush_wal())
        old.primary.sql("update t set k = 2")
        old.start("replica")
        old.fork("child").sql("update t set k = 3")
    shutil.rmtree(old.dir)

    with contextlib.closing(Flint(work_dir / "new")) as new:
        assert new.background("up", "--object-store", location).wait(60) == 0
        names = "reader", "primary", "replica", "child"
        assert [new.endpoint(name).value("table t") for name in names] == [1, 2, 2, 3]
        assert (len(new.processes("safekeeper")), len(new.processes("agent"))) == (3, 2)
        assert new.primary.value("show ssl") == "on" and new.status()["api"].startswith("https")


@pytest.mark.parametrize("primary_stops", [True, False])
def test_sigterm_leaves_the_last_wal_in_the_object_store(flint, work_dir, primary_stops):
    location = work_dir / "objects"
    cluster = flint.configure(offload_seconds=60).up("--safekeepers", 3, "--object-store", location)
    cluster.primary.sql("create table t ()")
    cluster.http("safekeeper-1", "POST", "/v1/offload")
    cluster.primary.sql("insert into t default values")

    # In the order in which Compose stops them, and all of one role at once.
    for role in "controller", "agent", "compute", "pageserver", "safekeeper":
        pids = [process["pid"] for process in cluster.processes(role)]
        if role == "compute" and not primary_stops:
            kill_trees(pids)
        for pid in pids:
            send_signal(pid, signal.SIGINT if role == "compute" else signal.SIGTERM)
        wait_until(lambda pids=pids: not any(map(is_alive, pids)), f"the {role}s to stop")

    with contextlib.closing(Flint(work_dir / "new")) as new:
        new.allow_log("have lost branch")
        new.up("--object-store", location, *([] if primary_stops else ["--accept-loss"]))
        assert new.primary.value("select count(*) from t") == 1
