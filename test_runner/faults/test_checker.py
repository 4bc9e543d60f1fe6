"""The checker, on histories that are small enough to judge by eye."""

import itertools

from faults.checker import Snapshot, contains, disagreements, prefixes, stale_reads


def test_a_fresh_read_needs_all_that_was_answered_before_it_was_sent_and_no_more():
    answers = [Snapshot("writer", (1, 0), 0, 2), Snapshot("replica", (0, 1), 1, 4)]

    def needs(counters, sent, is_fresh=True):
        read = Snapshot("read", counters, sent, sent + 10, is_fresh)
        return [least for _, least in stale_reads([read, *answers])]

    assert needs((0, 0), 1) == needs((1, 0), 3) == needs((1, 1), 5) == needs((2, 1), 5) == []
    assert needs((0, 0), 3) == [(1, 0)]
    assert needs((1, 0), 5) == needs((0, 7), 5) == [(1, 1)]
    assert needs((0, 0), 5, is_fresh=False) == []


def test_comparing_neighbours_finds_a_disagreement_whenever_any_pair_has_one():
    for states in itertools.product(itertools.product(range(3), repeat=2), repeat=4):
        pairs = itertools.combinations(states, 2)
        agree = all(contains(one, other) or contains(other, one) for one, other in pairs)
        assert agree == (disagreements(Snapshot("", it) for it in states) == [])


def test_a_snapshot_that_skips_a_commit_disagrees_with_the_order():
    order = prefixes("WAL", [0, 1, 0], 2)
    assert [it.counters for it in order] == [(1, 0), (1, 1), (2, 1)]
    assert not disagreements([*order, Snapshot("primary", (1, 1))])
    assert disagreements([*order, Snapshot("primary", (2, 0))])
