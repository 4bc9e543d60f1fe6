"""`flint import` and `flint tenant`."""

import contextlib
import itertools
import os
import re
import signal
import subprocess

import psycopg
import pytest

from fixtures.computes import evict
from fixtures.flint import Routed
from fixtures.paths import stock_pg
from fixtures.transfer import add_tablespace, dump, export, fingerprint, start_tenant
from fixtures.wait import wait_until

ROWS = "select count(*), sum(k) from t"


@pytest.fixture
def scratch(cluster, work_dir):
    (folder := work_dir / "scratch").mkdir()
    cluster.popen["env"] = {**os.environ, "TMPDIR": str(folder)}
    return folder


def fill(server):
    server.sql("create table t as select generate_series(1, 10000) k", "create index on t (k)")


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
    add_tablespace(source, "outside")
    source.sql(
        "create table far tablespace outside as table t",
        "create unlogged table fleeting as table t",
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
    assert 'database "postgres" has unlogged tables, whose rows are not imported' in done.stderr
    for step in "taking a base backup", "sending the copy to storage":
        assert re.search(rf"^{step}: [\d.]+MB in \d+s at [\d.]+.B/s$", done.stderr, re.M)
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


def test_host_rules_admit_what_the_source_did_and_no_more(cluster, plain, work_dir):
    plain.allow_log("FATAL:  .*(pg_hba.conf|authentication failed)", "MD5-encrypted password")
    cluster.allow_log("pg_hba.conf")
    source = plain.primary("source", stock_pg())
    users, databases = (
        ["app", "member", "all", "paper", "web_1", "old"],
        ["postgres", "app", "shop"],
    )
    source.sql(
        *(f"create role \"{user}\" login password 'secret'" for user in users),
        "create role team role member",
        "set password_encryption = md5",
        "alter role old password 'secret'",
        *(f"create database {name}" for name in databases[1:]),
    )
    # Debian has the file outside the data directory.
    (rules := work_dir / "etc/rules.d").mkdir(parents=True)
    (rules / "names").write_text("app # and\n  old\n")
    (rules / "1.conf").write_text("host shop @names 127.0.0.0 \\\n 255.0.0.0 scram-sha-256\n")
    (work_dir / "etc/hba.conf").write_text("""
        host replication postgres all trust
        host all postgres 127.0.0.1/32 trust
        hostssl all all all md5
        host all paper all ident
        host shop +team all reject
        host "all" all all md5
        host postgres "all" localhost md5
        host sameuser all all md5
        include_dir rules.d
        host shop, app "/^web_\\d$",+team,paper all md5
        host shop old all md5
    """)
    source.stop()
    source.configure(hba_file=work_dir / "etc/hba.conf")
    source.start()

    def admitted(server):
        found = set()
        for user, database in itertools.product(users, databases):
            with contextlib.suppress(psycopg.OperationalError):
                server.connect(user=user, dbname=database, password="secret").close()
                found.add(f"{user} to {database}")
        return found

    expected = {
        "all to postgres",
        "app to app",
        "app to shop",
        "member to app",
        "web_1 to app",
        "web_1 to shop",
    }
    assert admitted(source) == expected
    said = cluster.run("import", "moved", "--from", source.url).stderr
    assert admitted(start_tenant(cluster, "moved")) == expected
    assert "hba.conf line 5 (host all paper all ident): now refuses" in said
    assert (
        '1.conf line 1 (host shop app,old 127.0.0.0 255.0.0.0 scram-sha-256): still refuses "old"'
        in said
    )
    assert "flint tenant set moved --host-rule" in said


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

    cluster.run("tenant", "delete", "other", "--now")
    with pytest.raises(psycopg.OperationalError):
        other.connect()
    assert 'no tenant "other"' in cluster.error("tenant", "delete", "other")
    wait_until(lambda: stored(cluster) == before, "storage to be cleared")
    cluster.kill()
    cluster.up()
    assert stored(cluster) == before
    cluster.run("tenant", "create", "other")
    assert start_tenant(cluster, "other").value("select to_regclass('t')") is None
