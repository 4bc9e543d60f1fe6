"""Tablespaces, unlogged rows, host rules and progress, from each kind of source."""

import contextlib
import os
import pty
import re
import shutil
import signal
import subprocess
import tarfile
import threading

import psycopg
import pytest

from fixtures.paths import give_to_postgres_user
from fixtures.sources import amid_a_backup, import_from, new_source
from fixtures.transfer import add_tablespace, export, fingerprint, start_tenant
from fixtures.wait import wait_until

ROWS = "select count(*), sum(k) from t"


def fill_tablespace(source):
    folder = add_tablespace(source, "outside")
    source.sql(
        "create table t tablespace outside as select generate_series(1, 10000) k", "checkpoint"
    )
    return folder


@pytest.mark.parametrize("kind", ["url", "backup", "standby"])
@pytest.mark.parametrize("major", [14, 18])
def test_tablespace_that_is_created_in_the_wal_of_the_copy(cluster, plain, major, kind):
    source, before = new_source(plain, major, "--wal-segsize=1", autovacuum="off").start(), {}
    folder = plain.dir / "outside = folder"

    def create():
        fill_tablespace(source)
        before.update(fingerprint(folder))

    if kind == "url":
        with amid_a_backup(source, create) as url:
            import_from(cluster, url, major)
    elif kind == "backup":
        backup = plain.new("backup", source.install)
        with amid_a_backup(source, create) as url:
            backup.run("pg_basebackup", "-d", url, "-D", backup.dir, "-N", "-cfast")
        # The backup has this link if it listed pg_tblspc after the creation.
        [link] = (source.dir / "pg_tblspc").iterdir()
        with contextlib.suppress(FileExistsError):
            (backup.dir / "pg_tblspc" / link.name).symlink_to(folder)
        source.sql("delete from t", "vacuum t", "checkpoint")
        before = fingerprint(folder)
        import_from(cluster, backup.dir, major)
    else:
        # On one machine the standby shares the folder, so it replays after its primary has stopped.
        standby = plain.standby(source)
        standby.sql("select pg_wal_replay_pause()")
        add_tablespace(source, "outside")
        source.sql("create table t tablespace outside as select generate_series(1, 10000) k")
        end = source.value("select pg_current_wal_lsn()::text")
        wait_until(lambda: standby.value(f"select pg_last_wal_receive_lsn() >= '{end}'"), "the WAL")
        plain.allow_log("primary server|WAL stream|streaming")
        source.stop(immediate=True)
        shutil.rmtree(next(folder.iterdir()))
        standby.sql("select pg_wal_replay_resume()")
        standby.wait_for_replay(end)
        standby.stop()
        before = fingerprint(folder)
        import_from(cluster, standby.dir, major)
    assert fingerprint(folder) == before

    primary = start_tenant(cluster, "moved")
    location = "select pg_tablespace_location(oid) from pg_tablespace where spcname = 'outside'"
    assert primary.value(location).startswith("pg_tblspc/")
    plain.allow_log("was interrupted|not properly shut down|unexpected directory entry")
    for server in primary, export(cluster, plain, primary, "--tenant", "moved").start():
        assert server.sql(ROWS) == [(10000, 50005000)]


def test_tablespace_of_a_tar_backup_is_not_taken_from_the_source(cluster, plain):
    source = new_source(plain, 18).start()
    fill_tablespace(source)
    source.run(
        "pg_basebackup", "-d", source.url, "-D", backup := plain.dir / "backup", "-Ft", "-cfast"
    )
    source.sql("delete from t", "vacuum t", "checkpoint")

    def unpack(name, folder):
        with tarfile.open(backup / f"{name}.tar") as tar:
            tar.extractall(backup / folder)

    unpack("base", ".")
    unpack("pg_wal", "pg_wal")
    [link] = (source.dir / "pg_tblspc").iterdir()
    assert f"{link.name}.tar, into" in cluster.error("import", "moved", "--from", backup)
    # A backup that was made by copying files has the source's link.
    (copied := backup / "pg_tblspc" / link.name).symlink_to(link.readlink())
    assert "lacks its own copy" in cluster.error("import", "moved", "--from", backup)
    copied.unlink()
    unpack(link.name, f"pg_tblspc/{link.name}")
    cluster.run("import", "moved", "--from", backup)
    assert start_tenant(cluster, "moved").sql(ROWS) == [(10000, 50005000)]


def test_kill_amid_a_base_backup_ends_its_wal_stream(cluster, plain):
    source, is_paused, may_go_on = (
        new_source(plain, 18).start(),
        threading.Event(),
        threading.Event(),
    )
    plain.allow_log(
        "aborting backup due to backend exiting",
        "base backup could not send data|connection to client lost",
    )
    streams = "select from pg_stat_replication where state = 'streaming'"
    with amid_a_backup(source, lambda: (is_paused.set(), may_go_on.wait())) as url:
        importing = cluster.background("import", "moved", "--from", url, "--scratch", plain.dir)
        wait_until(lambda: is_paused.is_set() and source.sql(streams), "the backup to begin")
        importing.send_signal(signal.SIGKILL)
        importing.wait()
        wait_until(lambda: not source.sql(streams), "the stream to end")
        may_go_on.set()


def test_unlogged_rows_outlive_the_page_servers_disk_and_not_a_crash(cluster, plain):
    source = new_source(plain, 18).start()
    source.sql(
        "create unlogged table t with (fillfactor = 10) as"
        " select k, repeat('x', 500) from generate_series(1, 140000) k",
        "create unlogged table untouched as select 1",
    )
    assert source.value("select pg_relation_size('t')") > 1 << 30
    source.stop()
    cluster.run("import", "moved", "--from", source.dir)
    folder = cluster.process("pageserver")["dir"]
    cluster.down()
    shutil.rmtree(folder)
    cluster.up()
    cluster.run("endpoint", "delete", "primary")
    assert start_tenant(cluster, "moved", "replica").value("select pg_is_in_recovery()")
    assert start_tenant(cluster, "moved").sql(ROWS) == [(140000, 70000 * 140001)]

    cluster.allow_log("exited unexpectedly", "unexpected postmaster exit")
    cluster.run("--tenant", "moved", "endpoint", "delete", "replica")
    cluster.kill("compute")
    primary = wait_until(
        lambda: start_tenant(cluster, "moved"), "the primary", despite=(AssertionError,)
    )
    count = "select (select count(*) from t) + (select count(*) from untouched)"
    assert wait_until(
        lambda: primary.sql(count), "a login", despite=(psycopg.OperationalError,)
    ) == [(0,)]


def rules_of(cluster, tenant):
    [rules] = [it["host_rules"] for it in cluster.json("tenant", "list") if it["name"] == tenant]
    return [{name: value for name, value in rule.items() if value} for rule in rules]


def test_configuration_outside_the_data_directory_as_on_debian(cluster, plain, work_dir):
    cluster.allow_log("pg_hba.conf")
    source = new_source(plain, 18)
    (etc := work_dir / "etc").mkdir(mode=0o700)
    source.configure(data_directory=source.dir, hba_file=etc / "pg_hba.conf")
    for name in "postgresql.conf", "pg_hba.conf":
        (source.dir / name).rename(etc / name)
    give_to_postgres_user(etc)
    start = (
        "-D",
        source.dir,
        "-l",
        source.log,
        "-o",
        f"-p {source.port} -c config_file={etc}/postgresql.conf",
    )
    source.run("pg_ctl", "start", *start)
    try:
        source.sql("create role copier login replication")
        cluster.run("import", "by-superuser", "--from", source.url)
        said = cluster.run(
            "import", "by-copier", "--from", source.url.replace("postgres@", "copier@")
        ).stderr
    finally:
        source.run("pg_ctl", "stop", "-D", source.dir)
    # Our Postgres could not parse some of these lines, and must not look up these names.
    with (etc / "pg_hba.conf").open("a") as file:
        file.write("""
            local all all pam
            host all staff 10.1.0.0/16 ldap ldapserver=127.0.0.1 ldapbasedn=x ldapbindpasswd=hush
            host all guest 10.2.0.0/16 pam
            host shop all .example.com md5
            host vault all samenet reject
            host all all 10.0.0.0 255.0.255.0 md5
            host all all 10.0.0.0/8 md5
            host all all 10.0.0.0/99 reject
            host all all all md5
        """)
    stopped = cluster.run("import", "stopped", "--from", source.dir).stderr

    loopback = [{"address": "127.0.0.1/32"}, {"address": "::1/128"}]
    assert rules_of(cluster, "by-superuser") == loopback
    assert rules_of(cluster, "stopped") == [
        *loopback,
        {"user": "staff", "address": "10.1.0.0/16", "reject": True},
        {"user": "guest", "address": "10.2.0.0/16", "reject": True},
        {"database": "vault", "reject": True},
        {"address": "10.0.0.0/8"},
    ]
    assert "hush" not in stopped and ".example.com is not a network, and is not kept" in stopped
    assert "invalid CIDR mask" in stopped

    assert "host rules are unknown" in said and "refuses every login" in said
    primary = start_tenant(cluster, "by-copier")
    with pytest.raises(psycopg.OperationalError, match="pg_hba.conf"):
        primary.connect()
    assert "flint tenant set by-copier --host-rule" in said
    cluster.run("tenant", "set", "by-copier", "--host-rule", "all")
    assert primary.value("select 1") == 1


@pytest.mark.parametrize("has_tls", [False, True])
def test_lines_for_tls_admit_only_with_tls(flint, plain, has_tls):
    cluster = flint.up(*["--tls"] * has_tls)
    cluster.allow_log("pg_hba.conf")
    source = new_source(plain, 18).start()
    source.sql(*(f"create role {user} login password 'secret'" for user in ("a", "b", "c")))
    source.stop()
    source.configure(ssl="on")
    (source.dir / "pg_hba.conf").write_text("""
        hostssl all a all md5
        hostnossl all b all reject
        hostssl all c all md5 clientcert=verify-full
        host all b,c all md5
    """)
    assert (
        "admits only if Flint has TLS"
        in cluster.run("import", "moved", "--from", source.dir).stderr
    )
    primary, admitted = start_tenant(cluster, "moved"), ""
    for user in "abc":
        with contextlib.suppress(psycopg.OperationalError):
            admitted += primary.value("select current_user", user=user, password="secret")
    assert admitted == ("ab" if has_tls else "c")


def on_a_terminal(command):
    ours, theirs = pty.openpty()
    with (
        subprocess.Popen(command, stderr=theirs) as process,
        open(ours, "rb", buffering=0) as terminal,
    ):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while data := terminal.read(4096):
                shown += data
                yield shown.decode()
    assert process.returncode == 0


def test_progress_has_the_time_left_in_a_log_and_on_a_terminal(cluster, plain, work_dir):
    left = r": [\d.]+.?B of ([\d.]+)MB at [\d.]+.?B/s, [\dhms ]+ left"
    source = new_source(plain, 18).start()
    source.sql("create table t as select generate_series(1, 3000000) k")
    source.stop()
    with cluster.frozen("pageserver"):
        command = cluster.command("import", "moved", "--from", source.dir)
        importing = subprocess.Popen(command, stderr=subprocess.PIPE)
        assert any(
            re.fullmatch(f"sending the copy to storage{left}\n", it.decode())
            for it in importing.stderr
        )
    assert b"\x1b" not in importing.communicate()[1] and importing.returncode == 0

    screens = on_a_terminal(cluster.command("--tenant", "moved", "export", work_dir / "out"))
    shown = next(screens)
    with cluster.frozen("pageserver"):
        while not (estimate := re.search(rf"\r\x1b\[Kreceiving the files{left}", shown)):
            shown = next(screens)
    *_, shown = screens
    [received] = re.findall(r"\r\x1b\[Kreceiving the files: ([\d.]+)MB in .*\n", shown)
    assert 0.95 < float(estimate[1]) / float(received) < 1.05 and shown.count("\n") == 2
