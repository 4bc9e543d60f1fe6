"""Holds the redo pool, and the layouts that ingest uses, against stock recovery."""

import re
import struct

from fixtures.oracle import files_in
from fixtures.paths import PATCHED_PG, give_to_postgres_user, stock_pg
from formats.waldump import flint_waldump

# Replay updates free space maps as it goes, which the page server does not.
COMPARED = re.compile(
    r"(base|global|pg_tblspc)/(.*/)?(\d+(_vm|_init)?|pg_filenode\.map)"
    r"|(pg_xact|pg_multixact|pg_commit_ts|pg_twophase)/.*|pg_logical/replorigin_checkpoint"
)


def replay(history, base, into):
    options = ["--replay", base, "--into", into, "--pg-dir", PATCHED_PG]
    return flint_waldump(history.wal, history.start, history.last, *options)


def contents(directory):
    """Zeros at the end of a file are left off: a page that is missing reads as zeros."""
    return {
        name: data
        for name, path in files_in(directory).items()
        if COMPARED.fullmatch(name) and path.is_file()
        if (data := path.read_bytes().rstrip(b"\0"))
    }


def unclobbered(page):
    """A build with assertions fills freed line pointers with 0x7F, and the checksum follows."""
    lower, upper = struct.unpack_from("HH", page, 12)
    return page[:8] + page[10:lower] + page[lower:upper].replace(b"\x7f", b"\0") + page[upper:]


def differing_blocks(ours, theirs):
    blocks = []
    for start in range(0, max(len(ours), len(theirs)), 8192):
        one, other = (data[start : start + 8192].ljust(8192, b"\0") for data in (ours, theirs))
        excused = one[10:] != other[10:] and unclobbered(one) == unclobbered(other)
        if one != other and not excused:
            blocks.append(start // 8192)
    return blocks


def test_blocks_rebuilt_alone_equal_those_of_stock_recovery(history, plain, work_dir):
    done = replay(history, history.base, work_dir / "ours")
    assert done.returncode == 0, done.stderr

    stock = plain.copy(history.base, "recovered", stock_pg())
    (stock.dir / "recovery.signal").touch()
    give_to_postgres_user(stock.dir)
    stock.configure(hot_standby="off", restore_command=f"cp {history.wal}/%f %p")
    stock.configure(recovery_target_lsn=history.last, recovery_target_action="shutdown")
    assert stock.start(wait=False).process.wait(200) == 0

    ours, theirs, before = map(contents, [work_dir / "ours", stock.dir, history.base])
    assert ours.keys() == theirs.keys()
    for name in theirs:
        if name.startswith(("base", "global", "pg_tblspc")) and not name.endswith(".map"):
            assert differing_blocks(ours[name], theirs[name]) == [], name
        else:
            assert ours[name] == theirs[name], name
    changed = [name for name in theirs if before.get(name) != theirs[name]]
    parts = ["_vm", "_init", "pg_tblspc", "global/pg_filenode", "pg_xact", "members", "offsets"]
    for part in [*parts, "pg_commit_ts", "pg_twophase", "replorigin"]:
        assert any(part in name for name in changed), part
