"""Passwords and keys: what opens one branch or one host opens nothing else."""

import psycopg
import pytest


def give_own_password(endpoint, verifier):
    """Changes a running compute's spec, as the controller does."""
    path = f"/v1/computes/default/{endpoint.name}"
    _, before = endpoint.flint.http("agent-1", "GET", path)
    spec = {**before["spec"], "own_password": verifier}
    status, after = endpoint.flint.http("agent-1", "PUT", path, spec)
    assert status == 200 and after["pid"] == before["pid"], after


def assert_refused(server, cause="password authentication failed", **login):
    with pytest.raises(psycopg.OperationalError, match=cause):
        server.connect(**login)


def test_own_password_takes_the_place_of_the_catalogs(cluster):
    cluster.allow_log("password authentication failed", "flint_own_password", "MD5")
    primary, replica = cluster.primary, cluster.start("replica")
    file = replica.dir / "flint_own_password"
    with primary.connect() as session:
        first, second = (
            session.pgconn.encrypt_password(it, b"postgres", b"scram-sha-256").decode()
            for it in (b"first", b"second")
        )
        session.execute("create role app login password 'app'")
        replica.catch_up(primary)
        cluster.kill("controller")

        give_own_password(replica, first)
        assert_refused(replica)
        assert_refused(primary, password="first")
        assert replica.value("select 1", password="first") == 1
        assert replica.value("select 1", user="app", password="app") == 1

        give_own_password(replica, second)
        assert_refused(replica, password="first")
        session.execute("set password_encryption = md5")
        for change in (
            "null",
            "'parent' valid until '2000-01-01'",
            "'parent' valid until 'infinity'",
        ):
            session.execute(f"alter role postgres password {change}")
            [(lsn,)] = session.execute("select pg_current_wal_lsn()::text")
            assert replica.value(f"select flint_wait_for_lsn('{lsn}')", password="second")
            assert_refused(replica, password="parent")

    file.unlink()
    for password in "parent", "second":
        assert_refused(replica, "could not open file", password=password)
    file.mkdir()
    assert_refused(replica, "could not read file", password="parent")
    file.rmdir()

    give_own_password(replica, None)
    assert_refused(replica, password="second")
    assert replica.value("select 1", password="parent") == 1
