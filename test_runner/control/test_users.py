"""A copy of dist/ under a home directory of mode 0700, run by root and by an ordinary user."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from fixtures.flint import Flint
from fixtures.paths import BIN, DIST, PATCHED_PG, as_postgres_user, give_to_postgres_user


@pytest.fixture
def home(work_dir):
    home = work_dir / "a home"
    home.mkdir(mode=0o700)
    shutil.copytree(BIN, home / "dist/bin")
    shutil.copytree(DIST / "lib", home / "dist/lib")
    skip = shutil.ignore_patterns("include")
    shutil.copytree(PATCHED_PG, home / "dist/pgsql", symlinks=True, ignore=skip)
    return home


def credentials(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    fields = {name: rest.split() for name, _, rest in (line.partition(":") for line in lines)}
    return set(fields["Uid"]), fields["Groups"]


def exercise(flint):
    primary = flint.up().primary
    # Reading an index back needs a redo process, and the function a library of the install.
    primary.sql("create table t (n int primary key)", "insert into t values (7)")
    assert flint.start("replica").value("select n from t where n = 7") == 7
    primary.sql("do $$ begin end $$")
    return primary


def test_as_an_ordinary_user(home):
    give_to_postgres_user(home)
    flint = Flint(home / "flint", home / "dist/bin", **as_postgres_user())
    with contextlib.closing(flint):
        primary = exercise(flint)
        assert primary.dir.is_relative_to(flint.dir)
        assert primary.value("select setting from pg_config where name = 'BINDIR'") == str(
            home / "dist/pgsql/bin"
        )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root runs Postgres as another user")
def test_as_root(home, work_dir):
    annexes = work_dir / "var-tmp"
    annexes.mkdir()
    annexes.chmod(0o1777)
    environment = {"FLINT_ANNEX_ROOT": str(annexes), "PGPORT": "not a port"}
    options = {"env": environment, "umask": 0o077, "extra_groups": [0, 4]}
    flint = Flint(home / "flint", home / "dist/bin", **options)
    with contextlib.closing(flint):
        primary = exercise(flint)
        [uid], groups = credentials(primary.pid)
        assert int(uid) in range(1_900_000_000, 2_100_000_000) and groups == []
        assert primary.dir.is_relative_to(annexes)

        computes = flint.processes("compute")
        flint.kill("agent")
        assert flint.up().processes("compute") == computes

        # A cleaner empties /var/tmp, and someone else takes the names.
        flint.kill()
        squatted = set(annexes.iterdir())
        for annex in squatted:
            shutil.rmtree(annex)
            annex.mkdir()
            give_to_postgres_user(annex)
        assert flint.up().primary.value("table t") == 7
        assert not any(list(annex.iterdir()) for annex in squatted)

        flint.down()
        assert set(annexes.iterdir()) == squatted
    assert home.stat().st_mode & 0o777 == 0o700
