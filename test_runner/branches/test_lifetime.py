"""The names of branches, and how branches are renamed, protected and deleted."""

import subprocess
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from fixtures.restores import branches
from fixtures.tokens import TokenUser
from fixtures.wait import wait_until

ODD = "ünï/<b>'\"#%2F&+;=${x}/v1.2"
NAMES = ["feature/login-fix", "release-1.2", "JIRA-123_Fix", "_x", "a@b", "a./b", "a/-b", "a]", ODD]
NAMES += ["a..b", "a/../b", "/a", "a/", "a//b", ".a", "a/.b", "a.", "a.lock", "a.lock/b", "-a"]
NAMES += ["a b", "a\nb", "a\x7f", "a~1", "a^", "a:b", "a?", "a*", "a[", "a\\b", "a@{1}"]


def messages(cluster, branch):
    events = cluster.api("GET", f"/events?branch={quote(branch, '')}")["items"]
    return [it["message"] for it in reversed(events) if it["kind"] == "branch"]


def test_names_lifetimes_and_protection(cluster):
    check_names_are_those_that_git_takes(cluster)
    check_an_odd_name_works_everywhere_and_can_change(cluster)
    check_cascade_and_protection(cluster)
    check_expiry(cluster)


def check_names_are_those_that_git_takes(cluster):
    for name in NAMES:
        git = subprocess.run(["git", "check-ref-format", "--branch", name], capture_output=True)
        route = f"/v1/tenants/default/branches/{quote(name, '')}"
        status, answer = cluster.http("controller", "PUT", route, {})
        assert status == (200 if git.returncode == 0 else 400), (name, answer)
        assert answer["name"] == name if status == 200 else "not a valid name" in answer["message"]
    assert "1 to 200 bytes" in cluster.error("branch", "create", "x" * 201)

    # A page of a list can end with any name.
    page = cluster.api("GET", "/branches?limit=1&after=b")
    assert page["next"] == "feature/login-fix"
    assert (
        cluster.api("GET", f"/branches?after={quote(page['next'])}")["items"][0]["name"] == "main"
    )

    for is_new, said in (True, "is new"), (False, "exists already"):
        done = cluster.run("branch", "create", "x" * 200, "--json")
        assert said in done.stderr and f'"is_new": {str(is_new).lower()}' in done.stdout


def check_an_odd_name_works_everywhere_and_can_change(cluster):
    cluster.run("branch", "set", ODD, "--suspend-after=1h")
    routed = cluster.routed("--write", branch=ODD)
    routed.sql("create table t as select 7")
    cluster.run("branch", "replicas", ODD, 1)
    cluster.run("branch", "create", "child", "--from", ODD)
    assert ODD in [it["name"] for it in cluster.json("tenant", "usage", "default")["branches"]]
    assert cluster.metric("controller", "flint_branch_stored_bytes", branch_name=ODD) is not None
    assert not [path for path in cluster.dir.rglob("*") if "ünï" in path.name]

    assert "exists already" in cluster.error("branch", "rename", ODD, "main")
    cluster.run("branch", "rename", ODD, "pr/1")
    assert routed.value("table t") == 7
    assert cluster.routed("--write", branch="pr/1").url == routed.url
    assert ODD not in branches(cluster) and branches(cluster)["child"]["parent"] == "pr/1"
    assert messages(cluster, "pr/1") == [f'Branch "{ODD}" was renamed to "pr/1", on request.']


def check_cascade_and_protection(cluster):
    job = TokenUser(cluster, "job", "--tenant=default", "--branches=pr/*")
    assert [it["name"] for it in job.get("/branches")["items"]] == ["pr/1"]
    for old, new in ("pr/1", "mine"), ("main", "pr/main"):
        assert 'only for the branches "pr/*"' in job.error("branch", "rename", old, new)
    refusal = job.error("branch", "delete", "pr/1", "--cascade")
    assert "branches that this token is not for" in refusal and "child" not in refusal

    cluster.run("branch", "rename", "child", "pr/1/child")
    job.run("branch", "set", "pr/1/child", "--protected=yes")
    before = cluster.states()
    assert "cannot lift" in job.error("branch", "set", "pr/1/child", "--protected=no", "-cjit=on")
    assert branches(cluster)["pr/1/child"]["settings"] == {}
    assert "cannot rename a protected" in job.error("branch", "rename", "pr/1/child", "pr/2")
    for command in ["pr/1/child"], ["pr/1", "--cascade"]:
        assert '"pr/1/child" is protected' in cluster.error("branch", "delete", *command)
    assert "only with its tenant" in cluster.error("branch", "delete", "main", "--cascade")
    assert cluster.states() == before and len(before) == 3

    cluster.run("branch", "set", "pr/1/child", "--protected=no")
    assert "--cascade" in job.error("branch", "delete", "pr/1")
    job.run("branch", "delete", "pr/1", "--cascade")
    assert not job.get("/branches")["items"] and list(cluster.states()) == ["primary"]
    assert [it["name"] for it in cluster.processes("compute")] == ["primary"]


def check_expiry(cluster):
    def expiry(name):
        return branches(cluster)[name]["expires_at"]

    assert "cannot expire" in cluster.error("branch", "set", "main", "--expires=1h")
    assert "not in the future" in cluster.error(
        "branch", "create", "b", "--expires=2020-01-01 0:0Z"
    )
    # A repeated request renews an expiry, and gives none to a branch that had none.
    cluster.run("branch", "create", "release-1.2", "--expires=1s")
    cluster.run("branch", "create", "renewed", "--expires=1h")
    cluster.run("branch", "create", "renewed", "--expires=7d")
    left = datetime.fromisoformat(expiry("renewed")) - datetime.now(UTC)
    assert timedelta(days=6) < left <= timedelta(days=7) and expiry("release-1.2") is None
    cluster.run("branch", "set", "renewed", "--expires=never")
    assert expiry("renewed") is None

    cluster.fork("parent")
    cluster.run("branch", "create", "child", "--from=parent")
    cluster.run("branch", "set", "child", "--protected=yes", "--expires=1ms")
    cluster.run("branch", "set", "parent", "--expires=1ms")
    cluster.run("branch", "create", "witness", "--expires=10ms")
    wait_until(lambda: "witness" not in branches(cluster), "a later expiry")
    cluster.run("branch", "set", "child", "--protected=no")
    assert expiry("child") is None and cluster.states()["parent"] == "running"

    cluster.run("branch", "delete", "child")
    wait_until(lambda: "parent" not in branches(cluster), "the parent to follow its child")
    assert list(cluster.states()) == ["primary"]
    assert messages(cluster, "parent")[-1] == 'Branch "parent" was deleted, because it had expired.'
