"""One group of three with 2,000 primaries, each with a replica and a page server.

Postgres cannot run that often on one machine, so clients speak the protocols in its place. They
all run on one Python thread, whose own delays are part of every time that is reported.
"""

import asyncio
import itertools
import os
import random
import resource
import struct
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from fixtures.crafted_wal import XLOG, CraftedWal
from fixtures.measure import cpu_seconds, memory_mb, p99, report
from fixtures.safekeeper import SEGMENT_SIZE, SafekeeperGroup
from fixtures.wait import format_lsn
from fixtures.wire import new_id

PRIMARIES = int(os.environ.get("FLINT_PRIMARIES", 2000))
SECONDS = 40
COMMIT_INTERVAL = 2
START, SYSTEM_ID = SEGMENT_SIZE, 7

pytestmark = pytest.mark.timeout(1800)


class Branch:
    """A tenant's only branch, with its three clients."""

    def __init__(self, group: SafekeeperGroup, records: list[bytes]) -> None:
        self.group, self.records = group, iter(records)
        self.tenant, self.id = new_id(), new_id()
        self.accepted, self.xmin, self.ingested = START, 0, 0
        self.writer: asyncio.StreamWriter | None = None
        self.progress = asyncio.Event()
        self.leader = group.members[0]
        self.leader.create_branch(self.tenant, self.id, SYSTEM_ID, 40, START, b"")
        self.leader.new_epoch(self.id)

    async def stay_connected(self) -> None:
        credential = self.group.credential(self.tenant, self.id, "primary").encode()
        hello = struct.pack("<4sI32sQ", b"FLWP", 2, bytes.fromhex(self.tenant + self.id), 1)
        for member in itertools.cycle(self.group.members):
            with suppress(ConnectionError, asyncio.IncompleteReadError):
                reader, writer = await asyncio.open_connection("127.0.0.1", member.push_port)
                with closing(writer):
                    writer.write(frame(b"H", hello + credential))
                    while (body := await read_frame(reader))[:1] != b"E":
                        if body[:1] == b"P":
                            fields = struct.unpack("<5Q", body[1:])
                            self.accepted, self.xmin, _, self.ingested, _ = fields
                            self.writer, self.leader = writer, member
                            self.progress.set()
                    assert body[1] == 1, body
            self.writer = None
            await asyncio.sleep(0.02)

    async def commit(self) -> float:
        began, start, record = time.monotonic(), self.accepted, next(self.records)
        sent_on = None
        while self.accepted == start:
            if self.writer and self.writer is not sent_on:
                sent_on = self.writer
                sent_on.write(frame(b"A", struct.pack("<Q", start) + record))
            self.progress.clear()
            await self.progress.wait()
        return time.monotonic() - began

    async def follow(self, is_page_server: bool) -> None:
        """Streams the WAL, and reports each position as its xmin or as what it has ingested."""
        credential = self.group.credential(self.tenant, self.id, "replica")
        password, position = self.group.token if is_page_server else credential, START
        for member in itertools.cycle(random.sample(self.group.members, 3)):
            with suppress(ConnectionError, asyncio.IncompleteReadError):
                reader, writer = await asyncio.open_connection("127.0.0.1", member.replication_port)
                with closing(writer):
                    login = f"\0\3\0\0user\0{self.id}\0replication\0true\0\0"
                    writer.write(message(b"", login.encode()))
                    writer.write(message(b"p", f"{password}\0".encode()))
                    query = f"START_REPLICATION {format_lsn(position)}\0"
                    writer.write(message(b"Q", query.encode()))
                    while True:
                        tag, length = struct.unpack(">cI", await reader.readexactly(5))
                        body = await reader.readexactly(length - 4)
                        if tag == b"d" and body[:1] == b"w":
                            position += len(body) - 25
                            writer.write(reply(position, is_page_server))
                        elif tag == b"d" and body[-1]:
                            writer.write(reply(position, is_page_server))
            await asyncio.sleep(0.5)


def frame(tag: bytes, body: bytes) -> bytes:
    return struct.pack("<I", 1 + len(body)) + tag + body


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(*struct.unpack("<I", await reader.readexactly(4)))


def message(tag: bytes, body: bytes) -> bytes:
    return tag + struct.pack(">I", 4 + len(body)) + body


def reply(position: int, is_page_server: bool) -> bytes:
    status = struct.pack(">c4QB", b"r", position, position, position, 1, 0)
    if is_page_server:
        return message(b"d", status + struct.pack(">IQB", 1, 0, 0))
    return message(b"d", status) + message(b"d", struct.pack(">cQ4I", b"h", 0, position, 0, 0, 0))


async def keep_alive(branches: list[Branch]) -> None:
    keepalive = frame(b"K", b"")
    while True:
        for part in range(10):
            for branch in branches[part::10]:
                if branch.writer:
                    branch.writer.write(keepalive)
            await asyncio.sleep(0.02)


async def write_steadily(branch: Branch) -> list[float]:
    await asyncio.sleep(random.uniform(0, COMMIT_INTERVAL))
    times = []
    for _ in range(SECONDS // COMMIT_INTERVAL):
        times.append(await branch.commit())
        await asyncio.sleep(max(0, COMMIT_INTERVAL - times[-1]))
    return times


async def every_reader_has_answered(branches: list[Branch]) -> None:
    async with asyncio.timeout(120):
        while not all(it.xmin == it.ingested == it.accepted for it in branches):
            await asyncio.sleep(0.1)


async def measure(group: SafekeeperGroup, branches: list[Branch]) -> None:
    async with asyncio.TaskGroup() as tasks:
        clients = [tasks.create_task(keep_alive(branches))]
        for start in range(0, PRIMARIES, 50):
            for it in branches[start : start + 50]:
                for client in it.stay_connected(), it.follow(False), it.follow(True):
                    clients.append(tasks.create_task(client))
            await asyncio.gather(*(it.commit() for it in branches[start : start + 50]))
        await every_reader_has_answered(branches)

        leader = branches[0].leader
        members = {"leader": leader} | dict(
            zip(["follower", "other"], leader.others(), strict=True)
        )
        before, began = {it: cpu_seconds(it.pid) for it in group.members}, time.monotonic()
        times = sum(await asyncio.gather(*map(write_steadily, branches)), [])
        took = time.monotonic() - began
        cores = {name: [(cpu_seconds(it.pid) - before[it]) / took] for name, it in members.items()}
        await every_reader_has_answered(branches)
        assert {it.leader for it in branches} == {leader}
        title = f"{PRIMARIES} primaries, {len(times) / took:,.0f} commits a second"
        report(f"{title}: a commit, p99 {p99(times):.3f}", "s", {"median": times})
        report(f"{title}: CPU", "cores", cores)
        report(
            f"{title}: memory", "MB", {name: [memory_mb(it.pid)] for name, it in members.items()}
        )

        before, own = {it: cpu_seconds(it.pid) for it in leader.others()}, time.process_time()
        leader.kill()
        times = await asyncio.gather(*(it.commit() for it in branches))
        report(f"From killing the leader, at worst {max(times):.3f}", "s", {"to a commit": times})
        used = {"the clients": [time.process_time() - own]}
        used |= {f"member {it.id}": [cpu_seconds(it.pid) - was] for it, was in before.items()}
        report("CPU time until all had committed", "s", used)
        await every_reader_has_answered(branches)
        for task in clients:
            task.cancel()


def test_two_thousand_primaries(work_dir: Path) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    wal, records = CraftedWal(SYSTEM_ID, 40, START), []
    for _ in range(SECONDS // COMMIT_INTERVAL + 2):
        wal.record(XLOG, 0x20, bytes(400))
        records.append(wal.take())
    with closing(SafekeeperGroup(work_dir, 3)) as group:
        group.start()
        branches = [Branch(group, records) for _ in range(PRIMARIES)]
        asyncio.run(measure(group, branches))
        branches[0].leader.call("POST", "/v1/offload")
        for branch in branches:
            tail = max((group.objects / "v1/wal" / branch.id / "tails").iterdir())
            assert int(tail.name.split("-")[1], 16) == branch.accepted == wal.end
