"""An upload of the page store never gets ahead of the WAL in the object store."""

from fixtures.pageserver import PAGE_SIZE, Rel
from fixtures.wait import wait_until


def test_an_upload_waits_for_a_record_that_is_half_applied(craft, pageserver):
    crafted = craft()
    branch, [safekeeper] = crafted.branch, crafted.safekeepers.members
    crafted.wal.image(Rel(1663, 9, 1), 2**32 - 2, bytes(PAGE_SIZE))
    branch.wait_for(crafted.push())
    safekeeper.call("POST", "/v1/offload")

    # This copy would take hours, and its pages are stored as it goes.
    crafted.wal.copy_database(9, 10)
    before, end = branch.usage()["stored_bytes"], crafted.push()
    wait_until(lambda: branch.usage()["stored_bytes"] > before + 1e6, "the copy")
    pageserver.call("POST", "/v1/upload")
    tails = pageserver.object_store.glob("v1/wal/*/tails/*")
    assert max(int(tail.name.split("-")[1], 16) for tail in tails) >= end
    pageserver.call("DELETE", branch.path)
