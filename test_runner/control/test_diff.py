"""`flint branch diff`"""

import json
from contextlib import closing

from fixtures.tokens import TokenUser


def changes(diff):
    return [line for line in diff.splitlines() if line[0] in "+-" and line.strip("+-")]


def test_a_diff_shows_what_differs_and_leaves_nothing(cluster):
    odd = "a b='c'&host=ü"
    main = cluster.primary
    main.sql("create table t (k int)", "create database gone", f'create database "{odd}"')
    child = cluster.fork("child")
    child.sql("alter table t add v text", "insert into t values (1)", "drop database gone")
    child.sql("create view größe as select 1", dbname=odd)
    child.stop()
    cluster.run("branch", "create", "pr/dormant", "--from=child")

    def everything():
        stored = cluster.http("pageserver-1", "GET", "/v1/branches")[1].keys()
        return [it["id"] for it in cluster.json("branch", "list")], cluster.states(), set(stored)

    before = everything()
    # An open transaction's lock would stop a dump of the primary or of its replica.
    with closing(main.begin("alter table t add uncommitted int")):
        text = cluster.run("branch", "diff", "child").stdout
    assert [it for it in changes(text) if it.startswith(("--- m", "--- /", "+++"))] == [
        *(f"--- main/{odd}", f"+++ child/{odd}"),
        *("--- main/gone", "+++ /dev/null"),
        *("--- main/postgres", "+++ child/postgres"),
    ]
    assert '+CREATE VIEW public."größe" AS' in text

    user = TokenUser(cluster, "ci", "--tenant=default", "--branches=pr/*")
    found = json.loads(
        user.run("branch", "diff", "pr/dormant", "main", "--database=postgres", "--json")
    )
    [only] = found["differences"]
    assert (found["branch"], found["other"], only["database"]) == ("pr/dormant", "main", "postgres")
    assert changes(only["diff"])[2:] == ["-    k integer", "+    k integer,", "+    v text"]
    assert user.run("branch", "diff", "pr/dormant") == ""

    assert "has no parent" in cluster.error("branch", "diff", "main")
    assert 'no branch "nowhere"' in cluster.error("branch", "diff", "child", "nowhere")
    assert everything() == before
