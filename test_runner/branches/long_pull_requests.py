"""The recipe of docs/pull-requests.md works, and its token cannot touch `main`."""

import os
import subprocess
from urllib.parse import urlsplit

import psycopg
import pytest

from fixtures.manual import check_steps, read_steps
from fixtures.paths import BIN, PATCHED_PG, ROOT

PATH = f"{BIN}:{PATCHED_PG / 'bin'}:{os.defpath}"
OWN = "pr/feature/login-fix"


def test_the_recipe_works_and_leaves_main_alone(cluster, work_dir):
    main = cluster.primary
    main.sql("create table users (name text)", "insert into users values ('ada')")
    once, *push, close = read_steps(ROOT / "docs/pull-requests.md")
    check_steps([once], work_dir, PATH=PATH, FLINT_DIR=str(cluster.dir))
    job = dict(PATH=PATH, FLINT_API=cluster.status()["api"], GIT_BRANCH="feature/login-fix")
    job["FLINT_TOKEN"] = (work_dir / "ci-token").read_text().strip()

    def facts_of_main():
        branch = cluster.api("GET", "/branches/main")
        return (
            [branch[key] for key in ("id", "settings", "expires_at")],
            main.pid,
            main.sql("table users"),
        )

    check_steps(push, work_dir, **job)
    own = cluster.routed("--write", branch=OWN)
    assert own.sql("table users") == [("ada", None)]
    # The migration would fail if the second push did not begin from main again.
    main.sql("insert into users values ('bob')")
    before = facts_of_main()
    check_steps(push, work_dir, **job)
    assert own.sql("table users") == [("ada", None), ("bob", None)]

    check_refusals(job)
    check_logins(cluster, job)
    check_steps([close], work_dir, **job)
    assert [it["name"] for it in cluster.json("branch", "list")] == ["main"]
    assert list(cluster.states()) == ["primary"] and facts_of_main() == before


def flint_as(job, command):
    return subprocess.run(
        [BIN / "flint", *command.split()], env=job, capture_output=True, text=True
    )


def check_refusals(job):
    for command in [
        "branch set main -c work_mem=1MB",
        "branch set main --expires 1s",
        "branch set main --suspend-after 1s",
        "branch replicas main 1",
        "branch restore main --at 0/2000000",
        f"branch restore main --from {OWN}",
        "branch reset main",
        "branch rename main pr/mine",
        f"branch rename {OWN} main",
        "branch delete main --cascade",
        "branch url main --write",
        "branch url main --wal",
        "branch password main",
        "role create intruder",
        "database create intruder",
        "endpoint url primary",
        "endpoint stop primary",
        "endpoint start another --branch main",
        "logs primary",
        "tenant set default --history 0s",
        "tenant delete default",
        "token create wider --tenant default",
    ]:
        done = flint_as(job, command)
        assert done.returncode == 1 and "this token is only for" in done.stderr, (command, done)


def check_logins(cluster, job):
    """Even a job that has learnt main's addresses has no password for them."""
    cluster.allow_log("password authentication failed")
    sql, wal = (
        flint_as(job, f"branch url {OWN} {it}").stdout.strip() for it in ("--write", "--wal")
    )
    for url in cluster.primary.url, cluster.routed("--write").url:
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            psycopg.connect(url, password=urlsplit(sql).password)
    with pytest.raises(psycopg.OperationalError, match="does not exist"):
        psycopg.connect(cluster.wal_url(), password=urlsplit(wal).password, replication="true")
