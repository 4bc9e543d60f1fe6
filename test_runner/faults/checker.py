"""Finds stale reads and disagreements on commit order in a history. No I/O.

Each writer raises a counter of its own by one in every commit. So the counters that a snapshot
shows say exactly which commits it has, and it contains another snapshot if none of them is lower.
"""

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Counters = tuple[int, ...]


@dataclass(frozen=True)
class Snapshot:
    """What one statement saw, between two times of the client's. A writer's commit is in the
    history as a snapshot too, which it takes afterwards and gets with the acknowledgement."""

    source: str
    counters: Counters
    sent: float = 0
    answered: float = float("inf")
    is_fresh: bool = False


def contains(one: Counters, other: Counters) -> bool:
    return all(map(operator.ge, one, other))


def stale_reads(history: Sequence[Snapshot]) -> list[tuple[Snapshot, Counters]]:
    """Each fresh read that lacks a commit which had been acknowledged or shown to any client
    before it was sent, with the least that it had to show."""
    answers = sorted(history, key=lambda it: it.answered, reverse=True)
    known, stale = (0,) * len(history[0].counters), []
    for read in sorted((it for it in history if it.is_fresh), key=lambda it: it.sent):
        while answers and answers[-1].answered < read.sent:
            known = tuple(map(max, known, answers.pop().counters))
        if not contains(read.counters, known):
            stale.append((read, known))
    return stale


def disagreements(history: Iterable[Snapshot]) -> list[tuple[Snapshot, Snapshot]]:
    """Pairs of snapshots of which neither contains the other. If all are prefixes of one order,
    each contains the next smaller one, so only such neighbours are compared."""
    states = sorted({it.counters: it for it in history}.values(), key=lambda it: sum(it.counters))
    pairs = itertools.pairwise(states)
    return [
        (small, large) for small, large in pairs if not contains(large.counters, small.counters)
    ]


def prefixes(source: str, writers_in_order: Iterable[int], writers: int) -> list[Snapshot]:
    """The state after each commit, given whose commits they were."""
    counters, states = [0] * writers, []
    for writer in writers_in_order:
        counters[writer] += 1
        states.append(Snapshot(source, tuple(counters)))
    return states
