"""The router: its cost beside PgBouncer, its memory, a wake, a switchover, and following a load."""

import asyncio
import os
import resource
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg  # type: ignore[import-untyped]
import psycopg
import pytest

from benchmarks.peers import FIRST_ROW, load, stock_primary
from fixtures.computes import running
from fixtures.flint import Flint, Routed
from fixtures.measure import alternate, memory_mb, pgbench_rate, report, seconds
from fixtures.paths import ROOT, as_postgres_user, give_to_postgres_user
from fixtures.ports import free_port
from fixtures.postgres import PlainDisk, Sql
from fixtures.processes import Child
from fixtures.wait import wait_until

pytestmark = pytest.mark.timeout(1800)

# This is fetched before the tests enter their own network.
PGBOUNCER = subprocess.check_output(ROOT / "scripts/pgbouncer", text=True).strip()


@contextmanager
def pgbouncer(folder: Path, server: Sql, mode: str, tls: Path | None) -> Iterator[str]:
    url, port = urlsplit(server.url), free_port()
    folder.mkdir()
    (folder / "users").write_text(f'"postgres" "{url.password}"\n')
    lines = [f"[databases]\n* = host=127.0.0.1 port={url.port}\n[pgbouncer]"]
    lines += [f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir ="]
    lines += [f"auth_type = scram-sha-256\nauth_file = {folder}/users"]
    lines += [f"pool_mode = {mode}\ndefault_pool_size = 50"]
    if mode == "session":
        # Through the router each client gets a new backend, which is slower than a warm one.
        lines += ["server_lifetime = 0"]
    if tls:
        lines += ["client_tls_sslmode = require\nserver_tls_sslmode = require"]
        for name, setting in ("tls.key", "key"), ("tls.crt", "cert"):
            (folder / name).write_bytes((tls / name).read_bytes())
            lines += [f"client_tls_{setting}_file = {folder / name}"]
    (folder / "settings").write_text("\n".join([*lines, ""]))
    give_to_postgres_user(folder)
    process, through = Child(), Routed(server.url.replace(f":{url.port}/", f":{port}/"))
    process.log = folder / "log"
    # Like the router it is a daemon, since the kernel shares the CPU out by session.
    process.spawn(
        [PGBOUNCER, str(folder / "settings")], start_new_session=True, **as_postgres_user()
    )
    try:
        wait_until(lambda: through.value("select 1"), "PgBouncer", despite=(psycopg.Error,))
        yield through.url
    finally:
        process.end(signal.SIGKILL)


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_reads_beside_pgbouncer(flint: Flint, work_dir: Path, tls: bool) -> None:
    primary = flint.up(*["--tls"] * tls).primary
    load(primary, 5)
    for mode, flags in ("session", []), ("transaction", ["--pooled"]):
        with pgbouncer(
            work_dir / mode, primary, mode, flint.dir / "tls/sql" if tls else None
        ) as peer:
            urls = {"router": flint.routed("--write", *flags).url, "PgBouncer": peer}
            urls["neither"] = primary.url
            for clients in 1, 16:
                sides = {
                    name: partial(pgbench_rate, url, "-S", "-c", clients, duration=2)
                    for name, url in urls.items()
                }
                report(f"pgbench -S, by {mode}, {clients} clients", "a second", alternate(sides, 5))


def test_wake(cluster: Flint, plain: PlainDisk) -> None:
    stock, branch = stock_primary(plain), cluster.routed("--write")
    for server in stock, branch:
        load(server, 10)
        server.sql("checkpoint")
    cluster.run("branch", "set", "main", "--suspend-after", "1s")

    def first_row(server: Sql) -> None:
        while True:
            try:
                return None if server.value(FIRST_ROW) else pytest.fail("no row")
            except psycopg.OperationalError:
                time.sleep(0.001)

    def wake() -> float:
        wait_until(lambda: cluster.states()["primary"] == "suspended", "the suspension")
        # After ten seconds the safekeepers drop the branch's WAL, as they have for most wakes.
        time.sleep(12)
        return seconds(lambda: branch.value(FIRST_ROW))

    def start() -> float:
        stock.stop()
        return seconds(lambda: first_row(stock.start(wait=False)))

    def restart() -> float:
        stock.stop()
        options = f"-p {stock.port}"
        stock.run("pg_ctl", "start", "-D", stock.dir, "-o", options, "-l", stock.dir / "log")
        began = time.perf_counter()
        stock.run("pg_ctl", "restart", "-W", "-D", stock.dir, "-l", stock.dir / "log")
        first_row(stock)
        took = time.perf_counter() - began
        stock.run("pg_ctl", "stop", "-D", stock.dir)
        stock.start()
        return took

    sides = {"Flint, suspended": wake, "stock, pg_ctl restart": restart, "stock, stopped": start}
    report("To the first row", "s", alternate(sides, 9))


def test_pooled_switchover(flint: Flint) -> None:
    cluster = flint.up("--safekeepers", 3, "--agents", 2)
    old, new, pooled = (
        cluster.primary,
        cluster.start("replica"),
        cluster.routed("--write", "--pooled"),
    )
    load(pooled, 10)
    gaps: list[float] = []
    stopping = threading.Event()

    def write(branch: int) -> None:
        with pooled.connect() as session:
            while not stopping.wait(0.005):
                began = time.perf_counter()
                with session.transaction():
                    update = "update pgbench_branches set bbalance = bbalance + 1 where bid = %s"
                    session.execute(update, [branch], prepare=True)
                gaps.append(time.perf_counter() - began)

    def commit_a_while() -> None:
        done = len(gaps)
        wait_until(lambda: len(gaps) > done + 40, "commits")

    pauses = []
    with ThreadPoolExecutor() as threads:
        writers = [threads.submit(write, branch) for branch in range(1, 5)]
        try:
            for _ in range(100):
                # All share one disk, so work that is left from the last round would stall commits.
                wait_until(lambda: len([*cluster.dir.glob("agent-*/data/*")]) == 2, "the removal")
                os.sync()
                commit_a_while()
                mark = len(gaps)
                cluster.run("endpoint", "promote", new.name)
                commit_a_while()
                pauses.append(max(gaps[mark:]))
                old, new = new, old.start("--replica")
        finally:
            stopping.set()
    assert [it.exception() for it in writers] == [None] * 4
    commits = pooled.value("select sum(bbalance) from pgbench_branches")
    assert commits == len(gaps)
    pauses.sort()
    print(f"\n100 switchovers, {commits} commits, no error. The longest transaction in each took")
    print(f"  {pauses[50]:.3f} s (median), {pauses[94]:.3f} s (95th), {pauses[-1]:.3f} s (worst)")


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_idle_connections(flint: Flint, tls: bool) -> None:
    cluster = flint.up(*["--tls"] * tls)
    pooled, router = cluster.routed("--write", "--pooled"), cluster.process("router")["pid"]
    # This only spares the client's CPU.
    pooled.sql(
        "set scram_iterations = 1",
        f"alter role postgres password '{urlsplit(pooled.url).password}'",
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def connect_some() -> list[asyncpg.Connection]:
        sessions = [await asyncpg.connect(pooled.url) for _ in range(1250)]
        assert [await it.fetchval("select $1::int", 1) for it in sessions] == [1] * len(sessions)
        return sessions

    async def measure() -> None:
        before = memory_mb(router)
        groups = await asyncio.gather(*(connect_some() for _ in range(8)))
        assert sum(not it.is_closed() for it in sum(groups, [])) == 10_000
        print(f"\n{before:.0f} MB alone, and {memory_mb(router):.0f} MB with 10,000 idle clients")
        for session in sum(groups, []):
            session.terminate()

    asyncio.run(measure())


def test_replicas_follow_a_load(cluster: Flint, work_dir: Path) -> None:
    """Prints the table that `chart.py` draws. Each query waits 20 ms, since on one small machine
    more replicas bring no more CPU."""
    load(cluster.primary, 10)
    cluster.run("branch", "replicas", "main", 1, "--max", 8)
    url, script = cluster.routed("--read", "--pooled").url, work_dir / "read.sql"
    query = "select abalance, pg_sleep(0.02) from pgbench_accounts where aid = :aid"
    script.write_text(f"\\set aid random(1, 1000000)\n{query};\n")
    samples, began = [], time.monotonic()
    for clients, until in (1, 10), (7, 25), (15, 45), (3, 100), (1, 140):
        with ExitStack() as stack:
            duration = round(until - (time.monotonic() - began))
            pgbench = stack.enter_context(
                running(
                    "pgbench", "-nMprepared", f"-c{clients}", f"-T{duration}", "-f", script, url
                )
            )
            while pgbench.poll() is None:
                replicas = [it for it in cluster.api("GET", "/endpoints")["items"] if it["managed"]]
                count = sum(it["state"] == "running" for it in replicas)
                samples.append([round(time.monotonic() - began, 1), clients, count])
                time.sleep(0.25)
            assert pgbench.returncode == 0, pgbench.communicate()[0]
    changes = [
        now for last, now in zip([[]] + samples, samples, strict=False) if last[1:] != now[1:]
    ]
    columns = zip(*changes, samples[-1], strict=True)
    for name, values in zip(("Second", "Clients", "Replicas"), columns, strict=True):
        print(f"\n| {name} |", *(f"{it:.0f} |" for it in values), end="")
