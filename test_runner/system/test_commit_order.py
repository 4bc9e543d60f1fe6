"""Every snapshot, on a primary or a replica, is a prefix of the WAL."""

from faults.recorder import COUNTERS, PLAIN, SUBTRANSACTIONS, TWO_PHASE, WRITERS, Recorder
from fixtures.computes import counter


def test_snapshots_agree_on_the_order_of_commits_and_fresh_reads_are_not_stale(cluster):
    primary = cluster.primary.restart(max_prepared_transactions=WRITERS)
    primary.sql(COUNTERS)
    replica = cluster.start("replica")
    recorder = Recorder(period=0.005, expected_states=[])
    recorder.add_writers([primary], [[PLAIN], [SUBTRANSACTIONS], TWO_PHASE])
    for server in primary, replica:
        recorder.add_reader(server.name, server, snapshots=100)
        # With several, some arrive while another's question is out.
        for _ in range(3):
            recorder.add_fresh_reader(server.name, server)
    with recorder.open():
        recorder.wait_for(lambda: min(recorder.steps) >= 300, "300 rounds")
    recorder.check(primary)


def test_fresh_reads_are_not_stale_when_writers_pause_between_commits(cluster):
    """In each pause the leader's promise lets reads go without a question."""
    cluster.primary.sql(COUNTERS)
    # Replay would otherwise have most commits before a client hears of them.
    replica = cluster.start("replica", recovery_min_apply_delay="10ms")
    recorder = Recorder(period=0.35, expected_states=[])
    recorder.add_writers([cluster.primary])
    for _ in range(4):
        recorder.add_fresh_reader(replica.name, replica, pause=0)
    with recorder.open():
        recorder.wait_for(lambda: min(recorder.steps) >= 20, "20 rounds")
    recorder.check(cluster.primary)
    assert counter(replica, "fresh_read_requests") < sum(it.is_fresh for it in recorder.history)
