"""`flint import` and `flint tenant`."""

import contextlib
import itertools
import re

import psycopg
import pytest

from fixtures.computes import evict
from fixtures.imports import ROWS, fill, stored
from fixtures.paths import stock_pg
from fixtures.transfer import add_tablespace, dump, start_tenant
from fixtures.wait import wait_until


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
