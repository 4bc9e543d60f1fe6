"""Recovery does not prefetch the blocks that it is about to overwrite."""

import pytest

from fixtures.paths import PATCHED_PG, stock_pg
from fixtures.workloads import copy_of, crash_after_inserts, prefetches


def recover_with_both(plain, crashed, rows):
    counts = []
    for install in PATCHED_PG, stock_pg():
        with copy_of(plain, crashed, install) as copy:
            counts.append(prefetches(copy.start()))
            assert copy.value("select count(*) from t") == rows
    return counts


@pytest.mark.parametrize("indexes", [0, 8])
def test_new_pages_are_not_prefetched(plain, indexes):
    patched, stock = recover_with_both(plain, crash_after_inserts(plain, 50_000, indexes), 50_000)
    assert stock > 500 and patched <= stock / 10


def test_pages_that_were_evicted_again_are_prefetched(plain):
    crashed = crash_after_inserts(plain, 50_000, 2, key="hashint4(k)")
    crashed.configure(shared_buffers="1MB")
    patched, stock = recover_with_both(plain, crashed, 50_000)
    assert patched > 0.7 * stock > 5000
