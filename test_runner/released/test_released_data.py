"""What each release has written opens in this build. record.py made the archives."""

import random
import secrets
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from fixtures.history import megabytes
from fixtures.pageserver import PageServer
from fixtures.passwords import files_with, password_of
from fixtures.seeds import SEED
from fixtures.wait import wait_until

COUNT = "select count(*) from t where word = md5(k::text)"


def clear_passwords(folder, scratch):
    """What a release that did not encrypt passwords has stored. Opening the files changes them."""
    shutil.copytree(folder / "controller", scratch)
    with closing(sqlite3.connect(scratch / "controller.db")) as db:
        is_encrypted = db.execute("pragma user_version").fetchone()[0] >= 4
        return (
            [] if is_encrypted else [it for (it,) in db.execute("select password from passwords")]
        )


@pytest.mark.parametrize("kept", ["folder", "object store"])
@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name
)
def test_released_data_opens_whole(flint, work_dir, archive, kept):
    flint.dir.mkdir(mode=0o711)
    subprocess.run(["tar", "-xpf", archive, "--no-same-owner", "-C", flint.dir], check=True)
    passwords = clear_passwords(flint.dir, work_dir / "controller")
    backups = (flint.dir if kept == "folder" else work_dir) / "objects/v1/controller"
    if kept == "folder":
        cluster = flint.up()
    else:
        shutil.move(flint.dir / "objects", work_dir / "objects")
        shutil.rmtree(flint.dir)
        cluster = flint.up("--object-store", work_dir / "objects")

    wait_until(lambda: not files_with(passwords, backups), "the backups in the clear to go")
    assert files_with(passwords, cluster.dir / "controller") == []

    cluster.start("dormant", "--primary", "--branch", "dormant")
    rows = {"primary": 1000, "replica": 1000, "reader": 2000, "child": 500, "dormant": 2000}
    assert {name: cluster.endpoint(name).value(COUNT) for name in rows} == rows
    assert not passwords or {password_of(cluster.endpoint(name)) for name in rows} == {*passwords}
    primary = cluster.primary
    assert primary.value("show work_mem") == "7MB"
    primary.sql("commit prepared 'p'", "insert into t (word) values ('new')")

    cluster.down()
    [(key, word)] = cluster.up().endpoint("replica").sql("table t")
    assert key > 2000 and word == "new"


@pytest.mark.parametrize("kept", ["folder", "object store"])
def test_a_migration_that_is_killed_again_and_again_loses_nothing(flint, work_dir, kept):
    flint.dir.mkdir(mode=0o711)
    archive = Path(__file__).with_name("bd87a87.tar.xz")
    subprocess.run(["tar", "-xpf", archive, "--no-same-owner", "-C", flint.dir], check=True)
    server = PageServer(work_dir, secrets.token_hex(24))
    server.dir, server.object_store = flint.dir / "pageserver-1", flint.dir / "objects"
    if kept == "object store":
        flint.wipe("pageserver-1")
    # Only the old versions can then bring the tenant back.
    for tar in server.object_store.glob("v1/tenants/*/first-state/*.tar"):
        tar.unlink()

    # Each run is killed a little later than the last, from before it serves until it is done.
    dice, life = random.Random(SEED), 0.01
    while any(server.object_store.glob("v1/pageservers/*")):
        assert life < 10
        server.spawn(server.command())
        time.sleep(life)
        server.kill()
        life *= dice.uniform(1.1, 1.5)
    server.start().call("POST", "/v1/upload")
    wait_until(lambda: megabytes(server.dir / "store") < 1, "the old versions to go")
    server.close()

    flint.wipe("pageserver-1")
    rows = {"primary": 1000, "replica": 1000, "reader": 2000, "child": 500}
    flint.up()
    assert {name: flint.endpoint(name).value(COUNT) for name in rows} == rows
