"""Extensions built for stock Postgres, in the operator's folders, and the optional parts."""

import subprocess
from pathlib import Path

import psycopg
import pytest

from fixtures.images import output
from fixtures.paths import PATCHED_PG, ROOT, give_to_postgres_user
from fixtures.postgres import snapshot, value
from fixtures.transfer import start_tenant

SCRIPT = """
create function count_with_copy(regclass, bool) returns int language c as '$libdir/snapshots';
create function is_in_snapshot(xid, bool) returns bool language c as '$libdir/snapshots';
create function mapping_lock_name() returns text language c as '$libdir/snapshots';
"""
COMPILED = {"options": "-c jit_above_cost=0 -c jit_inline_above_cost=0"}
SUM = "select sum(n + 1) from generate_series(1, 100) as n"


@pytest.fixture
def folder(work_dir):
    """An operator's folder with the extension "snapshots". Its modes would let anyone write."""
    folder = work_dir / "extensions"
    (folder / "extension").mkdir(parents=True)
    folder.chmod(0o777)
    (folder / "extension/snapshots.control").write_text("default_version = '1'\n")
    (folder / "extension/snapshots--1.sql").write_text(SCRIPT)
    source = Path(__file__).parents[1] / "fixtures/snapshot_module.c"
    flags = [
        "-Wall",
        "-Werror",
        "-shared",
        "-fPIC",
        "-I",
        output(ROOT / "scripts/postgres", "headers"),
    ]
    subprocess.run(["gcc", *flags, source, "-o", folder / "snapshots.so"], check=True)
    return folder


def test_stock_module_from_the_operators_folder_is_right_on_a_replica(flint, folder, work_dir):
    flint.configure(extension_control_path=f"$system:{folder}", dynamic_library_path=folder).up()
    primary = flint.primary
    primary.sql("create extension snapshots", "create table t (n int)")
    replica = flint.start("replica", shared_preload_libraries="$libdir/snapshots")
    preloaded = "flint,pg_stat_statements,$libdir/snapshots"
    assert replica.value("show shared_preload_libraries") == preloaded
    assert replica.value("select mapping_lock_name()") == "BufferMapping"

    late = primary.begin("insert into t values (1), (2)")
    running = value(late, "select pg_current_xact_id()::xid::text")
    committed = primary.value("insert into t values (3) returning xmin::text")
    replica.catch_up(primary)
    with snapshot(replica) as session, late:
        late.execute("commit")
        replica.catch_up(primary)
        for by_value in True, False:
            assert value(session, "select count_with_copy('t', %s)", by_value) == 1
            assert value(session, "select is_in_snapshot(%s, %s)", running, by_value)
            assert not value(session, "select is_in_snapshot(%s, %s)", committed, by_value)
            assert replica.value(f"select count_with_copy('t', {by_value})") == 3

    flint.allow_log("Read-only file system|is not available|No such file")
    with pytest.raises(psycopg.Error, match="Read-only file system"):
        primary.sql(f"copy t to '{folder}/mine'")
    (other := work_dir / "other/extension").mkdir(parents=True)
    (other / "secret.control").write_text("default_version = '1'\n")
    primary = primary.restart(extension_control_path=f"$system:{other.parent}")
    assert primary.sql("select from pg_available_extensions where name = 'secret'") == []
    with pytest.raises(psycopg.Error, match="No such file"):
        primary.sql(f"select pg_read_file('{other}/secret.control')")


def test_import_finds_the_operators_folder_and_asks_the_hosts(flint, folder, plain):
    paths = {"extension_control_path": f"$system:{folder}", "dynamic_library_path": folder}
    source = plain.primary("source", **paths, shared_preload_libraries="snapshots")
    source.sql("create extension snapshots", "create table t as select 1")
    flint.up()
    assert '"snapshots"' in flint.error("import", "moved", "--from", source.url)
    error = flint.configure(**paths).error("import", "moved", "--from", source.url)
    assert 'compute host "agent-1" lacks the library "$libdir/snapshots"' in error

    flint.kill("agent")
    flint.up().run("import", "moved", "--from", source.url)
    assert start_tenant(flint, "moved").value("select count_with_copy('t', true)") == 1


def test_agent_refuses_a_folder_that_is_useless_or_has_secrets(flint, folder, work_dir):
    (token := folder / "token").write_text("x" * 32)
    (closed := work_dir / "closed/lib").mkdir(parents=True)
    give_to_postgres_user(closed)
    closed.parent.chmod(0o000)
    for path, complaint in [
        ("lib", "is not an absolute path"),
        (closed, "cannot reach" if closed.parent.stat().st_uid == 0 else "does not exist"),
        (folder / "typo", "does not exist"),
        (folder / "extension", "name the folder above it"),
        (folder, "which every compute sees"),
    ]:
        flags = [f"--dir={work_dir}/agent", f"--token-file={token}", f"--pg-dir={PATCHED_PG}"]
        flags += ["--listen-http=127.0.0.1:0", f"--extension-control-path={path}"]
        done = subprocess.run([flint.bin / "flint-agent", *flags], capture_output=True, timeout=60)
        assert done.returncode != 0 and complaint in done.stderr.decode()
    closed.parent.chmod(0o755)


def test_languages_jit_and_statement_statistics_work_in_a_compute(cluster):
    primary = cluster.primary
    primary.sql(
        "create extension plperl",
        "create extension plperlu",
        "create extension plpython3u",
        "create extension pg_stat_statements",
        "create function perl(int) returns int language plperl as 'return $_[0] * 2'",
        """create function perlu() returns int language plperlu as
           'use List::Util "max"; return max(1, 7)'""",
        """create function python() returns text language plpython3u as $$
           import json, sys
           return json.dumps([sys.prefix, plpy.execute("select 5 as n")[0]["n"]])$$""",
    )
    for server in primary, cluster.start("replica"):
        assert server.sql("select perl(21), perlu(), python()") == [(42, 7, '["/usr", 5]')]
        assert server.value(SUM, **COMPILED) == 5150
        counts = "select calls, jit_functions > 0, jit_inlining_count from pg_stat_statements"
        assert server.sql(f"{counts} where query like 'select sum%'") == [(1, True, 1)]


def test_host_without_the_optional_libraries_runs_every_other_query(cluster):
    listed = [it.split() for it in output("/sbin/ldconfig", "-p").splitlines()]
    names = ("libperl.", "libpython3", "libLLVM", "libldap", "libgssapi_krb5.")
    files = {Path(it[-1]).resolve() for it in listed if it[0].startswith(names)}
    with cluster.restarted("agent-1") as command:
        hide = "".join(f"mount --bind /dev/null {file} && " for file in files)
        command[:0] = ["unshare", "--mount", "sh", "-c", f'{hide} exec "$@"', "-"]
    primary = cluster.up().primary.restart()
    for server in primary, cluster.start("replica"):
        assert server.value(SUM, **COMPILED) == 5150
        assert server.value("select pg_jit_available()") is False
    cluster.allow_log("could not load library")
    for language, library in ("plperl", "libperl"), ("plpython3u", "libpython3"):
        with pytest.raises(psycopg.Error, match=library):
            primary.sql(f"create extension {language}")
    # libpq looks for a Kerberos ticket whenever it connects.
    cluster.allow_loopback()
    remote = f"select * from dblink('{primary.url}', 'select 1') as it (n int)"
    assert primary.value("create extension dblink", remote) == 1
