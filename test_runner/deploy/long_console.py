"""The console, in headless Chromium, with only loopback reachable."""

import contextlib
import os
import re
import subprocess
from datetime import timedelta
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import pytest
from selenium.common.exceptions import JavascriptException
from selenium.webdriver import Keys

from deploy.browser import OTHER_HOST, console_of
from fixtures.flint import Routed
from fixtures.history import await_collection, mark, up_with_quick_uploads
from fixtures.http import request
from fixtures.limits import rows
from fixtures.paths import PATCHED_PG
from fixtures.postgres import snapshot
from fixtures.wait import wait_until

pytestmark = pytest.mark.usefixtures("offline")

MAIN = "tenants/default/branches/main"
MARKUP = "<img src=x><b>bold</b>"


@pytest.fixture
def console(cluster, work_dir):
    """The console of a Flint that is up, before signing in."""
    with console_of(cluster, work_dir) as console:
        yield console


@pytest.mark.timeout(600)
def test_a_users_day(flint, work_dir):
    cluster = flint.configure(failover_seconds=2).up("--safekeepers", 3, "--agents", 2)
    cluster.primary.sql("create table orders as select generate_series(1, 1000) as id")
    with console_of(cluster, work_dir, OTHER_HOST) as console:
        sign_in_after_a_typo(console, cluster)
        see_a_fault_rise_to_the_top(console, cluster)
        make_a_branch_and_connect(console)
        add_replicas(console, cluster)
        watch_the_load(console, cluster)
        see_who_holds_back_vacuum(console, cluster)
        restore_a_dropped_table(console, cluster)
        change_a_setting(console, cluster)
        read_the_log(console, cluster)
        see_a_failover(console, cluster)
        work_with_a_tenants_token(console)
        make_a_branch_by_keyboard(console)
        switch_the_colour_scheme(console)
        read_the_api_reference(console, cluster)


def sign_in_after_a_typo(console, cluster):
    console.allow_log("v1/caller .* 401")
    console.fill("Token", "wrong" + Keys.ENTER)
    console.await_text("token is wrong", "[role=alert]")
    console.sign_in(cluster.api_token)
    console.await_text("Every service and endpoint is healthy.")
    assert [state for state, *_ in console.rows("Services").values()] == ["ready"] * 8


def see_a_fault_rise_to_the_top(console, cluster):
    console.click("New tenant")
    console.fill("Name", "shop")
    console.submit("Create tenant")
    wait_until(lambda: console.rows("Branches").get("main", [""])[0] == "healthy", "its primary")
    console.driver.back()
    wait_until(lambda: list(console.rows("Tenants")) == ["default", "shop"], "both tenants")

    cluster.allow_log("storage limit")
    shop = Routed(cluster.run("--tenant=shop", "branch", "url", "main", "--write").stdout.strip())
    shop.sql(f"create table filler as {rows(40)}")
    cluster.run("tenant", "set", "shop", "--storage=32MB")
    with cluster.restarted("safekeeper-3"):
        console.await_text("storage limit", ".problems")
        console.await_text("safekeeper-3", ".problems")
        assert console.texts("main h2")[0] == "Needs attention"
        assert list(console.rows("Tenants")) == ["shop", "default"]
        assert list(console.rows("Services"))[0] == "safekeeper-3"

    console.click("shop", "Needs attention")
    console.await_text("of 32 MB", "[aria-label=Storage]")
    console.click("Settings")
    console.click("Change limits")
    console.fill("Storage", "10GB")
    console.submit("Apply")
    assert cluster.json("tenant", "usage", "shop")["limits"]["storage_bytes"] == 10 << 30
    console.click("Fleet")
    console.await_text("Every service and endpoint is healthy.")


def make_a_branch_and_connect(console):
    console.click("default", "Tenants")
    console.click("New branch")
    console.fill("Name", "staging")
    console.submit("Create branch")
    assert console.script("return navigator.clipboard") is None
    url = console.copy("Writes")
    assert Routed(url).value("select count(*) from orders") == 1000

    console.click("Open staging")
    password = urlsplit(url).password
    for driver, begins in [("JDBC", "jdbc:"), ("Environment", "PGHOST="), ("psql", "psql '")]:
        console.click(driver)
        console.await_text(begins, "[aria-label=Writes]")
        assert password not in console.driver.page_source
        assert password in console.copy("Writes")
    command = f"{PATCHED_PG}/bin/{console.copy('Reads')} -XAtc 'show transaction_read_only'"
    assert subprocess.check_output(command, shell=True) == b"on\n"
    console.click("Show Writes")
    assert password in console.text("[aria-label=Writes]")

    console.click("Pooled")
    console.click("Fresh reads")
    console.await_text("-pooled%20-cflint.fresh_reads", "[aria-label=Reads]")
    console.driver.refresh()
    console.await_text("-pooled'", "[aria-label=Writes]")
    assert console.text("h1") == "staging"


def states(console):
    return {name: (role, state) for name, (role, state, *_) in console.rows("Endpoints").items()}


def add_replicas(console, cluster):
    console.open(MAIN)
    console.click("Replicas")
    console.fill("Replicas to keep", "2")
    console.submit("Apply")
    running = ("replica (managed)", "running")
    wait_until(lambda: list(states(console).values()).count(running) == 2, "two replicas")
    assert cluster.routed("--read").value("select pg_is_in_recovery()")


@contextlib.contextmanager
def pgbench(url, *flags):
    command = [PATCHED_PG / "bin/pgbench", "--no-vacuum", "--time=600", *flags, url]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def plotted(console, chart, endpoint):
    """The values that Chart.js has drawn."""
    script = """const canvas = document.querySelector(`[aria-label="${arguments[0]}"] canvas`);
        const lines = canvas ? Chart.getChart(canvas).data.datasets : [];
        const points = lines.find((it) => it.label === arguments[1])?.data ?? [];
        return points.map((it) => it.y).filter((it) => it !== null)"""
    return console.script(script, chart, endpoint)


def watch_the_load(console, cluster):
    cluster.allow_log("connection to client lost", "unexpected EOF", "Connection reset by peer")
    write, read = cluster.routed("--write").url, cluster.routed("--read").url
    subprocess.run([PATCHED_PG / "bin/pgbench", "-iq", write], check=True, capture_output=True)
    picture = os.environ.get("FLINT_SCREENSHOT")

    def busy_samples():
        return sum(it > 20 for it in plotted(console, "Transactions per second", "primary"))

    with (
        pgbench(write, "--client=4", "--rate=200"),
        pgbench(read, "-S", "--client=6", "--rate=600"),
    ):
        wait_until(lambda: busy_samples() >= (24 if picture else 2), "the load in a chart", 180)
        assert max(plotted(console, "Connections", "primary")) >= 4
        assert 0 < plotted(console, "Cache hits", "primary")[-1] <= 1
        assert plotted(console, "Replica lag", "main-replica-1")
        assert not plotted(console, "Replica lag", "primary")
        if picture:
            console.script("document.activeElement.blur(); scrollTo(0, 0)")
            console.driver.save_screenshot(picture)


def see_who_holds_back_vacuum(console, cluster):
    primary = cluster.primary
    with snapshot(cluster.endpoint("main-replica-2")):

        def names_it():
            primary.sql(*["select pg_current_xact_id()"] * 5)
            said = console.text('[aria-label="Vacuum and history"]')
            return re.search(r"Held back by main-replica-2, .* is [\d,]{3,} transactions old", said)

        wait_until(names_it, "the replica's hold on vacuum")


def restore_a_dropped_table(console, cluster):
    primary = cluster.primary
    lsn = primary.flush_wal()
    primary.sql("insert into orders values (1001)")
    # The form takes whole seconds.
    before = primary.value("select date_trunc('second', now())") + timedelta(seconds=1)
    primary.sql(f"select pg_sleep_until('{before}')", "drop table orders")

    console.allow_log("branches/rescue%2Forders .* 409")
    console.click("Restore")
    console.choose("Restore into", "A new branch")
    console.fill("Name of the new branch", "rescue/orders")
    field = console.find("input", "Time (Europe/Berlin)")
    set_time = "arguments[0].value = arguments[1]"
    console.script(set_time, field, "2001-01-01T12:00:00")
    console.click("Restore")
    console.await_text('is outside branch "main"', "dialog [role=alert]")
    console.script(set_time, field, f"{before.astimezone(ZoneInfo('Europe/Berlin')):%FT%T}")
    console.submit("Restore")
    assert Routed(console.copy("Writes")).value("select count(*) from orders") == 1001
    console.click("Close")

    console.click("Restore")
    console.choose("Go back to", "An LSN")
    console.fill("LSN", lsn)
    console.submit("Restore")
    assert primary.value("select count(*) from orders") == 1000
    [backup] = [it["name"] for it in cluster.json("branch", "list") if it["is_backup"]]
    console.click(backup)
    console.await_text("expires", "main")
    console.click("Undo the restore")
    console.submit("Restore")
    assert primary.value("select to_regclass('orders')") is None
    console.click("Close")
    cluster.run("branch", "restore", "main", "--at", lsn)

    console.open("tenants/default/branches/rescue%2Forders")
    console.click("Reset to parent")
    console.submit("Reset")
    assert (
        cluster.routed("--write", branch="rescue/orders").value("select count(*) from orders")
        == 1000
    )
    console.click("Close")
    console.click("Settings")
    console.click("Change protection and expiry")
    console.find("input", "Protect it against deletion and reset").click()
    console.fill("Delete it with its endpoints after", "7d")
    console.submit("Apply")
    console.await_text("It is protected", "main")
    console.await_text("It expires", "main")
    assert not {"Reset to parent", "Delete branch"} & set(console.texts("main button"))
    console.open("tenants/default/branches/main")


def change_a_setting(console, cluster):
    console.allow_log("branches/main .* 400")
    console.click("Settings")
    console.click("Add a setting")
    console.fill("Setting", "work_mem")
    console.fill("Value", "plenty" + Keys.ENTER)
    console.await_text('value for parameter "work_mem": "plenty"', "dialog [role=alert]")
    assert console.find("input", "Value").get_property("value") == "plenty"
    console.fill("Value", "48MB")
    console.submit("Apply")
    wait_until(lambda: console.rows("Postgres settings").get("work_mem"), "the setting's row")
    assert cluster.primary.value("show work_mem") == "48MB"


def read_the_log(console, cluster):
    cluster.primary.sql(f"do $$ begin raise log '{MARKUP}'; end $$")
    console.click("Logs")
    console.await_text("database system is ready", ".log")
    console.fill("Filter lines", "log:  <IMG")
    [line] = console.texts(".log *")
    assert line.endswith(f"LOG:  {MARKUP}")


def see_a_failover(console, cluster):
    cluster.allow_log("fenced", "has stayed away", "SIGQUIT", "immediate shutdown")
    console.click("default")
    with cluster.frozen("compute", "primary"):
        console.await_text("failover", '[aria-label="Recent events"]')
    console.click("All events")
    console.await_text("failover\tdefault / main", "[aria-label=Events]")


def work_with_a_tenants_token(console):
    console.click("Tokens")
    console.click("New token")
    console.fill("Name", "shop-team")
    console.fill("Tenant", "shop")
    console.submit("Create token")
    token = console.copy("Secret")
    assert token not in console.driver.page_source
    console.click("Close")
    wait_until(lambda: "shop-team" in console.rows("Tokens"), "the token's row")

    console.click("Sign out")
    console.sign_in(token)
    console.await_text("of 10 GB", "[aria-label=Storage]")
    assert console.text("h1") == "shop"
    assert console.texts(".bar nav a") == ["Tenant", "API"]


def make_a_branch_by_keyboard(console):
    console.tab_to("New branch")
    console.press(Keys.ENTER, Keys.ESCAPE)
    wait_until(lambda: not console.texts("dialog"), "the dialog to close")
    assert console.focused() == "New branch"
    console.press(Keys.ENTER, "typed", Keys.ENTER)
    console.tab_to("Open typed")
    console.press(Keys.ENTER)
    wait_until(lambda: console.focused() == "typed", "the heading to get the focus")
    console.tab_to("Show Writes")
    console.press(Keys.SPACE)
    assert Routed(console.text("[aria-label=Writes] code")).value("select count(*) from filler") > 0


def switch_the_colour_scheme(console):
    def is_dark():
        script = "const it = getComputedStyle(document.documentElement); return it[arguments[0]]"
        paper, ink = (
            sum(map(int, re.findall(r"\d+", console.script(script, it))))
            for it in ("backgroundColor", "color")
        )
        assert abs(paper - ink) > 500
        return paper < ink

    for scheme in "light", "dark":
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        console.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        assert is_dark() == (scheme == "dark")
    console.choose("Colour scheme", "Light")
    console.driver.refresh()
    assert not is_dark()


def read_the_api_reference(console, cluster):
    console.click("Sign out")
    console.click("API")
    console.await_text("Authorization: Bearer")
    shown = []
    for page in console.texts(".tabs a")[1:]:
        console.click(page, "API")
        console.await_text(page, ".tabs [aria-current]")
        shown += [tuple(it.split()) for it in console.texts(".operation header div")]
    paths = cluster.http("controller", "GET", "/openapi.json")[1]["paths"]
    assert sorted(shown) == sorted((it.upper(), path) for path in paths for it in paths[path])
    console.click("Branches", "API")
    console.await_text("from string or null\n\nThe parent branch. The default is main.")

    licence = urlsplit(console.find("a", "its licence").get_property("href")).path
    answer = request(cluster.address("controller"), "GET", licence)
    assert b"Permission is hereby granted" in answer.body


def test_log_lines_errors_and_names_stay_text(flint, shared, work_dir):
    cluster = flint.up()
    cluster.allow_log("could not open", "FATAL", "WARNING")
    cluster.primary.sql(f"do $$ begin raise warning '{MARKUP}'; end $$")
    link = shared / MARKUP.replace("/", "")
    link.symlink_to(cluster.bin.parent / "pgsql/lib/auto_explain.so")
    cluster.start("replica", shared_preload_libraries=f'"{link}"')
    link.unlink()
    cluster.kill("compute", "replica")

    with console_of(cluster, work_dir) as console:
        console.allow_log("bold.* 400", "TrustedHTML")
        console.sign_in(cluster.api_token)
        for place, text, selector in [
            ("", link.name, ".problems"),
            (MAIN, link.name, "[aria-label=Endpoints]"),
            (f"{MAIN}/logs", f"WARNING:  {MARKUP}", ".log"),
            (f"tenants/{MARKUP.replace('/', '%2F')}", MARKUP, "h1"),
        ]:
            console.open(place)
            console.await_text(text, selector)
            assert console.texts("main img, main :not(.legend li) > b") == []
        with pytest.raises(JavascriptException, match="TrustedHTML"):
            console.script("document.body.innerHTML = arguments[0]", MARKUP)


def test_a_token_sees_only_the_actions_that_it_allows(cluster, console):
    cluster.fork("ci-1")
    cluster.run("token", "create", "other", "--admin")
    viewing = {"Copy", "ci-1"}
    of_branch = viewing | {"Show", "Restore", "New branch", "Replicas", "New endpoint"}
    of_branch |= {"Stop", "Delete", "Reset to parent"}

    def buttons(place, last_text):
        console.open(place)
        console.await_text(last_text, "main")
        wait_until(lambda: "Loading" not in console.text("main"), "the whole view")
        return set(console.texts("main button"))

    def sign_in(name, *flags):
        console.sign_in(cluster.run("token", "create", name, *flags).stdout.strip())

    sign_in("auditor", "--admin", "--read-only")
    assert buttons("", "Services") == set()
    assert buttons("tokens", "other") == set()
    assert buttons("tenants/default/settings", "Limits") == set()
    assert buttons("tenants/default/branches/ci-1", "Reads") == viewing
    assert "Logs" not in console.texts(".tabs a")
    assert urlsplit(console.copy("Writes")).password is None
    console.click("Sign out")

    sign_in("team", "--tenant=default")
    assert buttons("tenants/default/settings", "Limits") == {"Change", "New branch"}
    assert console.texts('[aria-label="Change limits"]') == []
    assert buttons("tenants/default/branches/ci-1", "Reads") == of_branch
    console.click("Sign out")

    sign_in("ci", "--tenant=default", "--branches=ci-*")
    wait_until(lambda: list(console.rows("Branches")) == ["ci-1"], "its one branch")
    assert "Settings" not in console.texts(".tabs a")
    console.click("New branch")
    console.fill("Name", "ci-2")
    console.submit("Create branch")
    assert Routed(console.copy("Writes")).value("select 1") == 1

    console.allow_log(" 401 ")
    cluster.run("token", "delete", "ci")
    console.await_text("You were signed out")
    assert "ci-1" not in console.text()


def test_endpoints_and_branches_change_only_after_a_confirmation(cluster, console):
    console.sign_in(cluster.api_token)
    console.open(MAIN)
    console.click("New endpoint")
    console.fill("Name", "primary" + Keys.ENTER)
    console.await_text("exists already", "dialog [role=alert]")
    console.fill("Name", "reports")
    console.submit("Start")
    console.click("reports")
    assert Routed(console.copy("URL")).value("select pg_is_in_recovery()")
    console.click("Counters since its start")
    console.await_text("index_hints_set", "dialog")
    console.click("Close")

    for action in "Stop", "Delete", "Promote":
        console.click(f"{action} reports")
        console.await_text(f"{action} reports?", "dialog")
        console.press(Keys.ENTER)
        wait_until(lambda: not console.texts("dialog"), "Enter to cancel")
    assert cluster.states() == {"primary": "running", "reports": "running"}

    console.click("Promote reports")
    console.submit("Promote")
    assert not cluster.endpoint("reports").value("select pg_is_in_recovery()")
    console.click("Start primary")
    console.submit("Start")
    wait_until(lambda: states(console)["primary"] == ("replica", "running"), "the old primary")
    console.click("Stop primary")
    console.submit("Stop")
    assert cluster.states()["primary"] == "stopped"
    # A refresh can ask for what has just been deleted.
    console.allow_log("primary/samples .* 404", "trial.* 404")
    console.click("Delete primary")
    console.submit("Delete")
    assert cluster.states() == {"reports": "running"}

    cluster.fork("trial")
    cluster.run("branch", "create", "child", "--from=trial")
    console.open("tenants/default/branches/trial/settings")
    console.click("Delete branch")
    for typed, refusal in [("main", "not the branch's name"), ("trial", "has branches")]:
        console.fill("Type trial to confirm", typed + Keys.ENTER)
        console.await_text(refusal, "dialog [role=alert]")
    assert cluster.states()["trial"] == "running"
    cluster.run("branch", "delete", "child")
    console.submit("Delete branch")
    wait_until(lambda: list(console.rows("Branches")) == ["main"], "the tree without it")


def test_a_shorter_history_shows_who_holds_it_back(flint, work_dir):
    cluster = up_with_quick_uploads(flint)
    cluster.run("branch", "create", "old")
    with console_of(cluster, work_dir) as console:
        console.sign_in(cluster.api_token)
        console.open("tenants/default/settings")
        console.click("Change retention")
        console.fill("History", "soon" + Keys.ENTER)
        console.await_text("is not a duration", "dialog [role=alert]")
        console.fill("History", "0s")
        console.submit("Apply")
        await_collection(cluster, mark(cluster.primary))
        console.open(MAIN)
        wait_until(lambda: "branch old" in console.rows("Vacuum and history"), "the child's hold")


def test_suspension_tokens_and_the_end_of_a_tenant(cluster, console):
    console.sign_in(cluster.api_token)
    console.open(MAIN)
    console.click("Settings")
    console.click("Change scale to zero")
    console.fill("Suspend after being idle for", "2s")
    console.submit("Apply")
    console.click("Events", "Branch")
    console.await_text("suspension", "[aria-label=Events]")
    cluster.routed("--write").sql("select 1")
    console.await_text("wake", "[aria-label=Events]")

    def status_with(token):
        return cluster.http("controller", "GET", "/v1/caller", token=token)[0]

    old = cluster.run("token", "create", "ci", "--tenant=default").stdout.strip()
    console.click("Tokens")
    console.click("Replace secret ci")
    console.submit("Replace secret")
    new = console.copy("Secret")
    assert (status_with(old), status_with(new)) == (401, 200)
    console.click("Close")
    console.click("Delete ci")
    console.submit("Delete")
    assert status_with(new) == 401

    console.allow_log("tenants/default .* 404")
    console.open("tenants/default/settings")
    console.click("Delete tenant")
    console.fill("Type default to confirm", "default")
    console.submit("Delete tenant")
    console.await_text("There are no tenants yet.")


def test_long_lists_are_paged_and_a_refresh_disturbs_nothing(cluster, console):
    for number in range(60):
        assert cluster.http("controller", "PUT", f"/v1/tenants/team-{number:02}")[0] == 200
    for name, parent in [("staging", "main"), ("experiment", "staging"), ("support", "main")]:
        cluster.run("branch", "create", name, "--from", parent)
    console.sign_in(cluster.api_token)
    console.click("Next")
    assert list(console.rows("Tenants")) == [f"team-{it}" for it in range(24, 49)]
    console.press("/", "team-5")
    assert list(console.rows("Tenants")) == [f"team-{it}" for it in range(50, 60)]

    console.open("tenants/default")
    tree = ["main", "staging", "experiment", "support"]
    wait_until(lambda: list(console.rows("Branches")) == tree, "parents before their children")
    console.press("/", "s")
    cluster.run("branch", "create", "sales")
    wait_until(lambda: "sales" in console.rows("Branches"), "a refresh")
    console.press("a")
    assert list(console.rows("Branches")) == ["sales"]
    assert len(console.requests("default/usage")) == 1

    cluster.primary.sql("do $$ begin for k in 1..200 loop raise log 'line %', k; end loop; end $$")
    console.open(f"{MAIN}/logs?follow=true")
    console.await_text("line 200", ".log")
    console.script(
        """const log = document.querySelector(".log");
        log.scrollTop = 40;
        getSelection().selectAllChildren(log.children[3])"""
    )
    state = "return [document.querySelector('.log').scrollTop, String(getSelection())]"
    before = console.script(state)
    cluster.primary.sql("do $$ begin raise log 'one more'; end $$")
    console.await_text("one more", ".log")
    assert console.script(state) == before and all(before)


def test_an_outage_is_shown_and_ends_and_a_hidden_tab_asks_nothing(cluster, console):
    console.sign_in(cluster.api_token)
    console.open(MAIN)
    console.click("New branch")
    console.fill("Name", "patient")
    wait_until(lambda: states(console), "the endpoints")

    console.allow_log("net::ERR_", " 503 ")
    with cluster.restarted("controller"):
        console.await_text("The controller does not answer.", ".outage")
        assert states(console) == {"primary": ("primary", "running")}
        console.click("Create branch")
        console.await_text("does not answer", "dialog [role=alert]")
    wait_until(lambda: not console.text(".outage"), "the banner to go")
    console.submit("Create branch")
    console.await_text("Branch patient is ready")

    console.script("performance.clearResourceTimings()")
    # The page is hidden for as long as another tab takes to refresh three times.
    console.script(
        """window.changes = [];
        document.onvisibilitychange = () => changes.push(performance.now())"""
    )
    first = console.driver.current_window_handle
    console.driver.switch_to.new_window("tab")
    console.open()
    console.sign_in(cluster.api_token)
    wait_until(lambda: len(console.requests("v1/status")) > 3, "three refreshes")
    console.driver.close()
    console.driver.switch_to.window(first)
    wait_until(lambda: len(console.script("return changes")) == 2, "the page to be shown")
    hidden, shown = console.script("return changes")
    wait_until(lambda: max(console.requests("/status"), default=0) > shown, "a refresh")
    assert [it for it in console.requests() if hidden < it < shown] == []
