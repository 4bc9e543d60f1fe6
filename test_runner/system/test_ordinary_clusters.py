"""Clusters and extensions as they are found in the wild."""

import subprocess

from fixtures.paths import PATCHED_PG
from fixtures.sample_module import build_sample_module, declare
from fixtures.transfer import start_tenant

WORDS = "select string_agg(word, '' order by word) from t"


def test_cluster_with_en_us_and_xml_and_uuids_answers_on_primary_and_replica(cluster, plain):
    source = plain.primary("source", locale="en_US.UTF-8")
    source.sql(
        'create extension "uuid-ossp"',
        "create table t (id uuid default uuid_generate_v1mc(), word text unique, doc xml)",
        "insert into t (word, doc) values ('B', '<n>1</n>'), ('a', '<n>2</n>')",
    )
    cluster.run("import", "moved", "--from", source.url)
    primary = start_tenant(cluster, "moved")
    primary.sql("insert into t (word, doc) values ('c', '<n>4</n>')")
    for server in primary, start_tenant(cluster, "moved", "replica"):
        assert server.value(WORDS) == "aBc"
        total = "select sum((xpath('/n/text()', doc))[1]::text::int), count(distinct id) from t"
        assert server.sql(total) == [(7, 3)]
        assert server.value("select uuid_generate_v4() is not null")


def test_import_names_the_locale_that_is_missing(cluster, plain):
    source = plain.primary("source")
    source.stop()
    source.configure(lc_monetary="xx_YY.UTF-8")
    error = cluster.error("import", "moved", "--from", source.dir)
    assert "xx_YY.UTF-8" in error and "locales-all" in error and "postgresql.conf" not in error


def test_import_asks_the_compute_hosts(cluster, plain):
    """This machine has the locale, and the agent is given a view of it that has not."""
    source = plain.primary("source", locale="sv_SE.UTF-8")
    with cluster.restarted("agent-1") as command:
        hide = 'mount -t tmpfs none /usr/lib/locale/sv_SE.utf8 && exec "$@"'
        command[:0] = ["unshare", "--mount", "sh", "-c", hide, "-"]
    cluster.up()
    error = cluster.error("import", "moved", "--from", source.url)
    assert 'compute host "agent-1" lacks the locale "sv_SE.UTF-8"' in error
    assert "moved" not in cluster.run("tenant", "list").stdout


def test_import_takes_what_export_wrote_unless_it_is_cut_short(cluster, work_dir):
    primary = cluster.primary.restart(max_connections=150)
    primary.sql("create table t as select 'a' as word", "checkpoint", "insert into t values ('b')")
    cluster.run("export", folder := work_dir / "export")
    cluster.run("import", "back", "--from", folder)
    assert start_tenant(cluster, "back").value(WORDS) == "ab"

    max((folder / "pg_wal").glob("0*")).unlink()
    assert "the export is incomplete" in cluster.error("import", "short", "--from", folder)


def test_library_that_links_libpq_gets_ours_and_replicas_stream(cluster, shared):
    library = build_sample_module(shared)
    assert str(PATCHED_PG) not in subprocess.check_output(["ldd", library], text=True)
    primary = cluster.primary
    primary.sql(declare(library, "libpq_version"))
    replica = cluster.start("replica", shared_preload_libraries=library)
    assert replica.value("select libpq_version()") >= 180000
    primary.sql("create table t as select 1")
    replica.catch_up(primary)
