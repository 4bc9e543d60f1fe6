"""What the object store has, and what can be brought back from it."""

import contextlib
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from fixtures import seaweedfs
from fixtures.computes import evict, main_branch, restart_primary, upload
from fixtures.flint import Flint
from fixtures.history import up_with_quick_uploads
from fixtures.hosts import unreachable
from fixtures.http import request
from fixtures.passwords import contents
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
        wait_until(lambda: not local_segments(old)[0].endswith("02"), "the first segment to go")
        old.run("tenant", "delete", "deleted", "--now")
        load(old.primary, 20)
        old.start("replica", work_mem="7MB")
        digest, port = old.primary.sql(DIGEST), old.primary.port
        old.down()
        old.check_logs()
        shutil.rmtree(old.dir)

        new = stack.enter_context(contextlib.closing(Flint(work_dir / "new", **options)))
        new.up("--object-store", location)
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
    log = cluster.dir / "objects/v1/controller/log"
    # The endpoint's row has its name and then its branch's id.
    row = re.compile(b"replica.." + main_branch(cluster).id.encode(), re.DOTALL)
    wait_until(lambda: any(row.search(contents(it)) for it in log.glob("*[0-9A-F]")), "the entry")
    cluster.kill("controller")
    cluster.wipe("controller")
    assert cluster.up().processes("compute") == computes


@pytest.mark.parametrize("loses_uploads", [False, True])
def test_page_server_uploads_only_what_is_new_and_rebuilds_itself(cluster, primary, loses_uploads):
    folder = cluster.dir / "objects/v1/tenants" / main_branch(cluster).tenant
    load(primary, 30)
    assert upload(cluster) == (204, None)
    # The second upload is by another process, which must know what the first one sent.
    cluster.kill("pageserver")
    cluster.up()
    load(primary, 1)
    assert upload(cluster) == (204, None)
    assert 0 < cluster.metric("pageserver-1", "flint_pageserver_uploaded_bytes_total") < 1 << 20

    load(primary, 1)
    digest = primary.sql(DIGEST)
    with cluster.restarted("pageserver-1"):
        cluster.wipe("pageserver-1")
        if loses_uploads:
            cluster.wipe(folder / "manifests", folder / "extents")
    evict(primary)
    assert primary.sql(DIGEST) == digest


def test_two_uploaders_with_one_id_do_not_damage_each_other(flint, work_dir):
    cluster = up_with_quick_uploads(flint)
    cluster.run("tenant", "set", "default", "--history", "0s")
    primary, branch = restart_primary(cluster, autovacuum="off"), main_branch(cluster)
    http, pages = (f"127.0.0.1:{free_port()}" for _ in range(2))
    command = arguments(cluster.process("pageserver")["pid"]).split()
    for flag, value in ("dir", work_dir / "twin"), ("listen-http", http), ("listen-pages", pages):
        command[command.index(f"--{flag}") + 1] = str(value)
    process = subprocess.Popen(command, **cluster.popen)
    twin = partial(request, http, token=cluster.storage_token)
    calls = [
        partial(server, "POST", route)
        for server in (twin, partial(cluster.http, "pageserver-1"))
        for route in ("/v1/upload", "/v1/scrub")
    ]
    try:
        wait_until(lambda: twin("GET", branch.path), "the twin", despite=(ConnectionError,))
        with ThreadPoolExecutor() as threads:
            for _ in range(8):
                load(primary, 1)
                answers = [it.result() for it in map(threads.submit, calls)]
                assert [it[0] for it in answers] == [204, 200] * 2
    finally:
        kill_trees([process.pid])
        process.wait()
    digest = primary.sql(DIGEST)
    cluster.kill("pageserver")
    cluster.wipe("pageserver-1")
    assert cluster.up().primary.restart().sql(DIGEST) == digest
    assert cluster.http("pageserver-1", "POST", "/v1/scrub")[1]["lost"] == 0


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

    # A page server with an empty disk gets the WAL since its upload from the object store.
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
