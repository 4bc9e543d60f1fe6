"""What each release has written opens in this build. record.py made the archives."""

import shutil
import subprocess
from pathlib import Path

import pytest

COUNT = "select count(*) from t where word = md5(k::text)"


@pytest.mark.parametrize("kept", ["folder", "object store"])
@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name
)
def test_released_data_opens_whole(flint, work_dir, archive, kept):
    flint.dir.mkdir(mode=0o711)
    subprocess.run(["tar", "-xpf", archive, "--no-same-owner", "-C", flint.dir], check=True)
    if kept == "folder":
        cluster = flint.up()
    else:
        shutil.move(flint.dir / "objects", work_dir / "objects")
        shutil.rmtree(flint.dir)
        cluster = flint.up("--object-store", work_dir / "objects")

    cluster.start("dormant", "--primary", "--branch", "dormant")
    rows = {"primary": 1000, "replica": 1000, "reader": 2000, "child": 500, "dormant": 2000}
    assert {name: cluster.endpoint(name).value(COUNT) for name in rows} == rows
    primary = cluster.primary
    assert primary.value("show work_mem") == "7MB"
    primary.sql("commit prepared 'p'", "insert into t (word) values ('new')")

    cluster.down()
    [(key, word)] = cluster.up().endpoint("replica").sql("table t")
    assert key > 2000 and word == "new"
