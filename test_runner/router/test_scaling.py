"""Idle branches are suspended, and replicas follow the load."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import asyncpg
import psycopg
import pytest

from fixtures.computes import run, running, waits_for
from fixtures.postgres import value
from fixtures.wait import wait_until


def await_suspension(cluster, *names):
    wait_until(lambda: {cluster.states()[it] for it in names} == {"suspended"}, "the suspension")


def starts(cluster, name):
    return cluster.service_log("agent-1").count(f"default/{name} started as a")


def test_an_idle_branch_has_no_compute_and_one_start_serves_everyone(cluster):
    direct, pooled = cluster.routed("--write"), cluster.routed("--write", "--pooled")
    cluster.run("branch", "replicas", "main", 1)
    direct.sql("create unlogged table t as select 42 as k")
    assert cluster.api("GET", "/branches/main")["suspend_after_seconds"] is None
    assert "at least a second" in cluster.error("branch", "set", "main", "--suspend-after", "0s")
    names = "primary", "main-replica-1"

    with direct.connect() as idle, pooled.connect() as shared:
        shared.execute("set work_mem = '7MB'")
        cluster.run("branch", "set", "main", "--suspend-after", "1s")
        await_suspension(cluster, *names)
        assert cluster.processes("compute") == []
        with pytest.raises(psycopg.OperationalError):
            idle.execute("select")
        with pytest.raises(psycopg.OperationalError, match="names no branch"):
            direct.connect(options="-cflint.route=main")
        assert starts(cluster, "primary") == 1
        assert shared.execute("select k, current_setting('work_mem') from t").fetchone() == (
            42,
            "7MB",
        )
    wait_until(lambda: starts(cluster, "main-replica-1") == 2, "the replica to follow")

    async def rush():
        # A session that lasts would take the room of others at this many.
        return await asyncio.gather(*(ask(pooled.url) for _ in range(1000)))

    async def ask(url):
        session = await asyncpg.connect(url, timeout=120)
        answer = await session.fetchval("select k from t")
        await session.close()
        return answer

    # With few iterations of SCRAM, the test's one thread is quick enough for all the logins.
    password = psycopg.conninfo.conninfo_to_dict(direct.url)["password"]
    direct.sql("set scram_iterations = 1", f"alter role postgres password '{password}'")
    await_suspension(cluster, *names)
    before = starts(cluster, "primary")
    assert asyncio.run(rush()) == [42] * 1000
    assert starts(cluster, "primary") == before + 1

    # A suspension outlasts the services, and so does the URL.
    await_suspension(cluster, *names)
    cluster.down()
    assert cluster.up().processes("compute") == []
    assert cluster.routed("--read").value("select 1") == 1
    await_suspension(cluster, *names)
    cluster.allow_log("nosuch")
    assert "nosuch" in cluster.error(
        "branch", "set", "main", "-c", "shared_preload_libraries=nosuch"
    )
    await_suspension(cluster, *names)
    cluster.run("branch", "set", "main", "--suspend-after", "never")
    assert set(cluster.states().values()) == {"running"}


def test_a_new_branch_gets_its_primary_from_its_first_client(cluster):
    cluster.run("branch", "create", "ci")
    cluster.run("branch", "set", "ci", "--suspend-after", "1h")
    branch = cluster.routed("--write", branch="ci")
    assert branch.value("select pg_is_in_recovery()") is False
    cluster.run("endpoint", "stop", "ci-primary")
    with pytest.raises(psycopg.OperationalError, match="has no primary"):
        branch.connect()


def test_a_suspension_cuts_no_work(cluster):
    """Each kind of work goes on for as long as an idle branch needs to be suspended twice."""
    cluster.run("branch", "set", "main", "-c", "wal_level=logical", "-c", "autovacuum_naptime=1")
    slow = "autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1"
    kinds = ["transaction", "listener", "lock", "consumer", "vacuum"]
    servers = {kind: cluster.fork(kind) for kind in kinds}
    cluster.allow_log("unexpected EOF")
    with ExitStack() as work:
        for kind, statement in zip(
            kinds, ["begin", "listen x", "select pg_advisory_lock(1)"], strict=False
        ):
            work.enter_context(servers[kind].connect()).execute(statement)
        slot = ["-d", cluster.routed("--write", branch="consumer").url, "--slot", "s"]
        work.enter_context(running("pg_recvlogical", *slot, "--create-slot", "--start", "-f", "-"))
        servers["vacuum"].sql(f"create table t with ({slow}) as select generate_series(1, 100000)")
        for kind, view in (
            ("consumer", "pg_stat_replication"),
            ("vacuum", "pg_stat_progress_vacuum"),
        ):
            wait_until(lambda it=servers[kind], view=view: it.sql(f"select from {view}"), view)

        for name in [*kinds, "main"]:
            cluster.run("branch", "set", name, "--suspend-after", "1s")
        await_suspension(cluster, "primary")
        cluster.routed("--write").sql("select")
        await_suspension(cluster, "primary")
        assert [(cluster.states()[it], starts(cluster, it)) for it in kinds] == [("running", 1)] * 5

        # The compute itself refuses, whatever the controller has seen of it.
        for kind in kinds:
            path = f"/v1/computes/default/{kind}?if_idle_seconds=1"
            assert cluster.http("agent-1", "DELETE", path)[1]["code"] == "not_idle"
        servers["vacuum"].sql("drop table t")
    await_suspension(cluster, *kinds)


def test_a_statement_that_comes_too_late_for_a_suspension_does_not_begin(cluster):
    primary = cluster.primary
    primary.sql("create table t ()")
    order, consent = primary.dir / "flint_suspend", primary.dir / "flint_suspended"

    def consents():
        """Asks as the agent does, which then stops the compute."""
        (draft := order.with_suffix(".draft")).write_text("1")
        draft.rename(order)
        wait_until(lambda: not order.exists(), "an answer")
        return consent.exists()

    with primary.connect() as session, ThreadPoolExecutor() as threads:
        wait_until(consents, "the compute to be idle")
        insert = threads.submit(session.execute, "insert into t default values")
        wait_until(lambda: insert.done() or primary.describe() and primary.readiness(), "a while")
        primary.stop()
        assert isinstance(insert.exception(), psycopg.errors.AdminShutdown)
    assert primary.start().value("select count(*) from t") == 0


def test_replicas_follow_the_load(flint, work_dir):
    cluster = flint.configure(scale_down_seconds=2).up()
    assert "below the minimum" in cluster.error("branch", "replicas", "main", 2, "--max", 1)
    cluster.run("branch", "replicas", "main", 0, "--max", 3)
    primary, reads = cluster.primary, cluster.routed("--read", "--pooled")
    (script := work_dir / "sleep.sql").write_text("select pg_sleep(0.05)")

    def replicas():
        return [name for name, state in cluster.states().items() if state == "running"][:-1]

    with ExitStack() as stack:
        # Work that only the primary can do adds no replica.
        writes = cluster.routed("--write")
        stack.enter_context(running("pgbench", "-nc8", "-T600", "-f", script, writes.url))
        wait_until(lambda: waits_for(primary, "PgSleep") == 8, "the writers")
        run("pgbench", "-nc1", "-T3", "-R1", "-f", script, reads.url)
        assert replicas() == []

        load = stack.enter_context(running("pgbench", "-nc12", "-T600", "-f", script, reads.url))
        wait_until(lambda: len(replicas()) == 3, "three replicas")
        for replica in map(cluster.endpoint, replicas()):
            wait_until(lambda it=replica: waits_for(it, "PgSleep") >= 2, "its share of the load")
            wait_until(lambda it=replica: it.describe()["counters"]["pages_warmed"], "its warming")
        open_transaction = stack.enter_context(cluster.routed("--read").begin("select"))
        assert load.poll() is None
        load.kill()
        assert "error" not in load.communicate()[0]

        leaving = "is not needed, and gets no new clients"
        wait_until(lambda: leaving in cluster.service_log("controller"), "a replica to be drained")
        assert value(open_transaction, "select pg_is_in_recovery()")
        open_transaction.close()
        wait_until(lambda: cluster.states().keys() == {"primary"}, "the replicas to go")
    assert [starts(cluster, f"main-replica-{it}") for it in (1, 2, 3)] == [1, 1, 1]
