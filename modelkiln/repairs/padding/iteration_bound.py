"""A bound on the iterations of a while loop, from a number that each moves toward a limit.

That is a counter in `while i < 20`, and the rows that are left in `while order.numel() > 0`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from modelkiln.repairs.padding.counts import highest, ledger
from modelkiln.tensors import symbols
from modelkiln.tensors.symbols import Number, Sym


class Carried(NamedTuple):
    first: Number
    before: Number
    """The symbol that the body starts an iteration with."""
    after: Number


def most_iterations(go_on: Number, numbers: Iterable[Carried]) -> float:
    found = math.inf
    for first, before, after in numbers:
        for sign in (1, -1):
            if (step := -highest((before - after) * sign)) < 1:
                continue
            # Only the condition's limit counts: a count's own bound is the capacity on trial.
            if (limit := highest_if(go_on, after * sign)) < highest(after * sign):
                distance = limit + highest(first * -sign)
                found = min(found, max(distance, 0) // step + 1 if distance < math.inf else found)
    return found


def assumed_iterations(trips: Number | None, go_on: Number, numbers: Iterable[Carried]) -> float:
    """What the inputs' `low` and `high` allow."""
    ledger().trusts_the_spec = True
    try:
        return min(most_iterations(go_on, numbers), math.inf if trips is None else highest(trips))
    finally:
        ledger().trusts_the_spec = False


def highest_if(condition: Number, number: Number) -> float:
    """An upper bound on the number, wherever the condition holds."""
    if not isinstance(condition, Sym):
        return highest(number) if condition else -math.inf
    holds = condition.op != "not"
    test = condition if holds else condition.args[0]
    parts = test.args if test.op == "and" else ledger().sides.get(test)
    if parts is not None:
        each = [highest_if(part if holds else symbols.negation(part), number) for part in parts]
        return min(each) if holds and test.op == "and" else max(each)
    found = highest(number)
    if test.op in ("le", "eq") and symbols.kind_of(difference := test.args[0]) is int:
        if holds:
            found = min(found, highest(number - difference))
        elif test.op == "le" or symbols.extremes(difference)[0] >= 0:
            found = min(found, highest(number + difference) - 1)
    return found
