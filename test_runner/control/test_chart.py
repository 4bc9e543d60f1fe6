"""What the chart refuses, and that its objects hang together. `make test-kubernetes` runs it."""

import shutil
import subprocess

import pytest
import yaml

from fixtures.images import output
from fixtures.paths import ROOT

LEAST = "image.repository=flint,objectStore.url=s3://bucket/prefix"


@pytest.fixture(scope="module")
def template():
    if not shutil.which("micromamba"):
        pytest.skip("Helm needs micromamba")
    helm = f"{output(ROOT / 'scripts/kubernetes', 'helm')}/bin/helm"

    def run(*settings, name="flint", file=""):
        flags = ["--values=-", *(f"--set={it}" for it in settings)]
        command = [helm, "template", name, ROOT / "deploy/helm/flint", *flags]
        return subprocess.run(command, input=file, capture_output=True, text=True)

    return run


def pods(done):
    assert done.returncode == 0, done.stderr
    sets = [it for it in yaml.safe_load_all(done.stdout) if it["kind"] == "StatefulSet"]
    return {it["metadata"]["name"].split("-")[-1]: it["spec"]["template"]["spec"] for it in sets}


@pytest.mark.parametrize(
    "setting, named",
    [
        ("image.repository=", "image.repository must name"),
        ("objectStore.url=", "objectStore.url must name"),
        ("objectStore.url=/a/folder", "/objectStore/url"),
        ("objectStore.url=s3://key:secret@bucket", "/objectStore/url"),
        ("safekeeper.replicas=2", "/safekeeper/replicas"),
        ("compute.replica=5", "'replica' not allowed"),
        ("extraPackages[0]=two words", "/extraPackages/0"),
        ("router.address=db.example.com", "/router/address"),
    ],
)
def test_a_mistake_is_named(template, setting, named):
    assert named in template(LEAST, setting).stderr


def test_scaling_changes_no_pod(template):
    usual = pods(template(LEAST))
    assert pods(template(LEAST, *(f"{part}.replicas=5" for part in usual))) == usual


def test_values_as_people_write_them(template):
    file = """
        image: {tag: 20270102}
        extraPackages: [postgresql-18-cron, postgresql-18-pgvector=0.8.1-2.pgdg12+1]
        pageserver: {env: {FLINT_DISK_MEGABYTES: 2000000, FLINT_LOG: "a: b, #c"}}
        compute: {storage: {size: 1.5Ti}}
        objectStore: {credentialsSecret: "123"}
    """
    made = pods(template(LEAST, name="db", file=file))
    server = made["pageserver"]["containers"][0]
    variables = {it["name"]: it.get("value") for it in server["env"]}
    assert server["image"] == "flint:20270102"
    assert (variables["FLINT_DISK_MEGABYTES"], variables["FLINT_LOG"]) == ("2000000", "a: b, #c")
    assert variables["FLINT_CONTROLLER"].startswith("https://db-flint-controller.")
    has_keys = {part for part, pod in made.items() if "envFrom" in pod["containers"][0]}
    assert has_keys == {"safekeeper", "pageserver", "controller"}
    assert {part for part, pod in made.items() if "initContainers" in pod} == {
        "compute",
        "controller",
    }
    for pod in made.values():
        mounted = {it["name"] for one in pod["containers"] for it in one["volumeMounts"]}
        assert mounted - {"data"} == {it["name"] for it in pod["volumes"]} - {"data"}
