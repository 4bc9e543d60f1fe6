"""A copy of a subscriber takes nothing from the original's slot."""

import psycopg
import pytest

from fixtures.paths import stock_pg
from fixtures.transfer import start_tenant
from fixtures.wait import wait_until
from fixtures.workloads import start_publisher, subscribe_to

COUNT = "select count(*) from t"
ENABLED = "select subenabled from pg_subscription"


@pytest.fixture
def publisher(plain):
    plain.allow_log("walsender", "could not (send|receive) data")
    return start_publisher(plain)


def subscribe(subscriber, publisher):
    subscribe_to(publisher, subscriber)
    publisher.sql("insert into t values (1), (2)")
    wait_until(lambda: subscriber.value(COUNT) == 2, "the first rows")
    subscriber.flush_wal()


@pytest.mark.parametrize("first_primary", ["started", "promoted"])
def test_branch_starts_with_its_subscriptions_disabled(cluster, publisher, first_primary):
    cluster.allow_log("cannot drop disabled subscription")
    parent = cluster.primary
    subscribe(parent, publisher)
    parent.stop()
    publisher.sql("insert into t select generate_series(3, 102)")

    created = cluster.run("branch", "create", "copy")
    if first_primary == "started":
        done = cluster.run("endpoint", "start", "copy", "--branch", "copy", "--primary")
    else:
        cluster.start("copy", "--branch", "copy")
        done = cluster.run("endpoint", "promote", "copy")
    copy = cluster.endpoint("copy")
    assert (copy.value(ENABLED), copy.value(COUNT)) == (False, 2)
    assert "subscriptions" in created.stderr
    assert 'subscription "s" in database "postgres" is disabled' in done.stderr
    with pytest.raises(psycopg.errors.ObjectInUse, match="parent may be using"):
        copy.sql("drop subscription s")

    parent.start()
    wait_until(lambda: parent.value(COUNT) == 102, "the parent's rows")

    # What its owner then decides stays so.
    parent.stop()
    copy.sql("alter subscription s enable")
    assert copy.restart().value(ENABLED)
    copy.stop()


def test_import_starts_with_its_subscriptions_disabled(cluster, plain, publisher):
    source = plain.primary("source", stock_pg())
    subscribe(source, publisher)
    done = cluster.run("import", "moved", "--from", source.url)
    assert start_tenant(cluster, "moved").value(ENABLED) is False
    assert 'subscription "s" in database "postgres" is disabled' in done.stderr
    assert source.value(ENABLED)
