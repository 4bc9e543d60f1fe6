"""A link with a delay, in user space because not every kernel has netem."""

import contextlib
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator

from fixtures.flint import Flint
from fixtures.ports import free_port
from fixtures.wait import wait_until

PIECE_BYTES = 1 << 16


def _background(work: Callable[[], None]) -> None:
    def until_closed() -> None:
        with contextlib.suppress(OSError):
            work()

    threading.Thread(target=until_closed, daemon=True).start()


def _relay(client: socket.socket, server: socket.socket, seconds: float) -> None:
    """Requests have all of the delay. Replies pass without being copied."""
    waiting: queue.Queue[tuple[float, bytes]] = queue.Queue(1000)

    def take_requests() -> None:
        try:
            while data := client.recv(PIECE_BYTES):
                waiting.put((time.perf_counter() + seconds, data))
        finally:
            waiting.put((0, b""))

    def pass_requests() -> None:
        while (item := waiting.get())[1]:
            time.sleep(max(0, item[0] - time.perf_counter()))
            server.sendall(item[1])
        server.shutdown(socket.SHUT_RDWR)

    def pass_replies() -> None:
        outlet, inlet = os.pipe()
        with client, server, open(outlet), open(inlet, "w"):
            while left := os.splice(server.fileno(), inlet, PIECE_BYTES):
                while left:
                    left -= os.splice(outlet, client.fileno(), left)

    for end in client, server:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for work in take_requests, pass_requests, pass_replies:
        _background(work)


@contextlib.contextmanager
def delayed_link(port: int, target: int, seconds: float) -> Iterator[None]:
    """Relays connections from one port of loopback to another, with a longer round trip."""

    def accept() -> None:
        while True:
            _relay(listener.accept()[0], socket.create_connection(("127.0.0.1", target)), seconds)

    with socket.create_server(("127.0.0.1", port)) as listener:
        _background(accept)
        yield
        listener.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def distant_page_server(cluster: Flint, seconds: float) -> Iterator[None]:
    """Moves the page server to another port, and makes each round trip to it longer."""
    usual, moved = cluster.ports("pageserver-1")["pages"], free_port()
    with cluster.restarted("pageserver-1") as command:
        command[command.index("--listen-pages") + 1] = f"127.0.0.1:{moved}"
    wait_until(lambda: f":{moved}" in cluster.service_log("pageserver-1"), "it to listen")
    with delayed_link(usual, moved, seconds):
        yield
