"""`flint export`, and stock tools on a branch's WAL."""

import signal
import subprocess

import pytest

from fixtures.computes import restart_primary, run, running
from fixtures.paths import stock_pg
from fixtures.transfer import dump, export
from fixtures.wait import wait_until

COUNT = "select count(*) from t"


def test_export_starts_as_a_primary_and_as_a_standby(cluster, plain):
    plain.allow_log("unexpected directory entry .* found in pg_tblspc")
    settings = dict(max_prepared_transactions=2, track_commit_timestamp="on", timezone="Asia/Tokyo")
    primary = restart_primary(cluster, **settings)
    primary.sql(
        "drop extension flint",
        "set allow_in_place_tablespaces = on",
        "create tablespace inside location ''",
        "create table t (k int primary key, v serial) tablespace inside",
        "create unlogged table u (k int primary key)",
        "insert into t select generate_series(1, 10000)",
        "begin; insert into t values (-1); prepare transaction 'before'",
        "checkpoint",
        "begin; insert into t values (-2); prepare transaction 'after'",
        "delete from t where k > 5000",
        "vacuum t",
        "select pg_switch_wal()",
        "create database later",
    )
    with primary.connect() as unfinished:
        unfinished.execute("begin; insert into t values (-3); select from t for key share")
        primary.sql("update t set v = 0 where k = 1")
        alone = export(cluster, plain, primary, name="alone")
        standby = export(cluster, plain, primary, name="standby")
        assert "flint" not in (alone.dir / "postgresql.conf").read_text()
        standby.follow(cluster.wal_url())
        assert dump(alone.start()) == dump(primary)
        unfinished.execute("commit")

    assert alone.value("show timezone") == "Asia/Tokyo"
    times = "select sum(extract(epoch from pg_xact_commit_timestamp(xmin))) from t where k > 0"
    assert alone.value(times) == primary.value(times)
    endings = "commit prepared 'before'", "rollback prepared 'after'"
    for server in alone, primary:
        server.sql(*endings, "insert into u values (1)")
    assert alone.value(COUNT) == 5001
    assert run("pg_amcheck", "--heapallindexed", alone.url) == ""

    primary.restart().sql("insert into t values (0)")
    standby.start(wait=False).wait_for_log("ready to accept read-only")
    standby.catch_up(primary)
    assert standby.value(COUNT) == 5003 and dump(standby) == dump(primary)


def test_export_at_an_lsn(cluster, plain):
    primary = cluster.primary
    primary.sql("create table t (k int)")
    moments = []
    for step in "select", "checkpoint", "select pg_switch_wal()":
        lsn = "select pg_current_wal_insert_lsn()::text"
        moments.append(primary.value("insert into t values (1)", step, lsn))
    primary.sql("drop table t")
    primary.stop()
    for rows, lsn in enumerate(moments, 1):
        exported = export(cluster, plain, primary, "--at", lsn.lower(), name=f"at-{rows}")
        assert exported.start().value(COUNT) == rows
    assert export(cluster, plain, primary).start().value("select to_regclass('t')") is None


def test_export_that_fails_leaves_nothing(cluster, work_dir):
    target = work_dir / "out"
    for flags, complaint in [
        (["--at", "FF/0"], "the branch ends at"),
        (["--at", "0/8"], "history begins at"),
        (["--branch", "nowhere"], 'no branch "nowhere"'),
    ]:
        assert complaint in cluster.error("export", target, *flags)
        assert not target.exists()

    target.mkdir()
    (target / "precious").touch()
    assert "is not empty" in cluster.error("export", target)
    assert [path.name for path in target.iterdir()] == ["precious"]


@pytest.mark.parametrize("victim", ["command", "pageserver"])
def test_export_that_is_cut_off_leaves_nothing(cluster, work_dir, victim):
    cluster.primary.sql(
        "create table t with (fillfactor = 10) as"
        " select k, repeat('x', 500) from generate_series(1, 20000) k",
        "checkpoint",
    )
    target = work_dir / "out"
    with subprocess.Popen(cluster.command("export", target), stderr=subprocess.PIPE) as exporting:
        wait_until(target.exists, "the export to begin")
        exporting.send_signal(signal.SIGSTOP)
        if victim == "command":
            exporting.send_signal(signal.SIGINT)
        else:
            cluster.kill("pageserver")
        exporting.send_signal(signal.SIGCONT)
        assert b"failed, and left nothing" in exporting.stderr.read()
    assert exporting.returncode == 1 and not target.exists()


def test_stock_tools_read_the_wal_across_restarts(cluster, work_dir):
    primary = cluster.primary
    primary.sql("create table t (k int)")
    (wal := work_dir / "wal").mkdir()
    url = cluster.wal_url()
    first = primary.flush_wal()
    with running(stock_pg() / "bin/pg_receivewal", "-d", url, "-D", wal, "--no-sync", "--no-loop"):
        wait_until(lambda: any(wal.iterdir()), "streaming")
        primary.sql("insert into t values (1)")
        primary.restart().sql("insert into t values (2)")
        with primary.killed():
            pass
        cluster.up()
        primary.sql("insert into t values (3)")
        heir = cluster.start("heir")
        cluster.run("endpoint", "promote", "heir")
        heir.sql("insert into t values (4)")
        last = heir.value("select pg_switch_wal()::text")
        wait_until((wal / heir.value(f"select pg_walfile_name('{last}')")).exists, "the segment")

    records = run(stock_pg() / "bin/pg_waldump", "-p", wal, "-s", first, "-e", last)
    assert records.count("desc: INSERT") == 4
    assert records.count("CHECKPOINT_SHUTDOWN") >= 3 and "END_OF_RECOVERY" in records
