"""Safekeepers that change their members and pass a branch around while it is written and read."""

import itertools
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from fixtures.computes import running
from fixtures.crafted_wal import XLOG, CraftedWal
from fixtures.http import HttpError
from fixtures.processes import frozen
from fixtures.replication import Reader, ServerError, read_wal
from fixtures.safekeeper import SEGMENT_SIZE, SafekeeperGroup
from fixtures.seeds import SEED
from fixtures.wait import wait_until
from fixtures.wire import Code, FrameError, new_id

START, SYSTEM_ID = SEGMENT_SIZE, 7

pytestmark = pytest.mark.timeout(1200)


def new_branch(member) -> tuple[str, str]:
    tenant, branch = new_id(), new_id()
    member.create_branch(tenant, branch, SYSTEM_ID, 40, START, b"")
    member.new_epoch(branch)
    return tenant, branch


class Clients:
    """A primary and a reader that try every member, and know of no error but "try again"."""

    def __init__(self, members) -> None:
        self.members, self.stop = members, threading.Event()
        self.tenant, self.branch = new_branch(members[0])
        self.written, self.read, self.acknowledged = bytearray(), bytearray(), START

    def each_member(self):
        for member in itertools.cycle(self.members):
            if self.stop.wait(0.005):
                return
            yield member

    def write(self) -> None:
        wal, dice = CraftedWal(SYSTEM_ID, 40, START), random.Random(SEED)
        for member in self.each_member():
            try:
                with member.pusher(self.tenant, self.branch, 1) as pusher:
                    assert pusher.accepted >= self.acknowledged, "acknowledged WAL is gone"
                    while not self.stop.wait(0.005):
                        offset, length = pusher.accepted - START, dice.randrange(1, 3000)
                        while len(self.written) < offset + length:
                            wal.record(XLOG, 0x20, dice.randbytes(dice.randrange(1, 5000)))
                            self.written += wal.take()
                        self.acknowledged = pusher.push(self.written[offset : offset + length])
            except FrameError as error:
                assert error.code == Code.RETRY, error
            except ConnectionError:
                pass

    def follow(self) -> None:
        for member in self.each_member():
            try:
                with Reader(member, self.branch).stream(START + len(self.read)) as reader:
                    while not self.stop.is_set():
                        reader.receive()
                        self.read += reader.wal
                        reader.wal.clear()
            except ServerError as error:
                assert "57P03" in str(error), error
            except ConnectionError:
                pass

    def make_progress(self, tasks) -> None:
        def have_passed(end=self.acknowledged) -> bool:
            assert not any(task.done() and task.result() is None for task in tasks)
            return START + len(self.read) > end

        wait_until(have_passed, "a commit and its reading")


def insist(members, call):
    """Repeats a call at one member after another, as the controller does."""
    turns, errors = itertools.cycle(members), []

    def attempt():
        try:
            return [call(next(turns))]
        except (HttpError, ConnectionError) as error:
            assert not isinstance(error, HttpError) or str(error).startswith("503"), error
            errors.append(error)
            assert len(errors) < 100, errors[-len(members) :]

    return wait_until(attempt, "the call to succeed", timeout=180)[0]


def test_members_change_and_the_branch_moves_with_kills_in_between(work_dir):
    dice = random.Random(SEED)
    with ExitStack() as stack:
        first = stack.enter_context(closing(SafekeeperGroup(work_dir, 1, "--log-megabytes=1")))
        groups = [first.start(), stack.enter_context(closing(first.neighbour("other", 3))).start()]
        for group in groups:
            group.allow_log("cannot send a snapshot")
            while len(group.members) < 4:
                group.add()
        voters = [groups[0].members[:1], groups[1].members[:3]]
        clients = Clients(groups[0].members + groups[1].members)
        threads = stack.enter_context(ThreadPoolExecutor())
        stack.callback(clients.stop.set)
        tasks = [threads.submit(clients.write), threads.submit(clients.follow)]
        serial = 0

        def move() -> None:
            source, target, branch = voters[(serial + 1) % 2], voters[serial % 2], clients.branch
            handover = insist(source, lambda it: it.release(branch, serial))
            insist(target, lambda it: it.adopt(branch, handover))
            insist(source, lambda it: it.forget(branch, serial))

        def change(members, wanted) -> None:
            insist(members, lambda it: it.set_members(wanted))

        for _ in range(40):
            if dice.random() < 0.4:
                serial += 1
                victim, step = dice.choice(dice.choice(voters)), threads.submit(move)
            else:
                home = serial % 2
                wanted = dice.sample(groups[home].members, dice.choice([1, 2, 3, 3]))
                involved, voters[home] = wanted + voters[home], wanted
                victim, step = dice.choice(involved), threads.submit(change, involved, wanted)
            # The pause only chooses the moment of the fault.
            time.sleep(dice.uniform(0, 0.15))
            victim.kill()
            victim.start(wait=False)
            step.result()
            clients.make_progress(tasks)
            if len(voters[serial % 2]) == 3 and dice.random() < 0.5:
                emptied = dice.choice(voters[serial % 2])
                for member in voters[serial % 2]:
                    insist([member], lambda it: read_wal(it, clients.branch, START, START))
                emptied.wipe()
                emptied.start()
        clients.stop.set()
        for task in tasks:
            task.result()
        assert clients.written.startswith(clients.read)
        for member in voters[serial % 2]:
            end = insist([member], lambda it: it.status(clients.branch)).end
            assert read_wal(member, clients.branch, START, end) == clients.written[: end - START]


def test_a_change_that_cannot_be_made_says_why_and_gives_way_to_the_next(work_dir):
    with closing(SafekeeperGroup(work_dir, 3)) as group:
        tenant, branch = new_branch(group.start().members[0])
        leader, pusher = group.find_leader(tenant, branch, 1)
        dead, other = leader.others()
        dead.kill()
        with pytest.raises(HttpError, match="503: the new voters would have no quorum"):
            other.set_members([leader, dead])
        with closing(group.neighbour("other", 4)) as foreign:
            foreign.allow_log("disks of different groups")
            stranger = foreign.start().members[3]
            with pytest.raises(HttpError, match="503: cannot use member 4 .*different groups"):
                other.set_members([leader, other, stranger])
        new = group.add()
        wait_until(lambda: new.call("GET", "/v1/identity"), "its start", despite=(ConnectionError,))
        with frozen(new.pid), pytest.raises(HttpError, match="503: cannot use member 4"):
            other.set_members([leader, other, new])
        other.set_members([leader, other])
        assert sorted(map(int, leader.members()["voters"])) == sorted([leader.id, other.id])
        pusher.progress()


def test_a_stalled_leader_counts_no_silence(work_dir):
    with closing(SafekeeperGroup(work_dir)) as group:
        [member] = group.start().members
        _, branch = new_branch(member)

        def silence() -> int:
            return member.call("GET", f"/v1/branches/{branch}").json()["silent_millis"]

        before, began = wait_until(silence, "a silence"), time.monotonic()
        with frozen(member.pid):
            time.sleep(2)
        after = wait_until(lambda: (now := silence()) > before + 200 and now, "more silence")
        assert after - before < (time.monotonic() - began - 1.5) * 1000


def test_the_limit_on_primaries_is_named_at_once(work_dir):
    with closing(SafekeeperGroup(work_dir)) as group, ExitStack() as pushers:
        [member] = group.members
        member.spawn(["prlimit", "--nofile=256", *member.command()])
        member.wait_until_ready()
        with pytest.raises(FrameError, match="limit of 23 connections of primaries .*open files"):
            for _ in range(24):
                tenant, branch = new_branch(member)
                pushers.enter_context(member.pusher(tenant, branch, 1))
        with pytest.raises(HttpError, match="429: .*limit of 23 connections of primaries"):
            member.call("GET", f"/v1/branches/{branch}?room_on=push")


def test_busy_cores_cause_no_election(work_dir):
    """FLINT_BUSY_SECONDS=3600 keeps it up for an hour."""
    with closing(SafekeeperGroup(work_dir, 3)) as group, ExitStack() as stack:
        clients = Clients(group.start().members)
        threads = stack.enter_context(ThreadPoolExecutor())
        stack.callback(clients.stop.set)
        tasks = [threads.submit(clients.write), threads.submit(clients.follow)]
        clients.make_progress(tasks)

        def elections() -> int:
            return sum(it.log.read_text().count("leads the group") for it in group.members)

        before, end = elections(), time.monotonic() + int(os.environ.get("FLINT_BUSY_SECONDS", 60))
        for _ in range(4 * len(os.sched_getaffinity(0))):
            stack.enter_context(running(sys.executable, "-c", "while True: pass"))
        while time.monotonic() < end:
            clients.make_progress(tasks)
        assert elections() == before
