"""A member whose disk stops answering, while the others go on."""

import os

import pytest

from faults.power_loss import Disk
from fixtures.replication import Reader, ServerError
from fixtures.stock_wal import Branch


def test_readers_leave_a_follower_whose_sync_hangs(new_group, work_dir, wal):
    group = new_group(3)
    stalled = group.members[2]
    disk = Disk(stalled.dir, work_dir)
    stalled.spawn(stalled.command(), env={**os.environ, **disk.environment})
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
