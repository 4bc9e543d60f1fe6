"""A member whose disk is emptied or goes bad, and calls that arrive late."""

import shutil

import pytest

from fixtures.http import HttpError
from fixtures.replication import ServerError
from fixtures.safekeeper import Status
from fixtures.stock_wal import SMALL_APPEND_BYTES, Branch
from fixtures.wait import wait_until


def test_emptied_member_does_not_elect_one_that_lacks_a_commit(new_group, wal):
    group = new_group(3).start()
    group.allow_log("can join only when all the others answer")
    branch = Branch.create(group, wal)
    leader, pusher = branch.new_primary()
    behind, emptied = leader.others()
    behind.kill()
    branch.push(pusher, wal.end)
    emptied.wipe()
    leader.kill()

    behind.start(wait=False), emptied.start(wait=False)
    wait_until(lambda: behind.is_ready() or "waiting, because" in emptied.log.read_text(), "a move")
    with pytest.raises(HttpError, match="503"):
        behind.status(branch.id)

    leader.start()
    wait_until(lambda: "has all that the group had" in emptied.log.read_text(), "the catch-up")
    leader.kill()
    assert emptied.status(branch.id) == Status(1, wal.end)
    branch.assert_served_by(emptied)


def test_two_emptied_members_do_not_outvote_the_third(new_group, wal):
    group = new_group(3).start()
    complaint = "a majority of the group has lost its disks"
    group.allow_log(complaint)
    branch = Branch.create(group, wal)
    leader, pusher = branch.new_primary()
    behind, second = leader.others()
    behind.kill()
    branch.push(pusher, wal.end)
    leader.wipe(), second.wipe()
    for member in group.members:
        member.start(wait=False)
    wait_until(lambda: complaint in leader.log.read_text() or leader.is_ready(), "a verdict")
    assert not any(member.is_ready() for member in group.members)


@pytest.mark.parametrize("copy", ["another member", "the object store"])
def test_damaged_segment_is_repaired_and_never_served(new_group, wal, copy):
    group = new_group(3 if copy == "another member" else 1).start()
    group.allow_log("is damaged .* repaired it")
    branch = Branch.create(group, wal)
    member, pusher = branch.new_primary()
    branch.push(pusher, wal.end, SMALL_APPEND_BYTES)
    member.call("POST", "/v1/offload")
    if copy == "another member":
        shutil.rmtree(group.dir / "objects/v1/wal" / branch.id / "segments")
    branch.assert_served_by(member)
    path = branch.damage(member, 100_000)
    branch.assert_served_by(member)
    assert b"rotrot" not in path.read_bytes()


def test_damaged_bulk_wal_in_the_log_is_repaired_and_never_served(branch, wal):
    group = branch.group
    group.allow_log("is damaged .* repaired it")
    member, pusher = branch.new_primary()
    branch.push(pusher, wal.end)
    member.call("POST", "/v1/offload")
    # These take the first branch's place in memory.
    for later in [Branch.create(group, wal) for _ in range(2)]:
        later.push(later.new_primary()[1], wal.end)
    sample = wal.between(wal.ends[1000], wal.ends[1003])
    log = min(it for it in (member.dir / "log").iterdir() if sample in it.read_bytes())
    with log.open("r+b") as file:
        file.seek(log.read_bytes().index(sample))
        file.write(b"rot")
    branch.assert_served_by(member)
    assert "repaired it" in member.log.read_text()


def test_damage_to_every_copy_is_an_error(branch, wal):
    branch.group.allow_log("has a sound copy")
    member, pusher = branch.new_primary()
    branch.push(pusher, wal.end, SMALL_APPEND_BYTES)
    member.call("POST", "/v1/offload")
    branch.assert_served_by(member)
    local = branch.damage(member, 100_000)
    [offloaded] = branch.group.dir.glob(f"objects/v1/wal/*/segments/{local.name}")
    offloaded.write_bytes(offloaded.read_bytes()[:1024] + local.read_bytes())
    with pytest.raises(ServerError, match="is damaged"):
        branch.assert_served_by(member)


def test_a_new_epoch_that_is_repeated_or_late_fences_nobody(branch, wal):
    [member] = branch.group.members
    assert member.new_epoch(branch.id, after=0, claim=7) == Status(1, wal.start)
    _, pusher = branch.connect(1)
    assert member.new_epoch(branch.id, after=0, claim=7).epoch == 1
    with pytest.raises(HttpError, match="409: the branch is in epoch 1, not 0"):
        member.new_epoch(branch.id, after=0, claim=8)
    branch.push(pusher, wal.ends[100])


def test_disk_of_an_earlier_group_is_turned_away(new_group, wal):
    group = new_group(3).start()
    complaint = "disks of different groups"
    group.allow_log(complaint)
    branch = Branch.create(group, wal)
    branch.push(branch.new_primary()[1], wal.end, 8192)
    old = group.members[0]
    old.kill()
    aside = old.dir.rename(old.dir.with_suffix(".aside"))
    for member in group.members[1:]:
        member.wipe()

    newer = Branch.create(group.start(), wal)
    old.wipe()
    aside.rename(old.dir)
    old.start(wait=False)
    wait_until(lambda: complaint in old.log.read_text() or old.is_ready(), "a verdict")
    assert not old.is_ready()
    assert group.members[1].status(newer.id) == Status(0, wal.start)
