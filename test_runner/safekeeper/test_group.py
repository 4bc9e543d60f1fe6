"""Three members."""

import shutil
import signal
import time

import pytest

from fixtures.hosts import unreachable
from fixtures.http import HttpError
from fixtures.measure import cpu_seconds
from fixtures.processes import freeze, send_signal
from fixtures.replication import Reader, ServerError
from fixtures.safekeeper import Status
from fixtures.stock_wal import SMALL_APPEND_BYTES, Branch
from fixtures.wait import wait_until
from fixtures.wire import Code, FrameError


def test_writes_go_on_with_one_down_and_stop_with_two(new_group, wal):
    group = new_group(3).start()
    branch = Branch.create(group, wal)
    first, pusher = branch.new_primary()
    branch.push(pusher, wal.ends[1000])
    for member in first.others():
        assert member.status(branch.id) == Status(1, wal.ends[1000])
        with pytest.raises(FrameError, match="^RETRY: "):
            member.pusher(branch.tenant, branch.id, 1)

    first.kill()
    leader, pusher = branch.connect(1)
    assert pusher.accepted == wal.ends[1000]
    branch.push(pusher, wal.ends[2000])

    reader = Reader(leader, branch.id).stream(wal.start)
    [second] = [member for member in group.running() if member is not leader]
    second.kill()
    pusher.append(wal.ends[2000], wal.between(wal.ends[2000], wal.ends[3000]))
    with pytest.raises(FrameError, match="^RETRY: "):
        pusher.wait_for(wal.ends[2000] + 1)
    with pytest.raises(HttpError, match="503"):
        leader.status(branch.id)
    with pytest.raises(ServerError, match="cut off from its leader"):
        reader.read_to(wal.ends[2000] + 1)
    assert not leader.is_ready()

    first.start()
    branch.push(branch.connect(1)[1], wal.end)
    second.start()
    for member in group.members:
        member.kill()
    for member in group.start().members:
        assert member.status(branch.id) == Status(1, wal.end)
        branch.assert_served_by(member, wal.end)


def test_a_member_without_a_leader_does_not_spin(new_group, wal):
    group = new_group(3).start()
    leader, _ = Branch.create(group, wal).new_primary()
    alone, other = leader.others()
    leader.kill(), other.kill()
    wait_until(lambda: not alone.is_ready(), "it to miss the others")
    before = cpu_seconds(alone.pid)
    time.sleep(1)
    assert cpu_seconds(alone.pid) - before < 0.25


def test_frozen_leader_neither_acknowledges_nor_reports_the_past(new_group, wal, other_wal):
    branch = Branch.create(new_group(3).start(), wal)
    old_leader, old = branch.new_primary()
    freeze(old_leader.pid)
    old.append(wal.start, other_wal.between(wal.start, wal.start + 50000))

    others = old_leader.others()
    leader, pusher = branch.group.find_leader(branch.tenant, branch.id, 1, others)
    assert pusher.accepted == wal.start
    assert leader.new_epoch(branch.id) == Status(2, wal.start)
    branch.push(leader.pusher(branch.tenant, branch.id, 2), wal.ends[1000])

    send_signal(old_leader.pid, signal.SIGCONT)
    assert old_leader.status(branch.id) == Status(2, wal.ends[1000])
    with pytest.raises(FrameError) as error:
        old.wait_for(wal.start + 1)
    assert error.value.code in (Code.RETRY, Code.FENCED)
    branch.assert_served_by(old_leader, wal.ends[1000])


def test_restarted_follower_tells_readers_the_current_epoch(new_group, wal):
    branch = Branch.create(new_group(3).start(), wal)
    leader, pusher = branch.new_primary()
    follower = leader.others()[0]
    follower.kill()
    branch.push(pusher, wal.end)
    branch.new_primary()
    follower.start(wait=False)

    def login():
        try:
            return Reader(follower, branch.id)
        except ConnectionError:
            return None
        except ServerError as error:
            assert "57P03" in str(error)
            return None

    assert wait_until(login, "a login").epochs == [(2, 0)]


@pytest.mark.parametrize("wiped", [False, True])
def test_member_behind_the_kept_log_catches_up_by_snapshot(new_group, wal, other_wal, wiped):
    group = new_group(3, "--log-megabytes=1").start()
    branch = Branch.create(group, wal)
    leader, pusher = branch.new_primary()
    pusher.push(other_wal.between(wal.start, wal.start + 2500000))
    away, other = leader.others()
    branch.assert_served_by(away, wal.start)
    away.kill()
    if wiped:
        shutil.rmtree(away.dir)

    def log_files(member):
        return [int(it.stem, 16) for it in (member.dir / "log").glob("*.log")]

    # The first entry that it misses goes to the newest file, or to the next.
    needed = {member: max(log_files(member)) + 1 for member in (leader, other)}

    # It misses a cut, a new branch, and the start of a record that is unfinished at the snapshot.
    branch.push(branch.new_primary()[1], wal.end)
    newer = Branch.create(group, other_wal)
    leader, pusher = newer.new_primary()
    pusher.push(other_wal.between(wal.start, wal.start + 2900000))
    wait_until(lambda: all(min(log_files(it)) > needed[it] for it in needed), "a purge")
    away.start()
    assert "received a snapshot" in away.log.read_text()

    # Now every commit needs it, and after a kill it has only its own disk to go by.
    other.kill()
    newer.push(newer.connect(1)[1], other_wal.end)
    away.kill()
    away.start()
    branch.assert_served_by(away, wal.end)
    newer.assert_served_by(away, other_wal.end)


def two_of_three(new_group):
    group = new_group(3, "--log-megabytes=1").start()
    group.members[2].kill()
    return group


def wait_for_purge(member):
    """Until the log has lost the branch's creation, so that only a snapshot can replace it."""
    first = member.dir / "log/0000000000000001.log"
    wait_until(lambda: not first.exists(), "a purge")


def push_partial_record_into_snapshots(branch, source):
    """Ends with a full megabyte, which makes a snapshot due, and waits for that snapshot."""
    _, pusher = branch.new_primary()
    middle = source.start + (1 << 20)
    pusher.push(source.between(source.start, middle), SMALL_APPEND_BYTES)
    pusher.push(source.between(middle, middle + (1 << 20)))
    accepted = postcard_number(pusher.accepted)
    for member in branch.group.running():
        wait_for_purge(member)
        wait_until(lambda m=member: accepted in (m.dir / "snapshot").read_bytes(), "a snapshot")
    return pusher


def postcard_number(number):
    if number <= 127:
        return bytes([number])
    return bytes([number & 127 | 128]) + postcard_number(number >> 7)


def test_snapshot_whose_partial_record_was_overwritten_is_replaced(new_group, wal, other_wal):
    branch = Branch.create(two_of_three(new_group), wal)
    push_partial_record_into_snapshots(branch, other_wal)
    branch.push(branch.new_primary()[1], wal.ends[1000])
    late = branch.group.members[2].start()
    assert "received a snapshot" in late.log.read_text()
    branch.assert_served_by(late, wal.ends[1000])


@pytest.mark.parametrize("place", ["prefix", "partial record"])
def test_damaged_wal_does_not_spread_by_snapshot(new_group, other_wal, place):
    group = two_of_three(new_group)
    branch = Branch.create(group, other_wal)
    pusher = push_partial_record_into_snapshots(branch, other_wal)
    branch.push(pusher, other_wal.end)
    for member in group.running():
        branch.assert_served_by(member, other_wal.end)
    group.allow_log("is damaged")
    refusal = "cannot send a snapshot to member 3"
    logs = [member.log for member in group.members]

    # A tail in the object store would be a sound copy to repair from.
    offloaded = group.dir / "objects/v1/wal"
    offloaded.mkdir(parents=True, exist_ok=True)
    group.allow_log("cannot offload WAL.*Not a directory")
    with unreachable(offloaded):
        for member in group.running():
            branch.damage(member, -100_000 if place == "prefix" else 100_000)
        late = group.members[2].start(wait=False)
        wait_until(
            lambda: any(refusal in it.read_text() for it in logs) or late.is_ready(), "a try"
        )
        assert not late.is_ready()


def test_feedback_is_the_oldest_over_all_members(new_group, wal):
    branch = Branch.create(new_group(3).start(), wal)
    unrelated = Branch.create(branch.group, wal)
    leader, pusher = branch.new_primary()

    def wait_for_feedback(*expected):
        def arrived():
            progress = pusher.progress()
            return (progress.xmin, progress.catalog_xmin) == expected

        wait_until(arrived, f"feedback {expected}")

    Reader(leader, unrelated.id).stream(wal.start).send_feedback(3, 3)
    members = leader, *leader.others()
    here, there, yonder = [Reader(member, branch.id).stream(wal.start) for member in members]
    after_wrap, before_wrap = (1 << 32) + 10, (1 << 32) - 10
    here.send_feedback(after_wrap + 5)
    wait_for_feedback(after_wrap + 5, 0)
    there.send_feedback(after_wrap, 700)
    yonder.send_feedback(before_wrap)
    wait_for_feedback(before_wrap, 700)
    yonder.close()
    wait_for_feedback(after_wrap, 700)

    leader.kill()
    _, pusher = branch.connect(1)
    assert pusher.progress().xmin == after_wrap
    there.send_feedback(0)
    wait_for_feedback(0, 0)
