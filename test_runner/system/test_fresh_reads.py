"""With `flint.fresh_reads`, a snapshot has every commit that was acknowledged before it."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psycopg
import pytest
from psycopg.errors import QueryCanceled, SerializationFailure

from fixtures.computes import counter, is_waiting, running, waits_for
from fixtures.postgres import value
from fixtures.processes import freeze, frozen, send_signal
from fixtures.wait import wait_until

FRESH = "set flint.fresh_reads = on"
COUNT = "select count(*) from t"
INSERT = "insert into t values (1)"
QUESTIONS = "fresh_read_requests"


@pytest.fixture
def threads():
    """A test that fails must not wait for its reads."""
    threads = ThreadPoolExecutor(20)
    yield threads
    threads.shutdown(wait=False)


def start_replica(cluster, **settings):
    cluster.allow_log("canceling statement due to (user request|statement timeout)")
    cluster.primary.sql("create extension flint", "create table t (n int)")
    return cluster.start("replica", **settings)


def fresh_session(server, *statements):
    session = server.connect()
    for statement in FRESH, *statements:
        session.execute(statement)
    return session


def await_event(server, session, event, read):
    wait_until(lambda: read.done() or is_waiting(server, session, event), event)
    assert not read.done(), f"the read did not wait, and gave {read.exception() or read.result()}"


@contextmanager
def paused(replica):
    replica.sql("select pg_wal_replay_pause()")
    state = "select pg_get_wal_replay_pause_state()"
    wait_until(lambda: replica.value(state) == "paused", "replay to pause")
    yield
    if replica.value("select pg_is_in_recovery()"):
        replica.sql("select pg_wal_replay_resume()")


def test_each_kind_of_statement_waits_once_and_sees_new_rows_and_catalogs(cluster, threads):
    primary, replica = cluster.primary, start_replica(cluster)
    primary.sql("create function f() returns int language sql return 1")
    session = fresh_session(replica)

    def after(change, read):
        asked = counter(replica, QUESTIONS)
        with paused(replica):
            primary.sql(change)
            answer = threads.submit(read)
            await_event(replica, session, "FlintReplay", answer)
        answer.result()
        assert counter(replica, QUESTIONS) == asked + 1
        return answer.result()

    def prepared():
        return session.execute("select f()", prepare=True).fetchone()[0]

    assert after(INSERT, lambda: value(session, COUNT)) == 1
    # Parse and Bind come together here, and further down Bind comes alone.
    create = "create table u as select 7 n"
    assert after(create, lambda: value(session, "select n from u where n > %s", 0)) == 7
    assert prepared() == 1
    assert after("create or replace function f() returns int return 2", prepared) == 2

    session.execute("begin")
    assert value(session, COUNT) == 1
    assert after(INSERT, lambda: value(session, COUNT)) == 2
    session.execute("commit")

    session.execute("begin isolation level repeatable read")
    assert after(INSERT, lambda: value(session, COUNT)) == 3
    with paused(replica):
        primary.sql(INSERT)
        assert value(session, COUNT) == 3
    session.execute("commit")

    parallel = "set debug_parallel_query = on; select count(*) from t"
    assert after(INSERT, lambda: session.execute(parallel).set_result(-1).fetchone()) == (5,)


@pytest.mark.parametrize("first", ["deallocate all", "close all", "discard plans", "describe"])
def test_no_statement_fixes_a_transactions_snapshot_without_the_wait(cluster, threads, first):
    replica = start_replica(cluster)
    session = fresh_session(replica)
    session.pgconn.prepare(b"count", COUNT.encode())
    session.execute("discard plans")
    session.execute("begin isolation level repeatable read")

    def read():
        if first == "describe":
            session.pgconn.send_describe_prepared(b"count")
            session.wait(psycopg.generators.execute(session.pgconn))
        else:
            session.execute(first)
        return value(session, COUNT)

    with paused(replica):
        cluster.primary.sql(INSERT)
        answer = threads.submit(read)
        await_event(replica, session, "FlintReplay", answer)
    assert answer.result() == 1


GATE = "pg_advisory_lock_shared(1)"
FUNCTIONS = f"""
create function counted() returns bigint stable language plpgsql as 'begin return ({COUNT}); end';
create function in_sql() returns bigint language sql as 'select {GATE}; {COUNT}';
create function in_query(out n bigint) language plpgsql as $$ begin
    perform {GATE}; {COUNT} into n; end $$;
create function in_expression() returns bigint language plpgsql as $$ begin
    perform {GATE}; return counted(); end $$;
create function in_cursor(out n bigint) language plpgsql as $$ begin
    perform {GATE}; for n in {COUNT} loop end loop; end $$;
create function in_new_table(out n bigint) language plpgsql as $$ begin
    perform {GATE}; execute 'select count(*) from u' into n; end $$;
create function in_static_query(out n bigint) language plpgsql as $$ begin
    perform {GATE}; select count(*) from u into n; end $$;
create function in_dynamic_cursor(out n bigint) language plpgsql as $$ declare
    query text := 'select count(*) from u';
begin
    for k in 0..1 loop
        for n in execute case k when 0 then 'select 0 from {GATE}' else query end loop end loop;
    end loop;
end $$;
create table parted (n int) partition by list (n);
create table part as select 1 n;
create function in_new_partition() returns bigint language sql as
    'select {GATE}; select count(*) from parted';
create procedure after_commit(out n bigint) language plpgsql as $$ begin
    perform {GATE}; commit; n := counted(); end $$"""


def test_each_snapshot_of_a_running_function_waits(cluster, threads):
    primary, replica = cluster.primary, start_replica(cluster)
    primary.sql(FUNCTIONS)
    names = re.findall(r"function (in_\w+)", FUNCTIONS)
    calls = {f"select {name}()": fresh_session(replica) for name in names}
    isolation = "set default_transaction_isolation = 'repeatable read'"
    calls["call after_commit(null)"] = fresh_session(replica, isolation)
    gate = replica.begin("select pg_advisory_xact_lock(1)")
    reads = {call: threads.submit(value, session, call) for call, session in calls.items()}
    wait_until(lambda: waits_for(replica, "advisory") == len(calls), "all to be under way")

    with paused(replica):
        attach = "alter table parted attach partition part default"
        primary.sql(INSERT, "create table u as table t", attach)
        gate.close()
        for call, session in calls.items():
            await_event(replica, session, "FlintReplay", reads[call])
    assert {call: read.result() for call, read in reads.items()} == dict.fromkeys(calls, 1)


def test_stable_functions_built_in_ones_and_a_writers_triggers_ask_nothing(cluster):
    primary, replica = cluster.primary, start_replica(cluster)
    primary.sql(FUNCTIONS, "create table parent as select 1 n", "alter table parent add unique (n)")
    primary.sql(
        "alter table t add foreign key (n) references parent (n)",
        """create function joined(out x text) language plpgsql as
           'begin for k in 1..100 loop x := now() || x; end loop; end'""",
    )
    for server, statement in [
        (primary, "insert into t select 1 from generate_series(1, 100)"),
        (replica, "select counted() from t"),
        (replica, "select joined()"),
    ]:
        # PL/pgSQL asks before it parses, which is once in a session.
        session = fresh_session(server, statement)
        asked = counter(server, QUESTIONS)
        session.execute(statement)
        assert counter(server, QUESTIONS) == asked + 1, statement


@pytest.mark.parametrize(
    "write", ["insert into scratch values (1)", f"set synchronous_commit = off; {INSERT}"]
)
def test_a_writer_whose_commit_needs_no_quorum_asks_in_its_functions(cluster, write):
    primary = cluster.primary
    primary.sql(
        "create extension flint",
        "create table t (n int)",
        f"create function volatile_count() returns bigint language sql as 'select 1; {COUNT}'",
    )
    session = fresh_session(primary, "create temp table scratch (n int)", "begin", write)
    asked = counter(primary, QUESTIONS)
    session.execute("select volatile_count()")
    assert counter(primary, QUESTIONS) > asked + 1


def test_a_function_that_runs_under_an_index_pages_lock_does_not_wait(cluster):
    primary, replica = cluster.primary, start_replica(cluster)
    primary.sql(
        "create function compare(int, int) returns int language plpgsql as"
        " $$ begin return (select btint4cmp($1, $2)); end $$",
        "create operator class own for type int using btree as"
        " operator 3 =, function 1 compare(int, int)",
        "insert into t select generate_series(1, 100)",
        "create index on t (n own)",
    )
    session = fresh_session(replica, "set enable_seqscan = off", "set enable_bitmapscan = off")
    asked = counter(replica, QUESTIONS)
    assert value(session, "select count(*) from t where n = 1") == 1
    assert counter(replica, QUESTIONS) == asked + 1


def test_the_page_that_a_finished_statement_has_pinned_does_not_fail_the_next(cluster):
    replica = start_replica(cluster, hot_standby_feedback="off")
    cluster.primary.sql("insert into t values (1), (2), (3)", "delete from t where n = 3")
    session = fresh_session(replica, "begin")
    query = "select n from t where n > %s limit 1"
    assert value(session, query, 0) == 1
    cluster.primary.sql("vacuum (truncate off) t", "insert into t values (4)")
    assert value(session, query, 2) == 4


def test_an_answer_serves_all_who_waited_for_the_question_and_nobody_later(cluster, threads):
    primary, replica = cluster.primary, start_replica(cluster)
    first = fresh_session(replica, "select 1")
    later = [fresh_session(replica) for _ in range(8)]
    asker, asked = replica.host_pid(first.info.backend_pid), counter(replica, QUESTIONS)
    with paused(replica):
        with cluster.frozen("safekeeper"):
            early = threads.submit(value, first, COUNT)
            await_event(replica, first, "FlintBranchEnd", early)
            freeze(asker)
        # The answer lies in the asker's socket, and this commit is not in it.
        primary.flush_wal()
        primary.sql(INSERT)
        reads = [threads.submit(value, it, COUNT) for it in later]
        wait_until(lambda: waits_for(replica, "FlintBranchEnd") == 9, "all to wait")
        send_signal(asker, signal.SIGCONT)
        for session, read in zip(later, reads, strict=True):
            await_event(replica, session, "FlintReplay", read)
    assert [it.result() for it in reads] == [1] * 8
    assert counter(replica, QUESTIONS) == asked + 2


def test_the_write_that_ends_a_lull_is_seen_although_most_reads_ask_nothing(cluster, work_dir):
    cluster.allow_log("connection to client lost|unexpected EOF|reset by peer|Broken pipe")
    replica = start_replica(cluster)
    writer, reader = cluster.primary.connect(), fresh_session(replica)
    script = work_dir / "read.sql"
    script.write_text(f"{FRESH}\\; select 1")
    questions = f"select value from flint_stat_counters where name = '{QUESTIONS}'"

    def asks_nothing():
        return value(reader, questions) == value(reader, questions)

    with running("pgbench", "-n", "-c4", "-T600", "-f", script, replica.url):
        for count in range(1, 6):
            wait_until(asks_nothing, "the leader's promise")
            writer.execute(INSERT)
            assert value(reader, COUNT) == count


def test_without_a_quorum_reads_wait_until_cancelled_or_it_is_back(flint, threads):
    cluster = flint.up("--safekeepers", 3, "--tls")
    replica = start_replica(cluster)
    urls = [cluster.routed("--read", "--fresh", *it) for it in ([], ["--pooled"])]
    sessions = [fresh_session(cluster.primary), *(it.connect() for it in urls)]
    cluster.primary.sql(INSERT)
    assert [value(it, COUNT) for it in sessions] == [1] * 3
    cluster.allow_log("could not (receive data from|connect to)|terminating walreceiver")

    with ExitStack() as stack:
        for number in 1, 2:
            stack.enter_context(cluster.frozen("safekeeper", f"safekeeper-{number}"))
        for session in sessions:
            session.execute("set statement_timeout = 300")
            # A leader's lease outlasts its quorum by a moment.
            with pytest.raises(QueryCanceled, match="statement timeout"):
                wait_until(lambda it=session: value(it, COUNT) != 1, "the lease to end", 5)
        # Another client takes the pool's session, so the router has to restore these settings.
        assert urls[1].value("set flint.fresh_reads = off", COUNT) == 1
        for session in sessions:
            session.execute("set statement_timeout = 0")
        reads = [threads.submit(value, it, COUNT) for it in sessions]
        wait_until(lambda: waits_for(replica, "FlintBranchEnd") == 2, "the replica's reads to wait")
        sessions[1].cancel()
        assert isinstance(reads.pop(1).exception(), QueryCanceled)
        assert not any(it.done() for it in reads)
    assert [it.result(60) for it in reads] == [1, 1]


def test_a_primary_that_has_not_heard_of_its_successor_gives_no_answer(cluster):
    cluster.allow_log("fenced|SIGQUIT|immediate shutdown|exited unexpectedly")
    primary = cluster.primary
    session = fresh_session(primary, "select 1")
    branch = cluster.api("GET", "/branches/main")["id"]
    # Only the pusher would hear of the new epoch.
    with frozen(primary.pid_of("flint WAL pusher")):
        assert cluster.http("safekeeper-1", "POST", f"/v1/branches/{branch}/epochs")[0] == 200
        with pytest.raises(psycopg.OperationalError):
            session.execute("select 1")


def test_a_wait_ends_with_a_promotion_or_when_it_holds_up_replay(cluster, threads):
    cluster.allow_log("conflict with recovery")
    replica = start_replica(cluster, max_standby_streaming_delay=-1, hot_standby_feedback="off")
    primary = cluster.primary
    session = fresh_session(replica, "begin", COUNT)
    primary.sql("alter table t add m int")
    with pytest.raises(SerializationFailure, match="waiting for a lock"):
        session.execute("select 1")
    session.execute("rollback")
    assert value(session, "select count(m) from t") == 0

    primary.sql(INSERT, INSERT, "delete from t where ctid = '(0,1)'")
    session.execute("begin; declare c cursor for select from t; fetch c")
    primary.sql("vacuum (truncate off) t")
    primary.flush_wal()
    with pytest.raises(SerializationFailure, match="an open cursor"):
        session.execute("select 1")
    session.execute("rollback")

    # Replay waits for this cursor's snapshot, though it has pinned no page. Others wait on.
    primary.sql(INSERT)
    session.execute("begin; declare c cursor for select 1")
    other = fresh_session(replica, "begin")
    primary.sql("delete from t where ctid = '(0,2)'", "vacuum (truncate off) t")
    primary.flush_wal()
    read = threads.submit(value, other, COUNT)
    await_event(replica, other, "FlintReplay", read)
    with pytest.raises(SerializationFailure, match="a snapshot"):
        session.execute("select 1")
    session.execute("rollback")
    assert read.result() == 1
    other.close()

    with paused(replica):
        primary.sql(INSERT)
        read = threads.submit(value, session, COUNT)
        await_event(replica, session, "FlintReplay", read)
        cluster.run("endpoint", "promote", "replica")
    assert read.result() == 2 and value(session, COUNT) == 2


def test_a_reader_says_that_it_cannot_be_fresh(cluster):
    cluster.allow_log("cannot give fresh reads")
    session = fresh_session(cluster.start("reader", "--at", cluster.primary.flush_wal()))
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="stays at one point"):
        session.execute("select 1")
    session.execute("set flint.fresh_reads = off; select 1")
