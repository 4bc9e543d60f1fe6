"""The options of stock `pg_basebackup` on a branch, who may run it, and what a client can hold."""

import contextlib
import shutil
import signal
import subprocess
import tarfile
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest

from fixtures.backups import back_up, command, prepared, refusal, verify
from fixtures.computes import run, running
from fixtures.history import await_collection, holders, mark, up_with_quick_uploads
from fixtures.paths import stock_pg
from fixtures.transfer import start_tenant
from fixtures.wait import parse_lsn, wait_until

COUNT = "select count(*) from t"


def fill(primary, megabytes):
    primary.sql(
        "create table big with (fillfactor = 10) as"
        f" select k, repeat('x', 500) from generate_series(1, {megabytes * 128}) k",
        "checkpoint",
    )


def slots(cluster, member="safekeeper-1"):
    branch = cluster.api("GET", "/branches/main")["id"]
    return cluster.http(member, "GET", f"/v1/branches/{branch}/slots")[1]


@contextlib.contextmanager
def stalled(url, folder):
    """A backup whose client has stopped reading."""
    with running(*command(url, "-D", folder, "-X", "fetch", "--max-rate=20M")) as process:
        wait_until((folder / "PG_VERSION").exists, "the backup to begin")
        process.send_signal(signal.SIGSTOP)
        yield process


def test_formats_compression_and_manifests(cluster, plain, work_dir):
    primary, url = cluster.primary, cluster.wal_url()
    plain.allow_log("unexpected directory entry .* found in pg_tblspc")
    primary.sql(
        "set allow_in_place_tablespaces = on",
        "create tablespace inside location ''",
        "create table t tablespace inside as select 1",
        "checkpoint",
        "insert into t values (2)",
    )
    for number, flags in enumerate(
        [
            ["--manifest-checksums=sha224", "--manifest-force-encode"],
            ["--manifest-checksums=SHA512", "--no-slot", "--checkpoint=fast"],
            ["--manifest-checksums=none", "--no-estimate-size", "--no-verify-checksums"],
            ["-Ft", "--manifest-checksums=sha256", "-z"],
            ["-Ft", "--manifest-checksums=sha384", "--compress=client-zstd", "-X", "fetch"],
            ["-Ft", "--compress=client-lz4", "-X", "none", "-R"],
        ]
    ):
        back_up(url, "-D", folder := work_dir / f"backup-{number}", *flags)
        verify(folder, *(["--no-parse-wal"] if "-Ft" in flags else []))
    back_up(url, "-D", work_dir / "bare", "--no-manifest", "--label", "It's (a),\nb")
    assert not (work_dir / "bare/backup_manifest").exists()
    assert "\nLABEL: It's (a), b\n" in (work_dir / "bare/backup_label").read_text()

    server = plain.new("from-tar", stock_pg())
    for name, folder in ("base", server.dir), ("pg_wal", server.dir / "pg_wal"):
        with tarfile.open(work_dir / f"backup-3/{name}.tar.gz") as archive:
            archive.extractall(folder)
    assert prepared(server, primary).start().value(COUNT) == 2
    to_stdout = subprocess.run(command(url, "-Ft", "-D-", "-Xfetch"), capture_output=True)
    assert to_stdout.returncode == 0 and b"backup_manifest" in to_stdout.stdout

    cluster.run("import", "again", "--from", work_dir / "bare")
    assert start_tenant(cluster, "again").value(COUNT) == 2


def test_each_kind_of_end_and_a_branch_that_needs_its_parents_wal(cluster, plain):
    def check(name, source, rows, branch="main"):
        url = cluster.run("branch", "url", branch, "--wal").stdout.strip()
        for method in "stream", "fetch":
            server = plain.new(f"{name}-{method}", stock_pg())
            back_up(url, "-D", server.dir, "-X", method)
            verify(server.dir)
            assert prepared(server, source).start().value(COUNT) == rows
            server.stop()
            server.remove()

    primary = cluster.primary
    primary.sql("checkpoint", "create table t as select 1", "select pg_switch_wal()")
    check("switched", primary, 1)
    primary.sql("insert into t values (2)", "select pg_switch_wal()", "insert into t values (3)")
    cluster.run("branch", "create", "young")
    check("young", primary, 3, "young")
    primary.stop()
    check("stopped", primary, 3)
    cluster.run("tenant", "create", "new")
    url = cluster.run("--tenant=new", "branch", "url", "main", "--wal").stdout.strip()
    back_up(url, "-D", plain.dir / "new")
    verify(plain.dir / "new")


def test_a_backup_without_wal_needs_only_an_archive_from_its_start(cluster, plain, work_dir):
    primary, url = cluster.primary, cluster.wal_url()
    primary.sql("checkpoint", "create table t as select 1", "select pg_switch_wal()")
    primary.sql("insert into t values (2)")
    (archive := plain.dir / "archive").mkdir()
    server = plain.new("restored", stock_pg())
    with running(stock_pg() / "bin/pg_receivewal", "-d", url, "-D", archive, "--no-sync"):
        wait_until(lambda: any(archive.iterdir()), "streaming")
        back_up(url, "-D", server.dir, "-X", "none")
        last = primary.value("insert into t values (3)", "select pg_walfile_name(pg_switch_wal())")
        wait_until((archive / last).exists, "the segment")
    prepared(server, primary)

    plain.allow_log("WAL ends before end of online backup")
    short = plain.copy(server.dir, "short", stock_pg()).start(wait=False)
    short.wait_for_log("WAL ends before end of online backup")
    (archive / last).chmod(0o644)
    server.configure(restore_command=f"cp {archive}/%f %p")
    (server.dir / "recovery.signal").touch()
    server.start(wait=False).wait_for_log("ready to accept connections")
    assert server.value(COUNT) == 3


def test_backups_under_load_have_every_acknowledged_commit(flint, plain):
    cluster = flint.up("--safekeepers=3", "--controllers=2", "--tls")
    # The standby's user may be unable to look for a certificate in our home directory.
    primary, url = cluster.primary, cluster.wal_url() + "&sslcertmode=disable"
    run("pgbench", "-iq", primary.url)
    primary.sql("create table t (k int)")
    servers = [plain.new(f"copy-{number}", stock_pg()) for number in range(3)]
    with running("pgbench", "-T600", "-R200", "-c2", primary.url):
        for server in servers[:2]:
            primary.sql("insert into t values (1)", "checkpoint", "insert into t values (1)")
            back_up(url, "-D", server.dir)
        back_up(url, "-D", servers[2].dir, "-R", "-C", "-S", "standby")
        cluster.allow_log("could not receive data from client", "connection to client lost")
    sums = "select sum(abalance) = (select sum(delta) from pgbench_history) from pgbench_accounts"
    for server, rows in zip(servers, (2, 4, 4), strict=True):
        verify(server.dir)
        prepared(server, primary).start(wait=False).wait_for_log("ready to accept")
        assert server.value(COUNT) == rows and server.value(sums)
    primary.sql("insert into t values (1)")
    servers[2].catch_up(primary)
    assert servers[2].value(COUNT) == 5
    assert servers[2].value("select slot_name from pg_stat_wal_receiver") == "standby"


def test_only_the_password_of_the_wal_url_gets_a_backup(cluster, work_dir):
    url, compute = cluster.wal_url(), (cluster.primary.dir / "flint_token").read_text().strip()
    own = urlsplit(url).password
    for password in compute, cluster.storage_token:
        assert "needs the password" in refusal(url.replace(own, password), "-D", work_dir / "no")
    forged = own.replace(cluster.api("GET", "/branches/main")["id"], "0" * 32)
    for token in compute, cluster.storage_token, cluster.api_token, forged, "":
        assert cluster.http("controller", "GET", "/base-backup", token=token)[0] == 401
    assert cluster.http("controller", "GET", "/v1/tenants/default", token=own)[0] == 401
    cluster.run("tenant", "delete", "default")
    query = "?label=a&wal=Fetch&encodes_paths=false"
    assert cluster.http("controller", "GET", f"/base-backup{query}", token=own)[0] == 404


def test_a_temporary_slot_holds_history_until_its_connection_ends(flint):
    cluster = up_with_quick_uploads(flint, "--safekeepers=3")
    cluster.run("tenant", "set", "default", "--history=0s")
    create = "CREATE_REPLICATION_SLOT brief TEMPORARY PHYSICAL (RESERVE_WAL)"
    with psycopg.connect(cluster.wal_url(), replication="true", autocommit=True) as session:
        session.execute(create)
        with pytest.raises(psycopg.errors.DuplicateObject):
            session.execute(create)
        for member in "safekeeper-1", "safekeeper-2", "safekeeper-3":
            wait_until(lambda: "brief" in slots(cluster, member), "the slot")  # noqa: B023
        lsn = mark(cluster.primary)
        wait_until(lambda: ("slot", "brief") in holders(cluster), "the slot to hold history")
        assert parse_lsn(slots(cluster)["brief"]) < lsn
    await_collection(cluster, lsn)
    assert slots(cluster) == {}


def resident_megabytes(cluster):
    roles = "controller", "safekeeper", "pageserver"
    pids = [cluster.process(role)["pid"] for role in roles]
    return [int(Path(f"/proc/{pid}/statm").read_text().split()[1]) / 256 for pid in pids]


def test_clients_that_stall_hold_little_and_are_dropped(flint, work_dir):
    cluster = up_with_quick_uploads(flint.configure(memory_mb=128))
    cluster.run("tenant", "create", "other")
    other = cluster.run("--tenant=other", "branch", "url", "main", "--wal").stdout.strip()
    primary, url = cluster.primary, cluster.wal_url()
    fill(primary, 150)
    back_up(url, "-D", work_dir / "warm")
    shutil.rmtree(work_dir / "warm")
    before = resident_megabytes(cluster)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(stalled(url, work_dir / f"slow-{it}")) for it in range(4)]
        assert "limit of 4 base backups" in refusal(url, "-D", work_dir / "fifth")
        back_up(other, "-D", work_dir / "other")
        cluster.run("tenant", "set", "default", "--history=0s")
        lsn = mark(primary)
        wait_until(lambda: ("request", "in progress") in holders(cluster), "the backups' hold")

        clients[0].send_signal(signal.SIGCONT)
        assert clients[0].wait(120) == 0
        verify(work_dir / "slow-0")
        # Each of the others would have had the time to buffer all 150 MB.
        growth = [now - old for now, old in zip(resident_megabytes(cluster), before, strict=True)]
        assert max(growth) < 100, growth
        clients[1].kill()
        await_collection(cluster, lsn)
        clients[2].send_signal(signal.SIGCONT)
        assert clients[2].wait(60) == 1 and not (work_dir / "slow-2").exists()


def test_a_backup_keeps_its_wal_until_the_client_has_streamed_it(flint, work_dir):
    cluster = up_with_quick_uploads(flint)
    with psycopg.connect(cluster.wal_url(), replication="true", autocommit=True) as session:
        session.pgconn.send_query(b"BASE_BACKUP (WAIT 0)")
        while result := session.pgconn.get_result():
            if result.status == psycopg.pq.ExecStatus.COPY_OUT:
                while session.pgconn.get_copy_data(0)[0] > 0:
                    pass
            last = result.command_status
        assert last == b"BASE_BACKUP"
        cluster.run("tenant", "set", "default", "--history=0s")
        lsn = mark(cluster.primary)
        wait_until(lambda: ("request", "in progress") in holders(cluster), "the backup's hold")
    await_collection(cluster, lsn)


@pytest.mark.parametrize("victim", ["controller", "pageserver"])
def test_a_backup_that_is_cut_off_fails_and_says_why(cluster, work_dir, victim):
    url = cluster.wal_url()
    fill(cluster.primary, 100)
    with stalled(url, work_dir / "cut") as client:
        cluster.kill(victim)
        client.send_signal(signal.SIGCONT)
        assert "the base backup failed" in client.communicate(timeout=120)[0]
    assert client.returncode == 1 and not (work_dir / "cut").exists()
    if victim == "controller":
        assert "the controller cannot make it" in refusal(url, "-D", work_dir / "cut")
