"""Events across a change of the leading controller."""

import json

from fixtures.controllers import own_controllers
from fixtures.events import crash
from fixtures.wait import wait_until


def test_events_outlast_a_takeover_and_none_is_repeated(cluster):
    crash(cluster, cluster.primary)
    wait_until(lambda: cluster.json("events", "--tenant=default"), "the crash's event")
    replica = cluster.start("replica")
    with own_controllers(cluster) as controllers:

        def events():
            found = json.loads(controllers.flint("events", "--tenant=default", "--json"))
            return [(it["kind"], it["endpoint"]) for it in found]

        first, second = controllers.start(2)
        controllers.flint("branch", "replicas", "main", 2)
        # This answer waits until the log has all that came before it.
        controllers.flint("token", "create", "late", "--admin")
        first.kill()
        second.wait_until_leading()
        first.start()
        # The agent still shows the first crash to the leader that learns of this one.
        cluster.kill("compute", replica.name)
        wait_until(lambda: ("crash", "replica") in events(), "the second crash's event")
        assert events() == [
            ("crash", "primary"),
            ("scaling", "main-replica-1"),
            ("crash", "replica"),
        ]
