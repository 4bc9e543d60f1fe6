"""One tenant's WAL, requests and connections leave the page server to the others."""

import contextlib
import struct
from pathlib import Path

import pytest

from fixtures.crafted_wal import GENERIC, STANDBY, Block
from fixtures.http import HttpError
from fixtures.measure import peak_memory_mb
from fixtures.pageserver import NEWEST, PAGE_SIZE, Fork, PageClient, Rel, Slru
from fixtures.paths import stock_pg
from fixtures.wait import format_lsn, wait_until
from fixtures.wire import FrameError

TABLE = Rel(1663, 5, 90000)
PG_PROC = Rel(1663, 5, 1255)
LAST_BLOCK = 2**32 - 2
# All of this page after the header is in use, so generic redo keeps what is written to it.
PAGE = struct.pack("<12xHHHH4x", 24, 24, PAGE_SIZE, PAGE_SIZE | 4).ljust(PAGE_SIZE, b"\0")


def restart(pageserver, *flags):
    pageserver.stop()
    pageserver.flags = flags
    pageserver.start()


def assert_works(crafted):
    lsn = crafted.wal.image(TABLE, 0, PAGE)
    crafted.push()
    with crafted.branch.connect() as client:
        assert client.read(TABLE, Fork.MAIN, 0, 1, lsn)[0][10:] == PAGE[10:]


def regrow_by_four_billion_blocks(wal):
    wal.image(TABLE, LAST_BLOCK, PAGE)
    wal.truncate(TABLE, 0)
    return wal.noop(), wal.image(TABLE, LAST_BLOCK, PAGE)


def crash_a_billion_transactions(wal):
    wal.prepare(1000)
    wal.running_xacts(oldest=1000, next_xid=2**30)
    return wal.noop(), wal.end_of_recovery()


def take_too_many_locks(wal):
    locks = b"".join(struct.pack("<3I", 1000, 5, number) for number in range(200_000))
    return wal.noop(), wal.record(STANDBY, 0x00, struct.pack("<I", len(locks) // 12) + locks)


def commit_xids_on_thousands_of_pages(wal):
    return wal.noop(), wal.commit(1000, range(2000, 4000 << 15, 1 << 15))


def test_wal_that_needs_too_much_memory_halts_only_its_branch(plain, craft, pageserver):
    restart(pageserver, "--memory-mb=64")
    pageserver.allow_log("ingest has halted: .* higher --memory-mb")
    first = plain.initdb("first", stock_pg())
    neighbour = craft(first)
    for hostile in [
        regrow_by_four_billion_blocks,
        crash_a_billion_transactions,
        take_too_many_locks,
        commit_xids_on_thousands_of_pages,
    ]:
        crafted = craft(first)
        good, _ = hostile(crafted.wal)
        crafted.push()
        cause = wait_until(lambda it=crafted: it.branch.status()["halted"], hostile.__name__)
        assert f"at {format_lsn(good)}: it needs more than the 16 MB" in cause
        assert crafted.branch.ingested() == good

    # Copying this database would take hours, and little memory.
    crafted = craft(first)
    crafted.wal.image(Rel(1663, 9, 1), LAST_BLOCK, PAGE)
    crafted.wal.copy_database(9, 10)
    before = crafted.branch.usage()["stored_bytes"]
    crafted.push()
    wait_until(lambda: crafted.branch.usage()["stored_bytes"] > before + 1e6, "the copy")
    assert_works(neighbour)
    pageserver.call("DELETE", crafted.branch.path)
    # The program and its libraries are resident too.
    assert peak_memory_mb(pageserver.pid) < 64 + 50


def test_large_commits_and_long_chains_are_handled_in_pieces(craft, pageserver):
    restart(pageserver, "--memory-mb=64")
    crafted = craft()
    wal, branch = crafted.wal, crafted.branch
    # Every 256th xid, so that their pages take far more memory than the tenant may have.
    subxids = range(2000, 6_000_000, 256)
    before, committed = wal.noop(), wal.commit(1000, subxids)

    wal.image(TABLE, 0, PAGE)
    ends = []
    for step in range(1, 81):
        delta = struct.pack("<HH", 100 + step, 2) + bytes([step, 0xFF])
        ends.append(wal.record(GENERIC, 0, bytes(60_000), blocks=[Block(TABLE, 0, data=delta)]))
    branch.wait_for(crafted.push())
    with branch.connect() as client:
        for xid in subxids[::997]:
            assert (client.csn(xid, before), client.csn(xid, committed)) == (0, committed)
            assert client.slru_page(Slru.XACT, xid >> 15, committed)[xid % 2**15 // 4] == 1
        for count in 80, 50:
            [page] = client.read(TABLE, Fork.MAIN, 0, 1, ends[count - 1])
            assert page[101:].rstrip(b"\0") == bytes(range(1, count + 1)) + b"\xff"


def test_a_panic_fails_only_its_branch(plain, craft, pageserver, monkeypatch):
    first = plain.initdb("first", stock_pg())
    neighbour, crafted = craft(first), craft(first)
    branch, start = crafted.branch, crafted.wal.noop()
    branch.wait_for(crafted.push())
    works = "ingest", "read", "bundle", "merge"
    monkeypatch.setenv("FLINT_PANIC_IN", ",".join(f"{work}:{branch.id}" for work in works))
    pageserver.allow_log("panicked at", "FLINT_PANIC_IN")
    restart(pageserver)

    crafted.wal.noop()
    crafted.push()
    assert "a panic in ingest" in wait_until(lambda: branch.status()["halted"], "ingest to halt")
    with branch.connect() as client, pytest.raises(FrameError, match="FAILED: .* panic in read"):
        client.sizes(PG_PROC, start)
    with pytest.raises(HttpError, match="500: .* panic in bundle"):
        branch.bundle()
    pageserver.call("PUT", f"{branch.path}/retention", {"from": format_lsn(start), "points": []})
    wait_until(lambda: "cannot upload pages" in pageserver.log.read_text(), "a merge")
    assert_works(neighbour)


def test_connections_and_unread_replies_cost_only_their_tenant(plain, craft, pageserver):
    restart(pageserver, "--memory-mb=64", "--connections-max=100")
    first = plain.initdb("first", stock_pg())
    neighbour, hog = craft(first).branch, craft(first).branch
    lsn = hog.ingested()

    def is_served(client):
        with contextlib.suppress(ConnectionError):
            return len(client.read(PG_PROC, Fork.MAIN, 0, 1, lsn)) == 1
        return False

    with contextlib.ExitStack() as stack:
        # These wait for WAL that never comes, so none of them is idle.
        for _ in range(100):
            stack.enter_context(hog.connect()).ask_read(PG_PROC, Fork.MAIN, 0, 1, lsn + 8)
        with pytest.raises(FrameError, match="limit of 100 connections, and this tenant has 100"):
            hog.connect()
        point = [{"branch": neighbour.id, "lsn": None}]
        assert pageserver.is_ready()
        assert "yes" in pageserver.call("POST", "/v1/readable", point).json()[0]

        for _ in range(200):
            stack.enter_context(PageClient(pageserver.pages))
        refusals = FrameError, ConnectionError
        clients = [
            stack.enter_context(wait_until(neighbour.connect, "a place", 2, despite=refusals))
            for _ in range(50)
        ]
        with pytest.raises(FrameError, match="this tenant has 50"):
            hog.connect()
        assert all(map(is_served, clients))

    restart(pageserver, "--memory-mb=64")

    def threads():
        names = Path(f"/proc/{pageserver.pid}/task").glob("*/comm")
        return sum(name.read_text() == "pages\n" for name in names)

    with contextlib.ExitStack() as stack:
        # Three replies of a megabyte are more than the tenant may leave unread.
        for client in [stack.enter_context(hog.connect()) for _ in range(5)] * 40:
            client.ask_read(PG_PROC, Fork.MAIN, 0, 128, NEWEST, since=lsn)

        # It is a waiting read that closes them, and all five may have begun before any had to wait.
        def have_closed():
            with hog.connect() as client:
                return is_served(client) and threads() <= 3

        wait_until(have_closed, "unread connections to close", 20, despite=(OSError,))
        for branch in neighbour, hog:
            assert is_served(stack.enter_context(branch.connect()))
