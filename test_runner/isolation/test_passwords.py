"""Each new branch has its own superuser password, and the controller stores none in the clear."""

from fixtures.passwords import files_with, opens, password_of
from fixtures.wait import wait_until


def test_a_branch_and_its_parent_do_not_share_a_password(cluster):
    main = cluster.primary
    cluster.run("branch", "create", "child")
    reader = cluster.start("reader", "--branch=child", "--at=now")
    paused, replica = (cluster.start(name, "--branch=child") for name in ["paused", "replica"])
    paused.sql("select pg_wal_replay_pause()")
    inherited, own = password_of(main), password_of(reader)
    assert not opens(main, own)
    for endpoint in reader, replica:
        assert opens(endpoint, own) and not opens(endpoint, inherited)

    child = cluster.start("child", "--branch=child", "--primary")
    pids = [it["pid"] for it in cluster.processes("compute")]
    stored = "select rolpassword from pg_authid where rolname = 'postgres'"
    assert password_of(child) == own and child.value(stored) != main.value(stored)
    child.sql("alter role postgres password 'by-sql'")
    assert opens(child, "by-sql") and not opens(child, own)
    wait_until(lambda: opens(replica, "by-sql"), "the replica to go by its catalog")
    assert opens(cluster.start("late", "--branch=child"), "by-sql")
    cluster.endpoint("late").delete()

    # These two still have the parent's password in their catalogs.
    paused.start(work_mem="5MB")
    newer = cluster.run("branch", "password", "child").stdout.strip()
    for name in "reader", "paused":
        endpoint = cluster.endpoint(name)
        assert password_of(endpoint) == newer
        assert [opens(endpoint, it) for it in (newer, own, inherited)] == [True, False, False]
    assert [it["pid"] for it in cluster.processes("compute")] == pids

    folders = cluster.dir / "controller", cluster.dir / "objects/v1/controller"
    assert files_with([inherited, own, newer], *folders) == []
