"""Two controllers. growth/long_controllers.py has the slower faults."""

import signal

from fixtures.controllers import DEPOSED, own_controllers
from fixtures.hosts import unreachable
from fixtures.http import request
from fixtures.processes import frozen
from fixtures.wait import wait_until


def test_a_standby_takes_over_and_the_old_leader_becomes_one(cluster):
    cluster.allow_log(DEPOSED, "and will keep trying")
    with own_controllers(cluster) as controllers:
        first, second = controllers.start(2)
        second.call("PUT", "/v1/tokens/forwarded", {})
        assert first.leads() and "forwarded" in first.token_names()
        assert request(second.http, "GET", "/v1/tokens", token="wrong").status == 401
        # The router was given only the first one's address.
        wait_until((cluster.dir / "router-1/controllers.json").exists, "the router to know both")

        with frozen(first.pid):
            controllers.flint("endpoint", "start", "replica")
            assert second.leads()
            wait_until(lambda: cluster.metric("router-1", "flint_router_has_controller"), "routes")
        wait_until(lambda: DEPOSED in first.log.read_text(), "the old leader to stand down")
        first.wait_until_ready()
        assert not first.leads() and cluster.states()["replica"] == "running"

        assert second.end(signal.SIGTERM) == 0
        assert "forwarded" in first.token_names() and first.metric("term") == 3

        # With a standby recorded, nothing is acknowledged that the object store lacks.
        with unreachable(cluster.dir / "objects"):
            answer = request(first.http, "PUT", "/v1/tokens/lost", {}, first.token, first.headers)
            assert answer.status == 503
        first.wait_until_leading()
        assert first.token_names() == {"forwarded"}
