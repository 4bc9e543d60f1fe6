"""Popular extensions, built for stock Postgres, and their own test suites."""

import os
import re
import shutil
import subprocess
from urllib.parse import urlsplit

import pytest

from fixtures.images import output
from fixtures.paths import ROOT, stock_pg
from fixtures.transfer import start_tenant
from fixtures.upstream import EXPECTED_IN_LOGS
from fixtures.wait import wait_until

pytestmark = pytest.mark.timeout(1800)

VECTORS = """insert into items
             select n, array(select sin(n * d * d) from generate_series(1, 16) as d)
             from generate_series({}, {}) as n"""
NEAREST = """select array(select id from items order by embedding <-> probe.embedding limit 10)
             from items as probe where id % 100 = 1 order by id"""


@pytest.fixture
def extensions(work_dir):
    """A copy, because the Postgres user may not be able to reach the build cache."""
    return shutil.copytree(output(ROOT / "scripts/stock-extensions"), work_dir / "extensions")


@pytest.fixture
def paths(extensions):
    return {
        "extension_control_path": f"$system:{extensions}/share",
        "dynamic_library_path": f"$libdir:{extensions}/lib",
    }


@pytest.fixture
def cluster(flint, paths):
    return flint.configure(**paths).up()


@pytest.fixture
def servers(cluster, plain, paths):
    """Stock Postgres and Flint, with the same files of extensions."""
    settings = {"max_locks_per_transaction": 256, "allow_in_place_tablespaces": "on"}
    plain.allow_log(EXPECTED_IN_LOGS)
    cluster.allow_log(EXPECTED_IN_LOGS)
    stock = plain.primary("stock", stock_pg(), **paths, **settings)
    return stock, cluster.primary.restart(**settings)


def nearest(server):
    assert "items_embedding_idx" in str(server.sql(f"explain {NEAREST}"))
    return [ids for (ids,) in server.sql(NEAREST)]


def test_pgvector_gives_the_same_answers_everywhere(cluster):
    # So that pages of the index leave the caches, and come back from storage
    small = {"shared_buffers": "2MB", "flint.local_cache_size": 0}
    primary = cluster.primary.restart(**small)
    follower = cluster.start("follower")
    primary.sql(
        "create extension vector",
        "create table items (id int primary key, embedding vector(16))",
        VECTORS.format(1, 6000),
        "set min_parallel_table_scan_size = 0",
        "create index on items using hnsw (embedding vector_l2_ops)",
        VECTORS.format(6001, 7000),
        "delete from items where id % 10 = 0",
        "vacuum analyze items",
    )
    answers = nearest(primary)
    exact = primary.sql("set enable_indexscan = off", NEAREST)
    found = sum(len({*ids} & {*best}) for ids, (best,) in zip(answers, exact, strict=True))
    assert len(answers) == 70 and found > 0.9 * 700

    follower.catch_up(primary)
    assert nearest(follower) == answers
    assert nearest(cluster.start("replica")) == answers
    branch = cluster.fork("child")
    assert nearest(branch) == answers
    branch.sql("delete from items where id % 2 = 0", "vacuum items")
    assert all(it % 2 for ids in nearest(branch) for it in ids)
    assert nearest(primary.restart()) == answers


def test_stock_cluster_with_pgvector_is_imported(cluster, plain, paths):
    source = plain.primary("source", stock_pg(), **paths)
    source.sql(
        "create extension vector",
        "create table items (id int primary key, embedding vector(16))",
        VECTORS.format(1, 3000),
        "create index on items using hnsw (embedding vector_l2_ops)",
        "analyze items",
    )
    cluster.run("import", "moved", "--from", source.url)
    assert nearest(start_tenant(cluster, "moved")) == nearest(source)


def client(server, extensions, *command, **options):
    url = urlsplit(server.url)
    environment = {
        "PATH": f"{extensions}/bin:{stock_pg()}/bin:{os.defpath}",
        "PGHOST": "127.0.0.1",
        "PGPORT": str(url.port),
        "PGUSER": "postgres",
        "PGPASSWORD": url.password or "",
    }
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


def test_pg_partman_suite_passes_as_on_stock(servers, extensions):
    """These are the folders whose tests need no step by hand, and no fixed wait."""
    tests = extensions / "src/pg-partman/test"
    folders = ".", "test_pg17plus", "test_no_search_path", "test_tablespace"
    files = [file for folder in folders for file in sorted((tests / folder).glob("*.sql"))]

    def run_suite(server):
        server.sql(
            "create extension pgtap",
            "create schema partman",
            "create extension pg_partman schema partman",
            "create tablespace mytablespace location ''",
        )
        results = {}
        for file in files:
            done = client(server, extensions, "psql", "-XAtq", "-f", file)
            results[file.name] = re.findall(r"^(?:not )?ok \d+", done.stdout, re.M)
            assert done.returncode == 0 and results[file.name], f"{file}: {done.stderr[-900:]}"
        return results

    on_stock, on_flint = map(run_suite, servers)
    assert on_flint == on_stock and len(files) > 30
    # A few count rows by the calendar, and fail on stock too on some dates.
    every = [f"{name}: {result}" for name, results in on_flint.items() for result in results]
    failed = [it for it in every if "not ok" in it]
    print(f"\n{len(every)} tests in {len(files)} files; these fail on both: {failed}")
    assert len(failed) < 10


def test_pg_partmans_worker_is_preloaded_from_the_operators_folder(cluster):
    cluster.primary.sql(
        "create extension pg_partman",
        "create table t (id int not null) partition by range (id)",
        "select create_parent('public.t', 'id', '10')",
        "insert into t values (45)",
    )
    worker = {"pg_partman_bgw.dbname": "postgres", "pg_partman_bgw.role": "postgres"}
    primary = cluster.primary.restart(shared_preload_libraries="pg_partman_bgw", **worker)
    wait_until(lambda: primary.value("select to_regclass('t_p80')"), "a new partition")


def test_pg_repack_suite_passes_as_on_stock(servers, extensions, cluster):
    source = extensions / "src/pg-repack/regress"
    tests = re.findall(r"^REGRESS := (.*)", (source / "Makefile").read_text(), re.M)[0].split()
    # One test logs in as a role that has no password.
    (servers[1].dir / "pg_hba.conf").write_text("host all all 127.0.0.1/32 trust\n")
    servers[1].sql("select pg_reload_conf()")

    def run_suite(server):
        for name in "testts", "1testts", "test ts", 'test""ts':
            server.sql(f"create tablespace \"{name}\" location ''")
        pg_regress = stock_pg() / "lib/pgxs/src/test/regress/pg_regress"
        flags = ["--bindir=", "--dbname=contrib_regression"]
        done = client(server, extensions, pg_regress, *flags, *tests, cwd=source)
        diffs = source / "regression.diffs"
        assert done.returncode == 0, diffs.read_text() if diffs.exists() else done.stderr
        return {name: (source / f"results/{name}.out").read_text() for name in tests}

    on_stock, on_flint = map(run_suite, servers)
    assert on_flint == on_stock and len(tests) == 11
