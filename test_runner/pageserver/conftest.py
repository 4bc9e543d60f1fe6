"""A page server with one of two sources of WAL: stock Postgres, or a safekeeper and crafted WAL."""

import secrets
import shutil
import struct
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from fixtures.crafted_wal import CraftedWal
from fixtures.pageserver import NEWEST, AttachedBranch, PageServer, tar_of
from fixtures.paths import stock_pg
from fixtures.ports import free_port
from fixtures.postgres import PlainDisk, Postgres
from fixtures.safekeeper import SEGMENT_SIZE, SafekeeperGroup
from fixtures.wire import new_id

CHECKPOINT_RECORD_BYTES = 120


@pytest.fixture
def pageserver(work_dir: Path) -> Iterator[PageServer]:
    server = PageServer(work_dir, secrets.token_hex(24))
    yield server.start()
    server.close()


@pytest.fixture
def follow(pageserver: PageServer, plain: PlainDisk) -> Callable[..., AttachedBranch]:
    """Makes a stopped server a tenant's first state, and starts it as the source of the WAL."""

    def attach(server: Postgres, reverse: bool = False) -> AttachedBranch:
        tenant, branch = new_id(), new_id()
        server.configure(wal_keep_size="10GB", autovacuum="off")
        hba = server.dir / "pg_hba.conf"
        hba.write_text(f'host replication "{branch}" 127.0.0.1/32 password\n{hba.read_text()}')
        server.start().sql(f"create user \"{branch}\" replication password '{pageserver.token}'")
        server.stop()
        shutil.copytree(server.dir, plain.dir / "first-state")
        pageserver.put_first_state(tenant, tar_of(server.dir, reverse))
        server.start()
        # An upload waits until a safekeeper has offloaded its WAL, and this branch has none.
        (tails := pageserver.object_store / f"v1/wal/{branch}/tails").mkdir(parents=True)
        (tails / f"{NEWEST:X}-{NEWEST:X}-0").touch()
        # The first member of this group is down.
        members = [f"127.0.0.1:{port}" for port in [free_port(), server.port]]
        return pageserver.attach(tenant, branch, members)

    return attach


@dataclass
class Crafted:
    """A branch whose primary is the test."""

    branch: AttachedBranch
    safekeepers: SafekeeperGroup
    wal: CraftedWal
    epoch: int = 0

    def new_epoch(self) -> None:
        self.epoch = self.safekeepers.members[0].new_epoch(self.branch.id).epoch

    def push(self) -> int:
        _, pusher = self.safekeepers.find_leader(self.branch.tenant, self.branch.id, self.epoch)
        with pusher:
            return pusher.push(self.wal.take())


@pytest.fixture
def craft(
    pageserver: PageServer, plain: PlainDisk, work_dir: Path
) -> Iterator[Callable[..., Crafted]]:
    """Makes a branch from a stopped server, or from a new cluster."""

    def attach(server: Postgres | None = None) -> Crafted:
        server = server or plain.initdb("first", stock_pg())
        tenant, branch = new_id(), new_id()
        control = (server.dir / "global/pg_control").read_bytes()
        system_id, checkpoint = struct.unpack_from("<Q24xQ", control)
        end = checkpoint + CHECKPOINT_RECORD_BYTES
        if checkpoint // 8192 != (end - 1) // 8192:
            end += 24
        [segment] = (server.dir / "pg_wal").glob(f"*{checkpoint // SEGMENT_SIZE:08X}")
        prefix = segment.read_bytes()[: end % SEGMENT_SIZE]
        group.members[0].create_branch(tenant, branch, system_id, checkpoint, end, prefix)
        pageserver.put_first_state(tenant, tar_of(server.dir))
        attached = pageserver.attach(tenant, branch, group.replication_addresses())
        assert attached.ingested() == end
        crafted = Crafted(attached, group, CraftedWal(system_id, checkpoint, end))
        crafted.new_epoch()
        return crafted

    with closing(SafekeeperGroup(work_dir, token_file=pageserver.token_file)) as group:
        group.start()
        yield attach
