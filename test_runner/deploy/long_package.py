"""The tarball and the install each do the main job on their own, and have all that they cite."""

import os
import re
import secrets
import subprocess

import pytest

from fixtures.flint import Flint
from fixtures.images import base_image
from fixtures.paths import ROOT, pg_source

MAIN_JOB = """
set -eu
for folder; do mount -t tmpfs gone "$folder"; done
flint up
psql "$(flint endpoint url primary)" -qc 'create table t as select 42'
psql "$(flint endpoint start replica)" -Atc 'select pg_is_in_recovery(), * from t'
"""


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def tarball():
    return output("make", "-s", "package", cwd=ROOT).split()[-1]


@pytest.fixture(scope="module")
def unpacked(tarball, tmp_path_factory):
    """The package's folder, as a user with a strict umask gets it."""
    folder = tmp_path_factory.mktemp("package")
    output("tar", "xzf", tarball, "--no-same-permissions", "-C", folder, umask=0o077)
    return folder / "flint"


def test_every_link_in_the_packaged_manual_resolves(unpacked):
    links = [
        (page, target)
        for page in unpacked.rglob("*.md")
        for target in re.findall(r"\]\(([^)#:\s]+)(?:#[^)]*)?\)", page.read_text())
    ]
    assert len(links) > 100
    assert [it for it in links if not (it[0].parent / it[1]).exists()] == []
    deployment = output("git", "ls-files", "deploy", cwd=ROOT).splitlines()
    for name in ["docker-compose.yml", ".env.example", *deployment]:
        assert (unpacked / name).read_bytes() == (ROOT / name).read_bytes()


def test_every_shipped_library_and_linked_crate_has_its_notice(unpacked):
    notices = (unpacked / "NOTICES").read_text()
    works = dict(it.split("\n", 1) for it in notices.split(f"\n{'=' * 100}\n")[1:])
    assert all(re.search(r"^--- .* ---\n\s*\S", text, re.M) for text in works.values())
    assert (pg_source() / "COPYRIGHT").read_text() in notices
    assert any(title.startswith("The Rust standard library") for title in works)
    assert "The LevelDB Authors" in notices

    named = ", ".join(re.findall(r"^Files: (.*)", notices, re.M)).split(", ")
    assert {f"lib/{it.name}" for it in unpacked.glob("lib/*")} <= {*named}

    # The programs have the paths of their crates' files, for the messages of panics.
    programs = [*unpacked.glob("bin/*"), unpacked / "pgsql/bin/flint-guard"]
    path = re.compile(rb"registry/src/[^/\0]+/([\w-]+?)-(\d+\.\d+\.\d+[\w.+-]*)/")
    crates = {b" ".join(it).decode() for file in programs for it in path.findall(file.read_bytes())}
    assert len(crates) > 50
    assert {it for it in crates if f"The crate {it}" not in works} == set()


@pytest.mark.timeout(1800)
def test_the_package_alone_makes_an_image_without_the_secrets_beside_it(unpacked):
    (unpacked / ".env").write_text("AWS_SECRET_ACCESS_KEY=secret\n")
    image = f"flint-test:{secrets.token_hex(4)}"
    output("docker", "build", f"--build-arg=BASE={base_image()}", "--tag", image, unpacked)
    try:
        script = "flint-pageserver --version && postgres --version && ls -A /opt/flint"
        found = output("docker", "run", "--rm", "--network=none", image, "sh", "-c", script).split()
    finally:
        output("docker", "image", "rm", image)
    assert "NOTICES" in found and ".env" not in found


@pytest.mark.parametrize("way", ["package", "install"])
def test_main_job_with_the_checkout_and_the_build_cache_gone(way, work_dir, tarball):
    if way == "package":
        output("tar", "xzf", tarball, "-C", work_dir)
        home = programs = work_dir / "flint"
    else:
        output("make", "-s", "install", f"PREFIX={work_dir}/prefix", cwd=ROOT)
        home, programs = work_dir / "prefix/lib/flint", work_dir / "prefix"
    assert all(path.resolve().is_relative_to(home) for path in home.rglob("*"))
    assert (home / "NOTICES").stat().st_size > 0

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
