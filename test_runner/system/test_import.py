"""`flint import` and `flint tenant`."""

import hashlib
import os
import signal
import subprocess

import psycopg
import pytest

from fixtures.computes import evict
from fixtures.paths import give_to_postgres_user, stock_pg
from fixtures.transfer import dump, export, start_tenant
from fixtures.wait import wait_until

ROWS = "select count(*), sum(k) from t"


@pytest.fixture
def scratch(cluster, work_dir):
    (folder := work_dir / "scratch").mkdir()
    cluster.popen["env"] = {**os.environ, "TMPDIR": str(folder)}
    return folder


def fill(server):
    server.sql("create table t as select generate_series(1, 10000) k", "create index on t (k)")


def fingerprint(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {it: (hashlib.sha256(it.read_bytes()).digest(), it.stat().st_mtime_ns) for it in files}


def stored(cluster):
    """The tenants that the controller lists, and what storage has."""
    names = [line.split()[0] for line in cluster.run("tenant", "list").stdout.splitlines()[1:]]
    # A tenant that exists gains objects as time passes, so this counts the tenants that have any.
    objects = [*{path.parents[1] for path in cluster.dir.glob("objects/v1/tenants/*/*/*")}]
    offloaded = {path.name for path in cluster.dir.glob("objects/v1/wal/*")}
    objects += offloaded - {path.name for path in cluster.dir.glob("safekeeper-1/wal/*")}
    return names, len(objects), len(list(cluster.dir.glob("safekeeper-1/wal/*")))


def test_running_server_keeps_its_roles_databases_and_settings(cluster, plain, scratch):
    source = plain.primary(
        "source",
        stock_pg(),
        timezone="Asia/Tokyo",
        max_prepared_transactions=3,
        track_commit_timestamp="on",
        shared_preload_libraries="pg_stat_statements",
        allow_in_place_tablespaces="on",
        archive_command="false",
        **{"app.motto": "it's here"},
    )
    plain.allow_log("setting an MD5-encrypted password")
    fill(source)
    source.sql(
        "alter role postgres password 'p@ss/word'",
        "create role modern login password 'one'",
        "set password_encryption = md5",
        "create role ancient login password 'two'",
        "create tablespace inside location ''",
        'create database "-odd name" owner modern tablespace inside',
        "begin",
        "insert into t values (0)",
        "prepare transaction 'p'",
    )
    times = "select max(pg_xact_commit_timestamp(xmin)) from t"
    url = source.url.replace("postgres@", "postgres:p%40ss%2Fword@")
    done = cluster.run("import", "moved", "--from", url)
    assert "new password" not in done.stderr and "archive_command" in done.stderr
    assert done.stdout == "" and not list(scratch.iterdir())
    assert cluster.run("--tenant", "moved", "endpoint", "list").stdout.count("\n") == 1

    primary = start_tenant(cluster, "moved")
    assert dump(primary) == dump(source) and primary.sql(times) == source.sql(times)
    roles = "select rolname, rolpassword from pg_authid order by 1"
    assert primary.sql(roles) == source.sql(roles)
    for user, password in ("postgres", "p@ss/word"), ("modern", "one"), ("ancient", "two"):
        login = {"user": user, "password": password, "dbname": "-odd name"}
        assert primary.value("select current_user", **login) == user
    replica = start_tenant(cluster, "moved", "replica")
    for name in "timezone", "app.motto", "track_commit_timestamp":
        assert replica.value(f"show {name}") == source.value(f"show {name}")
    assert replica.value("show shared_preload_libraries") == "flint,pg_stat_statements"
    assert primary.sql("commit prepared 'p'", ROWS) == [(10001, 50005000)]
    assert source.value("select count(*) from pg_prepared_xacts") == 1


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


def test_password_that_the_source_did_not_check_is_not_believed(cluster, plain):
    source = plain.primary("source", stock_pg())
    source.sql("alter role postgres password 'right'")
    url = source.url.replace("postgres@", "postgres:wrong@")
    assert "new password" in cluster.run("import", "moved", "--from", url).stderr
    assert start_tenant(cluster, "moved").value("select 1") == 1


def test_reused_file_numbers_overwrite_nothing(cluster, plain):
    source = plain.primary("source", stock_pg())
    fill(source)
    source.sql("vacuum full t", "create extension pg_buffercache")
    source.stop()
    source.run("pg_resetwal", "--next-oid", 16384, source.dir)
    cluster.run("import", "moved", "--from", source.dir)
    primary = start_tenant(cluster, "moved")
    primary.sql("create table other as select 1", *["vacuum full other"] * 10)
    primary.sql("create extension flint")
    evict(primary)
    assert primary.sql(ROWS) == [(10000, 50005000)]


def test_what_cannot_be_imported_is_named_and_leaves_nothing(cluster, plain, scratch, work_dir):
    before = stored(cluster)
    source = plain.primary("source", stock_pg())
    plain.allow_log("was not properly shut down")

    def refused(origin, name="moved"):
        complaint = cluster.error("import", name, "--from", origin)
        assert stored(cluster) == before and not list(scratch.iterdir())
        return complaint

    assert "exists already" in refused(source.url, "default")
    assert "its server is running" in refused(source.dir)
    assert "does not exist" in refused(source.url.replace("postgres@", "nobody@"))
    plain.allow_log('role "nobody" does not exist')
    assert "cannot read PG_VERSION" in refused(work_dir)
    (work_dir / "PG_VERSION").write_text("17\n")
    assert "PostgreSQL 17, and Flint runs version 18" in refused(work_dir)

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

    (plain.dir / "elsewhere").mkdir()
    give_to_postgres_user(plain.dir / "elsewhere")
    source.start().sql(f"create tablespace far location '{plain.dir}/elsewhere'")
    assert 'tablespace "far" is outside' in refused(source.url)
    source.stop()
    assert "is outside the data directory" in refused(source.dir)
    source.start().sql("drop tablespace far")
    fill(source)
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


@pytest.mark.parametrize("safekeepers", [1, 3])
def test_tenants_are_apart_and_go_for_good(flint, safekeepers):
    cluster = flint.up("--safekeepers", safekeepers)
    before = stored(cluster)
    for _ in range(2):
        cluster.run("tenant", "create", "other")
    other = start_tenant(cluster, "other")
    fill(other)
    assert cluster.primary.value("select to_regclass('t')") is None
    assert stored(cluster)[0] == ["default", "other"]

    cluster.run("tenant", "delete", "other")
    with pytest.raises(psycopg.OperationalError):
        other.connect()
    assert 'no tenant "other"' in cluster.error("tenant", "delete", "other")
    wait_until(lambda: stored(cluster) == before, "storage to be cleared")
    cluster.kill()
    cluster.up()
    assert stored(cluster) == before
    cluster.run("tenant", "create", "other")
    assert start_tenant(cluster, "other").value("select to_regclass('t')") is None
