"""A branch's own password through crashes, delays and the loss of keys."""

from fixtures.passwords import opens, password_of
from fixtures.wait import wait_until


def overrides(cluster, name):
    """Whether the compute checks logins against the branch's own password, and not its catalog."""
    compute = cluster.http("agent-1", "GET", f"/v1/computes/default/{name}")[1]
    return compute["spec"]["own_password"] is not None


def test_the_password_is_stored_after_a_failure_and_a_crash(cluster):
    main = cluster.start("primary", max_prepared_transactions=1)
    # The branch inherits this transaction, whose lock keeps the password from being stored.
    main.sql("begin", "alter role postgres connection limit 77", "prepare transaction 'p'")
    child = cluster.fork("child")
    assert overrides(cluster, "child") and not opens(child, password_of(main))

    cluster.kill("controller")
    child.sql("rollback prepared 'p'")
    cluster.up()
    wait_until(lambda: not overrides(cluster, "child"), "the password to be stored")
    for server in child, child.restart():
        assert opens(server, password_of(child)) and not opens(server, password_of(main))


def test_replicas_that_are_delayed_or_promoted_never_take_the_inherited_password(cluster):
    inherited = password_of(cluster.primary)
    cluster.run("branch", "create", "child")
    delayed = cluster.start("delayed", "--branch=child", recovery_min_apply_delay="1h")
    first = cluster.start("first", "--branch=child")
    cluster.run("endpoint", "promote", "first")
    assert not overrides(cluster, "first") and not opens(first, inherited)
    first.sql("create table t ()")
    assert opens(delayed.restart(), password_of(first)) and not opens(delayed, inherited)

    delayed.start(recovery_min_apply_delay="1ms").catch_up(first)
    wait_until(lambda: not overrides(cluster, "delayed"), "the replica to go by its catalog")
    delayed.restart(recovery_min_apply_delay="1h")
    assert opens(delayed, password_of(first)) and not opens(delayed, inherited)


def test_passwords_outlive_the_loss_of_one_key_and_urls_that_of_both(cluster):
    names = "primary", "replica", "reader", "child"
    cluster.start("replica")
    cluster.start("reader", "--at=now")
    cluster.fork("child")
    old = [password_of(cluster.endpoint(name)) for name in names]

    def passwords_without(*files):
        cluster.down()
        cluster.wipe("controller")
        for file in files:
            (cluster.dir / file).unlink()
        endpoints = [cluster.up().endpoint(names[0]), *map(cluster.endpoint, names[1:])]
        assert all(opens(it, password_of(it)) for it in endpoints)
        return [password_of(it) for it in endpoints]

    assert passwords_without("storage-token") == passwords_without("password-key") == old
    assert "new superuser password" not in cluster.service_log("controller")

    new = passwords_without("storage-token", "password-key")
    assert len({*old, *new}) == 4
    assert not any(opens(cluster.endpoint(name), it) for name, it in zip(names, old, strict=True))
    assert cluster.service_log("controller").count("new superuser password") == 2
    assert passwords_without() == new
