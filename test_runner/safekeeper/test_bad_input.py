"""Garbage, wrong tokens, newer versions and idle clients, on every port."""

import random
import struct

import pytest

from fixtures.http import HttpError
from fixtures.replication import Reader, ServerError, read_wal
from fixtures.safekeeper import APPEND_BYTES_MAX, Pusher
from fixtures.stock_wal import Branch
from fixtures.wire import FrameError, Frames, Socket


@pytest.fixture
def member(branch, wal):
    """Checks afterwards that a primary that was connected all along is unharmed."""
    member, pusher = branch.new_primary()
    yield member
    branch.push(pusher, wal.ends[100])
    assert read_wal(member, branch.id, wal.start, pusher.accepted) == wal.between(
        wal.start, pusher.accepted
    )


def answer_to(port, data):
    with Socket(port) as client:
        client.socket.sendall(data)
        return client.input.read()


def test_garbage(member):
    noise = random.Random(1).randbytes(100000)
    for data in [b"GET / HTTP/1.1\r\n\r\n", noise, bytes(64)]:
        assert b"is this a Flint client?" in answer_to(member.push_port, data)
        assert b"is this a Flint client?" in answer_to(member.raft_port, data)
        assert b"replication protocol" in answer_to(member.replication_port, data)
    assert answer_to(member.http_port, noise[:100]).startswith(b"HTTP/1.1 400")
    hello = b"\x09\0\0\0HFLPG\1\0\0\0"
    assert b"speaks Flint's push protocol" in answer_to(member.push_port, hello)
    assert b"speaks Flint's peer protocol" in answer_to(member.raft_port, hello)


def test_garbage_after_the_hello(member, branch, wal):
    other = branch.create(branch.group, wal)
    member.new_epoch(other.id)
    start = struct.pack("<Q", wal.start)
    for tag, body, expected in [
        (b"?", start, "expected an append"),
        (b"A", start[:3], "too short"),
        (b"A", start, "this one has 0"),
        (b"A", start + bytes(APPEND_BYTES_MAX + 1), "message length"),
        (b"A", start + b"\xff" * 64, "impossible length"),
        (b"A", b"\xff" * 64, "no WAL can start at"),
    ]:
        _, pusher = other.connect(1)
        with pusher, pytest.raises(FrameError, match=f"REFUSED: .*{expected}"):
            pusher.send(tag, body)
            pusher.wait_for(wal.end)

    for tag, body, expected in [(b"d", b"h", "too short"), (b"?", b"", "invalid standby message")]:
        with Reader(member, branch.id).stream(wal.start) as reader:
            reader.send(tag, body)
            with pytest.raises(ServerError, match=expected):
                reader.read_to(wal.end)


def test_wrong_token_and_newer_version(member, branch):
    token = branch.group.token
    with pytest.raises(HttpError, match="401"):
        member.call("POST", f"/v1/branches/{branch.id}/epochs", token="wrong")
    with pytest.raises(FrameError, match="REFUSED: the token is wrong"):
        Pusher(member.push_port, "wrong", branch.tenant, branch.id, 1)
    with pytest.raises(FrameError, match="REFUSED: .*version 3 of the push protocol.* version 2"):
        Pusher(member.push_port, token, branch.tenant, branch.id, 1, version=3)

    for version, sender, receiver, offered, expected in [
        (6, 2, 1, "wrong", "the token is wrong"),
        (7, 2, 1, token, "version 7 of the peer protocol.* version 6"),
        (6, 2, 3, token, "this is member 1, not member 3"),
        (6, 1, 1, token, "both have the id 1"),
    ]:
        peer = Frames(member.raft_port)
        with peer, pytest.raises(FrameError, match=f"REFUSED: .*{expected}"):
            hello = struct.pack("<4sIBBBBB", b"FLRP", version, sender, 0, receiver, 0, 0)
            peer.send(b"H", hello + offered.encode())
            peer.receive(b"")
    assert token not in member.log.read_text()


def test_silent_clients_keep_nobody_out_and_are_sent_away(new_group, wal):
    group = new_group(1)
    [member] = group.members
    # This limit gives the ports lobbies of at most 256.
    member.spawn(["prlimit", "--nofile=8192", *member.command()])
    member.wait_until_ready()
    ports = [member.push_port, member.replication_port, member.raft_port]
    crowds = [[Socket(port) for _ in range(260)] for port in ports]
    other = Branch.create(group, wal)
    other.push(other.new_primary()[1], wal.ends[10])
    other.assert_served_by(member, wal.ends[10])
    for crowd in crowds:
        answers = [client.input.read() for client in crowd]
        assert b"connections that have not logged in" in answers[0] and b"in time" in answers[-1]
        assert all(b"in time" in answer or b"connections" in answer for answer in answers)
    for crowd in crowds:
        for client in crowd:
            client.close()
