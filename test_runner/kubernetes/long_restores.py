"""A stop, the loss of the cluster, and the manual's restore drill."""

import os
import shutil

import pytest
from psycopg.conninfo import conninfo_to_dict

from fixtures.computes import run
from fixtures.flint import Flint, Routed
from fixtures.processes import frozen
from fixtures.wait import parse_lsn, wait_until
from kubernetes.cluster import S3
from kubernetes.release import Writers

pytestmark = pytest.mark.timeout(2400)


def password(branch):
    return conninfo_to_dict(branch.url)["password"]


def uninstall(release):
    release.allowed += ["stops without a drain"]
    release.cluster.run(
        "helm", "uninstall", "flint", "--wait", "--cascade=foreground", "--timeout=10m"
    )


def test_an_install_goes_on_after_a_clean_stop(release, cluster):
    release.branch("--write").sql("create unlogged table stopped as select 42")
    for part in "controller", "compute":
        cluster.kubectl("scale", f"sts/flint-{part}", "--replicas=0")
        selector = f"-l=app.kubernetes.io/component={part}"
        cluster.kubectl("wait", "pod", selector, "--for=delete", "--timeout=5m")
    uninstall(release)
    release.helm("install")
    release.settle()
    assert release.branch("--write").sql("table stopped") == [(42,)]


def test_the_drill_and_a_restore_from_a_copy_of_the_busy_bucket(release, cluster, work_dir):
    primary, bucket = release.branch("--write"), cluster.state / "minio/data/flint"
    primary.sql(
        "create table drill as select generate_series(1, 1000) k", "create index on drill (k)"
    )
    end, branch = parse_lsn(primary.flush_wal()), release.flint("branch", "list")[0]["id"]

    def is_uploaded():
        tails = bucket.glob(f"data/v1/wal/{branch}/tails/*")
        return any(int(it.name.split("-")[1], 16) >= end for it in tails)

    with Writers(release).writing():
        wait_until(is_uploaded, "the WAL's upload", 120)
        with frozen(cluster.minio):
            for copy in "drill", "restore":
                shutil.copytree(bucket, bucket.with_name(copy))

    drill = Flint(work_dir / "drill", env=os.environ | cluster.s3_root)
    drill.dir.mkdir(0o711)
    (drill.dir / "password-key").write_text(release.secret("keys")["password-key"])
    try:
        drill.up("--object-store", f"s3://drill/data?endpoint={S3}", "--accept-loss")
        restored = Routed(drill.json("branch", "url", "main", "--write")["url"])
        assert restored.value("select count(*) from drill") == 1000
        assert password(restored) == password(primary)
        run(
            "pg_amcheck",
            "--all",
            "--install-missing",
            "--heapallindexed",
            "--maintenance-db",
            restored.url,
        )
    finally:
        drill.down()

    uninstall(release)
    cluster.kubectl("delete", "pvc", "--all")
    generated = "-l=app.kubernetes.io/name=flint", "--field-selector=metadata.name!=flint-keys"
    cluster.kubectl("delete", "secret", *generated)
    release.allowed += ["the safekeepers have lost (the )?branch"]
    release.values["objectStore"]["url"] = f"s3://restore/data?endpoint={S3}"
    release.helm("install")
    with pytest.raises(AssertionError, match="accept-loss"):
        release.flint("reconcile")
    release.flint("reconcile", "--accept-loss")
    release.settle()
    restored = release.branch("--write")
    assert restored.value("select count(*) from drill") == 1000
    assert password(restored) == password(primary)
