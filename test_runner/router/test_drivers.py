"""Real clients take a branch's URL as it is printed, and use it across a promotion.

A client is a function of whether to connect anew. It inserts its name, with a prepared statement
where it has those, and returns the port of the server that took the row.
"""

import asyncio
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import asyncpg
import pytest
import sqlalchemy

from fixtures.computes import run
from fixtures.paths import PATCHED_PG

SOURCES = Path(__file__).parent / "drivers"
INSERT = "insert into seen values ({}) returning current_setting('port')"
PSQL_15 = "/usr/lib/postgresql/15/bin/psql"


def program(stack, command, lines=("query", "connect"), **environment):
    process = subprocess.Popen(
        command, stdin=PIPE, stdout=PIPE, text=True, env=os.environ | environment
    )
    stack.enter_context(process)
    stack.callback(process.kill)

    def insert(connects):
        print(lines[connects], file=process.stdin, flush=True)
        return process.stdout.readline()

    return insert


def psql(stack, path, name, url):
    insert = INSERT.format(f"'{name}'") + ";"
    command = [path, "-XAtq", "-v", "ON_ERROR_STOP=1", url]
    return program(stack, command, (insert, f"\\connect\n{insert}"))


def with_asyncpg(stack, url):
    loop, sessions = stack.enter_context(asyncio.Runner()), []

    async def insert(connects):
        if connects:
            sessions.append(await asyncpg.connect(url))
            stack.callback(sessions[-1].terminate)
        return await sessions[-1].fetchval(INSERT.format("$1"), "asyncpg")

    return lambda connects: loop.run(insert(connects))


def with_sqlalchemy(stack, url):
    engine = sqlalchemy.create_engine(url)
    stack.callback(engine.dispose)

    def insert(connects):
        if connects:
            engine.dispose()
        with engine.begin() as session:
            return session.scalar(sqlalchemy.text(INSERT.format(":it")), {"it": "SQLAlchemy"})

    return insert


def all_clients(stack, cluster, *flags):
    url, jdbc = (cluster.routed(*flags, "--format", it).url for it in ("uri", "jdbc"))

    java = ["java", "-XX:TieredStopAtLevel=1", "-cp", "/usr/share/java/postgresql.jar"]
    return [
        program(stack, [*java, SOURCES / "Client.java", jdbc]),
        program(
            stack, ["node", SOURCES / "client.js", url], NODE_PATH=os.environ["FLINT_NODE_PATH"]
        ),
        psql(stack, PSQL_15, "libpq 15", url),
        psql(stack, PATCHED_PG / "bin/psql", "libpq 18", url),
        with_asyncpg(stack, url),
        with_sqlalchemy(stack, url),
    ]


@pytest.mark.parametrize("tls", [[], ["--tls"]], ids=["plain", "tls"])
def test_clients_follow_a_promotion_and_pooled_ones_do_not_notice(flint, tls):
    cluster = flint.up(*tls)
    old, new = cluster.primary, cluster.start("replica")
    assert "PostgreSQL) 15." in run(PSQL_15, "--version")

    # The names and the password need escaping in every form of the URL.
    role, database = "app-ü@1", "my_shop"
    command = cluster.command("role", "create", role, "--stdin")
    subprocess.run(command, input="p@ss w/rd&'?#%\n", text=True, check=True, stdout=PIPE)
    cluster.run("database", "create", database, "--owner", role)
    flags = "--write", "--fresh", "--role", role, "--database", database
    is_fresh = "check (current_setting('flint.fresh_reads')::bool)"
    cluster.routed(*flags).sql(f"create table seen (client text {is_fresh})")

    with ExitStack() as stack:
        direct = all_clients(stack, cluster, *flags)
        pooled = all_clients(stack, cluster, *flags, "--pooled")
        # pgJDBC and psycopg prepare a statement by name from its sixth use on.
        for connects in [True] + [False] * 6:
            assert [int(insert(connects)) for insert in direct + pooled] == [old.port] * 12
        cluster.run("endpoint", "promote", "replica")
        assert [int(insert(True)) for insert in direct] == [new.port] * 6
        assert [int(insert(False)) for insert in pooled] == [new.port] * 6

    variables = cluster.routed(*flags, "--format", "env").url
    script = f'set -a\n{variables}\nexec {PATCHED_PG}/bin/psql -XAtc "$1"'
    counts = "select array_agg(count) from (select count(*) from seen group by client)"
    assert run("/bin/sh", "-c", script, "-", counts) == "{16,16,16,16,16,16}\n"
