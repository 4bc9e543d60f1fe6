"""What the `flint` command tells its user, and what it takes from them."""

import subprocess

from fixtures.paths import BIN, stock_pg
from fixtures.transfer import start_tenant


def test_start_says_that_an_endpoint_is_new_and_names_a_near_match(cluster):
    def said(name):
        return cluster.run("endpoint", "start", name).stderr.strip()

    new = 'is a new replica of branch "main"'
    assert said("primry") == f'endpoint "primry" {new}; did you mean "primary"?'
    assert said("reports") == f'endpoint "reports" {new}'
    assert said("primry") == said("primary") == ""


def test_up_points_at_the_branch_if_it_has_a_primary(cluster):
    cluster.start("second")
    cluster.run("endpoint", "promote", "second")
    assert "$(flint branch url main --write)" in cluster.run("up").stderr
    cluster.run("tenant", "delete", "default")
    assert "`flint status`" in cluster.run("up").stderr
    cluster.down()
    assert "`flint up` starts the controller" in cluster.error("tenant", "list")


def test_durations_and_times_as_people_type_them(cluster):
    for typed, shown in ("3650d", "3650days"), ("7D", "7days"), ("24H", "1day"), ("25h", "1day 1h"):
        assert f"  {shown}  " in cluster.run("tenant", "set", "default", "--history", typed).stdout
    assert "minutes or months" in cluster.error("tenant", "set", "default", "--history", "1M")
    assert "minutes or months" in cluster.error("branch", "create", "b", "--at", "10M ago")

    # The controller's complaint about this early time shows how it has read it.
    for locale, *flags in ["C"], ["en_US.UTF-8"], ["C", "-R"], ["C", "-Iseconds"]:
        date = ["date", "--date=2001-07-01 12:00Z", *flags]
        time = subprocess.check_output(date, env={"LC_ALL": locale, "TZ": "CET-1CEST"}, text=True)
        assert "2001-07-01T12:00:00Z" in cluster.error("branch", "create", "b", "--at", time)


def test_help_has_the_global_flags_under_their_own_heading():
    for command, flag in (["up"], "--agents"), (["endpoint", "start"], "--branch"):
        text = subprocess.check_output([BIN / "flint", *command, "--help"], text=True)
        own, shared = text.split("Global options:")
        assert flag in own
        assert all(it in shared and it not in own for it in ["--dir", "--tenant", "--json"])


def test_status_shows_a_tenants_token_its_own_part(cluster):
    cluster.run("tenant", "create", "shop")
    start_tenant(cluster, "shop", "till")
    env = {"FLINT_TOKEN": cluster.json("token", "create", "t", "--tenant", "shop")["secret"]}
    command = [BIN / "flint", "--api", cluster.status()["api"], "status", "--tenant"]
    own = subprocess.check_output([*command, "shop"], env=env, text=True)
    assert own.startswith("ENDPOINT") and "till" in own and "primary" not in own
    other = subprocess.run([*command, "default"], env=env, capture_output=True, text=True)
    assert other.stdout == "" and 'tenant "shop"' in other.stderr


def test_import_reads_configuration_files_as_postgres_does(cluster, plain, work_dir):
    source = plain.primary("source", stock_pg())
    source.stop()
    # When the tests run as root, the user that runs Postgres cannot read this folder.
    (private := work_dir / "private").mkdir(mode=0o700)
    (private / "1.conf").write_text("my.order = 1\nmy.size 4MB#comment\r\n#my.size = 5\n\n")
    (private / "2.conf").write_text("my.order = 2\n  TimeZone = 'Asia/Tokyo'\t# comment")
    (private / "3.conf").write_text(r"my.note='it''s \' # \\ \101'" + "\nsearch_path = ''")
    (private / "._1.conf").write_bytes(b"\0\5\26\7")
    (private / "old.conf").mkdir()
    source.configure(include_dir=private, include_if_exists="missing.conf")
    cluster.run("import", "moved", "--from", source.dir)
    settings = cluster.json("--tenant", "moved", "branch", "list")[0]["settings"]
    names = ["my.order", "my.size", "timezone", "my.note", "search_path"]
    assert [settings[name] for name in names] == ["2", "4MB", "Asia/Tokyo", r"it's ' # \ A", ""]

    (private / "4.conf").write_text("\na = 'unfinished\n")
    error = cluster.error("import", "broken", "--from", source.dir)
    assert "4.conf: line 2 has a syntax error" in error
