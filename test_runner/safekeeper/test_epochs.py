"""Branches, fencing, and what the state machine accepts."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from fixtures.http import HttpError
from fixtures.replication import Reader, read_wal
from fixtures.safekeeper import Status
from fixtures.wait import wait_until
from fixtures.wire import Code, FrameError, new_id


def error_code(pusher):
    with pytest.raises(FrameError) as error:
        wait_until(lambda: not pusher.progress(), "an error", timeout=20)
    return error.value.code


def test_new_epoch_fences_and_cuts_off_a_partial_record(branch, wal, other_wal):
    member, old = branch.new_primary()
    reader = Reader(member, branch.id).stream(wal.first)
    old.push(other_wal.between(wal.start, wal.start + 2500000))
    assert member.status(branch.id) == Status(1, wal.start)
    assert reader.drain() == wal.start

    assert member.new_epoch(branch.id) == Status(2, wal.start)
    assert error_code(old) == Code.FENCED
    assert reader.wait_for(b"S").split(b"\0")[:2] == [b"flint.epoch", b"2"]
    with pytest.raises(FrameError, match="FENCED: epoch 1 is fenced"):
        branch.connect(1)

    _, new = branch.new_primary()
    assert new.accepted == wal.start
    branch.push(new, wal.end)
    assert reader.read_to(wal.end) == wal.between(wal.first, wal.end)
    assert reader.epochs == [(1, 0), (2, wal.start), (3, wal.start)]


def test_new_epoch_amid_appends_keeps_every_acknowledged_record(branch, wal):
    member, pusher = branch.new_primary()

    def push_until_fenced():
        branch.push(pusher, wal.end, 1009)
        pusher.wait_for(wal.end + 1)

    with ThreadPoolExecutor() as threads:
        pushing = threads.submit(push_until_fenced)
        read_wal(member, branch.id, wal.start, wal.ends[500])
        cut = member.new_epoch(branch.id).end
        with pytest.raises(FrameError, match="^FENCED: "):
            pushing.result()
    assert cut in wal.ends
    assert cut >= max(end for end in wal.ends if end <= pusher.accepted)
    assert branch.connect(2)[1].accepted == cut


def test_reconnecting_primary_continues_after_its_earlier_appends(branch, wal):
    _, first = branch.new_primary()
    for start in range(wal.start, wal.start + 200000, 100):
        first.append(start, wal.between(start, start + 100))
    _, second = branch.connect(1)
    assert error_code(first) == Code.RETRY
    assert second.accepted >= first.accepted
    branch.push(second, wal.ends[-1])

    second.append(wal.start, wal.between(wal.start, wal.ends[1]))
    assert error_code(second) == Code.RETRY
    assert branch.connect(1)[1].accepted == wal.end


def test_invalid_wal_is_refused_whole(branch, wal):
    member, pusher = branch.new_primary()
    damaged = bytearray(wal.between(wal.start, wal.ends[50]))
    damaged[wal.ends[40] - wal.start - 9] ^= 1
    pusher.append(wal.start, damaged)
    with pytest.raises(FrameError, match="REFUSED: .*wrong checksum"):
        pusher.wait_for(wal.ends[1])
    assert member.status(branch.id).end == wal.start
    branch.push(branch.connect(1)[1], wal.ends[50])


def test_hello_must_name_a_branch_its_tenant_and_an_epoch_that_began(branch):
    [member] = branch.group.members
    for tenant, branch_id, epoch, expected in [
        (branch.tenant, branch.id, 0, "epoch 0 was never begun"),
        (branch.tenant, branch.id, 1, "epoch 1 was never begun"),
        (new_id(), branch.id, 1, "does not belong to tenant"),
    ]:
        with pytest.raises(FrameError, match=f"REFUSED: .*{expected}"):
            member.pusher(tenant, branch_id, epoch)
    # The branch may be on its way from another group.
    with pytest.raises(FrameError, match="RETRY: .*does not exist in this group"):
        member.pusher(branch.tenant, new_id(), 1)


def test_creating_a_branch_is_repeatable_and_checked(branch, wal):
    member, pusher = branch.new_primary()
    branch.push(pusher, wal.ends[10])
    assert branch.put(member) == Status(1, wal.ends[10])
    with pytest.raises(HttpError, match="409: .*other values"):
        dataclasses.replace(branch, tenant=new_id()).put(member)

    other, prefix = new_id(), wal.between(wal.first, wal.start)
    for system_id, last_record, start, body, expected in [
        (wal.system_id, wal.last_record, wal.start, prefix[8:], "from the start of a segment"),
        (wal.system_id, wal.last_record, wal.start + 1, prefix, "no record can end"),
        (wal.system_id, wal.start, wal.start, prefix, "is not before"),
        (7, wal.last_record, wal.start, prefix, "not WAL of database system 7"),
        (wal.system_id, wal.last_record, wal.start, prefix[:-16] + b"x" * 16, "wrong checksum"),
    ]:
        with pytest.raises(HttpError, match=f"400: .*{expected}"):
            member.create_branch(branch.tenant, other, system_id, last_record, start, body)
    for call in (member.status, member.new_epoch):
        with pytest.raises(HttpError, match="404"):
            call(other)
