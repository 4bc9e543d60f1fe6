"""The replication port, with stock clients wherever they can show the behaviour."""

import struct
import subprocess

import pytest

from fixtures.computes import running
from fixtures.paths import stock_pg
from fixtures.postgres import snapshot
from fixtures.replication import Reader, ServerError
from fixtures.safekeeper import SEGMENT_SIZE
from fixtures.wait import format_lsn, wait_until
from fixtures.wire import new_id


def psql(conninfo, *commands):
    command = [stock_pg() / "bin/psql", "-XAtw", conninfo, *(f"-c{each}" for each in commands)]
    return subprocess.run(command, capture_output=True, text=True)


def test_stock_standby_follows_and_its_feedback_reaches_the_primary(branch, wal, plain):
    member, pusher = branch.new_primary()
    settings = {"hot_standby_feedback": "on", "wal_receiver_status_interval": "1s"}
    standby = wal.standby(plain, "standby", member.conninfo(branch.id), **settings)
    halfway = wal.record_longer_than(3000000)[1]
    branch.push(pusher, halfway, piece_bytes=10007)
    standby.wait_for_replay(format_lsn(halfway))

    with snapshot(standby) as old:
        [(xmin,)] = old.execute("select pg_snapshot_xmin(pg_current_snapshot())::text::int")
        _, pusher = branch.new_primary()
        branch.push(pusher, wal.end)
        standby.wait_for_replay(format_lsn(wal.end))
        assert standby.value("select count(*) from t") == 10001
        assert old.execute("select count(*) from t").fetchall() == [(5000,)]
        wait_until(lambda: pusher.progress().xmin == xmin, "the snapshot's xmin")
    wait_until(lambda: pusher.progress().xmin > xmin, "the xmin to advance")
    standby.stop()
    wait_until(lambda: pusher.progress().xmin == 0, "the xmin to be released")
    assert standby.log.read_text().count("started streaming") == 1


def test_pg_receivewal_gets_the_same_bytes(branch, wal, work_dir):
    member, pusher = branch.new_primary()
    folder = work_dir / "received"
    folder.mkdir()
    command = [stock_pg() / "bin/pg_receivewal", "--no-loop", "--no-sync", "-D", folder]
    command += ["-d", member.conninfo(branch.id), "--endpos", format_lsn(wal.end - 1)]
    with running(*command) as receiver:
        wait_until(lambda: any(folder.iterdir()), "pg_receivewal to start streaming")
        branch.push(pusher, wal.end)
        complaints, _ = receiver.communicate(timeout=60)
        assert receiver.returncode == 0 and "error" not in complaints, complaints

    received = b"".join(path.read_bytes() for path in sorted(folder.iterdir()))
    assert wal.end - wal.first > SEGMENT_SIZE
    assert received.rstrip(b"\0") == wal.between(wal.first, wal.end).rstrip(b"\0")


@pytest.mark.parametrize("version", ["3.0", "3.2"])
def test_psql(branch, wal, version):
    member, _ = branch.new_primary()
    conninfo = f"{member.conninfo(branch.id)} replication=true"
    conninfo += f" min_protocol_version={version} max_protocol_version={version}"
    errors = {
        "select 1": "has only IDENTIFY_SYSTEM",
        "show work_mem": "unrecognized configuration parameter",
        "CREATE_REPLICATION_SLOT s LOGICAL pgoutput": "only physical slots",
        'CREATE_REPLICATION_SLOT "../s" PHYSICAL': "lower-case letters",
        "START_REPLICATION 0/8": "before the branch begins",
        "START_REPLICATION 0/1000000 TIMELINE 2": "timeline 2 is not in",
        "START_REPLICATION nonsense": "is not an LSN",
    }
    done = psql(conninfo, *errors, "IDENTIFY_SYSTEM;", "SHOW wal_segment_size", "show flint.epoch")
    assert done.stdout == f"{wal.system_id}|1|{format_lsn(wal.start)}|\n16MB\n1\n"
    for line, expected in zip(done.stderr.splitlines(), errors.values(), strict=True):
        assert expected in line


def test_logins_that_are_refused(branch):
    [member] = branch.group.members
    for options, expected in {
        "replication=true password=wrong": "password authentication failed",
        f"replication=true user={new_id()}": "does not exist",
        "replication=true user=postgres": "must be a branch's id",
        "replication=database": "only physical replication",
        "replication=true sslmode=require": "does not support SSL",
        "": "set replication=true",
    }.items():
        assert expected in psql(f"{member.conninfo(branch.id)} {options}", "IDENTIFY_SYSTEM").stderr

    with pytest.raises(ServerError, match="unsupported frontend protocol 4.0"):
        Reader(member, branch.id, (4, 0))
    with Reader(member, branch.id, (3, 9), **{"_pq_.new": "1"}) as reader:
        assert reader.negotiated == struct.pack(">HHI", 3, 2, 1) + b"_pq_.new\0"


def test_stream_starts_anywhere_waits_for_its_start_and_can_end(branch, wal):
    member, pusher = branch.new_primary()
    with Reader(member, branch.id) as reader:
        reader.request_stream(wal.ends[100] + 3)
        branch.push(pusher, wal.ends[200])
        assert reader.read_to(wal.ends[200]) == wal.between(wal.ends[100] + 3, wal.ends[200])
        assert reader.wait_for(b"d")[:9] == b"k" + struct.pack(">Q", wal.ends[200])
        reader.send(b"c", b"")
        reader.wait_for(b"c")
        assert [reader.receive()[0] for _ in range(3)] == [b"C", b"C", b"Z"]
        with pytest.raises(ServerError, match="is ahead of the WAL's end"):
            reader.stream(wal.end)
