"""An S3 service that is overloaded, or lacks what Flint needs."""

import contextlib
import time

import pytest

from faults.s3_proxy import URL, s3_proxy
from fixtures.flint import Flint
from fixtures.seaweedfs import seaweedfs
from fixtures.transfer import start_tenant
from fixtures.wait import wait_until


@pytest.fixture
def s3(network, work_dir):
    with (
        seaweedfs(work_dir / "s3") as environment,
        s3_proxy() as proxy,
        contextlib.closing(Flint(work_dir / "flint", env=environment)) as flint,
    ):
        yield flint, proxy
        proxy.rule = lambda _: None


def test_import_goes_up_in_pieces_and_rides_out_a_burst_of_503(s3, plain):
    flint, proxy = s3
    flint.allow_log("and will keep trying")
    cluster, source = flint.up("--object-store", URL), plain.primary("source")
    source.sql("create table t as select k, repeat('x', 1000) from generate_series(1, 150000) k")
    source.stop()
    burst_ends = []

    def burst(request):
        if "partNumber=3" in request.path and not burst_ends:
            burst_ends.append(time.monotonic() + 8)
        return 503 if burst_ends and time.monotonic() < burst_ends[0] else None

    proxy.rule = burst
    cluster.run("import", "moved", "--from", source.dir)
    assert burst_ends and start_tenant(cluster, "moved").value("select count(*) from t") == 150000
    # S3 takes 10,000 parts for an object, so no one object may have the whole import.
    assert proxy.puts(".tar.1?") > 0


def test_deletes_that_fail_repeat_no_upload(s3):
    flint, proxy = s3
    flint.allow_log("and will keep trying")
    cluster = flint.configure(offload_seconds=60).up("--object-store", URL)
    proxy.rule = lambda request: 403 if request.deletes else None
    for number in range(12):
        cluster.run("branch", "create", f"b{number}")
    wait_until(lambda: proxy.puts("/tails/"), "a tail that the next epoch's will replace")
    cluster.primary.restart()
    cluster.primary.sql("create table t ()")

    def refusals():
        return sum(request.deletes for request in list(proxy.seen))

    def rounds_pass():
        before = refusals()
        wait_until(lambda: refusals() > before + 6, "more deletes")
        cluster.primary.sql("insert into t default values")

    rounds_pass()
    uploads = proxy.puts("/tails/"), proxy.puts("/controller/")
    rounds_pass()
    assert (proxy.puts("/tails/"), proxy.puts("/controller/")) == uploads


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda it: 200 if it.is_conditional else None, "ignores If-None-Match"),
        (lambda it: 400 if it.is_conditional else None, "refuses conditional writes"),
        (lambda it: 403 if it.deletes else None, "refuses to delete"),
    ],
    ids=["ignored", "refused", "no deletes"],
)
def test_missing_feature_is_found_at_the_start(s3, rule, cause):
    flint, proxy = s3
    proxy.rule = rule
    assert cause in flint.error("up", "--object-store", URL)
