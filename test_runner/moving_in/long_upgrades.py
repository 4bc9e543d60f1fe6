"""Imports from PostgreSQL 14 to 17, which go through pg_upgrade."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from fixtures.computes import run
from fixtures.paths import BIN, PATCHED_PG, as_postgres_user, postgres_of, stock_pg
from fixtures.sources import import_from, new_source
from fixtures.transfer import add_tablespace, fingerprint, start_tenant
from fixtures.wait import wait_until

SESSIONS_BY_GIST = (
    "set enable_seqscan = off",
    "set enable_bitmapscan = off",
    "select count(*) from sessions where spot <@ box '0,0,999,999'",
)


def dump_all(server, *flags):
    """The import moves tablespaces, and may give the superuser another password."""
    command = [PATCHED_PG / "bin/pg_dumpall", "--restrict-key=k", "--dbname", server.url, *flags]
    password = {"PGPASSWORD": unquote(urlsplit(server.url).password or "")}
    text = subprocess.check_output(command, env=password, text=True)
    text = re.sub(r"LOCATION '.*'", "LOCATION ''", text)
    return [
        it for it in text.split("\n") if not it.startswith(("-- Dumped", "ALTER ROLE postgres W"))
    ]


def upgraded_by_stock(plain, source, *initdb):
    new = new_source(
        plain, 18, *initdb, name="upgraded", shared_preload_libraries="pg_stat_statements"
    )
    command = [new.install / "bin/pg_upgrade", "-Upostgres", "--no-sync", "--socketdir=/tmp"]
    command += ["-b", source.install / "bin", "-d", source.dir, "-D", new.dir]
    command += ["-p", str(source.port), "-P", str(new.port)]
    subprocess.run(command, check=True, **{**as_postgres_user(), "cwd": plain.dir})
    return new.start()


@pytest.mark.parametrize(
    ("major", "kind", "initdb"),
    [
        (14, "url", []),
        (14, "stopped", ["--data-checksums", "--wal-segsize=64"]),
        (15, "backup", ["--wal-segsize=1"]),
        (15, "stopped", ["--locale=en_US.UTF-8"]),
        (16, "standby", ["--data-checksums"]),
        (16, "url", []),
        (17, "stopped", ["--locale-provider=builtin", "--builtin-locale=C.UTF-8"]),
        (17, "url", ["--data-checksums", "--locale-provider=icu", "--icu-locale=de"]),
    ],
    ids=lambda it: "" if isinstance(it, list) else str(it),
)
def test_cluster_dumps_as_stock_pg_upgrade_leaves_it(cluster, plain, major, kind, initdb):
    # The ICU that conda-forge's programs have is not this machine's.
    cluster.allow_log("collation version mismatch")
    plain.allow_log("collation version mismatch")
    settings = {"shared_preload_libraries": "pg_stat_statements", "wal_level": "logical"}
    source = new_source(plain, major, *initdb, timezone="Asia/Tokyo", **settings).start()
    folder = add_tablespace(source, "outside")
    source.sql(
        "create role app login password 'secret' connection limit 9",
        "alter role app set work_mem = '9MB'",
        "set password_encryption = md5",
        "alter role postgres password 'old one'",
        "create database shop owner app",
        "create database far tablespace outside",
        "alter database shop set statement_timeout = '1h'",
    )
    source.sql(Path(__file__).with_name("spread.sql").read_text(), dbname="shop")
    source.sql("create table t as select generate_series(1, 1000) k", dbname="far")
    with source.connect(dbname="far") as one, source.connect(dbname="far") as other:
        one.execute("begin; select from t for key share")
        other.execute("update t set k = -k where k > 990")

    origin = source.url.replace("postgres@", "postgres:old%20one@")
    if kind in ("backup", "standby"):
        copy = plain.new("copy", source.install)
        mapping = str(folder).replace("=", "\\=") + f"={plain.dir}/mapped"
        copy.run("pg_basebackup", "-d", source.url, "-D", copy.dir, "-NR", "-cfast", "-T", mapping)
        origin, folder = copy.dir, plain.dir / "mapped"
        if kind == "standby":
            copy.start().stop()
    elif kind == "stopped":
        source.stop()
        origin = source.dir
    before = kind != "url" and fingerprint(origin, folder)
    said = import_from(cluster, origin, major)
    assert before == (kind != "url" and fingerprint(origin, folder))
    assert ("new password" in said) == (kind != "url")
    assert ("has unlogged tables" in said) == (kind != "stopped")
    assert 'ALTER EXTENSION "pg_stat_statements" UPDATE' in said and "vacuumdb" in said
    if "--locale-provider=builtin" in initdb:
        assert "new version of Unicode" in said and "sessions_lower_idx" in said

    source.stop()
    checksums = [] if "--data-checksums" in initdb else ["--no-data-checksums"]
    stock = upgraded_by_stock(plain, source, *initdb, *checksums)
    primary = start_tenant(cluster, "moved")
    flags = [] if kind == "stopped" else ["--no-unlogged-table-data"]
    ours, theirs = (
        [it for it in dump_all(server, *flags) if kind == "stopped" or "setval" not in it]
        for server in (primary, stock)
    )
    assert ours == theirs and len(ours) > 20000
    for query in (
        "select encoding, datlocprovider, datcollate, datlocale from pg_database order by datname",
        "select default_char_signedness from pg_control_init()",
        "select n_distinct from pg_stats where tablename = 'customers' order by attname",
    ):
        assert primary.sql(query, dbname="shop") == stock.sql(query, dbname="shop") != []

    checks = "--all", "--install-missing", "--heapallindexed", "--parent-check"
    found = run("pg_amcheck", *checks, "--maintenance-db", primary.url)
    assert not [
        it for it in found.splitlines() if not re.match("WARNING:.*collation|DETAIL|HINT", it)
    ]
    assert primary.value(*SESSIONS_BY_GIST, dbname="shop") == (30000 if kind == "stopped" else 0)
    primary.sql("alter extension pg_stat_statements update", "call sales.settle()", dbname="shop")
    replica = start_tenant(cluster, "moved", "replica")
    login = {"user": "app", "password": "secret", "dbname": "shop"}
    assert (
        replica.value("select count(*) from sales.customers where name like 'Zoë%'", **login)
        == 3000
    )
    assert replica.value("show timezone") == "Asia/Tokyo"


@pytest.mark.parametrize("is_promoted", [False, True])
def test_running_standby_and_later_timeline(cluster, plain, is_promoted):
    source = new_source(plain, 14).start()
    source.sql("create table t as select 7")
    standby = plain.standby(source)
    if is_promoted:
        standby.promote()
    import_from(cluster, standby.url, 14)
    assert start_tenant(cluster, "moved").value("table t") == 7


def test_ordinary_user_imports_and_root_uses_programs_that_only_root_can_reach(
    cluster, plain, work_dir
):
    source = new_source(plain, 16).start()
    source.sql("create table t as select 7")
    command = [
        BIN / "flint",
        "--api",
        cluster.status()["api"],
        "import",
        "one",
        "--from",
        source.url,
    ]
    environment = {"FLINT_TOKEN": cluster.api_token, "PGBINOLD": source.install / "bin"}
    subprocess.run(command, env=environment, check=True, **as_postgres_user())

    (private := work_dir / "private").mkdir(mode=0o700)
    shutil.copytree(source.install, private / "pg", symlinks=True)
    cluster.run("import", "other", "--from", source.url, "--old-bindir", private / "pg/bin")
    for tenant in "one", "other":
        assert start_tenant(cluster, tenant).value("table t") == 7


def test_odd_cluster(cluster, plain):
    """It has another superuser, no database "postgres", LATIN1, and settings that have gone."""
    options = "-Uchef", "--locale=C", "--encoding=LATIN1"
    source = new_source(plain, 14, *options, vacuum_defer_cleanup_age=1, max_replication_slots=30)
    source.url = f"postgresql://chef@127.0.0.1:{source.port}/template1?client_encoding=UTF8"
    source.start().sql(
        "drop database postgres",
        'create role "Zoë"',
        'alter role "Zoë" set force_parallel_mode = on',
        'alter role "Zoë" set work_mem = 999',
        "alter role chef set statement_timeout = 1",
        "alter role chef set default_transaction_read_only = on",
    )
    source.stop()
    said = import_from(cluster, source.dir, 14)
    assert "vacuum_defer_cleanup_age" in said and "force_parallel_mode no longer exists" in said
    primary = start_tenant(cluster, "moved")
    assert primary.value(
        "select rolconfig from pg_roles where rolname = 'Zoë'", client_encoding="UTF8"
    ) == ["work_mem=999"]
    assert primary.value("select rolname from pg_roles where oid = 10") == "chef"
    assert primary.value("show server_encoding") == "LATIN1"
    assert primary.value("show max_active_replication_origins") == "30"


@pytest.mark.parametrize("major", [16, 17])
def test_copy_neither_subscribes_nor_archives_and_slots_are_no_obstacle(cluster, plain, major):
    publisher = plain.primary("publisher", stock_pg(), wal_level="logical", log_connections="on")
    archive = {"archive_mode": "on", "archive_command": f"pwd >>{plain.dir}/archived"}
    source = new_source(plain, major, wal_level="logical", **archive).start()
    publisher.sql("create table t as select 1 k", "create publication p for table t")
    source.sql(
        "select pg_create_logical_replication_slot('unread', 'pgoutput')",
        "create table t (k int)",
        f"create subscription s connection '{publisher.url}' publication p",
    )
    wait_until(
        lambda: source.sql("select srsubstate from pg_subscription_rel") == [("r",)], "the copy"
    )
    source.stop()
    before = (
        publisher.log.read_text().count("connection received"),
        (plain.dir / "archived").read_text(),
    )

    said = import_from(cluster, source.dir, major)
    assert 'subscription "s" in database "postgres" is disabled' in said
    assert ("REFRESH PUBLICATION" in said) == (major == 16)
    assert start_tenant(cluster, "moved").sql("select subenabled, k from pg_subscription, t") == [
        (False, 1)
    ]
    assert before == (
        publisher.log.read_text().count("connection received"),
        (plain.dir / "archived").read_text(),
    )


def test_refusals_give_pg_upgrades_reason(cluster, plain, work_dir):
    (scratch := work_dir / "scratch").mkdir()
    source = new_source(plain, 15, max_prepared_transactions=1).start()
    # The programs are found on PATH here.
    cluster.popen["env"] = {**os.environ, "PATH": f"{source.install}/bin:{os.environ['PATH']}"}
    for damage, repair, complaints in [
        (
            "begin; prepare transaction 'stuck'",
            "rollback prepared 'stuck'",
            ["prepared transactions"],
        ),
        ("create table t (f regproc)", "drop table t", ["reg* data types", "public.t.f"]),
        ("create extension adminpack", "drop extension adminpack", ["$libdir/adminpack"]),
        (
            "create view v as select buffers_backend from pg_stat_bgwriter",
            "drop view v",
            ["VIEW v", "buffers_backend does not exist"],
        ),
        ("alter role postgres nologin", None, ["not permitted to log in"]),
    ]:
        source.sql(damage)
        if not repair:
            source.stop()
        said = cluster.error(
            "import", "moved", "--from", source.url if repair else source.dir, "--scratch", scratch
        )
        assert all(it in said.replace('"', "") for it in complaints), said
        assert not list(scratch.iterdir()) and "moved" not in cluster.run("tenant", "list").stdout
        if repair:
            source.sql(repair)


def test_missing_programs_are_named_before_anything_is_copied(cluster, plain):
    source = new_source(plain, 16, log_replication_commands="on").start()
    said = cluster.error(
        "import", "moved", "--from", source.url, "--old-bindir", postgres_of(15) / "bin"
    )
    assert "apt install postgresql-16" in said and "conda-forge postgresql=16" in said
    assert "BASE_BACKUP" not in source.log.read_text()


def working_in(folder):
    """The arguments of each process whose working directory is in the folder, or was."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.readlink(process / "cwd").startswith(str(folder)):
                found.append((process / "cmdline").read_text())
        except OSError:
            pass
    return found


@pytest.mark.parametrize("server", ["old", "data"])
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_import_that_is_cut_off_leaves_no_server(cluster, plain, work_dir, how, server):
    (scratch := work_dir / "scratch").mkdir()
    source = new_source(plain, 17)
    flags = "--from", source.dir, "--scratch", scratch, "--old-bindir", source.install / "bin"
    importing = cluster.background("import", "moved", *flags)

    def is_running():
        return any(f"/{server}\0-p\0" in it for it in working_in(scratch))

    wait_until(is_running, "pg_upgrade to start a server", 200)
    importing.send_signal(how)
    assert importing.wait() != 0
    if how == signal.SIGINT:
        assert not working_in(scratch) and not list(scratch.iterdir())
    wait_until(lambda: not working_in(scratch), "its processes to end")
    assert "moved" not in cluster.run("tenant", "list").stdout
    if how == signal.SIGKILL:
        cluster.run("import", "moved", *flags)
        assert not list(scratch.iterdir())


def test_no_other_setting_of_a_role_has_gone(plain):
    """removed_settings.sql relies on this."""
    names = "select name from pg_settings where context not in ('postmaster', 'sighup', 'internal')"
    ours = set(plain.primary("ours", PATCHED_PG).sql(names))
    for major in range(14, 18):
        old = set(new_source(plain, major, name=f"old{major}").start().sql(names))
        assert old - ours <= {("force_parallel_mode",)}
