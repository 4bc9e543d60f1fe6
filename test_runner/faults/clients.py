"""Clients that each repeat one step on one server, and connect again after an expected error."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import psycopg

from fixtures.postgres import Connection, Sql
from fixtures.wait import wait_until

# A lost connection, a server that is stopping or starting, a replica, a conflict with recovery
STATES_AMID_FAULTS = {None, "08006", "57P01", "57P02", "57P03", "25006", "40001", "40P01"}

# A server, a step, and the seconds between steps
Work = tuple[Sql, Callable[[Connection], None], float]


class Clients:
    def __init__(self, expected_states: Collection[str | None] = STATES_AMID_FAULTS) -> None:
        self.expected_states = expected_states
        self.stopping = threading.Event()
        self.clients: list[Future[None]] = []

    @contextmanager
    def running(self, work: Sequence[Work]) -> Iterator[None]:
        threads = ThreadPoolExecutor(len(work))
        self.clients += [threads.submit(self._repeat, *it) for it in work]
        try:
            yield
        finally:
            self.stopping.set()
            threads.shutdown(wait=False)
        for client in self.clients:
            client.result(60)

    def _repeat(self, server: Sql, step: Callable[[Connection], None], pause: float) -> None:
        while not self.stopping.wait(0.05):
            try:
                with server.connect() as session:
                    while not self.stopping.wait(pause):
                        step(session)
            except psycopg.Error as error:
                if error.sqlstate not in self.expected_states:
                    raise

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        def done() -> object:
            for client in self.clients:
                if client.done():
                    client.result()
            return condition()

        wait_until(done, what)

    def wait_for_each(self, counts: list[int], what: str) -> None:
        """Waits until the clients have raised every one of the counts."""
        before = list(counts)
        self.wait_for(lambda: all(map(int.__gt__, counts, before)), what)
