"""Finds a small set of layers to keep, with few runs."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")

MOST_SINGLED_OUT = 8
MOST_GROUPS_TRIED = 12


def small_set(ranked: Sequence[Item], is_enough: Callable[[list[Item]], bool]) -> list[Item]:
    """Items that are enough, on the assumption that all are. The likeliest come first.

    The shortest head of the list that is enough ends in an item that is needed. That one is set
    aside, and the head before it is searched in the same way: about log2(n) runs for each.
    Where the error is spread over many layers, the head that is left at last is taken whole.
    """
    found: list[Item] = []
    rest = list(ranked)
    while rest and not is_enough(found):
        if len(found) == MOST_SINGLED_OUT:
            return [*found, *rest]
        length = _shortest_head(found, rest, is_enough)
        found, rest = [*found, rest[length - 1]], rest[: length - 1]
    return found


def without_groups(
    kept: list[Item], groups: Sequence[Sequence[Item]], is_enough: Callable[[list[Item]], bool]
) -> list[Item]:
    """Lets go of each group that the rest is enough without. The dearest come first."""
    for group in groups[:MOST_GROUPS_TRIED]:
        if is_enough(fewer := [item for item in kept if item not in group]):
            kept = fewer
    return kept


def _shortest_head(
    found: list[Item], rest: list[Item], is_enough: Callable[[list[Item]], bool]
) -> int:
    return bisect.bisect(range(len(rest)), False, lo=1, key=lambda n: is_enough(found + rest[:n]))
