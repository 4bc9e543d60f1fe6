"""A tenant's move between page servers, step by step, while its computes run."""

import signal

import pytest

from fixtures.by_hand import by_hand
from fixtures.computes import NO_CACHES, output_of, restart_primary, run, running, upload
from fixtures.http import HttpError
from fixtures.wait import wait_until
from fixtures.wire import FrameError

COUNT = "select count(filler) from pgbench_accounts"


def test_a_tenant_moves_there_and_back_under_load(flint):
    cluster = flint.configure(offload_seconds=1).up()
    primary, replica = restart_primary(cluster, **NO_CACHES), cluster.start("replica", **NO_CACHES)
    run("pgbench", "-i", primary.url)
    replica.catch_up(primary)
    assert upload(cluster) == (204, None)
    computes, pids = [primary, replica], [primary.pid, replica.pid]

    with (
        by_hand(cluster) as hand,
        running("pgbench", "-n", "-T", 600, "-R", 50, primary.url) as writes,
        running("pgbench", "-n", "-T", 600, "-R", 50, "-S", replica.url) as reads,
    ):
        source, target = hand.first, hand.new_server()
        for _ in range(2):
            hand.attach(target)
            hand.warm(target, source)
            fetched, stored = target.metric("fetched_bytes_total"), hand.stored()
            hand.point(computes, target)
            hand.detach(source)
            assert [it.value(COUNT) for it in computes] == [100_000] * 2
            assert target.metric("fetched_bytes_total") == fetched > 0
            assert hand.load(target) > 3000 and hand.load(target, "ingested_bytes") > 0
            assert [hand.status(it)["outage"] for it in computes] == [None] * 2

            assert hand.stored() == stored
            own = {path.name[17:] for path in hand.objects.glob("extents/*")}
            assert own and not own & {path.name[:16] for path in source.dir.glob("cache/*")}
            wait_until(lambda it=source: not any(it.dir.glob("recent/*")), "its generations to go")
            # Neither a compute with the old map nor a late order brings the tenant back.
            with pytest.raises(FrameError, match="RETRY: .* not attached"):
                hand.on(source).connect()
            with pytest.raises(HttpError, match="409: .* is at generation"):
                hand.attach(source, generation=0)
            with pytest.raises(HttpError, match="409: .* is at generation"):
                hand.detach(target, generation=0)
            assert hand.attached(source) == {}
            source, target = target, source

        for pgbench in writes, reads:
            pgbench.send_signal(signal.SIGALRM)
            assert "failed transactions: 0 " in output_of(pgbench)
        assert [primary.pid, replica.pid] == pids
