"""An index-only scan keeps many visibility map pages pinned."""

from fixtures.postgres import buffers, explain, value
from fixtures.workloads import create_scattered

SCAN = "select count(k) from t"
PINS = """select count(*) from pg_buffercache
          where relfilenode = pg_relation_filenode('t') and relforknumber = 2
            and pinning_backends > 0"""


def pins_of_a_cursor(server):
    declare = "declare c cursor for select k from t order by k"
    with server.begin(declare, "fetch 1 from c") as session:
        first = value(session, PINS)
        session.execute("move 1000 in c")
        later = value(session, PINS)
        session.execute("close c")
        return first, later, value(session, PINS)


def test_scattered_scan_reads_each_map_page_once(plain):
    server = plain.primary(enable_seqscan="off", enable_bitmapscan="off", autovacuum="off")
    server.sql("create extension pg_buffercache")
    create_scattered(server, 70_000, "unlogged")

    with server.connect() as session:
        session.execute("set max_parallel_workers_per_gather = 0")
        plan = explain(session, SCAN)["Plan"]
        assert buffers(plan) < 700 and plan["Plans"][0]["Heap Fetches"] == 0

        # Two index pages for each rescan.
        rescans = "select (select k from t where k = i) from generate_series(1, 5000) i"
        assert buffers(explain(session, rescans)["Plan"]) < 2 * 5000 + 50

        session.execute("set max_parallel_workers_per_gather = 2")
        for cost in "parallel_setup_cost", "parallel_tuple_cost", "min_parallel_index_scan_size":
            session.execute(f"set {cost} = 0")
        plan = explain(session, SCAN)["Plan"]
        assert plan["Plans"][0]["Workers Launched"] > 0 and buffers(plan) < 700

    assert pins_of_a_cursor(server) == (1, 3, 0)

    # A backend's fair share of so few buffers is used up.
    server.stop()
    server.configure(shared_buffers="1MB")
    assert pins_of_a_cursor(server.start()) == (1, 1, 0)
    assert server.value(SCAN) == 70_000
