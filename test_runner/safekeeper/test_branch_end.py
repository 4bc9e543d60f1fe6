"""The protocol by which a compute asks where its branch ends, for fresh reads."""

import signal
import struct
import time
from dataclasses import replace

import pytest

from fixtures.processes import freeze, send_signal
from fixtures.safekeeper import Status
from fixtures.stock_wal import Branch
from fixtures.wait import wait_until
from fixtures.wire import FrameError, Frames, new_id


class Asker(Frames):
    def __init__(self, member, branch, grant="replica", of=None, version=1):
        super().__init__(member.push_port)
        credential = member.group.credential(branch.tenant, of or branch.id, grant)
        self.send_hello(b"FLFR", version, branch.tenant, branch.id, 0, credential)

    def answer(self):
        epoch, end, self.promise_us = struct.unpack("<QQQ", self.receive(b"q"))
        return Status(epoch, end)

    def ask(self, wants_promise=False):
        self.send(b"Q", bytes([wants_promise]))
        return self.answer()


def test_only_a_leader_answers_and_not_once_it_may_have_a_successor(new_group, wal):
    branch = Branch.create(new_group(3).start(), wal)
    old_leader, pusher = branch.new_primary()
    asker = Asker(old_leader, branch)
    # No replica could reach an end inside a record.
    branch.push(pusher, wal.ends[1000] + 8)
    assert asker.ask() == Status(1, wal.ends[1000])
    for member in old_leader.others():
        with pytest.raises(FrameError, match="^RETRY: .*not a leader"):
            Asker(member, branch).ask()

    freeze(old_leader.pid)
    leader, pusher = branch.group.find_leader(branch.tenant, branch.id, 1, old_leader.others())
    branch.push(pusher, wal.ends[2000])
    assert Asker(leader, branch).ask() == Status(1, wal.ends[2000])
    # With the others gone, only its clock can tell the old leader that it no longer leads.
    for member in old_leader.others():
        member.kill()
    asker.send(b"Q", b"\0")
    send_signal(old_leader.pid, signal.SIGCONT)
    with pytest.raises(FrameError, match="^RETRY: .*not a leader"):
        asker.answer()


def test_no_append_is_acknowledged_while_the_end_of_an_idle_branch_is_promised(branch, wal):
    member, pusher = branch.new_primary()
    asker = Asker(member, branch)

    asker.ask()
    assert asker.promise_us == 0

    def get_promise():
        asked_at = time.monotonic()
        asker.ask(wants_promise=True)
        return asker.promise_us and asked_at + asker.promise_us / 1e6

    for end in wal.ends[1:6]:
        promised_until = wait_until(get_promise, "the branch to count as idle")
        branch.push(pusher, end)
        assert time.monotonic() > promised_until


def test_a_member_that_lost_its_disk_outwaits_the_lease_that_it_gave(new_group, wal):
    leader, _ = Branch.create(new_group(3).start(), wal).new_primary()
    member = leader.others()[0]
    member.wipe()
    began = time.monotonic()
    member.start()
    assert time.monotonic() - began > 0.25


def test_credentials_bad_input_and_a_tenant_without_a_seat(new_group, wal):
    group = new_group(1, "--tenant-connections=1").start()
    branch, [member] = Branch.create(group, wal), group.members
    for flaw, cause in [
        ({"grant": "wal"}, "credential"),
        ({"grant": "reader-1"}, "credential"),
        ({"of": new_id()}, "credential"),
        ({"version": 2}, "version 2 of the fresh read protocol"),
    ]:
        with pytest.raises(FrameError, match=f"^REFUSED: .*{cause}"):
            Asker(member, branch, **flaw).ask()

    seated = Asker(member, branch, "primary")
    assert seated.ask() == Status(0, wal.start)
    branch.push(branch.new_primary()[1], wal.ends[10])
    unseated = Asker(member, branch)
    assert seated.ask() == unseated.ask() == Status(1, wal.ends[10])
    with pytest.raises(FrameError, match="^RETRY: .*no seat"):
        unseated.ask()
    seated.send(b"A", b"")
    with pytest.raises(FrameError, match="^REFUSED: expected a question"):
        seated.answer()

    with pytest.raises(FrameError, match="^REFUSED: .*does not exist"):
        Asker(member, replace(branch, tenant=new_id())).ask()
