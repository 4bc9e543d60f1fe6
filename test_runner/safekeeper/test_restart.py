"""One member's storage, across kills and damage."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from fixtures.processes import failure_of
from fixtures.replication import read_wal
from fixtures.safekeeper import Status
from fixtures.stock_wal import Branch
from fixtures.wait import wait_until


def log_bytes(member):
    try:
        return sum(path.stat().st_size for path in (member.dir / "log").glob("*.log"))
    except FileNotFoundError:
        return log_bytes(member)


def refusal(member, *flags):
    command = [each for each in member.command() if each.split("=")[0] not in "".join(flags)]
    return failure_of([*command, *flags])


@pytest.mark.parametrize("log_megabytes", [1, 64])
def test_sigkill_keeps_acknowledged_wal(new_group, wal, log_megabytes):
    branch = Branch.create(new_group(1, f"--log-megabytes={log_megabytes}").start(), wal)
    member, pusher = branch.new_primary()
    for point in [wal.ends[300], wal.record_longer_than(3000000)[1] - 1500000, wal.end - 4000000]:
        with ThreadPoolExecutor() as threads:
            pushing = threads.submit(pusher.push, wal.between(pusher.accepted, wal.end), 8191)
            wait_until(lambda: pusher.accepted >= point, "progress")  # noqa: B023
            member.kill()
            assert isinstance(pushing.exception(), ConnectionError | None)
        acknowledged = pusher.accepted
        member.start()
        assert member.status(branch.id).end >= max(e for e in wal.ends if e <= acknowledged)
        _, pusher = branch.connect(1)
        assert pusher.accepted >= acknowledged
    branch.push(pusher, wal.end)
    member.stop()
    assert read_wal(member.start(), branch.id, wal.first, wal.end) == wal.between(
        wal.first, wal.end
    )


def test_log_alone_restores_wal_that_was_never_synced_to_its_segments(branch, wal):
    member, pusher = branch.new_primary()
    branch.push(pusher, wal.ends[1000])
    member.kill()
    shutil.rmtree(member.dir / "wal")
    member.start(wait=False)

    def first_answer():
        with suppress(ConnectionError):
            return member.status(branch.id)

    assert wait_until(first_answer, "an answer") == Status(1, wal.ends[1000])
    assert read_wal(member, branch.id, wal.first, wal.ends[1000]) == wal.between(
        wal.first, wal.ends[1000]
    )


def test_bulk_load_leaves_the_log_and_memory_bounded(new_group, wal):
    group = new_group(1, "--log-megabytes=4").start()
    [member] = group.members
    branches = [Branch.create(group, wal) for _ in range(8)]
    for branch in branches:
        branch.push(branch.new_primary()[1], wal.end)
    # That is five times the setting for bulk WAL, and what came since the last snapshot.
    wait_until(lambda: log_bytes(member) < 28 << 20, "the log to be purged")
    status = Path(f"/proc/{member.process.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) < 128 << 10

    # The oldest WAL has been copied to its segments, and the newest is only in the log.
    def copied_bytes(branch):
        sizes = [it.stat().st_blocks * 512 for it in (member.dir / "wal" / branch.id).iterdir()]
        return sum(sizes) - (wal.start - wal.first)

    assert copied_bytes(branches[0]) > 3 << 20 and copied_bytes(branches[-1]) < 100 << 10
    member.kill()
    member.start()
    for branch in branches:
        branch.assert_served_by(member)


def test_damage_and_wrong_settings_are_refused(new_group, wal):
    branch = Branch.create(new_group(1, "--log-megabytes=1").start(), wal)
    member, pusher = branch.new_primary()
    wait_until(lambda: log_bytes(member) < 4 << 20, "a snapshot and a purge")
    branch.push(pusher, wal.ends[100])
    assert "is in use by process" in refusal(member)
    taken = refusal(member, f"--dir={member.dir}-second")
    assert f"cannot listen on 127.0.0.1:{member.http_port}" in taken
    member.kill()

    assert "belongs to member 1" in refusal(member, "--id=2")
    members = [f"--member={n}=127.0.0.1:{member.raft_port}" for n in (1, 2, 3)]
    assert "has the members {1}" in refusal(member, *members)

    def flip(offset):
        return lambda data: data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :]

    log = max((member.dir / "log").glob("*.log"))
    last_append = log.read_bytes().rindex(wal.between(wal.ends[99], wal.ends[100]))
    for path, damage, expected in [
        (log, flip(last_append), "is damaged, and it is not a torn last write"),
        (log, flip(4), "has version 6, and this build reads version 2"),
        (member.dir / "snapshot", flip(20), "its checksum is wrong"),
        (member.dir / "snapshot", flip(5), "version 1028, and this build reads version 4"),
        (min((member.dir / "wal" / branch.id).iterdir()), lambda data: data[:100], "ends before"),
    ]:
        original = path.read_bytes()
        path.write_bytes(damage(original))
        assert expected in refusal(member)
        path.write_bytes(original)
    for path in [member.dir / "snapshot", member.dir / "log"]:
        aside = path.rename(path.with_suffix(".aside"))
        assert "is missing" in refusal(member)
        shutil.rmtree(path, ignore_errors=True)
        aside.rename(path)
    assert member.start().status(branch.id) == Status(1, wal.ends[100])
