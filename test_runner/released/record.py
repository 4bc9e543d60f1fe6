"""Records the folder that a release writes, for test_released_data.py.

FLINT_DIST=RELEASE/dist PYTHONPATH=test_runner scripts/venv python -m released.record NAME
"""

import sys
import tarfile
import tempfile
from pathlib import Path

from fixtures.computes import upload
from fixtures.flint import Flint

TABLE = """create table t (k serial primary key, word text);
           insert into t (word) select md5(k::text) from generate_series(1, 2000) k"""


def fill(cluster: Flint) -> None:
    primary = cluster.primary.restart(max_prepared_transactions=2, work_mem="7MB")
    primary.sql(TABLE)
    cluster.start("reader", "--at", primary.flush_wal())
    cluster.run("branch", "create", "dormant")
    cluster.fork("child").sql("delete from t where k > 500")
    cluster.run("branch", "password", "main")
    primary = cluster.primary
    primary.sql("select pg_switch_wal()", "delete from t where k > 1500")
    upload(cluster)
    # Only the WAL has these.
    primary.sql("delete from t where k > 1000", "begin; delete from t; prepare transaction 'p'")
    cluster.start("replica")


def main(name: str) -> None:
    with tempfile.TemporaryDirectory() as parent:
        Path(parent).chmod(0o755)
        cluster = Flint(Path(parent) / "flint").up()
        try:
            fill(cluster)
        finally:
            cluster.close()
        paths = [path for path in cluster.dir.rglob("*") if "logs" not in path.parts]
        # Copies of one file lie side by side, so that they compress to nothing.
        paths.sort(key=lambda path: (path.is_file(), path.suffix, path.stat().st_size))
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz", preset=9) as tar:
            for path in paths:
                tar.add(path, path.relative_to(cluster.dir), recursive=False)


if __name__ == "__main__":
    main(sys.argv[1])
