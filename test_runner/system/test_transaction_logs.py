"""Xids and their logs come out right on a compute that has seen only part of them."""

from urllib.parse import urlencode

from fixtures.computes import main_branch, run
from fixtures.crafted_wal import CraftedWal
from fixtures.pageserver import PAGE_SIZE, Slru
from fixtures.paths import give_to_postgres_user, stock_pg
from fixtures.safekeeper import Pusher
from fixtures.transfer import start_tenant
from fixtures.wait import format_lsn, parse_lsn


def test_promotion_does_not_reuse_an_xid_that_only_a_lock_record_names(cluster, primary):
    """A checkpoint can list a lock before its holder has written anything."""
    table = primary.value("create table t ()", "select 't'::regclass::oid")
    xid = int(primary.value("select pg_current_xact_id()::text")) + 10
    replica, branch = cluster.start("replica"), main_branch(cluster)
    primary.stop()

    _, status = cluster.http("safekeeper-1", "POST", f"/v1/branches/{branch.id}/epochs")
    query = urlencode({"lsn": status["end_lsn"]})
    end = branch.server.call("GET", f"{branch.path}/position?{query}").json()
    wal = CraftedWal(end["system_id"], parse_lsn(end["last_record"]), parse_lsn(end["lsn"]))
    locked = wal.lock(xid, database=5, relation=table)
    port = cluster.ports("safekeeper-1")["push"]
    with Pusher(port, cluster.storage_token, branch.tenant, branch.id, status["epoch"]) as pusher:
        pusher.push(wal.take())
    replica.wait_for_replay(format_lsn(locked))

    cluster.run("endpoint", "promote", "replica")
    assert int(replica.value("select pg_current_xact_id()::text")) > xid


def test_vacuum_truncates_logs_whose_old_segments_only_storage_has(cluster, plain):
    source = plain.initdb("source", stock_pg(), track_commit_timestamp="on", autovacuum="off")
    source.start().sql("alter database template0 allow_connections true")
    source.run("vacuumdb", "--all", "--freeze", "--maintenance-db", source.url)
    with source.connect() as first, source.connect() as second:
        first.execute("create table t as select 1 as k")
        first.execute("begin; select from t for key share")
        second.execute("select from t for share")
    source.sql("drop table t")
    source.stop()

    # Each counter jumps to the middle of its third segment.
    per_segment = {"xact": 2**20, "commit_ts": 819 * 32, "offsets": 2048 * 32, "members": 1636 * 32}
    xid, multi, offset = (2 * per_segment[log] + 100 for log in ("xact", "offsets", "members"))
    counters = ["-x", xid, "-c", f"700,{xid - 1}", "-m", f"{multi},1", "-O", offset]
    source.run("pg_resetwal", *counters, source.dir)
    for folder, number in [
        ("pg_xact", 2),
        ("pg_commit_ts", xid // per_segment["commit_ts"]),
        ("pg_multixact/offsets", 2),
        ("pg_multixact/members", 1),
        ("pg_multixact/members", 2),
    ]:
        (source.dir / folder / f"{number:04X}").write_bytes(bytes(32 * PAGE_SIZE))
    give_to_postgres_user(source.dir)
    source.start().stop()

    cluster.run("import", "old", "--from", source.dir)
    primary, branch = start_tenant(cluster, "old"), main_branch(cluster, "old")
    # Now the compute has files, but only of the newest segments.
    with primary.connect() as first, primary.connect() as second:
        first.execute("create table t as select 1 as k")
        first.execute("begin; select from t for key share")
        second.execute("select from t for share")
    primary.sql("checkpoint")

    def oldest_pages():
        lsn = parse_lsn(primary.flush_wal())
        logs = Slru.XACT, Slru.COMMIT_TS, Slru.MULTIXACT_OFFSETS, Slru.MULTIXACT_MEMBERS
        with branch.connect() as client:
            return [log.name for log in logs if client.slru_page(log, 0, lsn)]

    assert len(oldest_pages()) == 4
    run("vacuumdb", "--all", "--freeze", "--maintenance-db", primary.url)
    assert oldest_pages() == []
    assert start_tenant(cluster, "old", "replica").value("select k from t") == 1
