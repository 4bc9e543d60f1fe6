"""Extra Debian packages in the image and in the chart, from a repository that the test makes."""

import secrets
import shutil
from pathlib import Path

import pytest
import yaml

from fixtures.images import base_image, output
from fixtures.paths import ROOT

pytestmark = pytest.mark.timeout(1800)

PACKAGE = "postgresql-18-pgvector"
BASE = """
FROM {}
COPY repository /repository
RUN echo 'deb [trusted=yes] file:/repository ./' >/etc/apt/sources.list
"""
USE_VECTOR = """
flint up >/dev/null
psql "$(flint endpoint url primary)" -qAt -c 'create extension vector' \
    -c "select '[0,0]'::vector <-> '[3,4]', pg_jit_available()"
grep -c 'computes run in sandboxes' /data/logs/agent-1.log
"""


def write_package(folder, name, fields=""):
    (folder / name / "DEBIAN").mkdir(parents=True)
    usual = "Version: 1\nArchitecture: all\nMaintainer: none\nDescription: for a test\n"
    (folder / name / "DEBIAN/control").write_text(f"Package: {name}\n{usual}{fields}")
    output("dpkg-deb", "--root-owner-group", "--build", folder / name, folder / "repository")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Gives a function that makes the image, where apt has pgvector laid out as Debian's is."""
    folder, built = (
        tmp_path_factory.mktemp("packages"),
        Path(output(ROOT / "scripts/stock-extensions")),
    )
    (folder / "repository").mkdir()
    shutil.copytree(built / "lib", folder / PACKAGE / "usr/lib/postgresql/18/lib")
    shutil.copytree(built / "share", folder / PACKAGE / "usr/share/postgresql/18")
    write_package(folder, PACKAGE, "Depends: postgresql-18\n")
    write_package(folder, "postgresql-18")
    (folder / "repository/Packages").write_text(
        output("dpkg-scanpackages", ".", cwd=folder / "repository") + "\n"
    )
    (folder / "Dockerfile").write_text(BASE.format(base_image()))
    names = [f"flint-test:{secrets.token_hex(4)}"]
    output("docker", "build", "--tag", names[0], folder)

    def image(packages):
        names.append(f"flint-test:{secrets.token_hex(4)}")
        variables = f"BASE={names[0]}", f"IMAGE={names[-1]}", f"EXTRA_PACKAGES={packages}"
        output("make", "image", *variables, cwd=ROOT)
        return names[-1]

    yield image
    output("docker", "image", "rm", *reversed(names))


def docker_run(*arguments):
    confined = "--network=none", "--cap-drop=ALL", "--security-opt=no-new-privileges"
    return output("docker", "run", "--rm", *confined, *arguments)


def use_vector(image, *flags):
    unconfined = "--security-opt=seccomp=unconfined", "--security-opt=apparmor=unconfined"
    return docker_run(*unconfined, *flags, image, "sh", "-ec", USE_VECTOR).split()


def test_image_has_the_packages_that_it_is_given(build):
    assert use_vector(build(f"{PACKAGE}, postgresql-18")) == ["5|t", "1"]


def test_charts_init_container_gives_the_packages_to_the_service(build, work_dir):
    """Docker runs the two containers as the chart describes them."""
    helm = f"{output(ROOT / 'scripts/kubernetes', 'helm')}/bin/helm"
    values = f"--set=image.repository=flint,objectStore.url=s3://bucket,extraPackages[0]={PACKAGE}"
    objects = yaml.safe_load_all(output(helm, "template", ROOT / "deploy/helm/flint", values))
    sets = [it for it in objects if it["kind"] == "StatefulSet"]
    [pod] = [it["spec"]["template"]["spec"] for it in sets if "compute" in it["metadata"]["name"]]
    [first], image = pod["initContainers"], build("")

    rights = first["securityContext"]
    flags = [f"--cap-add={it}" for it in rights["capabilities"]["add"]]
    flags += [f"--volume={work_dir}:{it['mountPath']}" for it in first["volumeMounts"]]
    docker_run(f"--user={rights['runAsUser']}", *flags, image, *first["command"])
    mounts = [it for it in pod["containers"][0]["volumeMounts"] if it["name"] == "packages"]
    flags = [f"--volume={work_dir}/{it['subPath']}:{it['mountPath']}:ro" for it in mounts]
    assert use_vector(image, *flags) == ["5|t", "1"]
