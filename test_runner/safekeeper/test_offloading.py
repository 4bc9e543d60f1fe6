"""Tails, idle branches whose WAL is only in the object store, and scrubbing."""

import re

import pytest

from fixtures.hosts import unreachable
from fixtures.http import HttpError
from fixtures.replication import Reader, ServerError
from fixtures.safekeeper import SEGMENT_SIZE
from fixtures.stock_wal import SMALL_APPEND_BYTES, Branch, StockWal
from fixtures.wait import wait_until

SOON_IDLE = "--idle-wal-seconds=1"


def offloaded(branch, kind):
    folder = branch.group.dir / "objects/v1/wal" / branch.id / kind
    return sorted(path for path in folder.glob("*") if "#" not in path.name)


def wait_for_tail(branch, end):
    def reaches():
        return any(int(it.name.split("-")[1], 16) >= end for it in offloaded(branch, "tails"))

    wait_until(reaches, "a tail", timeout=15)


def wait_until_files_go(branch):
    for member in branch.group.running():
        member.status(branch.id)
        folder = member.dir / "wal" / branch.id
        wait_until(lambda folder=folder: not [*folder.glob("*")], "the files to go")


def damage(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def unrepaired(member):
    member.call("POST", "/v1/scrub")
    metrics = member.call("GET", "/metrics").body.decode()
    return int(re.search(r"^flint_safekeeper_unrepaired_total (\d+)", metrics, re.M)[1])


def test_a_tail_follows_a_pause_and_a_finished_segment(new_group, wal):
    branch = Branch.create(new_group(1, "--offload-seconds=60").start(), wal)
    member, pusher = branch.new_primary()
    branch.push(pusher, wal.ends[10])
    member.call("POST", "/v1/offload")
    branch.push(pusher, wal.record_longer_than(3000000)[1])
    wait_for_tail(branch, pusher.accepted)
    branch.push(pusher, wal.end)
    wait_for_tail(branch, wal.first + SEGMENT_SIZE)
    [segment] = offloaded(branch, "segments")
    assert segment.stat().st_size < SEGMENT_SIZE // 4


def test_a_backlog_gets_tails_on_its_way(new_group, source_disk):
    switches = ["select pg_logical_emit_message(false, 'a', 'b')", "select pg_switch_wal()"] * 10
    long = StockWal(source_disk, "long", *switches, "create table t ()")
    group = new_group(1).start()
    group.allow_log("and will keep trying")
    branch = Branch.create(group, long)
    member, pusher = branch.new_primary()
    member.call("POST", "/v1/offload")
    # A folder in the place of the last segment stops the second round.
    last = offloaded(branch, "tails")[0].parents[1] / f"segments/{1:08X}{(long.end >> 24) - 1:016X}"
    (last / "obstacle").mkdir(parents=True)
    with unreachable(group.dir / "objects"):
        branch.push(pusher, long.end)
    wait_for_tail(branch, long.first + 8 * SEGMENT_SIZE)


def test_an_idle_branch_keeps_no_files_and_goes_on_everywhere(new_group, wal):
    group = new_group(3, SOON_IDLE, "--log-megabytes=1").start()
    branch = Branch.create(group, wal)
    wait_until_files_go(branch)
    leader, pusher = branch.new_primary()
    reader = Reader(leader, branch.id).stream(wal.start)
    for end in wal.ends[1000], wal.ends[2000]:
        branch.push(pusher, end)
        assert reader.read_to(end) == wal.between(wal.start, end)
        wait_until_files_go(branch)

    wiped, restarted = leader.others()
    wiped.wipe()
    wiped.start()
    assert "received a snapshot" in wiped.log.read_text()
    restarted.kill()
    restarted.start()
    leader.kill()
    branch.push(branch.new_primary()[1], wal.end)
    for member in wiped, restarted:
        branch.assert_served_by(member)
    wait_until_files_go(branch)
    branch.assert_served_by(wiped)

    for member in group.members:
        member.wipe()
    group.start().members[0].call("POST", f"/v1/branches/{branch.id}/restore")
    branch.assert_served_by(group.members[0])


def test_an_idle_branch_leaves_the_log_and_wakes_without_the_object_store(new_group, wal):
    group = new_group(1, SOON_IDLE).start()
    group.allow_log("the object store failed")
    branch = Branch.create(group, wal)
    [member] = group.members
    wait_until_files_go(branch)
    wait_until(lambda: not (member.dir / "log/0000000000000001.log").exists(), "the log to go")
    with unreachable(group.dir / "objects"):
        branch.push(branch.new_primary()[1], wal.end)
        member.kill()
        reader = Reader(member.start(), branch.id).stream(wal.start)
        assert reader.read_to(wal.end) == wal.between(wal.start, wal.end)
        with pytest.raises(ServerError, match="the object store failed"):
            branch.assert_served_by(member)
        with pytest.raises(HttpError, match="503"):
            member.call("POST", "/v1/scrub")
    wait_until_files_go(branch)
    branch.assert_served_by(member)


def test_tails_share_a_stem_from_which_the_branch_is_restored(branch, wal):
    member, pusher = branch.new_primary()
    stems = []
    for end in wal.ends[5], wal.ends[10], wal.record_longer_than(3000000)[1]:
        branch.push(pusher, end)
        member.call("POST", "/v1/offload")
        newest = offloaded(branch, "stems")[-1]
        stems.append((newest.name, newest.stat().st_mtime_ns))
    assert stems[0] == stems[1] != stems[2]
    wait_until(lambda: offloaded(branch, "stems") == [newest], "the older stem to go")
    member.wipe()
    member.start().call("POST", f"/v1/branches/{branch.id}/restore")
    branch.assert_served_by(member, end)


@pytest.mark.parametrize("part", ["tails", "stems"])
def test_a_damaged_tail_does_not_become_the_only_copy(new_group, wal, part):
    group = new_group(1).start()
    group.allow_log("is damaged.* repaired it")
    branch = Branch.create(group, wal)
    [member] = group.members
    member.stop()
    damage(*offloaded(branch, part))
    group.flags.append(SOON_IDLE)
    member.start()
    wait_until_files_go(branch)
    branch.assert_served_by(member, wal.start)


def test_a_segment_of_a_lost_history_is_not_served(new_group, wal, other_wal):
    group = new_group(1, SOON_IDLE).start()
    lost = Branch.create(group, wal)
    [member] = group.members
    member.call("POST", "/v1/offload")
    earlier = {it: it.read_bytes() for it in offloaded(lost, "tails") + offloaded(lost, "stems")}
    lost.push(lost.new_primary()[1], wal.end)
    member.call("POST", "/v1/offload")
    member.wipe()
    for later in offloaded(lost, "tails"):
        later.unlink()
    for path, contents in earlier.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(contents)

    member.start().call("POST", f"/v1/branches/{lost.id}/restore")
    branch = Branch(group, other_wal, lost.tenant, lost.id)
    branch.push(branch.new_primary()[1], other_wal.end)
    wait_until_files_go(branch)
    branch.assert_served_by(member)


def test_scrubbing_repairs_each_copy_from_another_and_counts_the_rest(branch, wal):
    branch.group.allow_log("is damaged.* repaired it", "cannot repair the WAL")
    member, pusher = branch.new_primary()
    branch.push(pusher, wal.end, SMALL_APPEND_BYTES)
    member.call("POST", "/v1/offload")
    local = sorted((member.dir / "wal" / branch.id).iterdir())
    remote = [*offloaded(branch, "segments"), offloaded(branch, "tails")[-1]]
    for paths in local, remote:
        sound = [path.read_bytes() for path in paths]
        for path in paths:
            damage(path)
        assert unrepaired(member) == 0
        assert [path.read_bytes() for path in paths] == sound
    branch.damage(member, 100_000)
    remote[0].write_bytes(remote[0].read_bytes()[:1024])
    assert unrepaired(member) == 2


def test_computes_start_on_an_idle_branch(flint):
    cluster = flint.configure(idle_wal_seconds=1).up()
    cluster.allow_log("and will keep trying")
    primary = cluster.primary
    primary.sql("create table t as select 1 as k")
    past = primary.flush_wal()

    def rest():
        primary.stop()
        wait_until(lambda: not [*cluster.dir.glob("safekeeper-1/wal/*/*")], "the trim", timeout=20)

    rest()
    with unreachable(cluster.dir / "objects"):
        replica = cluster.start("replica")
        primary.start().sql("insert into t values (2)")
        wait_until(lambda: replica.value("select count(*) from t") == 2, "the replica")
    rest()
    assert cluster.start("reader", "--at", past).sql("table t") == [(1,)]
    cluster.run("branch", "create", "child")
    assert cluster.start("child", "--primary", "--branch", "child").sql("table t") == [(1,), (2,)]
