"""Stock `pg_basebackup` on a branch's WAL URL. `moving_in/long_base_backup.py` has its options."""

import re

from fixtures.backups import back_up, prepared, refusal, verify
from fixtures.paths import stock_pg
from fixtures.transfer import dump


def test_a_base_backup_starts_as_a_primary_and_as_a_standby(cluster, plain, work_dir):
    primary, url = cluster.primary, cluster.wal_url()
    primary.sql(
        "create table t as select generate_series(1, 10000) k",
        "checkpoint",
        "select pg_switch_wal()",
        "insert into t values (0)",
    )
    alone, standby = plain.new("alone", stock_pg()), plain.new("standby", stock_pg())
    said = back_up(url, "-D", alone.dir, "--progress", "--verbose")
    assert "created temporary replication slot" in said
    assert re.search(r"\d+/\d{5} kB \(100%\), 1/1 tablespace", said), said
    back_up(url, "-D", standby.dir, "-R", "-X", "fetch")
    verify(alone.dir)
    verify(standby.dir)
    assert dump(prepared(alone, primary).start()) == dump(primary)
    alone.sql("insert into t values (-1)")

    primary.sql("insert into t values (-2)")
    prepared(standby, primary).start(wait=False).wait_for_log("ready to accept read-only")
    standby.catch_up(primary)
    assert standby.value("select min(k) from t") == -2

    target = ("-D", work_dir / "refused")
    for flags, complaint in [
        ((*target, "--incremental", alone.dir / "backup_manifest"), "take a full one"),
        ((*target, "--compress=server-gzip"), "--compress=client-"),
        (("--target=server:/tmp/backup", "-X", "fetch"), "leave out --target"),
    ]:
        assert complaint in refusal(url, *flags)
    assert not target[1].exists()
