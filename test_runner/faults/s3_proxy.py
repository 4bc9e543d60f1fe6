"""A proxy in front of the tests' S3 service, which answers some requests itself."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from fixtures import http

URL = "s3://flint/a/prefix?endpoint=http://127.0.0.1:8334"


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    is_conditional: bool

    @property
    def deletes(self) -> bool:
        return self.method == "DELETE" or self.path.endswith(("?delete", "?delete="))


class Proxy:
    def __init__(self) -> None:
        # The status to answer with, or None to pass the request on
        self.rule: Callable[[Request], int | None] = lambda _: None
        self.seen: list[Request] = []

    def puts(self, folder: str) -> int:
        return sum(it.method == "PUT" and folder in it.path for it in list(self.seen))


@contextlib.contextmanager
def s3_proxy() -> Iterator[Proxy]:
    proxy = Proxy()

    class Handler(BaseHTTPRequestHandler):
        def relay(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = Request(self.command, self.path, "If-None-Match" in self.headers)
            proxy.seen.append(request)
            status, headers, answer = proxy.rule(request), [("ETag", '"0"')], b""
            if status is None:
                status, headers, answer = http.request(
                    "127.0.0.1:8333", self.command, self.path, body, headers=dict(self.headers)
                )
            self.send_response_only(status)
            for name, text in headers:
                if name.lower() not in ("transfer-encoding", "connection"):
                    self.send_header(name, text)
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 8334), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            server.shutdown()
