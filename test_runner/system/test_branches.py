"""Branches and readers: exact at their points, whatever happens to their parents."""

import psycopg
import pytest

from fixtures.computes import open_subtransactions, run, small_caches
from fixtures.history import (
    crash_page_server,
    forget_the_past,
    holders,
    megabytes,
    now,
    up_with_quick_uploads,
)
from fixtures.transfer import export
from fixtures.wait import format_lsn, parse_lsn, wait_until

SUM = "select count(*), sum(k), sum(length(pad)) from {}"


def fill(primary, table, rows, pad=200):
    primary.sql(
        f"create table if not exists {table} (k int primary key, pad text)",
        f"insert into {table} select k, repeat('x', {pad}) from generate_series(1, {rows}) k",
    )


def test_dropped_table_is_recovered_by_time(cluster):
    primary = cluster.primary
    fill(primary, "t", 5000)
    primary.sql("create database shop")
    expected, before = primary.sql(SUM.format("t")), now(primary)
    primary.sql("drop database shop", "drop table t")
    after = now(primary)

    reader = cluster.start("before", "--at", before)
    assert reader.sql(SUM.format("t")) == expected
    assert reader.value("select current_database()", dbname="shop") == "shop"
    assert cluster.start("after", "--at", after).value("select to_regclass('t')") is None
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        cluster.allow_log("read-only transaction")
        reader.sql("delete from t")
    assert "is a reader" in cluster.error("endpoint", "promote", "before")

    rescue = cluster.fork("rescue", "--at", before.replace(" ", "T"))
    assert rescue.sql(SUM.format("t")) == expected
    rescue.sql("delete from t where k > 10")
    assert cluster.start("replica", "--branch", "rescue").value("select count(*) from t") == 10
    assert reader.restart().sql(SUM.format("t")) == expected
    assert primary.value("select to_regclass('t')") is None


def test_reader_and_branch_in_the_middle_of_open_transactions(cluster):
    primary = cluster.start("primary", max_prepared_transactions=2)
    primary.sql(
        "create table t (k int)", "create table locked as select 1 k", "insert into t values (0)"
    )
    primary.sql("begin", "insert into t values (-1)", "prepare transaction 'p'")
    with primary.begin() as writer, primary.connect() as dropper:
        open_subtransactions(writer, 200)
        dropper.execute("begin; drop table locked")
        lsn = primary.flush_wal()
        writer.execute("commit")
        dropper.execute("commit")
    primary.sql("commit prepared 'p'")

    # Also in lower case, and inside a record.
    for number, at in enumerate([lsn.lower(), format_lsn(parse_lsn(lsn) - 9)]):
        reader = cluster.start(f"reader-{number}", "--at", at)
        assert (reader.sql("table t"), reader.sql("table locked")) == ([(0,)], [(1,)])
    cluster.run("branch", "create", "b", "--at", lsn)
    replica = cluster.start("replica", "--branch", "b")
    assert (replica.sql("table t"), replica.sql("table locked")) == ([(0,)], [(1,)])
    child = cluster.start("child", "--branch", "b", "--primary", max_prepared_transactions=2)
    child.sql("commit prepared 'p'")
    replica.catch_up(child)
    assert replica.sql("select k from t order by k") == [(-1,), (0,)]


def test_nested_branches_outlive_their_parents_changes_and_every_disk(flint, plain):
    cluster = up_with_quick_uploads(flint)
    main = cluster.primary
    for table in "dropped", "truncated", "shrunk", "updated":
        fill(main, table, 6000)

    def contents(server):
        tables = server.sql("select relname from pg_stat_user_tables order by 1")
        return {table: server.sql(SUM.format(table)) for (table,) in tables}

    def churn(primary, pad):
        primary.sql(
            "drop table if exists dropped",
            "truncate truncated",
            "delete from shrunk where k > 100",
            "vacuum shrunk",
            "delete from shrunk",
            f"update updated set pad = repeat('y', {pad})",
            "vacuum updated",
        )
        fill(primary, "truncated", 10 * pad, pad)
        fill(primary, "shrunk", 20 * pad, pad)

    expected = {"dormant": contents(main)}
    cluster.run("branch", "create", "dormant")
    child = cluster.fork("child", "--from", "dormant")
    churn(main, 10)
    child.sql("update updated set k = -k where k % 3 = 0")
    expected["grandchild"] = contents(child)
    cluster.run("branch", "create", "grandchild", "--from", "child")
    churn(child, 20)
    cluster.run("branch", "create", "last", "--from", "child")
    expected["last"] = contents(child)
    churn(child, 30)
    expected |= {"main": contents(main), "child": contents(child)}
    forget_the_past(cluster, main)
    forget_the_past(cluster, child, "child")
    assert holders(cluster) >= {("branch", "dormant"), ("branch", "child")}

    def check(*flags):
        for branch, rows in expected.items():
            server = cluster.start("check", "--branch", branch, *flags, **small_caches(1))
            assert contents(server) == rows, branch
            server.delete()

    crash_page_server(cluster)
    check("--at", "now")
    # Until a branch has had a primary, its data has the password that it inherited.
    stock = export(cluster, plain, child, "--branch", "grandchild").start()
    assert contents(stock) == expected["grandchild"]
    grandchild = cluster.start("grandchild", "--branch", "grandchild", "--primary")
    churn(grandchild, 40)
    expected["grandchild"] = contents(grandchild)
    run("pg_amcheck", "--install-missing", "--heapallindexed", grandchild.url)
    stock = export(cluster, plain, grandchild, "--branch", "grandchild", name="again").start()
    assert contents(stock) == expected["grandchild"]

    cluster.down()
    cluster.check_logs()
    cluster.wipe("controller", "safekeeper-1", "pageserver-1", "agent-1")
    cluster.up()
    check()


def test_a_branch_copies_nothing_and_leaves_nothing(cluster):
    fill(cluster.primary, "t", 1000)
    wal = cluster.dir / "safekeeper-1/wal"
    made = cluster.json("branch", "create", "b")
    assert cluster.json("branch", "create", "b") == {**made, "is_new": False}
    assert len(list(wal.iterdir())) == 1

    server = cluster.start("b", "--primary", "--branch", "b")
    cluster.run("branch", "create", "c", "--from", "b")
    for command, cause in [
        (["create", "b", "--at", "now"], "exists already"),
        (["create", "d", "--from", "nowhere"], 'no branch "nowhere"'),
        (["create", "d", "--at", "2026-01-31 12:00"], "has no time zone"),
        (["create", "d", "--at", "2001-01-01 00:00Z"], "its history begins at"),
        (["create", "d", "--at", "2999-01-01 00:00Z"], "the branch ends at"),
        (["create", "d", "--from", "b", "--at", "0/1000"], made["origin"]["lsn"]),
        (["delete", "main"], "only with its tenant"),
        (["delete", "b"], "has branches; delete them first: c"),
    ]:
        assert cause in cluster.error("branch", *command)
    cluster.run("branch", "delete", "c")
    assert "has endpoints; delete them first: b" in cluster.error("branch", "delete", "b")
    server.delete()

    # With no primary, the page server hangs up, and comes back on demand.
    def follows():
        return cluster.service_log("pageserver-1").count(f"branch={made['id']}")

    wait_until(lambda: "rests" in cluster.service_log("pageserver-1"), "the branch to rest")
    lines = follows()
    cluster.start("b", "--primary", "--branch", "b").sql("delete from t")
    assert cluster.start("r", "--branch", "b").sql("table t") == [] and follows() > lines
    for endpoint in "b", "r":
        cluster.endpoint(endpoint).delete()

    cluster.run("branch", "delete", "b")
    assert [branch["name"] for branch in cluster.json("branch", "list")] == ["main"]
    assert megabytes(cluster.dir / "objects/v1/wal" / made["id"]) == 0
    wait_until(lambda: len(list(wal.iterdir())) == 1, "its WAL to go")
    assert cluster.start("replica").value("select count(*) from t") == 1000


def test_a_branch_past_a_lost_end_is_not_restored_onto_another_history(flint):
    cluster = flint.configure(offload_seconds=60).up()
    cluster.allow_log("have lost branch")
    tails = lambda: sorted(cluster.dir.glob("objects/v1/wal/*/tails/0000000000000001-*"))  # noqa: E731
    wait_until(tails, "the primary's epoch to be offloaded")
    cluster.primary.sql("create table lost ()")
    cluster.run("branch", "create", "late")
    cluster.kill()
    cluster.wipe("safekeeper-1", "pageserver-1")
    assert 'branch "late" of tenant "default" is at' in cluster.error("up", "--accept-loss")
    cluster.run("branch", "delete", "late")
    assert cluster.up("--accept-loss").primary.value("select to_regclass('lost')") is None
