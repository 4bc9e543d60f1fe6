"""A member whose disk stops answering, or loses what was not synced."""

import os
import sys
from contextlib import ExitStack

import pytest

from faults.power_loss import Disk
from fixtures.computes import running
from fixtures.replication import Reader, ServerError
from fixtures.stock_wal import Branch
from fixtures.wait import wait_until


def start_on_disk(member, **environment):
    disk = Disk(member.dir, member.group.dir)
    member.spawn(member.command(), env={**os.environ, **disk.environment, **environment})
    return disk


def test_bulk_wal_that_has_left_the_log_outlasts_a_power_loss(new_group, wal):
    group = new_group(1, "--log-megabytes=4")
    [member] = group.members
    disk = start_on_disk(member)
    branches = [Branch.create(group.start(), wal) for _ in range(4)]
    for branch in branches:
        branch.push(branch.new_primary()[1], wal.end)
    wait_until(lambda: len(list((member.dir / "log").glob("*.log"))) < 28, "a purge")
    member.kill()
    disk.drop_unsynced(None)
    member.start()
    for branch in branches:
        branch.assert_served_by(member)


def test_readers_leave_a_follower_whose_sync_hangs(new_group, wal):
    group = new_group(3)
    stalled = group.members[2]
    disk = start_on_disk(stalled, POWER_QUICK="1")
    branch = Branch.create(group.start(), wal)
    leader, pusher = branch.new_primary()
    assert leader is not stalled
    reader = Reader(stalled, branch.id).stream(wal.start)
    # After quick syncs, a follower makes the next on the thread that runs Raft.
    for end in wal.ends[1:50]:
        branch.push(pusher, end)
    reader.read_to(wal.ends[49])

    disk.hang()
    for end in wal.ends[50:100]:
        branch.push(pusher, end)
    branch.push(pusher, wal.end)
    with pytest.raises(ServerError, match="cut off from its leader"):
        reader.read_to(wal.end)


def test_bulk_load_on_busy_cores_causes_no_election_and_a_member_comes_back(new_group, wal):
    group = new_group(3).start()
    leader, _ = Branch.create(group, wal).new_primary()
    away = leader.others()[0]
    away.kill()
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.enter_context(running(sys.executable, "-c", "while True: pass"))
        for _ in range((1 << 30) // (wal.end - wal.first) + 1):
            branch = Branch.create(group, wal)
            branch.push(branch.new_primary()[1], wal.end)
    away.start()
    assert "received a snapshot" in away.log.read_text()
    branch.assert_served_by(away)
    assert leader.log.read_text().count("leads the group") == 1
