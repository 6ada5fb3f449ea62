"""Finds layers to keep that do little of the work, with few runs.

If the first `MOST_SINGLED_OUT` layers of the ranking are enough, bisection finds those of them that
are needed. That ends the search if they do little of the work.

Otherwise it goes by kinds: every block's query layer is one kind, and every block's norm another.
Starting from float32, it lowers each kind that the result can bear, from the one with the most work
down. In each kind that is left, bisection lowers the layers that add the least error. So the error
is spent on the products, and the norms and the residual stream stay in float32 if anything does.
The set that it finds is cheap, but not always the cheapest.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
IsEnough = Callable[[list[Item]], bool]

MOST_SINGLED_OUT = 8
MOST_KINDS = 16
_LITTLE_WORK = 0.02


def small_set(
    ranked: Sequence[Item], is_enough: IsEnough[Item], most: int = MOST_SINGLED_OUT
) -> list[Item]:
    """Items that are enough, on the assumption that all are. The likeliest come first.

    The shortest head of the list that is enough ends in an item that is needed. That one is set
    aside, and the head before it is searched in the same way: about log2(n) runs for each.
    After `most` items, the head that is left is taken whole.
    """
    found: list[Item] = []
    rest = list(ranked)
    while rest and not is_enough(found):
        if len(found) == most:
            return [*found, *rest]
        length = _shortest_head(found, rest, is_enough)
        found, rest = [*found, rest[length - 1]], rest[: length - 1]
    return found


def cheap_set(
    ranked: Sequence[Item],
    work: Mapping[Item, float],
    kind_of: Callable[[Item], Hashable],
    is_enough: IsEnough[Item],
    most: int = MOST_SINGLED_OUT,
) -> list[Item]:
    """Items that are enough and do little work. All of them are enough, and none is not.

    A few of the likeliest are tried first. Where the error is spread, or those few do much of the
    work, the search goes by kinds of item.
    """

    def cost(items: Sequence[Item]) -> float:
        return sum(work[item] for item in items)

    found, likeliest = [], list(ranked[:MOST_SINGLED_OUT])
    if len(ranked) <= MOST_SINGLED_OUT or is_enough(likeliest):
        found.append(small_set(likeliest, lambda some: bool(some) and is_enough(some)))
        if cost(found[0]) <= _LITTLE_WORK * cost(ranked) or cost(found[0]) <= min(work.values()):
            return found[0]
    kinds: dict[Hashable, list[Item]] = {}
    for item in ranked:
        kinds.setdefault(kind_of(item), []).append(item)
    groups = sorted(kinds.values(), key=cost, reverse=True)
    if lightest := {item for group in groups[MOST_KINDS:] for item in group}:
        groups[MOST_KINDS:] = [[item for item in ranked if item in lightest]]
    return min([*found, _by_kinds(groups, is_enough, most)], key=cost)


def _by_kinds(groups: Sequence[list[Item]], is_enough: IsEnough[Item], most: int) -> list[Item]:
    """Drops whole groups, the most costly first, and then what it can from each of the rest."""
    kept, needed = dict(enumerate(groups)), set[int]()

    def is_enough_with(index: int, some: list[Item]) -> bool:
        items = [item for group in (kept | {index: some}).values() for item in group]
        return bool(items) and bool(some or index not in needed) and is_enough(items)

    for index in range(len(groups)):
        if is_enough_with(index, []):
            del kept[index]
    needed.update(kept)
    for index in sorted(needed):
        kept[index] = small_set(kept[index], partial(is_enough_with, index), most)
    return [item for group in kept.values() for item in group]


def _shortest_head(found: list[Item], rest: list[Item], is_enough: IsEnough[Item]) -> int:
    return bisect.bisect(range(len(rest)), False, lo=1, key=lambda n: is_enough(found + rest[:n]))
