"""The rest of upstream's suites on remote storage, and their database's way in and out."""

import filecmp
import re

import pytest

from fixtures.computes import run
from fixtures.paths import pg_source, stock_pg
from fixtures.primary_pages import compare_with_storage, stop_autovacuum
from fixtures.transfer import dump, export, peak_memory_mb, start_tenant
from fixtures.upstream import EXPECTED_IN_LOGS, Suites, let_in_the_server_itself
from upstream.checks import STOCK_VARIANTS, assert_as_upstream, run_watched

# conda-forge's build has NUMA.
FEATURES_OF_SOME_BUILDS = {"numa"}

pytestmark = pytest.mark.timeout(3600)


@pytest.mark.parametrize("cache", ["0", "16MB"])
def test_regression_suite(cluster, plain, shared, cache):
    outcome = run_watched(cluster, plain, Suites(plain, shared).regression, "regression", cache)
    assert len(outcome.tests) == 231
    assert outcome.variants <= STOCK_VARIANTS


def test_storage_serves_the_primarys_pages_after_the_regression_suite(cluster, plain, shared):
    """The default caches keep every page as the primary wrote it."""
    cluster.allow_log(EXPECTED_IN_LOGS)
    primary = cluster.primary.restart(max_prepared_transactions=10)
    assert_as_upstream(Suites(plain, shared).regression(primary))
    stop_autovacuum(primary)
    for strategy in "wal_log", "file_copy":
        primary.sql(f"create database {strategy} template regression strategy {strategy}")
    for database in "regression", "wal_log", "file_copy":
        pages = compare_with_storage(primary, database)
        print(f"\n{pages} pages of {database} equal storage's")
        assert pages > 5000


@pytest.mark.parametrize("cache", ["0", "16MB"])
def test_isolation_suite(cluster, plain, shared, cache):
    outcome = run_watched(
        cluster, plain, Suites(plain, shared).isolation, "isolation_regression", cache
    )
    assert len(outcome.tests) > 100 and not outcome.variants


def make_variable(makefile, name):
    lines = re.findall(rf"^{name} *\+?= *(.*)", makefile.replace("\\\n", " "), re.M)
    return [word for line in lines for word in line.split() if "$(" not in word]


def test_contrib_suites(cluster, plain, shared):
    """Every module that is built and has a suite, each with the settings that it asks for."""
    cluster.allow_log(EXPECTED_IN_LOGS)
    cluster.run("tenant", "set", "default", "--history", "5s")
    suites, ran, failed = Suites(plain, shared), [], {}
    for path in sorted(pg_source().glob("contrib/*/Makefile")):
        folder, makefile = path.parent, path.read_text()
        built = [*suites.install.glob(f"lib/{folder.name}.so")]
        built += [*suites.install.glob(f"share/extension/{folder.name}.control")]
        lists = {kind: make_variable(makefile, kind) for kind in ("REGRESS", "ISOLATION")}
        if not built or not any(lists.values()):
            continue
        # pg_walinspect's looks for page images.
        settings = {"shared_buffers": "1MB", "flint.local_cache_size": 0, "full_page_writes": "on"}
        settings["max_prepared_transactions"] = 2
        for conf in re.findall(r"--temp-config \S+/(\S+)", makefile):
            found = re.findall(r"^([\w.]+) *= *'?([^'\n]*)", (folder / conf).read_text(), re.M)
            settings.update(found)
        if "archive_mode" in settings:
            refusal = cluster.error("endpoint", "start", "primary", "-c", "archive_mode=on")
            assert folder.name == "basic_archive" and 'cannot set "archive_mode"' in refusal
            continue
        cluster.run("endpoint", "delete", "primary")
        earlier = cluster.api("GET", "/branches/main")["settings"]
        cluster.api("PATCH", "/branches/main", {"settings": dict.fromkeys(earlier)})
        primary = cluster.start("primary", "--primary", **settings)
        let_in_the_server_itself(primary)
        for kind, tests in lists.items():
            options = [w for w in make_variable(makefile, f"{kind}_OPTS") if "--load" in w]
            if tests:
                arguments = [f"--dbname=contrib_{kind.lower()}", *options, *tests]
                arguments[0] = arguments[0].replace("regress", "regression")
                isolation = kind == "ISOLATION"
                outcome = suites.run(
                    primary, f"contrib/{folder.name}", *arguments, isolation=isolation
                )
                ran += outcome.tests
                failed |= {f"{folder.name}/{name}": diff for name, diff in outcome.failed.items()}
        primary.stop()
        cluster.check_logs()
    outcome.failed = failed
    assert_as_upstream(outcome)
    print(f"\n{len(ran)} tests of contrib passed")
    assert len(ran) > 150 and {"rewrite", "ondisk_startup"} <= set(ran), "with test_decoding's"


def test_regression_database_goes_in_and_comes_out(cluster, plain, shared):
    plain.allow_log(EXPECTED_IN_LOGS)
    source = plain.primary("source", stock_pg(), max_prepared_transactions=10)
    outcome = Suites(plain, shared).regression(source)
    assert not outcome.failed and outcome.variants >= STOCK_VARIANTS - FEATURES_OF_SOME_BUILDS

    cluster.run("import", "moved", "--from", source.url)
    primary = start_tenant(cluster, "moved")
    assert dump(primary, "regression") == dump(source, "regression")
    changes = [
        "update tenk1 set stringu1 = reverse(stringu1) where unique1 % 3 = 0",
        "delete from onek where unique1 % 2 = 0",
        "vacuum onek",
        "create table added as table tenk2",
        "create index on added (hundred)",
    ]
    for server in source, primary:
        server.sql(*changes, dbname="regression")

    exported = export(cluster, plain, primary, "--tenant", "moved").start()
    check = ["--heapallindexed", "--install-missing", "--all", "--maintenance-db", exported.url]
    assert dump(exported, "regression") == dump(primary, "regression")
    assert sorted(dump(exported, "regression")) == sorted(dump(source, "regression"))
    assert run("pg_amcheck", *check) == ""


def test_large_transfers_take_little_memory(cluster, plain, work_dir):
    source = plain.primary("source", stock_pg(), wal_level="minimal", max_wal_senders=0)
    source.sql(
        "create table t with (fillfactor = 10) as"
        " select k, repeat('x', 500) from generate_series(1, 140000) k"
    )
    assert source.value("select pg_relation_size('t')") > 1 << 30
    file = source.value("select pg_relation_filepath('t')")
    source.stop()

    assert peak_memory_mb(cluster.background("import", "big", "--from", source.dir)) < 256
    exporting = cluster.background("--tenant", "big", "export", work_dir / "out")
    assert peak_memory_mb(exporting) < 256
    with open(f"/proc/{cluster.process('controller')['pid']}/status") as status:
        [peak_kb] = [int(line.split()[1]) for line in status if line.startswith("VmHWM")]
    assert peak_kb < 256 << 10
    for name in file, f"{file}.1":
        assert filecmp.cmp(source.dir / name, work_dir / "out" / name, shallow=False)
