"""What real computes may read, what their SQL can make the page server hold, and what it counts."""

import pytest

from fixtures.computes import evict, main_branch, restart_primary
from fixtures.history import forget_the_past, up_with_quick_uploads
from fixtures.http import HttpError
from fixtures.measure import peak_memory_mb
from fixtures.pageserver import NEWEST, Fork, PageClient, Rel
from fixtures.wait import format_lsn, parse_lsn, wait_until
from fixtures.wire import FrameError


def test_a_credential_reads_only_where_its_compute_does(cluster):
    primary, main = cluster.primary, main_branch(cluster)
    primary.sql("create table t as select 'secret' as word")
    rel = Rel(1663, 5, primary.value("select pg_relation_filenode('t')"))
    early = parse_lsn(primary.flush_wal())
    primary.sql("update t set word = 'public'", "vacuum t")
    point = primary.flush_wal()
    cluster.run("branch", "create", "dormant", "--at", point)
    reader = cluster.start("reader", "--branch=dormant", "--at", point)
    computes = {"reader": reader, "child": cluster.fork("child"), "main": primary}
    computes["replica"] = cluster.start("replica", "--branch=child")
    primary.sql("update t set word = 'later'")
    late = parse_lsn(primary.flush_wal())
    assert reader.value("table t") == computes["replica"].value("table t") == "public"
    tokens = {name: (it.dir / "flint_token").read_text().strip() for name, it in computes.items()}

    def read(name, lsn, since=0, branch=None):
        token = tokens[name]
        client = PageClient(main.server.pages)
        with client.hello(main.tenant, branch or token.split(".")[1], token):
            client.ask_read(rel, Fork.MAIN, 0, 1, lsn, since)
            return client.receive_read()

    def get(name, route, branch=None):
        path = f"/v1/tenants/{main.tenant}/branches/{branch or tokens[name].split('.')[1]}/{route}"
        return main.server.call("GET", path, token=tokens[name])

    _, branch, grant, *_ = tokens["reader"].split(".")
    pinned = int(grant.removeprefix("reader-"))
    assert branch == main.id and read("reader", pinned)[0] == pinned
    assert b"secret" in read("main", early, early)[1][0]
    assert b"later" not in read("child", NEWEST)[1][0]
    get("reader", f"position?lsn={format_lsn(pinned)}")
    get("child", "bundle?min_lsn=0/0&primary=true")

    for name, lsn in [("reader", early), ("reader", late), ("child", early), ("replica", early)]:
        with pytest.raises(FrameError, match="REFUSED: the credential does not allow"):
            read(name, lsn)
        at = format_lsn(lsn)
        for route in [f"bundle?min_lsn={at}&{how}=true" for how in ("pinned", "exact")]:
            with pytest.raises(HttpError, match="403: the credential does not allow"):
                get(name, route)
        with pytest.raises(HttpError, match="403: the credential does not allow"):
            get(name, f"position?lsn={at}")
    at = format_lsn(pinned)
    for name, route, branch in [
        ("reader", f"bundle?min_lsn={at}", None),
        ("reader", f"position?lsn={at}&time=0", None),
        ("reader", f"bundle?min_lsn={at}&pinned=true&primary=true", None),
        ("replica", "bundle?min_lsn=0/0&primary=true", None),
        ("child", f"export?lsn={format_lsn(early)}", None),
        ("child", "bundle?min_lsn=0/0", main.id),
    ]:
        with pytest.raises(HttpError, match="403"):
            get(name, route, branch)
    with pytest.raises(FrameError, match="REFUSED: .* not for this branch"):
        read("child", NEWEST, branch=main.id)


def test_huge_records_from_sql_are_passed_over(flint):
    cluster = flint.configure(memory_mb=64).up()
    primary, branch = restart_primary(cluster, wal_level="logical"), main_branch(cluster)
    pid = cluster.process("pageserver")["pid"]
    primary.sql(
        "create table t (k int, body text)",
        "alter table t replica identity full, alter body set storage external",
        "insert into t select k, repeat('x', 12000000) from generate_series(1, 2) k",
        # Both of these log the whole old row.
        "delete from t where k = 1",
        "update t set k = 3",
        "select pg_logical_emit_message(true, 'big', repeat('x', 120000000))",
    )
    lsn = parse_lsn(primary.flush_wal())
    wait_until(lambda: branch.status()["halted"] or branch.ingested() >= lsn, "ingest", 120)
    assert branch.status()["halted"] is None
    evict(primary)
    assert primary.sql("select k, octet_length(body) from t") == [(3, 12000000)]
    # The program and its libraries are resident too.
    assert peak_memory_mb(pid) < 64 + 50


def test_usage_follows_writes_drops_and_retention(flint):
    cluster = flint.configure(upload_seconds=3600, offload_seconds=1).up()
    primary, branch = restart_primary(cluster, autovacuum="off"), main_branch(cluster)

    def usage(*statements):
        primary.sql("select", *statements)
        branch.wait_for(lsn := parse_lsn(primary.flush_wal()))
        found = branch.usage()
        with branch.connect() as client:
            assert found["logical_bytes"] == 8192 * client.database_blocks(0, 0, lsn)
        return found["stored_bytes"], found["logical_bytes"]

    # 2 MB that do not compress
    rows = """select string_agg(sha512(random()::text::bytea), '')
              from generate_series(1, 1000) k, generate_series(1, 28) part group by k"""
    stored, logical = usage()
    grown = usage(f"create table t as {rows}", f"create table u as {rows}")
    assert grown[0] > stored + 3.5e6 and grown[1] > logical + 3.5e6
    usage("create database copy strategy file_copy template template1")
    cluster.kill("pageserver")
    up_with_quick_uploads(cluster)
    usage("delete from u", "vacuum u", "drop database copy")
    kept, dropped = usage("truncate t", "drop table u")
    assert dropped < logical + 0.5e6
    forget_the_past(cluster, primary)
    assert branch.usage()["stored_bytes"] < min(kept - 3.5e6, stored + 1e6)
