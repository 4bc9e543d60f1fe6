"""The tarball and the install each do the main job on their own."""

import os
import subprocess

import pytest

from fixtures.flint import Flint
from fixtures.paths import ROOT

MAIN_JOB = """
set -eu
for folder; do mount -t tmpfs gone "$folder"; done
flint up
psql "$(flint endpoint url primary)" -qc 'create table t as select 42'
psql "$(flint endpoint start replica)" -Atc 'select pg_is_in_recovery(), * from t'
"""


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("way", ["package", "install"])
def test_main_job_with_the_checkout_and_the_build_cache_gone(way, work_dir):
    if way == "package":
        output("tar", "xzf", output("make", "-s", "package", cwd=ROOT).split()[-1], "-C", work_dir)
        home = programs = work_dir / "flint"
    else:
        output("make", "-s", "install", f"PREFIX={work_dir}/prefix", cwd=ROOT)
        home, programs = work_dir / "prefix/lib/flint", work_dir / "prefix"
    assert all(path.resolve().is_relative_to(home) for path in home.rglob("*"))

    cache = output("bash", "-c", '. scripts/env.sh && echo "$CACHE"', cwd=ROOT).strip()
    flint = Flint(work_dir / "data", programs / "bin")
    environment = {
        "PATH": f"{programs}/bin:{home}/pgsql/bin:{os.defpath}",
        "FLINT_DIR": str(flint.dir),
    }
    try:
        command = ["unshare", "--mount", "sh", "-c", MAIN_JOB, "-", ROOT, cache]
        assert output(*command, env=environment, cwd="/") == "t|42\n"
    finally:
        flint.close()
