"""WAL that a test writes record by record, through a real safekeeper."""

import random
import struct

import pytest

from fixtures.crafted_wal import HEAP, XLOG, Block
from fixtures.http import HttpError
from fixtures.pageserver import NEWEST, PAGE_SIZE, Fork, Rel, Slru
from fixtures.paths import stock_pg
from fixtures.ports import free_port
from fixtures.wait import format_lsn, wait_until
from fixtures.wire import Code, FrameError

TABLE = Rel(1663, 5, 90000)
ZEROS = bytes(PAGE_SIZE)
BTPO_FLAGS = PAGE_SIZE - 4
STANDBY_SAFE = 1 << 9


def filled(byte):
    """A page with a valid header."""
    header = struct.pack("<8xHHHHHH4x", 0, 0, 24, PAGE_SIZE, PAGE_SIZE, PAGE_SIZE | 4)
    return header + bytes([byte]) * (PAGE_SIZE - 24)


def body(page):
    """All but the LSN and the checksum."""
    return page[10:]


def next_xid(branch, lsn=0):
    return struct.unpack_from("<I", branch.bundle(lsn).files["global/pg_control"], 64)[0]


def test_the_standby_safe_flag_is_cleared_on_btree_pages_only(plain, craft):
    server = plain.primary("first", stock_pg())
    server.sql("create table t as select generate_series(1, 100) as i", "create index i on t (i)")
    index, table = (Rel(1663, 5, server.value(f"select pg_relation_filenode('{n}')")) for n in "it")
    server.stop()
    file = server.dir / f"base/5/{index.number}"
    metapage, leaf = file.read_bytes()[:PAGE_SIZE], file.read_bytes()[PAGE_SIZE:]
    flagged = bytearray(leaf)
    struct.pack_into("<H", flagged, BTPO_FLAGS, leaf[BTPO_FLAGS] | STANDBY_SAFE)

    crafted = craft(server)
    crafted.wal.image(table, 1, flagged)
    as_image = crafted.wal.image(index, 1, flagged)
    # A B-tree insertion that carries an image goes through the redo process.
    insertion = [Block(index, 1, image=flagged)]
    as_record = crafted.wal.record(11, 0x00, struct.pack("<H", 1), blocks=insertion)
    crafted.push()

    with crafted.branch.connect() as client:
        for lsn in [as_image, as_record, as_record]:
            [served] = client.read(index, Fork.MAIN, 1, 1, lsn)
            assert body(served) == body(leaf)
            assert struct.unpack_from("<II", served) == (0, lsn)
            file.write_bytes(metapage + served)
            server.run("pg_checksums", "--check", "--filenode", index.number, server.dir)
        [look_alike] = client.read(table, Fork.MAIN, 1, 1, as_record)
        assert body(look_alike) == body(flagged)


@pytest.mark.parametrize("redo", ["native", "postgres"])
def test_index_hints_apply_to_one_version_and_hold_from_their_record(plain, craft, redo):
    server = plain.primary("first", stock_pg())
    server.sql("create table t as select generate_series(1, 100) as i", "create index i on t (i)")
    index, table = (Rel(1663, 5, server.value(f"select pg_relation_filenode('{n}')")) for n in "it")
    server.stop()
    leaf = (server.dir / f"base/5/{index.number}").read_bytes()[PAGE_SIZE:]
    # Its line pointers would reach beyond the page.
    damaged = leaf[:12] + b"\xff\xff" + leaf[14:]

    crafted = craft(server)
    wal, every = crafted.wal, b"\xff" * 52

    def write(rel, number, page):
        insertion = [Block(rel, number, image=page)]
        if redo == "native":
            return wal.image(rel, number, page)
        return wal.record(11, 0x00, struct.pack("<H", 1), blocks=insertion)

    written = write(index, 1, leaf)
    first = wal.hints(index, 1, written, b"\x05")
    second = wal.hints(index, 1, written, b"\x00\x01")
    wal.hints(index, 1, written - 8, every)
    wal.hints(index, 1, written, every + b"\xff")
    wal.record(XLOG, 0x20, b"LPD1")
    wal.hints(index, 9, 0, every)
    wal.hints(TABLE, 0, 0, every)
    wal.hints(index, 3, wal.image(index, 3, damaged), every)
    wal.hints(index, 2, 0, every)
    end = wal.hints(table, 0, write(table, 0, leaf), b"\x01")
    crafted.push()

    def served(rel, number, lsn, oldest_snapshot):
        client.oldest_snapshot = oldest_snapshot
        [page] = client.read(rel, Fork.MAIN, number, 1, lsn)
        dead = [entry for entry in range(100) if page[26 + 4 * entry] & 1]
        return bool(struct.unpack_from("<H", page, BTPO_FLAGS)[0] & STANDBY_SAFE), dead

    with crafted.branch.connect() as client:
        assert served(index, 1, end, end) == (True, [0, 2, 8])
        assert served(index, 1, second, second) == (True, [0, 2, 8])
        for too_old in 0, first, second - 1:
            assert served(index, 1, second, too_old) == (False, [0, 2, 8])
        assert served(index, 1, first, first) == (True, [0, 2])
        assert served(index, 1, written, end) == (False, [])
        assert client.read(index, Fork.MAIN, 2, 2, end)[0] == ZEROS
        assert served(table, 0, end, end) == (False, [0])
        assert (client.sizes(index, end), client.sizes(TABLE, end)) == ({Fork.MAIN: 4}, {})


def test_only_a_known_heap_gets_hint_bits(plain, craft):
    server = plain.primary("first", stock_pg())
    server.sql("create table t as select generate_series(1, 100) as i")
    file = server.dir / server.value("select pg_relation_filepath('t')")
    server.stop()
    unhinted = file.read_bytes()

    # An extension's page, which has the same bytes.
    crafted = craft(server)
    crafted.wal.create(TABLE)
    as_image = crafted.wal.image(TABLE, 0, unhinted)
    heap_lock = [Block(TABLE, 0, image=unhinted)]
    as_heap = crafted.wal.record(10, 0x60, bytes(8), blocks=heap_lock)
    crafted.push()

    with crafted.branch.connect() as client:
        client.oldest_running_xid = next_xid(crafted.branch, as_heap)
        [unknown] = client.read(TABLE, Fork.MAIN, 0, 1, as_image)
        [heap] = client.read(TABLE, Fork.MAIN, 0, 1, as_heap)
        assert body(unknown) == body(unhinted)
        assert sum(old != new for old, new in zip(body(unhinted), body(heap), strict=True)) == 100

        client.oldest_running_xid = 0
        assert body(*client.read(TABLE, Fork.MAIN, 0, 1, as_heap)) == body(unhinted)


def test_a_branch_that_is_deleted_and_attached_again_has_nothing_cached(pageserver, craft):
    crafted, pg_proc = craft(), Rel(1663, 5, 1255)
    branch, start = crafted.branch, crafted.wal.end

    def state(lsn):
        with branch.connect() as client:
            return client.sizes(pg_proc, lsn), client.read(pg_proc, Fork.MAIN, 0, 1, lsn)

    first = state(start)
    for block in 0, 1000:
        end = crafted.wal.image(pg_proc, block, filled(1))
    crafted.push()
    assert state(end) != first
    pageserver.call("DELETE", branch.path)
    # With no safekeeper there, ingest stays at the start.
    pageserver.attach(branch.tenant, branch.id, [f"127.0.0.1:{free_port()}"])
    assert state(start) == first


def test_old_pages_never_resurface(craft):
    """Random growth, truncation and reuse of one relfilenumber, read back at every LSN."""
    crafted, chance = craft(), random.Random(1)
    wal, pages, history = crafted.wal, None, {}
    for step in range(1, 150):
        action = chance.random()
        if pages is None:
            wal.create(TABLE)
            pages = []
        elif action < 0.7:
            block = chance.randrange(12)
            wal.image(TABLE, block, filled(step))
            pages += [ZEROS] * (block + 1 - len(pages))
            pages[block] = filled(step)
        elif action < 0.85:
            blocks = chance.randrange(12)
            wal.truncate(TABLE, blocks)
            del pages[blocks:]
        elif action < 0.9:
            wal.create(TABLE)
        else:
            wal.commit(1000 + step, dropped=[TABLE])
            wal.image(TABLE, 2, filled(step), Fork.FSM)
            pages = None
        history[wal.end] = None if pages is None else list(pages)
        if chance.random() < 0.2:
            crafted.branch.wait_for(crafted.push())
    crafted.push()

    assert sum(pages is None for pages in history.values()) > 5
    with crafted.branch.connect() as client:
        for lsn, pages in history.items():
            if pages is None:
                assert client.sizes(TABLE, lsn) == {}
                with pytest.raises(
                    FrameError, match="FAILED: relation 1663/5/90000 does not exist"
                ):
                    client.read(TABLE, Fork.MAIN, 0, 1, lsn)
                continue
            assert client.sizes(TABLE, lsn) == {Fork.MAIN: len(pages)}
            expected = pages + [ZEROS] * (13 - len(pages))
            served = client.read(TABLE, Fork.MAIN, 0, 13, lsn)
            assert [page[-1] for page in served] == [page[-1] for page in expected]
            assert served[-1] == client.read(TABLE, Fork.VM, 0, 1, lsn)[0] == ZEROS


def test_a_write_right_after_a_database_copy_finds_the_copied_relation(craft):
    crafted, source, copy = craft(), Rel(1663, 9, 1), Rel(1663, 10, 1)
    for block in range(3):
        crafted.wal.image(source, block, filled(1))
    crafted.wal.copy_database(9, 10)
    crafted.wal.image(copy, 0, filled(2))
    lsn = crafted.push()
    with crafted.branch.connect() as client:
        assert client.sizes(copy, lsn) == {Fork.MAIN: 3}
        assert [page[-1] for page in client.read(copy, Fork.MAIN, 0, 3, lsn)] == [2, 1, 1]


def test_truncation_clears_the_tails_of_both_maps(craft):
    crafted = craft()
    crafted.wal.image(TABLE, 40000, filled(1))
    for block in range(2):
        crafted.wal.image(TABLE, block, filled(0xFF), Fork.VM)
    for block in range(4):
        crafted.wal.image(TABLE, block, filled(0xFF), Fork.FSM)
    crafted.wal.truncate(TABLE, 5)
    lsn = crafted.push()
    with crafted.branch.connect() as client:
        assert client.sizes(TABLE, lsn) == {Fork.MAIN: 5, Fork.FSM: 3, Fork.VM: 1}
        [vm] = client.read(TABLE, Fork.VM, 0, 1, lsn)
        assert vm[24:] == b"\xff\x03".ljust(PAGE_SIZE - 24, b"\0")
        [fsm] = client.read(TABLE, Fork.FSM, 2, 1, lsn)
        assert fsm[28 + 4095 :].rstrip(b"\0") == b"\xff" * 5


def test_a_record_without_a_base_fails_its_page_and_no_other(craft, pageserver):
    crafted = craft()
    crafted.wal.image(TABLE, 1, filled(1))
    crafted.wal.truncate(TABLE, 0)
    crafted.wal.image(TABLE, 0, filled(2))
    delete = struct.pack("<IHBB", 1000, 1, 0, 0)
    crafted.wal.record(HEAP, 0x10, delete, 1000, [Block(TABLE, 1)])
    lsn = crafted.push()
    pageserver.allow_log("cannot rebuild blocks 1 to 1")
    with crafted.branch.connect() as client:
        with pytest.raises(FrameError, match="FAILED: cannot rebuild .* 1663/5/90000"):
            client.read(TABLE, Fork.MAIN, 1, 1, lsn)
        assert body(client.read(TABLE, Fork.MAIN, 0, 1, lsn)[0]) == body(filled(2))


def test_transaction_state_follows_records_in_awkward_orders(craft):
    crafted = craft()
    wal, branch = crafted.wal, crafted.branch
    xid = next_xid(branch)

    # A checkpoint can list a lock of a transaction that has just committed.
    wal.lock(xid, 5, 1)
    wal.lock(xid + 1, 5, 2)
    wal.commit(xid + 1)
    wal.lock(xid + 1, 5, 2)
    for relation in range(3000):
        wal.lock(xid + 2, 5, relation)
    assert len(branch.bundle(crafted.push()).locks()) == 3001

    subxids = range(xid + 3, xid + 100_003)
    committed = wal.commit(xid + 2, subxids)
    assert branch.bundle(crafted.push()).locks() == {(xid, 5, 1)}
    assert next_xid(branch) == subxids.stop
    wal.running_xacts(oldest=subxids.stop, next_xid=subxids.stop + 7)
    assert branch.bundle(crafted.push()).locks() == set()
    assert next_xid(branch) == subxids.stop + 7

    # The later multixact is logged first, and is the last of its page.
    reordered = wal.multixact(2047, 20, [xid, xid + 1, xid + 2])
    wal.multixact(2046, 18, [xid, xid + 1])
    lsn = crafted.push()
    with branch.connect() as client:
        assert [client.csn(each, lsn) for each in subxids[::9999]] == [committed] * 11
        for at, last_two in [(reordered, (0, 20)), (lsn, (18, 20))]:
            first, second = (client.slru_page(Slru.MULTIXACT_OFFSETS, n, at) for n in range(2))
            assert struct.unpack("<II", first[-8:]) == last_two
            assert struct.unpack_from("<I", second) == (23,)
        assert client.slru_page(Slru.MULTIXACT_OFFSETS, 2, lsn) is None

    # One turn of the xids later, the same page of the CSN log is empty again.
    for jump in [2**30, 2**31, 3 * 2**30, 10]:
        wal.noop(jump)
    lsn = crafted.push()
    with branch.connect() as client:
        assert client.csn(xid + 2, lsn) == 0


@pytest.mark.parametrize(
    ("rmgr", "info", "cause"), [(200, 0x00, "resource manager 200"), (XLOG, 0xF0, "XLOG")]
)
def test_an_unknown_record_halts_ingest(craft, pageserver, rmgr, info, cause):
    crafted = craft()
    good = crafted.wal.image(TABLE, 0, filled(1))
    crafted.wal.record(rmgr, info, b"what is this")
    crafted.wal.image(TABLE, 0, filled(2))
    pageserver.allow_log(f"ERROR .*ingest has halted: invalid WAL at {format_lsn(good)}")
    end = crafted.push()

    for _ in range(2):
        assert cause in wait_until(lambda: crafted.branch.status()["halted"], "ingest to halt")
        assert crafted.branch.ingested() == good
        with crafted.branch.connect() as client:
            with pytest.raises(FrameError, match=f"FAILED: ingest has halted .*{cause}"):
                client.read(TABLE, Fork.MAIN, 0, 1, end)
            assert body(client.read(TABLE, Fork.MAIN, 0, 1, good)[0]) == body(filled(1))
        with pytest.raises(HttpError, match="409: ingest has halted"):
            crafted.branch.bundle(end)
        pageserver.stop()
        pageserver.start()
    assert "ingest has halted" in pageserver.log.read_text()


def test_a_fenced_primary_gets_no_page_of_its_successor(craft, pageserver):
    crafted = craft()
    crafted.wal.image(TABLE, 0, filled(1))
    fork_point = crafted.push()
    with crafted.branch.connect(epoch=1) as old:
        old.ask_read(TABLE, Fork.MAIN, 0, 1, NEWEST, since=fork_point)
        assert old.receive_read()[0] == fork_point

        # It waits for WAL of its own that no safekeeper will ever accept.
        old.ask_read(TABLE, Fork.MAIN, 0, 1, NEWEST, since=fork_point + 8)
        crafted.new_epoch()
        crafted.wal.image(TABLE, 0, filled(2))
        end = crafted.push()
        with pytest.raises(FrameError, match="FENCED: this primary has epoch 1"):
            old.receive_read()

    # The page server remembers, even with no safekeeper to tell it again.
    crafted.branch.wait_for(end)
    crafted.safekeepers.members[0].stop()
    pageserver.stop()
    pageserver.start()
    with crafted.branch.connect(epoch=1) as old, pytest.raises(FrameError) as refusal:
        old.sizes(TABLE, fork_point)
    assert refusal.value.code == Code.FENCED
    for epoch in [0, 2]:
        with crafted.branch.connect(epoch) as client:
            assert body(client.read(TABLE, Fork.MAIN, 0, 1, end)[0]) == body(filled(2))

    crafted.safekeepers.start()
    crafted.wal.noop()
    crafted.branch.wait_for(crafted.push())
