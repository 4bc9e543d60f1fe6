"""Upstream's regression suite on remote storage."""

import pytest

from fixtures.upstream import Suites
from upstream.checks import STOCK_VARIANTS, run_watched


@pytest.mark.timeout(1200)
def test_regression_suite_without_the_local_cache(cluster, plain, shared):
    outcome = run_watched(cluster, plain, Suites(plain, shared).regression, "regression", cache="0")
    assert len(outcome.tests) == 231
    assert outcome.variants <= STOCK_VARIANTS
