"""The controller's page, in headless Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from fixtures.hints import KINDS
from fixtures.wait import wait_until

pytestmark = pytest.mark.usefixtures("offline")

CELLS = """return [...document.querySelectorAll(arguments[0])].map(
    row => [...row.children].map(cell => cell.textContent))"""


@pytest.fixture
def browser(work_dir):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in [
        "headless",
        "no-sandbox",
        "window-size=1340,800",
        f"user-data-dir={work_dir}/chromium",
    ]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def log_in(browser, cluster, token, tenant=""):
    browser.get(cluster.status()["api"])
    wait_until(browser.find_element(By.ID, "token").is_displayed, "the form")
    browser.find_element(By.ID, "own-tenant").send_keys(tenant)
    browser.find_element(By.ID, "token").send_keys(token + "\n")


def endpoints(browser):
    return {row[0]: row for row in browser.execute_script(CELLS, "#endpoints tr")}


def click(browser, action, name):
    selector = f"button[data-action={action}][data-name={name}]:enabled"
    wait_until(lambda: browser.find_elements(By.CSS_SELECTOR, selector), "the button")[0].click()


def test_the_page_shows_a_flint_and_adds_and_promotes_a_replica(flint, browser):
    cluster = flint.up("--safekeepers", 3, "--agents", 2)
    KINDS[0].create_dead_head(cluster.primary)
    KINDS[0].head_buffers(cluster.start("reports"))
    cluster.start("before-deploy", "--at", "now")
    for name, parent in [("staging", "main"), ("migration-test", "staging"), ("support", "main")]:
        cluster.run("branch", "create", name, "--from", parent)
    cluster.start("staging-db", "--primary", "--branch", "staging")

    log_in(browser, cluster, "wrong")
    wait_until(lambda: "token is wrong" in browser.find_element(By.ID, "outage").text, "a refusal")
    log_in(browser, cluster, cluster.api_token)
    wait_until(lambda: endpoints(browser).get("reports", [""] * 9)[8] not in ("", "0"), "hints")
    wait_until(lambda: endpoints(browser)["reports"][5] == "0", "no lag")
    assert endpoints(browser)["reports"][7].endswith(" ms")
    tree = [row[0] for row in browser.execute_script(CELLS, "#branches tr")]
    assert tree == ["main", "├─ staging", "│  └─ migration-test", "└─ support"]
    assert browser.find_element(By.ID, "services").text.count("ready") == 8

    click(browser, "add", "main")
    wait_until(lambda: "replica-1" in endpoints(browser), "the new replica")
    if path := os.environ.get("FLINT_SCREENSHOT"):
        wait_until(lambda: not browser.find_elements(By.CSS_SELECTOR, ":disabled"), "the buttons")
        browser.save_screenshot(path)
    click(browser, "promote", "replica-1")
    browser.switch_to.alert.accept()
    wait_until(lambda: endpoints(browser)["primary"][3] == "stopped", "the old primary to stop")
    wait_until(
        lambda: not cluster.endpoint("replica-1").value("select pg_is_in_recovery()"), "writes"
    )

    with cluster.restarted("safekeeper-3"):
        wait_until(
            lambda: "safekeeper-3 down" in browser.find_element(By.ID, "services").text, "it"
        )
    cluster.up()


def test_markup_stays_text_and_a_tenants_token_sees_its_own(cluster, browser, shared):
    markup = "<img src=x><b>bold</b>"
    cluster.allow_log("could not open", "FATAL", "WARNING")
    link = shared / markup.replace("/", "")
    link.symlink_to(cluster.bin.parent / "pgsql/lib/auto_explain.so")
    cluster.start("replica", shared_preload_libraries=f'"{link}"')
    link.unlink()
    cluster.kill("compute", "replica")

    token = cluster.run("token", "create", "t", "--tenant", "default").stdout.strip()
    log_in(browser, cluster, token, "default")
    wait_until(lambda: link.name in endpoints(browser).get("replica", [""] * 4)[3], "the error")
    assert browser.find_elements(By.CSS_SELECTOR, "img, b") == []
    assert not browser.find_element(By.ID, "services-part").is_displayed()
