"""A running compute whose page servers and safekeepers change."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

from fixtures.by_hand import by_hand
from fixtures.computes import NO_CACHES, evict_buffers, restart_primary, running, upload, waits_for
from fixtures.delay import delayed_link
from fixtures.ports import free_port
from fixtures.postgres import value
from fixtures.processes import frozen
from fixtures.wait import parse_lsn, wait_until

ROWS = 32_000
SCAN = "select count(*) from t"


@pytest.fixture
def cold(flint):
    """A primary that reads a table of about 1,000 pages from storage at each scan."""
    cluster = flint.configure(offload_seconds=1).up()
    primary = restart_primary(cluster, autovacuum="off", **NO_CACHES)
    primary.sql(f"create table t as select k, repeat('x', 220) from generate_series(1, {ROWS}) k")
    primary.sql("vacuum freeze t", "alter database postgres set max_parallel_workers = 0")
    assert upload(cluster) == (204, None)
    return primary


def scans(hand, sessions, servers):
    """Has each session scan, and returns how many of those scans each server has served."""
    counts = [0] * len(servers)
    for session in sessions:
        before = [hand.load(it) for it in servers]
        assert value(session, SCAN) == ROWS
        for index, server in enumerate(servers):
            counts[index] += hand.load(server) - before[index] > 600
    return counts


def test_a_query_that_waits_for_a_lost_server_goes_on_with_the_next(cold):
    cluster = cold.flint
    with by_hand(cluster) as hand, cold.connect() as session, ThreadPoolExecutor() as threads:
        second, third, fourth = (hand.new_server() for _ in range(3))
        hand.attach(second, third)
        hand.detach(fourth)
        assert value(session, SCAN) == ROWS

        with cluster.frozen("pageserver"):
            scan = threads.submit(value, session, SCAN)
            hand.point([cold], second)
            # Its timeout for a lone server is 30 s.
            assert scan.result(20) == ROWS

        second.kill()
        scan = threads.submit(value, session, SCAN)
        wait_until(lambda: f"waiting for page server {second.pages}" in cold.log(), "it to wait")
        hand.point([cold], second, third)
        assert scan.result() == ROWS

        # The tenant leaves its only server amid a scan, and the next does not have it yet.
        session.execute("begin; declare rows cursor for table t; move 100 in rows")
        hand.point([cold], third)
        hand.detach(third)
        rest = threads.submit(session.execute, "move all in rows")
        wait_until(lambda: f"waiting for page server {third.pages}" in cold.log(), "it to wait")
        hand.point([cold], fourth)
        assert not rest.done()
        hand.attach(fourth)
        assert rest.result().rowcount == ROWS - 100


def test_no_read_fails_on_a_server_that_is_detached_again_and_again(cold):
    with by_hand(cold.flint) as hand, ThreadPoolExecutor() as threads:
        is_done = False

        def read():
            with cold.connect() as session:
                while not is_done:
                    assert value(session, SCAN) == ROWS

        readers = [threads.submit(read) for _ in range(3)]
        try:
            for _ in range(20):
                wait_until(lambda: hand.load(hand.first) > 300 or readers[0].done(), "reads")
                hand.detach(hand.first)
                hand.attach(hand.first)
        finally:
            is_done = True
        for reader in readers:
            reader.result()


def test_sessions_spread_leave_a_bad_server_and_come_back(cold):
    with by_hand(cold.flint) as hand, ExitStack() as stack:
        first, second = servers = [hand.first, hand.new_server()]
        sessions = [stack.enter_context(cold.connect()) for _ in range(8)]
        hand.attach(second)
        assert scans(hand, sessions, servers) == [8, 0]

        def spread():
            # The compute's own processes are dealt out too.
            wait_until(lambda: min(scans(hand, sessions, servers)) >= 3, "the sessions to spread")

        def complaints():
            return cold.log().count(f"waiting for page server {second.pages}")

        hand.point([cold], *servers)
        spread()
        ahead = "select value from flint_stat_counters where name = 'read_ahead_pages_used'"
        before = cold.value(ahead)
        scans(hand, sessions, servers)
        assert cold.value(ahead) - before > 8 * 800

        # One session finds out for all, and a probe finds out when it is over.
        with frozen(second.pid):
            for _ in range(3):
                assert scans(hand, sessions, [first]) == [8]
            assert complaints() <= 2
        spread()

        second.kill()
        assert scans(hand, sessions, [first]) == [8]
        second.start()
        spread()

        # A server without the newest WAL stays out of use, although it answers for old pages.
        hand.attach(second, safekeepers=[f"127.0.0.1:{free_port()}"])
        cold.sql("update t set k = -k where k % 100 = 0", "vacuum t")
        scans(hand, sessions, servers)
        recoveries = cold.log().count("again")
        probes = set()

        def has_probed():
            log = second.call("GET", "/metrics").body.decode()
            probes.add(re.search(r'request_seconds_count\{outcome="failed"\} (\d+)', log)[1])
            return len(probes) > 3 or cold.log().count("again") > recoveries

        wait_until(has_probed, "some probes to fail", 120)
        assert scans(hand, sessions, servers) == [8, 0]
        assert cold.log().count("again") == recoveries
        hand.attach(second)
        spread()


def test_sessions_leave_a_server_that_lags_by_less_than_their_timeout(cold, work_dir):
    cold.sql("create table hot as select 0 as k")
    (script := work_dir / "commit.sql").write_text("select pg_logical_emit_message(true, 'x', '')")
    with by_hand(cold.flint) as hand, ExitStack() as stack:
        servers = [hand.first, hand.new_server()]
        hand.attach(servers[1])
        hand.point([cold], *servers)
        sessions = [stack.enter_context(cold.connect()) for _ in range(4)]
        wait_until(lambda: min(scans(hand, sessions, servers)) > 0, "the sessions to spread")
        [safekeeper] = hand.branches[hand.main]["safekeepers"]
        stack.enter_context(running("pgbench", "-n", "-T", 600, "-R", 100, "-f", script, cold.url))
        link = free_port()
        stack.enter_context(
            delayed_link(link, int(safekeeper.split(":")[1]), 0.6, delays_replies=True)
        )
        hand.attach(servers[1], safekeepers=[f"127.0.0.1:{link}"])
        wait_until(lambda: servers[1].log.read_text().count("following") > 1, "it to connect")
        hand.on(servers[1]).wait_for(parse_lsn(cold.flush_wal()))

        def have_left():
            for session in sessions:
                cold.sql("update hot set k = k + 1")
                evict_buffers(cold, "hot")
                session.execute("table hot")
            return scans(hand, sessions, servers) == [4, 0]

        wait_until(have_left, "the sessions to leave", 30)


def test_the_map_outlives_the_agent_and_a_crash_and_sql_cannot_set_it(cold):
    cluster = cold.flint
    with by_hand(cluster) as hand:
        second = hand.new_server()
        hand.attach(second)
        hand.point([cold], second)
        hand.detach(hand.first)

        cluster.allow_log("cannot be changed", "cannot set", "Read-only file system")
        for statement in [
            "set flint.pageservers = 'x:1'",
            "alter system set flint.safekeepers = 'x:1'",
            f"copy (select) to '{cold.dir}/flint_sandbox/storage'",
        ]:
            with pytest.raises(psycopg.Error, match="cannot be changed|cannot set|Read-only"):
                cold.sql(statement)
        for pages, cause in [([], "1 to 32 page servers"), (["a,b:1"], "is not host:port")]:
            status, answer = hand.put_storage(cold, pageserver_http=pages, pageserver_pages=pages)
            assert status == 400 and cause in answer["message"]

        with cluster.restarted("agent-1"):
            pass
        pid = wait_until(lambda: hand.status(cold), "the agent", despite=(OSError,))["pid"]
        cluster.kill("compute")
        wait_until(lambda: hand.status(cold)["pid"] not in (None, pid), "its restart")
        assert cold.value("show flint.pageservers") == second.pages
        assert cold.value(SCAN) == ROWS


def test_every_user_of_the_safekeepers_follows_them_to_new_addresses(cluster):
    primary = restart_primary(cluster, wal_level="logical")
    primary.sql("create table t (k int)")
    primary.sql("select pg_create_logical_replication_slot('slot', 'test_decoding')")
    primary.sql("insert into t values (0)")
    primary = primary.restart()
    replica = cluster.start("replica", **{"flint.fresh_reads": "on"})
    receiver, pids = "select pid from pg_stat_wal_receiver", [primary.pid, replica.pid]
    streaming = wait_until(lambda: replica.sql(receiver), "its WAL receiver")

    with by_hand(cluster) as hand, replica.connect() as reader, ThreadPoolExecutor() as threads:
        old = hand.status(primary)["spec"]["storage"]
        new = {f"safekeeper_{it}": [f"localhost:{free_port()}"] for it in ("push", "replication")}

        # A safekeeper that stays keeps its connections.
        both = {name: new.get(name, old[name]) + old[name] for name in old if "safekeeper" in name}
        pushes = primary.log().count("pushing WAL")
        assert [hand.put_storage(it, **both)[0] for it in (primary, replica)] == [200] * 2
        primary.sql("insert into t values (1)")
        assert value(reader, "select count(*) from t") == 2
        assert replica.sql(receiver) == streaming and primary.log().count("pushing WAL") == pushes
        assert [hand.put_storage(it, **old)[0] for it in (primary, replica)] == [200] * 2

        with cluster.restarted("safekeeper-1") as command:
            for port in "push", "replication":
                before, after = (it[f"safekeeper_{port}"][0].split(":")[1] for it in (old, new))
                command[:] = [re.sub(f":{before}$", f":{after}", word) for word in command]
        changes = "select count(*) from pg_logical_slot_peek_changes('slot', null, null)"
        write = threads.submit(primary.sql, "insert into t values (2)")
        read = threads.submit(value, reader, "select count(*) from t")
        decode = threads.submit(primary.value, f"{changes} where data like '%:0'")
        wait_until(lambda: waits_for(primary, "FlintQuorum"), "the commit to wait")
        wait_until(lambda: "could not connect" in replica.log(), "the replica to lose its stream")
        assert not (write.done() or read.done() or decode.done())

        hand.attach(hand.first, safekeepers=new["safekeeper_replication"])
        assert [hand.put_storage(it, **new)[0] for it in (primary, replica)] == [200] * 2
        write.result()
        assert read.result() >= 2 and decode.result() == 1
        assert value(reader, "select count(*) from t") == 3

        # The safekeeper gets another name, and the connections to the old one end though they work.
        renamed = {name: [it.replace("localhost", "127.0.0.1")] for name, [it] in new.items()}
        assert [hand.put_storage(it, **renamed)[0] for it in (primary, replica)] == [200] * 2
        sender = "select sender_host from pg_stat_wal_receiver"
        wait_until(lambda: replica.sql(sender) == [("127.0.0.1",)], "the replica to move")
        primary.sql("insert into t values (3)")
        assert f"pushing WAL to safekeeper {renamed['safekeeper_push'][0]}" in primary.log()
        assert value(reader, "select count(*) from t") == 4
        assert [primary.pid, replica.pid] == pids
