"""Page servers that share a tenant's objects while the set of those servers changes.

A server that is "stale" has lost the tenant without hearing of it, and still reaches the object
store and the safekeepers.
"""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from fixtures.by_hand import by_hand
from fixtures.computes import NO_CACHES, evict, restart_primary, upload
from fixtures.history import forget_the_past, megabytes, up_with_quick_uploads
from fixtures.http import HttpError
from fixtures.pageserver import PageServer, tar_of
from fixtures.paths import stock_pg
from fixtures.ports import free_port
from fixtures.wait import parse_lsn, wait_until
from fixtures.wire import FrameError, new_id

DIGEST = "select count(*), sum(hashtext(filler::text)) from t"
ON_REQUEST = "--upload-seconds=3600"


@pytest.fixture
def cluster(flint):
    """Its page server uploads only when it is told to."""
    return flint.configure(upload_seconds=3600, offload_seconds=1).up()


def write(primary, size_mb=1):
    """Adds rows that do not compress, and returns the end of the WAL."""
    primary.sql(
        "create table if not exists t (filler bytea)",
        f"""insert into t select string_agg(sha512(random()::text::bytea), '')
            from generate_series(1, {size_mb * 560}) k, generate_series(1, 28) part group by k""",
    )
    return parse_lsn(primary.flush_wal())


def seal(branch, lsn):
    branch.wait_for(lsn)
    branch.server.call("POST", "/v1/upload")


def uploaded(branch):
    return branch.server.metric(f'uploaded_lsn{{branch="{branch.id}"}}')


def test_a_stale_server_keeps_new_branches_and_brings_back_no_deleted_one(cluster):
    primary = restart_primary(cluster, **NO_CACHES)
    children = cluster.fork("deleted"), cluster.fork("made")
    deleted, made = (it.value("show flint.branch") for it in children)
    ends = [write(it) for it in children]
    digest = children[1].sql(DIGEST)
    children[0].stop()

    with by_hand(cluster) as hand:
        stale = hand.new_server(ON_REQUEST)
        hand.attach(stale)
        hand.attach(stale, branch=deleted)
        hand.on(stale, deleted).wait_for(ends[0])
        # No manifest has had this branch.
        hand.first.call("DELETE", hand.on(hand.first, deleted).path)
        seal(hand.on(hand.first, made), ends[1])

        seal(hand.on(stale), end := write(primary))
        assert stale.call("POST", "/v1/scrub").json()["lost"] == 0
        fresh = hand.new_server(ON_REQUEST)
        hand.attach(fresh)
        assert set(hand.attached(fresh)) == set(hand.attached(stale)) == {hand.main, made}
        assert uploaded(hand.on(fresh)) >= end and uploaded(hand.on(fresh, made)) >= ends[1]
        with pytest.raises(HttpError, match="409: .* has been deleted"):
            hand.attach(fresh, branch=deleted)
        hand.point([children[1]], fresh)
        evict(children[1])
        assert children[1].sql(DIGEST) == digest

        # A server that has been detached can delete a branch, and stays detached.
        hand.detach(fresh)
        before = megabytes(hand.objects)
        fresh.call("DELETE", hand.on(fresh, made).path)
        assert megabytes(hand.objects) < before - 0.9 and hand.attached(fresh) == {}
        hand.attach(hand.first)
        wait_until(lambda: made not in hand.attached(hand.first), "the others to drop it")
        cluster.http("agent-1", "DELETE", "/v1/computes/default/made?force=true")


def test_a_stale_server_brings_back_nothing_of_a_deleted_tenant(cluster):
    primary = cluster.primary
    with by_hand(cluster) as hand:
        stale = hand.new_server(ON_REQUEST)
        hand.attach(stale)
        # It has a copy of each extent, and something to seal.
        seal(hand.on(stale), write(primary))
        hand.on(stale).wait_for(write(primary))
        cluster.http("agent-1", "DELETE", "/v1/computes/default/primary")

        hand.first.call("DELETE", f"/v1/tenants/{hand.tenant}/first-state")
        hand.first.call("DELETE", hand.on(hand.first).path)
        assert hand.stored() == set()
        stale.call("POST", "/v1/scrub")
        assert hand.stored() == set()
        with pytest.raises(HttpError, match="503: .* has been deleted or lost"):
            stale.call("POST", "/v1/upload")
        assert hand.stored() == set()

        stale.call("DELETE", hand.on(stale).path)
        assert hand.attached(stale) == {} and hand.stored() == set()
        wait_until(lambda: not any(stale.dir.glob("recent/*")), "its generations to go")


def test_the_others_take_over_from_the_server_that_uploaded(flint):
    cluster = up_with_quick_uploads(flint)
    primary = cluster.primary
    with by_hand(cluster) as hand:
        follower = hand.new_server("--upload-seconds=1")
        hand.attach(follower)
        end = write(primary)
        wait_until(lambda: uploaded(hand.on(follower)) >= end, "the first server's upload")
        assert follower.metric("uploaded_bytes_total") == 0

        hand.point([primary], follower)
        hand.detach(hand.first)
        hand.attach(follower)
        end = write(primary)
        # Unless a new generation tells it, a follower waits for over 30 s.
        wait_until(lambda: uploaded(hand.on(follower)) >= end, "the follower's upload", 25)


def test_a_follower_that_serves_reads_fetches_new_extents_before_they_are_read(flint):
    cluster = up_with_quick_uploads(flint)
    primary = restart_primary(cluster, autovacuum="off")
    with by_hand(cluster) as hand:
        follower = hand.new_server("--upload-seconds=1")
        hand.attach(follower)
        hand.point([primary], follower)
        evict(primary)
        end = write(primary, 10)
        wait_until(lambda: uploaded(hand.on(follower)) >= end, "the first server's upload")
        wait_until(lambda: follower.metric("fetched_bytes_total") > 10e6, "its fetches", 20)
        assert follower.metric("uploaded_bytes_total") == 0


def test_a_server_rejoins_with_a_store_that_retention_has_passed(flint):
    cluster = up_with_quick_uploads(flint)
    primary = restart_primary(cluster, **NO_CACHES)
    with by_hand(cluster) as hand:
        old = hand.new_server(ON_REQUEST)
        seal(hand.on(hand.first), write(primary, 3))
        hand.attach(old)
        hand.on(old).wait_for(write(primary))
        old.stop()
        assert any(old.dir.glob("recent/*"))
        extents = set(hand.objects.glob("extents/*"))

        primary.sql("truncate t", "select pg_switch_wal()")
        folder = cluster.dir / "objects/v1/wal" / hand.main
        segments = wait_until(lambda: list(folder.glob("segments/*")), "a segment to be offloaded")
        cluster.up()
        write(primary, 2)
        forget_the_past(cluster, primary)
        forget_the_past(cluster, primary)
        wait_until(lambda: not any(it.exists() for it in segments), "the WAL that it needs to go")
        assert not all(path.exists() for path in extents)
        digest = primary.sql(DIGEST)

        cluster.kill("controller")
        hand.attach(old.start())
        hand.point([primary], old)
        hand.detach(hand.first)
        evict(primary)
        assert primary.sql(DIGEST) == digest
        seal(hand.on(old), write(primary))
        wait_until(lambda: not any(old.dir.glob("recent/*-0")), "its old generation to go")


def test_addresses_and_detachments_outlive_a_kill_and_a_late_order(cluster):
    primary = cluster.primary
    with by_hand(cluster) as hand:
        server, nowhere = hand.new_server(ON_REQUEST), [f"127.0.0.1:{free_port()}"]
        branch, right = hand.on(server), hand.branches[hand.main]["safekeepers"]
        hand.attach(server)
        branch.wait_for(write(primary))

        hand.attach(server, safekeepers=nowhere)
        wait_until(lambda: "no longer has the branch" in server.log.read_text(), "it to hang up")
        hand.on(hand.first).wait_for(end := write(primary))
        assert branch.ingested() < end
        hand.attach(server)
        branch.wait_for(end)

        server.kill()
        hand.attach(server.start(), safekeepers=nowhere, generation=hand.generation - 1)
        assert hand.attached(server)[hand.main]["safekeepers"] == right
        branch.wait_for(end)
        hand.detach(server)
        server.kill()
        assert hand.attached(server.start()) == {} and not any(server.dir.glob("recent/*"))
        with pytest.raises(FrameError, match="RETRY: .* not attached"):
            branch.connect()


def test_warming_stays_within_the_cache_and_skips_what_is_gone(cluster):
    primary = cluster.primary
    write(primary, 20)
    assert upload(cluster) == (204, None)
    child = cluster.fork("child")
    child_id, end = child.value("show flint.branch"), write(child, 2)
    child.stop()
    with by_hand(cluster) as hand:
        seal(hand.on(hand.first, child_id), end)
        path = f"/v1/tenants/{hand.tenant}/cached"
        listed = hand.first.call("GET", path).body
        hand.first.call("DELETE", hand.on(hand.first, child_id).path)

        small, large = hand.new_server("--disk-megabytes=8"), hand.new_server()
        with pytest.raises(HttpError, match="404: tenant .* is not attached"):
            large.call("PUT", path, listed)
        hand.attach(small, large)
        with pytest.raises(HttpError, match="400: this is not a list"):
            large.call("PUT", path, b"pages")
        for server in small, large:
            server.call("PUT", path, listed)
        assert 1e6 < small.metric("fetched_bytes_total") < 12e6
        assert large.metric("fetched_bytes_total") > 20e6


def test_two_servers_make_tenants_from_one_new_template_at_once(work_dir, plain):
    data, token = plain.initdb("template", stock_pg()).dir, secrets.token_hex(24)
    control, objects = (data / "global/pg_control").read_bytes(), work_dir / "objects"
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        servers = []
        for number in 1, 2:
            (folder := work_dir / f"server-{number}").mkdir()
            server = PageServer(folder, token, f"--id={number}")
            server.object_store = objects
            servers.append(stack.enter_context(closing(server.start())))

        def extents_after(users):
            servers[0].put_first_state(template := new_id(), tar_of(data))

            def create(server):
                tenant = new_id()
                server.call("PUT", f"/v1/tenants/{tenant}/first-state/like/{template}", control)
                server.attach(tenant, new_id(), [f"127.0.0.1:{free_port()}"])

            list(threads.map(create, users))
            return len(list(objects.glob(f"v1/tenants/{template}/extents/*")))

        assert extents_after(servers) == extents_after(servers[:1]) > 0
