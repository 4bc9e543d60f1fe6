"""A branch goes back in place, and what its users hold keeps working."""

import psycopg
import pytest

from fixtures.computes import running
from fixtures.flint import Routed
from fixtures.history import now
from fixtures.passwords import opens, password_of
from fixtures.restores import branches, restore, rows
from fixtures.tokens import TokenUser
from fixtures.wait import wait_until


def test_restore_and_reset_in_place(cluster, work_dir):
    main = cluster.routed("--write")
    cluster.run("role", "create", "app")
    main.sql("create table t (n int)", "grant select on t to app")
    points = []
    for number in 1, 2, 3:
        main.sql(f"insert into t values ({number})")
        points.append((now(main), main.flush_wal()))
    backup = check_urls_settings_and_replicas_stay(cluster, main, points[1][0], work_dir)
    check_other_points_and_undoing(cluster, main, points, backup)
    check_reset(cluster, main)


def check_urls_settings_and_replicas_stay(cluster, main, time, work_dir):
    reader = cluster.start("reader", "--at=now")
    cluster.run("branch", "create", "child")
    main.sql("alter system set random_page_cost = 7")
    cluster.run("branch", "password", "main")
    cluster.run("branch", "password", "main", "--role=app")
    cluster.run("branch", "set", "main", "-cwork_mem=9MB")
    cluster.run("branch", "replicas", "main", 1)
    kinds = ["--write"], ["--read"], ["--write", "--pooled"], ["--write", "--role=app"]
    servers = [cluster.routed(*flags) for flags in kinds]
    servers += [cluster.primary, cluster.endpoint("main-replica-1")]
    main.url, sessions = servers[0].url, [it.connect() for it in servers]
    main.sql("set synchronous_commit = off", "insert into t values (4)")
    (work_dir / "wal").mkdir()
    old_wal, before = cluster.wal_url(), cluster.states()

    with running("pg_receivewal", "-d", old_wal, "-D", work_dir / "wal", "--no-loop") as follower:
        wait_until(lambda: any((work_dir / "wal").iterdir()), "the follower to begin")
        backup = restore(cluster, "--at", time)
        for server in servers:
            assert rows(server) == [1, 2], server.url
            assert server.value("show work_mem") == "9MB"
            assert server.value("show random_page_cost") == "7"
        assert "the branch has been restored" in follower.communicate(timeout=30)[0]
    with pytest.raises(psycopg.OperationalError, match="the branch has been restored"):
        psycopg.connect(old_wal, replication="true")
    psycopg.connect(cluster.wal_url(), replication="true").close()
    assert cluster.states() == before and cluster.routed("--write").url == main.url
    assert (
        branches(cluster)["main"]["parent"] is None and main.value("show flint.has_parent") == "off"
    )
    assert [it["kind"] for it in cluster.api("GET", "/events")["items"]].count("restore") == 1

    # The backup has even the asynchronous commit, and no client or password of main's gets there.
    earlier = cluster.start("earlier", "--primary", "--branch", backup)
    assert rows(earlier) == [1, 2, 3, 4] and branches(cluster)[backup]["expires_at"] is None
    assert not opens(earlier, password_of(cluster.primary))
    for session in sessions:
        with pytest.raises(psycopg.OperationalError):
            session.execute("table t")
    psycopg.connect(
        cluster.run("branch", "url", backup, "--wal").stdout.strip(), replication="true"
    ).close()

    assert (
        rows(reader) == rows(reader.restart()) == [1, 2, 3]
        and cluster.endpoint("reader").url == reader.url
    )
    assert rows(cluster.start("child", "--primary", "--branch=child")) == [1, 2, 3]
    assert branches(cluster)["child"]["parent"] == reader.describe()["branch"] == "main"
    for name in "earlier", "reader":
        cluster.endpoint(name).delete()
    cluster.run("branch", "replicas", "main", 0)
    return backup


def check_other_points_and_undoing(cluster, main, points, backup):
    main.sql("insert into t values (20)")
    second = restore(cluster, "--at", points[0][1])
    assert rows(main) == [1]
    # A time means the branch as it was then, although two restores have come since.
    restore(cluster, "--at", points[2][0])
    assert rows(main) == [1, 2, 3]
    past = cluster.start("past", "--at", points[1][0])
    assert rows(past) == [1, 2]
    restore(cluster, "--from", second)
    assert rows(main) == [1, 2, 20]

    cluster.run("branch", "delete", backup)
    assert "no backup has that point" in cluster.error(
        "branch", "restore", "main", "--at", points[0][0]
    )
    assert "outside branch" in cluster.error("branch", "restore", "main", "--at=F/0")
    assert "no parent" in cluster.error("branch", "reset", "main")
    assert rows(main) == [1, 2, 20] and rows(past.restart()) == [1, 2]
    past.delete()

    first = cluster.api("POST", "/branches/main/restore", {"at": "now", "request_id": "r1"})
    main.sql("insert into t values (21)")
    again = cluster.api("POST", "/branches/main/restore", {"at": "now", "request_id": "r1"})
    assert (again["id"], again["backup"]["id"]) == (first["id"], first["backup"]["id"])
    assert rows(main) == [1, 2, 20, 21]


def check_reset(cluster, main):
    job = TokenUser(cluster, "job", "--tenant=default", "--branches=child*")
    child = Routed(job.run("branch", "url", "child", "--write"))
    child.sql("insert into t values (99)")
    main.sql("alter system set seq_page_cost = 7")
    job.run("branch", "reset", "child")
    assert rows(child) == rows(main) and child.value("show seq_page_cost") == "1"
    assert not opens(cluster.endpoint("child"), password_of(cluster.primary))
    assert "only for the branches" in job.error("branch", "restore", "main", "--from=child")

    cluster.run("branch", "set", "child", "--protected=yes")
    for command in ["reset", "child"], ["restore", "child", "--from=main"]:
        assert "is protected" in cluster.error("branch", *command)
    assert "cannot restore a protected" in job.error("branch", "restore", "child", "--at=now")
    restore(cluster, "--at=now", branch="child")
    assert branches(cluster)["child"]["protected"]

    cluster.run("branch", "set", "child", "--protected=no")
    cluster.endpoint("child").delete()
    assert len(job.get("/branches")["items"]) == 3
    job.run("branch", "delete", "child")
    assert not job.get("/branches")["items"]
