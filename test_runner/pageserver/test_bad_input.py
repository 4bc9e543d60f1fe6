"""Bad first states, bad requests and rude clients get a clear answer and harm nothing."""

import contextlib
import random
import socket
import struct

import pytest

from fixtures.http import HttpError
from fixtures.pageserver import NEWEST, Fork, PageClient, Rel, tar_of
from fixtures.paths import stock_pg
from fixtures.ports import free_port
from fixtures.processes import failure_of
from fixtures.wait import wait_until
from fixtures.wire import FrameError, new_id

PG_PROC = Rel(1663, 5, 1255)


@contextlib.contextmanager
def replaced(path, contents):
    """Changes a file for a while, or removes it."""
    original = path.read_bytes()
    if contents is None:
        path.rename(aside := path.with_name("aside"))
    else:
        path.write_bytes(contents)
    yield
    if contents is None:
        aside.rename(path)
    path.write_bytes(original)


def unfollowed_branch(plain, pageserver):
    tenant = new_id()
    pageserver.put_first_state(tenant, tar_of(plain.initdb("first", stock_pg()).dir))
    return pageserver.attach(tenant, new_id(), [f"127.0.0.1:{free_port()}"])


def test_a_bad_first_state_is_refused_and_leaves_nothing(plain, pageserver):
    server, tenant = plain.initdb("first", stock_pg()), new_id()
    nowhere = [f"127.0.0.1:{free_port()}"]

    def refused(cause, tar=None):
        with pytest.raises(HttpError, match=f"400: .*{cause}"):
            pageserver.put_first_state(tenant, tar or tar_of(server.dir))
        files = [path.name for path in pageserver.object_store.rglob("*") if path.is_file()]
        assert files == ["flint-object-store"]

    good = tar_of(server.dir)
    refused("cannot read the tar", random.Random(1).randbytes(10000))
    refused("cannot read the tar|cut short", good[: len(good) // 2])
    refused("cut short", good[:512] + bytes(512))
    with replaced(server.dir / "PG_VERSION", b"17\n"):
        refused("from PostgreSQL 17")
    with replaced(server.dir / "global/pg_control", None):
        refused("no global/pg_control")
    with replaced(server.dir / "pg_wal/000000010000000000000001", None):
        refused("lacks pg_wal/000000010000000000000001")
    table = server.dir / "base/5/1255"
    with replaced(table, table.read_bytes()[:-1] + b"?"):
        refused("in base/5/1255 fails its checksum")
    (link := server.dir / "pg_tblspc/99").symlink_to(plain.dir / "elsewhere")
    refused("pg_tblspc/99 is a link")
    link.unlink()
    server.run("pg_checksums", "--disable", "--no-sync", server.dir)
    refused("no data checksums")
    server.run("pg_checksums", "--enable", "--no-sync", server.dir)
    server.start().stop(immediate=True)
    refused("not shut down cleanly")
    with pytest.raises(HttpError, match="404: .* has no first state"):
        pageserver.attach(tenant, new_id(), nowhere)

    pageserver.put_first_state(tenant, good)
    pageserver.put_first_state(tenant, good)
    server.start().stop()
    with pytest.raises(HttpError, match="409: .* another first state"):
        pageserver.put_first_state(tenant, tar_of(server.dir))
    [stored] = pageserver.object_store.rglob("*.tar")
    assert stored.read_bytes() == good

    # A load that fails halfway attaches nothing, and does not get in the way of the next.
    branch = new_id()
    pageserver.allow_log("first state in the object store is damaged")
    with replaced(stored, good[:-1] + b"?"), pytest.raises(HttpError, match="500: .* checksum"):
        pageserver.attach(tenant, branch, nowhere)
    assert not list(pageserver.object_store.glob("v1/tenants/*/manifests/*"))
    manifest = stored.with_name("manifest")
    newer = replaced(manifest, b"\4" + manifest.read_bytes()[1:])
    with newer, pytest.raises(HttpError, match="has version 4, and this build reads version 3"):
        pageserver.attach(tenant, branch, nowhere)
    pageserver.stop()
    with pytest.raises(HttpError, match="404: .* not attached"):
        pageserver.start().call("GET", f"/v1/tenants/{tenant}/branches/{branch}")
    attached = pageserver.attach(tenant, branch, nowhere)
    assert pageserver.attach(tenant, branch, nowhere).status() == attached.status()
    with attached.connect() as client:
        [page] = client.read(PG_PROC, Fork.MAIN, 0, 1, attached.ingested())
    assert page in good


def test_a_first_state_needs_no_room_on_the_disk(plain, pageserver):
    pageserver.allow_log("is full")
    pageserver.stop()
    # No disk has this much free.
    pageserver.flags = ("--reserve-megabytes=4000000000",)
    pageserver.start()
    wait_until(lambda: "so writes stop" in pageserver.log.read_text(), "a look at the disk")
    attached = unfollowed_branch(plain, pageserver)
    with attached.connect() as client:
        assert client.sizes(PG_PROC, attached.ingested())


def test_garbage_on_both_ports(plain, pageserver):
    branch = unfollowed_branch(plain, pageserver)
    tenant, token, lsn = branch.tenant, pageserver.token, branch.ingested()

    def hello(*args, **options):
        return PageClient(pageserver.pages).hello(*args, **options)

    with pytest.raises(FrameError, match="REFUSED: the token is wrong"):
        hello(new_id(), new_id(), "guess")
    with pytest.raises(FrameError, match="REFUSED: .* version 1 .* version 3"):
        hello(tenant, branch.id, token, version=1)
    with pytest.raises(FrameError, match="RETRY: .* not attached"):
        hello(new_id(), branch.id, token)
    for garbage in [b"GET / HTTP/1.1\r\n\r\n", bytes(4), struct.pack("<I", 3) + b"abc"]:
        with PageClient(pageserver.pages) as client:
            client.socket.sendall(garbage)
            with pytest.raises(FrameError, match="REFUSED: .*Flint"):
                client.receive(b"K")

    with branch.connect() as client:
        for tag, rest, cause in [
            (b"?", b"", "no request with the tag"),
            (b"S", b"short", "too short"),
            (b"L", struct.pack("<BQ", 9, 0), "no SLRU of kind 9"),
            (b"R", struct.pack("<IIIBQQ129I", *PG_PROC, 0, 0, 0, *range(129)), "not 129"),
        ]:
            client.ask(tag, lsn, rest)
            with pytest.raises(FrameError, match=f"REFUSED: .*{cause}"):
                client.receive(b"")
        chance = random.Random(1)
        for tag, length in [(b"S", 12), (b"R", 29), (b"L", 9), (b"D", 8)] * 200:
            rest = bytes(chance.choice([0, 1, 4, 255]) for _ in range(length))
            client.ask(tag, chance.choice([0, lsn, NEWEST]), rest, since=0)
            with contextlib.suppress(FrameError):
                client.receive(tag.lower())
        assert client.sizes(PG_PROC, lsn)[Fork.MAIN] > 0

    host, port = pageserver.http.split(":")
    with socket.create_connection((host, int(port)), timeout=60) as raw:
        raw.sendall(b"\0\1\2 garbage\r\n\r\n")
        assert raw.recv(100).startswith(b"HTTP/1.1 400")
    with pytest.raises(HttpError, match="401"):
        pageserver.call("GET", branch.path, token="guess")
    for method, path, body, cause in [
        ("GET", "/v1/tenants/x/branches/y", None, "400: .* hexadecimal"),
        ("GET", f"{branch.path}/bundle?min_lsn=soon", None, "400: .* not an LSN"),
        ("PUT", branch.path, {"safekeepers": ["no port"]}, "400: .*host:port"),
        ("PUT", branch.path.replace(tenant, new_id()), {"safekeepers": ["127.0.0.1:1"]}, "409"),
    ]:
        with pytest.raises(HttpError, match=cause):
            pageserver.call(method, path, body)
    assert branch.bundle().lsn == lsn


def test_idle_and_stuck_clients_hold_up_nobody(plain, pageserver):
    pageserver.stop()
    pageserver.flags = ("--connections-max=3",)
    branch = unfollowed_branch(plain, pageserver.start())
    lsn = branch.ingested()

    with branch.connect() as unread, branch.connect() as waiting:
        for _ in range(50):
            unread.ask_read(PG_PROC, Fork.MAIN, 0, 128, NEWEST, since=lsn)
        with PageClient(pageserver.pages) as silent:
            with branch.connect() as other:
                pages = other.read(PG_PROC, Fork.MAIN, 0, 128, lsn)
            assert silent.input.read() == b""
        for _ in range(10):
            assert unread.receive_read() == (lsn, pages)
        waiting.ask_read(PG_PROC, Fork.MAIN, 0, 1, lsn + 8)
        pageserver.stop()


def test_a_taken_port_or_folder_is_named(pageserver, work_dir):

    assert str(pageserver.dir) in failure_of(pageserver.command())
    elsewhere = pageserver.command()
    elsewhere[1] = f"--dir={work_dir / 'second'}"
    assert f"cannot listen on {pageserver.http}" in failure_of(elsewhere)
    assert pageserver.is_ready()
