"""What each kind of token may do, how much of it, and what the audit log says afterwards."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psycopg
import pytest

from fixtures.flint import Endpoint
from fixtures.tokens import TokenUser
from fixtures.wait import wait_until

# The narrowest token that may call each route, and whether it may if it is read-only.
ROUTES = """
    GET     /status                                     admin   read-only
    POST    /reconcile                                  admin
    POST    /host-check                                 admin
    GET     /audit                                      admin   read-only
    GET     /events                                     admin   read-only
    GET     /caller                                     every   read-only
    GET     /metrics-token                              admin
    GET     /nodes                                      admin   read-only
    GET     /nodes/{node}                               admin   read-only
    PUT     /nodes/{node}                               admin
    DELETE  /nodes/{node}                               admin
    POST    /nodes/{node}/drain                         admin
    GET     /nodes/{node}/token                         admin
    GET     /router-token                               admin
    GET     /tokens                                     admin   read-only
    PUT     /tokens/{token}                             admin
    DELETE  /tokens/{token}                             admin
    GET     /tenants                                    admin   read-only
    PUT     ~                                           admin
    DELETE  ~                                           admin
    POST    ~/undelete                                  admin
    GET     /deleted-tenants                            admin   read-only
    DELETE  /deleted-tenants/{id}                       admin
    POST    ~/import                                    admin
    POST    ~/move                                      admin
    POST    ~/branches/{branch}/move                    admin
    GET     ~                                           tenant  read-only
    PATCH   ~                                           tenant
    GET     ~/usage                                     tenant  read-only
    GET     ~/audit                                     tenant  read-only
    GET     ~/status                                    any     read-only
    GET     ~/events                                    any     read-only
    GET     ~/branches                                  any     read-only
    GET     ~/endpoints                                 any     read-only
    GET     ~/branches/{branch}                         branch  read-only
    PUT     ~/branches/{branch}                         branch
    PATCH   ~/branches/{branch}                         branch
    DELETE  ~/branches/{branch}                         branch
    GET     ~/branches/{branch}/urls                    branch  read-only
    GET     ~/branches/{branch}/export                  branch
    PUT     ~/branches/{branch}/replicas                branch
    PUT     ~/branches/{branch}/password                branch
    POST    ~/branches/{branch}/rename                  branch
    POST    ~/branches/{branch}/restore                 branch
    POST    ~/branches/{branch}/reset                   branch
    POST    ~/branches/{branch}/upgrade                 branch
    POST    ~/branches/{branch}/roles                   branch
    POST    ~/branches/{branch}/databases               branch
    GET     ~/endpoints/{endpoint}                      branch  read-only
    DELETE  ~/endpoints/{endpoint}                      branch
    GET     ~/endpoints/{endpoint}/samples              branch  read-only
    GET     ~/endpoints/{endpoint}/log                  branch
    POST    ~/endpoints/{endpoint}/start                branch
    POST    ~/endpoints/{endpoint}/stop                 branch
    POST    ~/endpoints/{endpoint}/promote              branch
"""
DEFAULT = ("--tenant", "default")


def test_tokens_do_only_what_they_are_for(cluster):
    cluster.run("tenant", "create", "other")
    check_every_route_against_each_kind_of_token(cluster)
    check_token_for_some_branches(cluster)
    check_read_only_token(cluster)
    check_audit_log(cluster)


def check_every_route_against_each_kind_of_token(cluster):
    rules = {}
    for line in ROUTES.replace("~", "/tenants/{tenant}").strip().splitlines():
        method, path, scope, *read_only = line.split()
        rules[method, f"/v1{path}"] = scope, bool(read_only)
    paths = cluster.http("controller", "GET", "/openapi.json", token="")[1]["paths"]
    assert {(method.upper(), path) for path in paths for method in paths[path]} == rules.keys()

    kinds = {
        "admin-reader": (["--admin", "--read-only"], {"admin", "tenant", "branch", "any"}),
        "tenant": (DEFAULT, {"tenant", "branch", "any"}),
        "reader": ([*DEFAULT, "--read-only"], {"tenant", "branch", "any"}),
        "matching": ([*DEFAULT, "--branches=m?i*"], {"branch", "any"}),
        "matching-reader": ([*DEFAULT, "--branches=main", "--read-only"], {"branch", "any"}),
        "not-matching": ([*DEFAULT, "--branches=mai"], {"any"}),
        "stranger": (["--tenant", "other"], set()),
    }
    names = dict(tenant="default", branch="main", endpoint="primary", node="n", token="t")
    names["id"] = "0" * 32
    password = urlsplit(cluster.primary.url).password
    for kind, (flags, scopes) in kinds.items():
        user = TokenUser(cluster, kind, *flags)
        for (method, path), (scope, is_for_readers) in rules.items():
            # A call that is let in fails on this query or this body, or else changes nothing.
            query = "?wrong" if method != "GET" or path.endswith("export") else ""
            answer = user.http(method, path.format(**names) + query, b"{")
            is_in_scope = scope in {*scopes, "every"}
            is_allowed = is_in_scope and (is_for_readers or "--read-only" not in flags)
            assert (answer.status != 403) == is_allowed, (kind, method, path, answer)
            assert answer.status < 500 and answer.status != 401
            assert kind in ("tenant", "matching") or password.encode() not in answer.body
    assert cluster.primary.value("select 1") == 1


def check_token_for_some_branches(cluster):
    cluster.allow_log("password authentication failed")
    main, ci = cluster.primary, TokenUser(cluster, "ci", *DEFAULT, "--branches", "ci-*")
    main.sql("create table t as select 7")
    ci.run("branch", "create", "ci-1")
    own = Endpoint(cluster, "own", ci.run("endpoint", "start", "own", "--branch=ci-1", "--primary"))
    assert own.value("table t") == 7
    wal_password = urlsplit(ci.run("branch", "url", "ci-1", "--wal")).password
    for url, password in (main.url, urlsplit(own.url).password), (cluster.wal_url(), wal_password):
        with pytest.raises(psycopg.OperationalError):
            psycopg.connect(url, password=password, replication=str(url != main.url).lower())

    for command in [
        "branch create staging",
        "endpoint start new",
        "endpoint start primary --branch ci-1",
        "endpoint start second --branch ci-1 --warm-from primary",
    ]:
        assert 'only for the branches "ci-*"' in ci.error(*command.split())
    start = "/v1/tenants/default/endpoints/{}/start"
    for name, status in ("primary", 403), ("%70rimary", 403), ("own", 409):
        assert ci.http("POST", start.format(name), {"branch": "main"}).status == status

    cluster.run("branch", "create", "a-first")
    for kind, name in ("branches", "ci-1"), ("endpoints", "own"):
        page = ci.get(f"/{kind}?limit=1")
        assert ([it["name"] for it in page["items"]], page["next"]) == ([name], None)
    assert [it["name"] for it in json.loads(ci.run("status", "--json"))["endpoints"]] == ["own"]
    ci.run("endpoint", "delete", "own")
    ci.run("branch", "delete", "ci-1")

    assert "tenant default, branches ci-*" in cluster.run("token", "list").stdout
    assert "another scope" in cluster.error("token", "create", "ci", *DEFAULT)
    assert "not a pattern" in cluster.error("token", "create", "x", *DEFAULT, "--branches=ci-[0-9]")


def check_read_only_token(cluster):
    reader = TokenUser(cluster, "viewer", *DEFAULT, "--read-only")
    urls = [reader.run("endpoint", "url", "primary"), *reader.get("/branches/main/urls").values()]
    assert [urlsplit(url).password for url in urls] == [None] * 4
    # Any other token wakes a dormant branch by asking for its URLs.
    reader.get("/branches/a-first/urls")
    assert (
        len(list((cluster.dir / "safekeeper-1/wal").glob(reader.get("/branches/a-first")["id"])))
        == 0
    )
    # The audit log is bounded for each tenant's name, so a name that is made up gets no share.
    auditor = TokenUser(cluster, "auditor", "--admin", "--read-only")
    for name, recorded in ("other", "other"), ("made-up", None):
        assert auditor.http("DELETE", f"/v1/tenants/{name}").status == 403
        assert auditor.http("GET", "/v1/audit?limit=1").json()["items"][0]["tenant"] == recorded


def check_audit_log(cluster):
    own, stranger = (
        TokenUser(cluster, f"{it}-user", "--tenant", it) for it in ["default", "other"]
    )
    password = "/v1/tenants/default/branches/main/password"
    assert own.http("PUT", password, {"password": "swordfish"}).status == 200
    assert stranger.http("PUT", password).status == 403
    own.error("branch", "delete", "nowhere")

    def last(count, text):
        fields = "token", "tenant", "method", "path", "status"
        return [tuple(it[field] for field in fields) for it in json.loads(text)[-count:]]

    expected = [
        ("default-user", "default", "PUT", password, 200),
        ("other-user", "other", "PUT", password, 403),
        ("default-user", "default", "DELETE", "/v1/tenants/default/branches/nowhere", 404),
    ]
    everything = cluster.run("audit", "--json", "--last=5000").stdout
    assert last(3, everything) == expected
    assert (None, None, "PUT", "/v1/tokens/other-user", 200) in last(5, everything)
    assert not any(secret in everything for secret in ["swordfish", own.secret])
    assert last(2, own.run("audit", "--json")) == [expected[0], expected[2]]
    assert {it[1] for it in last(999, stranger.run("audit", "--json", "--tenant=other"))} == {
        "other"
    }
    assert "403 Forbidden" in cluster.run("audit", "--last=2").stdout
    first = own.get("/audit?limit=1")
    assert own.get(f"/audit?limit=1&after={first['next']}")["items"][0]["path"] == password

    # The entries outlive their tenant, and the next one of that name does not get them.
    cluster.run("tenant", "delete", "other")
    cluster.run("tenant", "create", "other")
    assert [it["method"] for it in cluster.json("audit", "--tenant=other")] == ["PUT"]
    assert expected[1] in last(5, cluster.run("audit", "--json").stdout)


def test_only_an_admin_sets_limits_and_passes_them(cluster):
    user = TokenUser(cluster, "user", *DEFAULT)
    check_limits_reach_a_running_compute(cluster, user)
    check_bounds_on_history(cluster, user)
    check_numbers_of_branches_and_endpoints(cluster, user)
    check_number_of_requests(cluster, user)


def check_limits_reach_a_running_compute(cluster, user):
    def given():
        compute = cluster.http("agent-1", "GET", "/v1/computes/default/primary")[1]
        return compute["pid"], list(compute["spec"]["limits"].values()), compute["spec"]["outbound"]

    pid, set_limits = cluster.primary.pid, ["tenant", "set", "default"]
    flags = ["--cpu=1.5", "--memory=1.5GB", "--disk=2048 mb", "--allow-outbound=DB.test:5432"]
    said = cluster.run(*set_limits, *flags).stdout
    assert "cpu 1.5, memory 1.5GB, disk 2GB, allow-outbound db.test:5432" in said
    assert given() == (pid, [1500, 3 << 29, 2 << 30], ["db.test:5432"])
    for flag in "--cpu=none", "--storage=1TB", "--history-max=9d", "--allow-outbound=10.0.0.0/8":
        assert "only an admin token" in user.error(*set_limits, flag)
    for flag, cause in [
        ("--memory=1MB", "too small to run Postgres"),
        ("--storage=512", "not a size"),
        ("--cpu=0", "from 0.05"),
    ]:
        assert cause in cluster.error(*set_limits, flag)
    cluster.run(*set_limits, "--cpu=none", "--disk=NONE", "--allow-outbound=none")
    assert given() == (pid, [None, 3 << 29, None], [])


def check_bounds_on_history(cluster, user):
    change = ["tenant", "set", "default"]
    for flag in "--history", "--replica-lease":
        assert "at most 7days" in user.error(*change, flag, "3650d")
    assert "stays at 1day" in cluster.run(*change, "--history-min=2d", "--history-max=9d").stderr
    user.run(*change, "--history=9d")
    assert "at least 2days" in user.error(*change, "--history=1h")
    assert cluster.json(*change, "--history=1h")["history_seconds"] == 3600

    slots = ["branch", "set", "main", "-c"]
    assert "limit of 32GB" in user.error(*slots, "max_slot_wal_keep_size=-1")
    cluster.run(*slots, "max_slot_wal_keep_size=64GB")
    assert "limit of 64GB" in user.error(
        "endpoint", "start", "primary", "-cMAX_slot_wal_keep_size=1TB"
    )


def check_numbers_of_branches_and_endpoints(cluster, user):
    cluster.run("tenant", "set", "default", "--branches-max=2", "--endpoints-max=2")
    for _ in range(2):
        user.run("branch", "create", "b")
    assert "limit of 2 branches" in user.error("branch", "create", "c")
    cluster.run("branch", "create", "c")

    assert "limit of 2 endpoints" in user.error("branch", "replicas", "main", 2)
    user.run("branch", "replicas", "main", 1)
    # The controller would replace a managed replica that is stopped by name.
    for command in "start second", "stop main-replica-1", "promote main-replica-1":
        assert "limit of 2 endpoints" in user.error("endpoint", *command.split())
    user.run("branch", "replicas", "main", 0)

    def start(number):
        return user.http("POST", f"/v1/tenants/default/endpoints/r{number}/start").status

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(start, range(4)))[1:] == [403] * 3
    cluster.start("admins")


def check_number_of_requests(cluster, user):
    """Each of these requests waits for the rest of its body."""
    head = f"PATCH /v1/tenants/default HTTP/1.1\r\nAuthorization: Bearer {user.secret}\r\n"
    with contextlib.ExitStack() as stack:
        for _ in range(65):
            raw = socket.create_connection(("127.0.0.1", cluster.ports("controller")["http"]))
            stack.enter_context(raw).sendall(f"{head}Host: x\r\nContent-Length: 2\r\n\r\n".encode())

        def one_is_refused():
            return any(it["status"] == 429 for it in cluster.api("GET", "/audit")["items"])

        wait_until(one_is_refused, "a refusal", 10)
        assert "limit of 64 requests" in user.error("branch", "list")
    wait_until(lambda: user.http("GET", "/v1/tenants/default").status == 200, "room for a request")
