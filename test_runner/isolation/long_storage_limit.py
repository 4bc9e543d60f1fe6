"""The ways back from the storage limit that drop no table."""

import psycopg
import pytest

from fixtures.history import up_with_quick_uploads
from fixtures.wait import wait_until

UPDATE = """update t set filler = (select string_agg(md5(random()::text || k || g), '')
            from generate_series(1, 50) g)"""


def test_deleting_a_branch_or_shortening_the_history_ends_the_refusal(flint):
    cluster = up_with_quick_uploads(flint)
    cluster.allow_log("storage limit")
    main = cluster.primary
    main.sql("create table t as select k, '' filler from generate_series(1, 2000) k")
    cluster.run("tenant", "set", "default", "--storage=128MB")

    def fill_history(primary):
        with pytest.raises(psycopg.errors.DiskFull):
            for _ in range(200):
                primary.sql(UPDATE, "vacuum (truncate off) t")
                cluster.api("GET", "/usage")

    def writes():
        return main.sql("delete from t where k = 1", "insert into t values (1) returning k")

    child = cluster.fork("child")
    fill_history(child)
    with pytest.raises(psycopg.errors.DiskFull):
        writes()
    child.delete()
    cluster.run("branch", "delete", "child")
    wait_until(writes, "writes without the branch", 20, despite=(psycopg.errors.DiskFull,))

    fill_history(main)
    cluster.run("tenant", "set", "default", "--history=0s")
    wait_until(writes, "writes with less history", 60, despite=(psycopg.errors.DiskFull,))
