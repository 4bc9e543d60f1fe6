"""A group whose members change, and a branch that changes its group."""

from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import pytest

from fixtures.http import HttpError
from fixtures.replication import Reader, ServerError
from fixtures.safekeeper import Status
from fixtures.stock_wal import Branch
from fixtures.wait import wait_until
from fixtures.wire import FrameError, new_id


def outage(member) -> str:
    try:
        member.call("GET", "/health")
    except (HttpError, ConnectionError) as error:
        return str(error)
    return ""


def voters(member) -> list[int]:
    members = member.members()
    assert not members["learners"] and not members["is_joint"]
    return sorted(map(int, members["voters"]))


def test_group_of_one_grows_loses_its_founders_disk_and_shrinks_to_another(branch, wal):
    group = branch.group
    first, pusher = branch.new_primary()
    branch.push(pusher, wal.ends[1000])
    second, third = group.add(), group.add()
    wait_until(lambda: "no group has added" in outage(third), "a reason")
    with pytest.raises(ServerError, match="57P03.*has not joined"):
        Reader(third, branch.id)
    identity = third.call("GET", "/v1/identity").json()
    assert identity == {"id": 3, "raft": third.raft, "group": None}
    first.set_members([first, second, third])
    assert voters(third) == [1, 2, 3]
    branch.push(pusher, wal.ends[2000])

    # Its flags still describe a group of one, and nobody is there to tell it otherwise.
    second.kill(), third.kill(), first.wipe()
    first.start(wait=False)
    wait_until(lambda: "v1/safekeepers" in outage(first) or first.is_ready(), "a verdict")
    assert not first.is_ready()
    group.start()
    assert first.status(branch.id) == Status(1, wal.ends[2000])

    leader, pusher = branch.connect(1)
    last, bystander = leader.others()
    reader = Reader(bystander, branch.id).stream(wal.start)
    last.set_members([last])
    branch.push(group.find_leader(branch.tenant, branch.id, 1, [last])[1], wal.ends[3000])
    with pytest.raises(ServerError, match="57P03"):
        reader.read_to(wal.ends[3000])
    for removed in (leader, bystander):
        wait_until(lambda it=removed: "has been removed" in outage(it), "the news")
        with pytest.raises(HttpError, match="503: .*has been removed"):
            removed.status(branch.id)
        removed.kill()
    last.kill()
    assert voters(last.start()) == [last.id]
    branch.assert_served_by(last, wal.ends[3000])


def test_dead_member_is_replaced_and_the_old_flags_still_do(new_group, wal):
    group = new_group(3, "--log-megabytes=1").start()
    branch = Branch.create(group, wal)
    leader, pusher = branch.new_primary()
    branch.push(pusher, wal.ends[1000])
    dead, other = leader.others()
    dead.kill()
    for wanted, cause in [({}, "1 to 9 voters"), ({1: "nowhere"}, "not HOST:PORT")]:
        with pytest.raises(HttpError, match=f"400: .*{cause}"):
            other.call("PUT", "/v1/members", wanted)
    new = group.add()
    other.set_members([leader, other, new])
    branch.push(pusher, wal.ends[2000])

    leader.kill(), other.kill()
    other.start()
    assert voters(new) == sorted([leader.id, other.id, new.id])
    dead.start(wait=False)
    wait_until(lambda: "has been removed" in outage(dead), "the news")
    branch.push(branch.connect(1)[1], wal.ends[3000])
    branch.assert_served_by(new, wal.ends[3000])


def test_branch_moves_in_the_middle_of_a_record_and_comes_back(branch, wal):
    source, pusher = branch.new_primary()
    whole, large_end = wal.record_longer_than(3000000)
    branch.push(pusher, large_end - 2000000)
    reader = Reader(source, branch.id).stream(whole)
    with closing(branch.group.neighbour("target")) as group:
        [target] = group.start().members
        moved = replace(branch, group=group)
        handover = source.release(branch.id, 1)
        for member in (source, target):
            with pytest.raises(FrameError, match="^RETRY: "):
                member.pusher(branch.tenant, branch.id, 1)
            with pytest.raises(ServerError, match="57P03"):
                Reader(member, branch.id)
        with pytest.raises(FrameError, match="^RETRY: "):
            pusher.wait_for(large_end)
        with pytest.raises(ServerError, match="57P03"):
            reader.read_to(large_end)
        for call in (source.status, partial(source.new_epoch, after=1)):
            with pytest.raises(HttpError, match="503"):
                call(branch.id)
        assert source.call("POST", "/v1/statuses", [branch.id]).json() == {}

        source.kill()
        assert source.start().release(branch.id, 1) == handover
        with pytest.raises(HttpError, match="400: .*that of branch"):
            target.adopt(new_id(), handover)
        target.adopt(branch.id, handover)
        _, pusher = moved.connect(1)
        assert pusher.accepted == large_end - 2000000
        moved.push(pusher, large_end)
        source.forget(branch.id, 1)
        wait_until(lambda: not list((source.dir / "wal" / branch.id).iterdir()), "a free disk")
        with pytest.raises(HttpError, match="503"):
            source.call("POST", f"/v1/branches/{branch.id}/restore")
        target.adopt(branch.id, source.release(branch.id, 1))
        moved.assert_served_by(target, large_end)

        source.adopt(branch.id, target.release(branch.id, 2))
        with pytest.raises(HttpError, match="409: move 1 is out of turn"):
            target.adopt(branch.id, handover)
        with pytest.raises(HttpError, match="409: move 1 is out of turn"):
            source.release(branch.id, 1)
        source.forget(branch.id, 1)
    branch.push(branch.connect(1)[1], wal.end)
    source.kill()
    branch.assert_served_by(source.start())


def test_silence_counts_only_while_the_leader_listens(branch):
    member, pusher = branch.new_primary()

    def silence() -> int:
        [status] = member.call("POST", "/v1/statuses", [branch.id, new_id()]).json().values()
        return status["silent_millis"]

    def speak_and_be_heard() -> bool:
        pusher.send(b"K", b"")
        return silence() < 200

    wait_until(lambda: silence() > 400, "a silence")
    wait_until(speak_and_be_heard, "its end")
    wait_until(lambda: silence() > 400, "a silence")
    member.kill()
    member.start(wait=False)

    def first_answer() -> list[int] | None:
        with suppress(ConnectionError):
            return [silence()]

    assert wait_until(first_answer, "an answer")[0] < 400
