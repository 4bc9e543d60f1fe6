"""Imports of stopped servers, and imports that are refused or cut off."""

import signal
import subprocess

import pytest

from fixtures.flint import Routed
from fixtures.imports import ROWS, fill, stored
from fixtures.paths import stock_pg
from fixtures.transfer import add_tablespace, export, fingerprint, start_tenant
from fixtures.wait import wait_until


@pytest.mark.parametrize("oddity", ["no checksums", "later timeline", "standby", "no postgres"])
def test_stopped_server(cluster, plain, oddity):
    source = plain.initdb("source", stock_pg())
    if oddity == "no checksums":
        source.run("pg_checksums", "--disable", "--no-sync", source.dir)
    fill(source.start())
    if oddity in ("later timeline", "standby"):
        source = plain.standby(source)
    if oddity == "later timeline":
        source.promote()
    if oddity == "no postgres":
        source.sql("create role boss superuser login")
        renames = [f"alter {kind} postgres rename to former" for kind in ("role", "database")]
        source.sql(*renames, user="boss", dbname="template1")
    source.stop()
    before = fingerprint(source.dir)

    assert "new password" in cluster.run("import", "moved", "--from", source.dir).stderr
    assert fingerprint(source.dir) == before
    primary = start_tenant(cluster, "moved")
    database = "former" if oddity == "no postgres" else "postgres"
    primary.sql("delete from t where k > 5000", dbname=database)
    exported = export(cluster, plain, primary, "--tenant", "moved").start()
    for server in primary, start_tenant(cluster, "moved", "replica"), exported:
        assert server.sql(ROWS, dbname=database) == [(5000, 12502500)]
        assert server.value("show data_checksums") == "on"


def test_unlogged_rows_of_a_stopped_server_last_as_after_a_clean_stop(cluster, plain):
    source = plain.new("source", stock_pg())
    source.run("initdb", source.dir, "-Upostgres", "-N", "--no-data-checksums", "--wal-segsize=1")
    source.configure_for_tests()
    folder = add_tablespace(source.start(), "outside")
    source.sql(
        "create unlogged table u (k serial primary key, p point) tablespace outside",
        "create index on u using gist (p)",
        "insert into u (p) select point(k % 173, k % 211) from generate_series(1, 30000) k",
        "create unlogged table untouched as select 7",
        "vacuum u",
    )
    source.stop()
    before = fingerprint(source.dir, folder)
    assert "unlogged tables" not in cluster.run("import", "moved", "--from", source.dir).stderr
    assert fingerprint(source.dir, folder) == before

    by_gist = (
        "set enable_seqscan = off",
        "set enable_bitmapscan = off",
        "select count(*) from u where p <@ box '0,0,999,999'",
    )
    cluster.run("--tenant", "moved", "branch", "create", "child")
    primary = start_tenant(cluster, "moved")
    # This point changes the index's root, whose LSN must stay above those of its children's splits.
    assert primary.value("insert into u (p) values ('900,900') returning k") == 30001
    assert primary.value(*by_gist) == 30001
    cluster.run("--tenant", "moved", "endpoint", "stop", "primary", "--drain=0s")
    primary = start_tenant(cluster, "moved")
    assert primary.value(*by_gist) == 30001 and primary.value("table untouched") == 7

    child = cluster.run(
        "--tenant", "moved", "endpoint", "start", "child", "--primary", "--branch=child"
    )
    assert Routed(child.stdout.strip()).sql("table untouched") == []


def test_what_cannot_be_imported_is_named_and_leaves_nothing(cluster, plain, scratch, work_dir):
    before = stored(cluster)
    source = plain.primary("source", stock_pg())
    plain.allow_log("was not properly shut down")

    def refused(origin, name="moved", *flags):
        complaint = cluster.error("import", name, "--from", origin, *flags)
        assert stored(cluster) == before and not list(scratch.iterdir())
        return complaint

    assert "exists already" in refused(source.url, "default")
    assert "its server is running" in refused(source.dir)
    assert "does not exist" in refused(source.url.replace("postgres@", "nobody@"))
    plain.allow_log('role "nobody" does not exist')
    assert "cannot read PG_VERSION" in refused(work_dir)
    (work_dir / "PG_VERSION").write_text("13\n")
    assert "PostgreSQL 13, and Flint imports versions 14 to 18" in refused(work_dir)
    (work_dir / "PG_VERSION").write_text("17\n")
    assert "apt install postgresql-17" in refused(
        work_dir, "moved", "--old-bindir", stock_pg() / "bin"
    )

    source.sql("create database d")
    for damage, repair, complaint in [
        (
            "set check_function_bodies = off;"
            "create function f() returns int language internal as 'int4in';"
            "update pg_proc set probin = '$libdir/postgis-3' where proname = 'f'",
            "drop function f",
            'database "d": FATAL:  it needs the library "$libdir/postgis-3"',
        ),
        (
            "create collation c (locale = 'C.UTF-8'); create table words (w text collate c);"
            "update pg_collation set collcollate = 'xx_YY', collctype = 'xx_YY'"
            " where collname = 'c'",
            "drop collation c cascade",
            'could not create locale "xx_YY"',
        ),
    ]:
        source.sql(damage, dbname="d")
        assert complaint in refused(source.url)
        source.sql(repair, dbname="d")
    source.sql("update pg_database set datcollate = 'xx_YY' where datname = 'd'")
    assert 'LC_COLLATE "xx_YY"' in refused(source.url)
    source.sql("drop database d")

    source.configure(shared_preload_libraries="timescaledb")
    source.stop()
    assert '"timescaledb"' in refused(source.dir)
    source.configure(shared_preload_libraries="")

    fill(source.start())
    file = source.dir / source.value("select pg_relation_filepath('t')")
    source.stop(immediate=True)
    assert "not shut down cleanly" in refused(source.dir)

    source.start()
    delayed = plain.standby(source, recovery_min_apply_delay="1h")
    delayed.stop()
    assert "promote it first" in refused(delayed.dir)
    source.stop()
    with file.open("r+b") as table:
        table.seek(5000)
        table.write(b"rot")
    assert "fails its checksum" in refused(source.dir)


@pytest.mark.parametrize("victim", ["interrupted", "killed", "after the upload", "controller"])
def test_import_that_is_cut_off_leaves_nothing(cluster, plain, scratch, victim):
    before = stored(cluster)
    source = plain.primary("source", stock_pg())
    fill(source)
    source.stop()

    # The first state is in the object store by the time that the safekeeper is missed.
    late = victim in ("after the upload", "controller")
    with cluster.frozen("safekeeper" if late else "pageserver"):
        command = cluster.command("import", "moved", "--from", source.dir)
        with subprocess.Popen(command, stderr=subprocess.PIPE, **cluster.popen) as importing:
            assert any(b"sending" in line for line in importing.stderr)
            if late:
                wait_until(lambda: len(list(cluster.dir.rglob("manifest"))) == 2, "the upload")
            if victim == "controller":
                cluster.kill("controller")
            else:
                importing.send_signal(signal.SIGKILL if victim == "killed" else signal.SIGINT)
            complaint = importing.stderr.read().decode()
        assert importing.returncode != 0
    assert {"interrupted": "was interrupted", "controller": "no answer"}.get(
        victim, ""
    ) in complaint
    assert bool(list(scratch.iterdir())) == (victim == "killed")

    cluster.up()
    wait_until(lambda: stored(cluster) == before, "storage to be cleared")
    cluster.run("import", "moved", "--from", source.dir)
    assert start_tenant(cluster, "moved").sql(ROWS) == [(10000, 50005000)]
    assert not list(scratch.iterdir())
