"""The files of deploy/monitoring, as far as they can be checked without a running Flint."""

import re
import shutil
import subprocess

import yaml

from fixtures.paths import ROOT
from fixtures.prometheus import (
    ALERTS,
    MANUAL,
    MONITORING,
    PANELS,
    RULES,
    grouping_labels,
)

UNITS = {"m": "minute", "h": "hour", "d": "day"}


def promtool(*args, cwd=MONITORING):
    done = subprocess.run(["promtool", *args], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}


def test_promtool_accepts_the_config_and_the_rules(tmp_path):
    shutil.copytree(MONITORING, tmp_path, dirs_exist_ok=True)
    (tmp_path / "flint-metrics-token").write_text("token\n")
    (tmp_path / "flint-targets.json").write_text("[]\n")
    promtool("check", "config", "--lint-fatal", "prometheus.yml", cwd=tmp_path)


def test_the_rules_pass_their_tests():
    promtool("test", "rules", "alerts.test.yml")


def test_every_alert_has_a_test_in_which_it_fires_and_one_in_which_it_does_not():
    tests = yaml.safe_load((MONITORING / "alerts.test.yml").read_text())["tests"]
    cases = [case for test in tests for case in test.get("alert_rule_test", [])]
    assert {it["alertname"] for it in cases if it["exp_alerts"]} == set(ALERTS)
    assert {it["alertname"] for it in cases if not it["exp_alerts"]} == set(ALERTS)


def test_every_alert_links_to_a_section_that_has_its_severity_and_its_wait():
    sections = dict(re.findall(r"^### (Flint\w+)\n\n(.*)", MANUAL, re.MULTILINE))
    assert list(sections) == list(ALERTS)
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook_url"].endswith(f"/monitoring.md#{name.lower()}")
        severity, count, unit = rule["labels"]["severity"], rule["for"][:-1], UNITS[rule["for"][-1]]
        assert severity in ("critical", "warning")
        wait = f"an? {unit}" if count == "1" else f"{count} {unit}s"
        assert re.match(rf"\*{severity.title()}, after {wait}\.\* ", sections[name]), name


def test_the_sections_that_the_manual_refers_to_exist():
    links = re.findall(r"\]\(([\w.]*)#([\w-]+)\)", MANUAL)
    assert links
    for page, anchor in links:
        assert anchor in anchors((ROOT / "docs" / (page or "monitoring.md")).read_text()), page


def test_rules_keep_fleets_apart():
    for rule in RULES:
        assert not re.search(r"\b(sum|min|max|avg|count|group) ?\(", rule["expr"]), rule
        assert all("fleet" in labels for labels in grouping_labels(rule["expr"])), rule


def test_the_dashboard_shows_one_fleet():
    for query in (target["expr"] for panel in PANELS for target in panel["targets"]):
        selectors = re.findall(r"\b(?:flint_\w+|up|ALERTS)\b(\{[^}]*\})?", query)
        assert selectors and all('fleet="$fleet"' in it for it in selectors), query
