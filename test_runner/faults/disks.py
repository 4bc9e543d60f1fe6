"""A service on a small disk."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psycopg

from fixtures.flint import Flint
from fixtures.hosts import small_disk
from fixtures.postgres import Connection


@contextlib.contextmanager
def on_small_disk(flint: Flint, service: str, megabytes: int) -> Iterator[Path]:
    with small_disk(flint.dir / service, megabytes):
        flint.dir.chmod(0o711)
        try:
            yield flint.dir / service
        finally:
            flint.down()


def refusal(session: Connection) -> str:
    """The whole error of a small write, or "" if it succeeds."""
    try:
        session.execute("select pg_logical_emit_message(true, '', '')")
    except psycopg.errors.DiskFull as error:
        return str(error)
    return ""
