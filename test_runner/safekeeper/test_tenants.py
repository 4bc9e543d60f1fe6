"""What one tenant can take of a safekeeper: connections, WAL while it is refused, and disk."""

import shutil
import struct
import time
from dataclasses import replace

import pytest

from fixtures.hosts import small_disk, unreachable
from fixtures.replication import Reader, ServerError
from fixtures.safekeeper import SEGMENT_SIZE
from fixtures.stock_wal import SMALL_APPEND_BYTES, Branch
from fixtures.wait import wait_until
from fixtures.wire import FrameError, new_id

MB = 1 << 20
TRICKLE_BYTES_PER_SECOND = 128 << 10
ROLE_SAFEKEEPER, ROLE_PAGE_SERVER, ROLE_LIMIT = 1, 2, 3


def sibling(branch):
    """Another branch of the same tenant."""
    new = replace(branch, id=new_id())
    new.put(branch.group.running()[0])
    return new


def role(pusher):
    return pusher.progress().full_disk & 0xFFFFFFFF


def test_a_tenant_at_its_limit_of_connections_leaves_room_for_others(new_group, wal):
    group = new_group(1, "--tenant-connections=2").start()
    [member], greedy, other = group.members, Branch.create(group, wal), Branch.create(group, wal)
    first, second, third = greedy, sibling(greedy), sibling(greedy)

    def replica(branch):
        password = group.credential(branch.tenant, branch.id, "replica")
        return Reader(member, branch.id, password=password)

    held = [first.new_primary()[1], replica(first), second.new_primary()[1], replica(second)]
    with pytest.raises(FrameError, match="REFUSED: the tenant has 2 .*--tenant-connections"):
        third.new_primary()
    with pytest.raises(ServerError, match="53300 .*the tenant has 2 .*--tenant-connections"):
        replica(third)
    held += [other.new_primary()[1], replica(other), *(Reader(member, third.id) for _ in range(4))]

    held[0].close()
    held[1].close()
    wait_until(lambda: third.connect(1), "room for a primary", despite=(FrameError,))
    wait_until(lambda: replica(third), "room for a replica", despite=(ServerError,))


@pytest.mark.parametrize("cause", [ROLE_LIMIT, ROLE_PAGE_SERVER])
def test_a_primary_that_ignores_a_refusal_gets_only_a_trickle(new_group, wal, cause):
    group = new_group(1, "--allowance-megabytes=1").start()
    refused = Branch.create(group, wal)
    other = Branch.create(group, wal) if cause == ROLE_LIMIT else sibling(refused)
    member, pusher = refused.new_primary()
    # One large record would pass at full speed, so the refusal begins after it.
    _, first = wal.record_longer_than(3000000)
    refused.push(pusher, first)
    page_server = Reader(member, refused.id).stream(first)

    def refuse(sentence):
        if cause == ROLE_LIMIT:
            refusals = {refused.tenant: {"sentence": sentence}} if sentence else {}
            member.call("PUT", "/v1/refusals", refusals)
        else:
            status = struct.pack(">cQQQQ?IQ?", b"r", 0, 0, 0, 0, False, 1, 0, bool(sentence))
            page_server.send(b"d", status + sentence.encode())

    refuse("It has too much.")
    wait_until(lambda: role(pusher) == cause, "the refusal")
    assert pusher.sentence == "It has too much."
    began = time.monotonic()
    for start in first, first + MB:
        pusher.append(start, wal.between(start, start + MB))
    pusher.wait_for(first + MB + (32 << 10))
    # A new connection brings no new allowance.
    _, pusher = refused.connect(1)
    pusher.append(pusher.accepted, wal.between(pusher.accepted, pusher.accepted + MB))
    pusher.wait_for(pusher.accepted + (32 << 10))
    assert pusher.accepted - first <= MB + (time.monotonic() - began) * TRICKLE_BYTES_PER_SECOND

    refuse("It still has.")
    _, neighbour = other.new_primary()
    other.push(neighbour, wal.end)
    assert role(neighbour) == 0
    refuse("")
    _, pusher = refused.connect(1)
    refused.push(pusher, wal.end)
    refused.assert_served_by(member)


def test_the_tenant_that_fills_the_disk_is_stopped_first_and_comes_back(new_group, wal):
    group = new_group(1, "--reserve-megabytes=32", "--log-megabytes=2")
    group.allow_log("is full for tenant", "cannot offload WAL")
    [member] = group.members
    with small_disk(member.dir, 128):
        hog, other = Branch.create(group.start(), wal), Branch.create(group, wal)
        _, neighbour = other.new_primary()
        with unreachable(group.dir / "objects"):
            # No single branch is large, and no page server ever reads one.
            branch, pusher = hog, hog.new_primary()[1]
            while not pusher.sentence:
                if pusher.accepted == wal.end:
                    branch = sibling(hog)
                    _, pusher = branch.new_primary()
                branch.push(pusher, min(pusher.accepted + 2 * MB, wal.end))
                # Near the reserve, each step waits until the safekeeper has looked at its disk.
                # It counts WAL twice until that is copied out of the log, so "near" begins early.
                if shutil.disk_usage(member.dir).free < 90 * MB:
                    pusher.progress()
            assert role(pusher) == ROLE_SAFEKEEPER and "this tenant holds" in pusher.sentence
            other.push(neighbour, wal.ends[100])
            assert role(neighbour) == 0 and shutil.disk_usage(member.dir).free > 32 * MB
        wait_until(lambda: role(pusher) == 0, "the uploaded WAL to be trimmed")
        branch.push(pusher, wal.end)
        branch.assert_served_by(member)


def test_a_partial_record_that_is_cut_off_takes_no_space(branch, wal):
    member, pusher = branch.new_primary()
    start, end = wal.record_longer_than(3000000)
    branch.push(pusher, end - 8, SMALL_APPEND_BYTES)
    [segment] = (member.dir / "wal" / branch.id).iterdir()
    before = segment.stat().st_blocks * 512
    assert member.new_epoch(branch.id).end == start
    assert segment.stat().st_blocks * 512 < before - 2 * MB
    branch.assert_served_by(member, start)


def test_usage_is_the_same_at_every_member_after_an_expiry_and_a_restart(new_group, wal):
    group = new_group(3).start()
    branch, idle = Branch.create(group, wal), Branch.create(group, wal)
    leader, pusher = branch.new_primary()
    branch.push(pusher, wal.end)

    def assert_usage(stored):
        for member in group.members:
            assert member.call("GET", "/v1/usage").json() == {
                branch.id: {"stored_bytes": stored, "written_bytes": wal.end - wal.start},
                idle.id: {"stored_bytes": wal.start - wal.first, "written_bytes": 0},
            }

    assert_usage(wal.end - wal.first)
    leader.call("POST", "/v1/offload")
    kept = {"from": wal.end // SEGMENT_SIZE, "earlier": []}
    leader.others()[0].call("POST", f"/v1/branches/{branch.id}/expire", kept)
    assert_usage(wal.end % SEGMENT_SIZE)
    for member in group.members:
        member.kill()
    group.start()
    assert_usage(wal.end % SEGMENT_SIZE)
