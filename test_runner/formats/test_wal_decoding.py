"""Holds the WAL decoder against stock pg_waldump, record by record."""

import struct
from operator import itemgetter

import pytest

from fixtures.crafted_wal import CraftedWal
from fixtures.wait import format_lsn, parse_lsn
from formats.waldump import (
    comparable_description,
    describe,
    flint_waldump,
    parse_ours,
    stock_records,
)

SEGMENT = 16 << 20
LOCK = itemgetter("xid", "database", "relation")

# The types that no workload here can write. Crafted records cover them.
UNREACHABLE = {
    ("XLOG", "NOOP"),  # stock never writes it
    ("XLOG", "END_OF_RECOVERY"),  # stock writes it only on a new timeline
    ("XLOG", "OVERWRITE_CONTRECORD"),  # refused
    ("Heap", "HOT_UPDATE+INIT"),  # a HOT update's page is never empty
    ("Gist", "ASSIGN_LSN"),  # wal_level = minimal only
}

WITHOUT_EFFECT = {
    "XLOG": "FPI FPI_FOR_HINT SWITCH BACKUP_END RESTORE_POINT",
    "Transaction": "INVALIDATION",
    "Standby": "INVALIDATIONS",
}
PAGES_ONLY = "Heap Heap2 Btree Hash Gin Gist SPGist BRIN Sequence Generic LogicalMessage"


def craft(folder, types):
    """Writes a segment with a record of each (resource manager, info), all zeros inside."""
    body = struct.pack("<BBH4I", 0, 0x20, 64, 1663, 5, 16384, 0) + b"\xff\x92" + bytes(64 + 146)
    wal = CraftedWal(system_id=1, last_record=0, end=SEGMENT)
    for rmgr, info in types:
        wal.raw_record(rmgr, info, body, xid=7)
    (folder / "000000010000000000000001").write_bytes(wal.take().ljust(SEGMENT, b"\0"))
    return "0/1000028", format_lsn(wal.last_record)


@pytest.fixture(scope="module")
def every_code(tmp_path_factory):
    """Our record and stock's for each info code of each built-in manager but a switch's."""
    folder = tmp_path_factory.mktemp("crafted")
    types = [(rmgr, info) for rmgr in range(22) for info in range(0, 256, 16)]
    types.remove((0, 0x40))
    start, last = craft(folder, types)
    ours = parse_ours(flint_waldump(folder, start, last).stdout)
    return list(zip(ours, stock_records(folder, start, len(types)), strict=True))


# This history has images of both kinds.
@pytest.mark.parametrize("history", ["checked"], indirect=True)
def test_real_records_match_pg_waldump(history, every_code):
    dump = flint_waldump(history.wal, history.start, history.last)
    assert dump.returncode == 0, dump.stderr
    records = parse_ours(dump.stdout)
    assert records[-1]["start"] == parse_lsn(history.last)

    end = None
    stock = stock_records(history.wal, history.start, len(records))
    for ours, theirs in zip(records, stock, strict=True):
        for key in ["start", "previous", "length", "xid", "rmgr", "name"]:
            assert ours[key] == theirs[key], (ours, theirs)
        keys = ["id", "rel", "fork", "block", "image"]
        assert [tuple(block[key] for key in keys) for block in ours["blocks"]] == theirs["blocks"]

        # A record starts where the last one ended, but after the header of a new page.
        if end is not None:
            assert ours["start"] == end + (0 if end % 8192 else 24 if end % SEGMENT else 40)
        end = ours["end"]

        if ours["effect"] == "None":
            silent = WITHOUT_EFFECT.get(ours["rmgr"], "").split()
            assert ours["rmgr"] in PAGES_ONLY.split() or ours["name"] in silent, theirs
        elif "LogicalRewrite" in ours["effect"]:
            assert ours["name"] == "REWRITE"
        elif ours["effect"] == "CheckpointBegins":
            assert ours["name"] == "CHECKPOINT_REDO"
        else:
            assert describe(ours["effect"]) == comparable_description(theirs)

    known = {(theirs["rmgr"], theirs["name"]) for _, theirs in every_code}
    known = {(rmgr, name) for rmgr, name in known if not name.startswith("UNKNOWN")}
    assert known - {(record["rmgr"], record["name"]) for record in records} == UNREACHABLE

    # pg_waldump does not show a prepared transaction's locks, but the standby's records do.
    logged = set()
    prepares = 0
    for effect in (record["effect"] for record in records if isinstance(record["effect"], dict)):
        logged |= set(map(LOCK, effect.get("Locks", [])))
        if prepare := effect.get("Prepare"):
            tree = {prepare["xid"], *prepare["subxids"]}
            expected = {(prepare["xid"], *lock[1:]) for lock in logged if lock[0] in tree}
            assert set(map(LOCK, prepare["locks"])) == expected != set()
            prepares += 1
    assert prepares == 3


def test_exactly_the_types_that_postgres_names_are_known(every_code):
    for ours, theirs in every_code:
        if theirs["name"].startswith("UNKNOWN"):
            assert "name" not in ours
            assert f"at 0/{theirs['start']:X}: unknown {theirs['rmgr']} record" in ours["error"]
        else:
            assert (ours["rmgr"], ours["name"]) == (theirs["rmgr"], theirs["name"])


@pytest.mark.parametrize("rmgr", [22, 128])
def test_an_unknown_resource_manager_is_an_error(tmp_path, rmgr):
    dump = flint_waldump(tmp_path, *craft(tmp_path, [(rmgr, 0)]))
    assert dump.returncode != 0
    [record] = parse_ours(dump.stdout)
    assert record["error"] == f"invalid WAL at 0/1000028: unknown resource manager {rmgr}"
