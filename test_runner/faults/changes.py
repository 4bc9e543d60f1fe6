"""Moves, drains, membership changes and takeovers, each with a kill in the middle."""

import contextlib
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

from fixtures.fleet import Fleet, Node
from fixtures.http import HttpError
from fixtures.wait import wait_until

FAILURES = HttpError, OSError, HTTPException


class Changes:
    """Each public method is a kind of fault, as those of the test's `Faults` are. What it adds to
    `rest` is called once every node runs again."""

    fleet: Fleet
    dice: random.Random
    stack: contextlib.ExitStack
    rest: list[Callable[[], object]]

    def _interrupt(self, path: str, body: object, victims: list[Node]) -> bool:
        """Begins a change, kills one of those that take part, and repeats the call later."""
        fleet, threads = self.fleet, ThreadPoolExecutor()
        victim = self.dice.choice([*victims, fleet.leading_controller()])
        first = threads.submit(fleet.admin, "POST", path, body)
        # Changes take from some milliseconds to a second.
        time.sleep(10 ** self.dice.uniform(-2.3, 0))
        victim.kill(with_computes=self.dice.random() < 0.5)

        def repeat() -> bool:
            fleet.admin("POST", path, body)
            return True

        def finish() -> None:
            with threads, contextlib.suppress(*FAILURES):
                first.result()
            wait_until(repeat, f"{path} to succeed", 120, FAILURES)

        self.rest.append(finish)
        return False

    def _replace(self, old: Node, victims: list[Node]) -> bool:
        new = self.fleet.add(old.role)
        new.start()
        old.may_be_drained = True
        wait_until(lambda: new.name in self.fleet.listed(), "it to register", 60, FAILURES)
        self._interrupt(f"/nodes/{old.name}/drain", None, [old, new, *victims])
        self.rest.append(lambda: self.fleet.discard(old))
        return False

    def move_tenant(self) -> bool:
        fleet, serving = self.fleet, self.fleet.api("GET", "")["pageservers"]
        target = min(fleet.pageservers, key=lambda it: it.name in serving)
        victims = [*fleet.pageservers, fleet.primary_host()]
        return self._interrupt("/tenants/default/move", {"to": target.name}, victims)

    def move_branch(self) -> bool:
        """The other group has one member, so the branch comes back before any disk is lost."""
        fleet, path = self.fleet, "/tenants/default/branches/main/move"
        victims = [fleet.leader(), *fleet.members("spare"), fleet.primary_host()]
        if self.dice.random() < 0.5:
            fleet.admin("POST", path, {"to": "spare"})
            return self._interrupt(path, {"to": "default"}, victims)
        self._interrupt(path, {"to": "spare"}, victims)

        def move_back() -> object:
            return fleet.admin("POST", path, {"to": "default"})

        self.rest.append(lambda: wait_until(move_back, "the move back", 120, FAILURES))
        return False

    def replace_a_page_server_by_a_drain(self) -> bool:
        old = self.fleet.named(self.dice.choice(self.fleet.api("GET", "")["pageservers"]))
        return self._replace(old, [self.fleet.primary_host()])

    def replace_a_member(self) -> bool:
        members, leader = self.fleet.members("default"), self.fleet.leader()
        old = self.dice.choice([leader, self.dice.choice(members)])
        return self._replace(old, [leader, self.dice.choice(members), self.fleet.primary_host()])

    def replace_a_dead_member(self) -> bool:
        old = self.dice.choice(self.fleet.members("default"))
        self.fleet.discard(old)
        self.fleet.lost_members.append(old)
        self.fleet.add("safekeeper").start()
        self._interrupt(f"/nodes/{old.name}/drain", None, self.fleet.members("default"))
        self.rest.append(self.fleet.lost_members.clear)
        return False

    def kill_controller_in_a_takeover(self) -> None:
        leader = self.fleet.leading_controller()
        leader.kill()
        time.sleep(self.dice.uniform(2, 4))
        self.fleet.controller.kill()
        leader.start()

    def freeze_controller_in_a_failover(self) -> None:
        """The one that thaws must not undo what its successor has done."""
        self.fleet.primary_host().kill()
        leader = self.fleet.leading_controller()
        time.sleep(self.dice.uniform(1, 3))
        self.stack.enter_context(leader.frozen())

    def wipe_controller_after_a_change(self) -> None:
        fleet, name = self.fleet, f"token-{self.dice.getrandbits(32)}"
        leader = fleet.leading_controller()
        fleet.admin("PUT", f"/tokens/{name}")
        leader.wipe()
        fleet.leading_controller()
        # That fails unless the successor has it.
        fleet.admin("DELETE", f"/tokens/{name}")
