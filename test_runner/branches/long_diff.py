"""`flint branch diff` when it fails, is interrupted, or needs TLS."""

import os
import signal
import subprocess
from pathlib import Path

from fixtures.processes import arguments
from fixtures.tokens import TokenUser
from fixtures.wait import wait_until


def names(cluster):
    return [it["name"] for it in cluster.json("branch", "list")], list(cluster.states())


def dump_by(pid):
    """The arguments of a pg_dump that the process has started."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return next((it for it in map(arguments, map(int, children)) if "pg_dump" in it), None)


def test_a_diff_that_fails_says_why_and_leaves_nothing(cluster):
    cluster.allow_log("pg_hba.conf rejects")
    cluster.run("branch", "create", "b")
    before = names(cluster)
    assert 'neither branch has a database "x"' in cluster.error(
        "branch", "diff", "b", "--database=x"
    )
    for number, (flag, complaint) in enumerate(
        [("--branches=b", "needs a *"), ("--read-only", "read-only")]
    ):
        user = TokenUser(cluster, f"user-{number}", "--tenant=default", flag)
        assert complaint in user.error("branch", "diff", "b")
    cluster.run("tenant", "set", "default", "--endpoints-max=2")
    assert "limit of 2" in TokenUser(cluster, "u", "--tenant=default").error("branch", "diff", "b")
    cluster.run("tenant", "set", "default", "--host-rule=user=postgres,reject")
    assert "rejects connection" in cluster.error("branch", "diff", "b")
    assert names(cluster) == before


def test_an_interrupted_diff_cleans_up_and_has_no_password_in_arguments(cluster):
    cluster.allow_log(
        "could not (receive|send) data", "connection to client lost", "canceling statement"
    )
    # A prepared transaction's lock lasts into a child, so the dump waits.
    primary = cluster.primary.start(max_prepared_transactions=1)
    primary.sql("create table t ()", "begin; lock t; prepare transaction 'p'")
    cluster.run("branch", "create", "b")
    before = names(cluster)
    with subprocess.Popen(cluster.command("branch", "diff", "b"), stderr=subprocess.PIPE) as diff:
        client = wait_until(lambda: dump_by(diff.pid), "pg_dump", despite=(OSError,))
        diff.send_signal(signal.SIGINT)
        assert b"interrupted" in diff.stderr.read()
    assert "--dbname postgresql://postgres@" in client and "password=" not in client
    assert diff.returncode == 1 and names(cluster) == before


def test_a_diff_with_tls_and_with_variables_for_another_server(flint):
    cluster = flint.up("--tls")
    cluster.fork("b").sql("create schema more")
    cluster.popen["env"] = {**os.environ, "PGHOSTADDR": "127.0.0.2", "PGDATABASE": "other"}
    assert "+CREATE SCHEMA more;" in cluster.run("branch", "diff", "b").stdout
