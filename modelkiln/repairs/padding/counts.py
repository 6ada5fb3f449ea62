"""Counts: the sizes that depend on the data, and the bounds that they are padded to.

What a selection keeps is bounded by all that it chooses from, or by `pad_to` if that is less. This
holds for each selection in the graph, and not only for the last. A size that is computed from
values is bounded by its computation. If that gives no bound, it takes what the inputs' `low` and
`high` allow, or `pad_to`.

An input can pass a bound that comes from the spec, so the graph then gets an overflow output. When
that is true, every result is void, and each count is one more than its output's capacity.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from modelkiln.repairs.context import Context, RepairDeclined
from modelkiln.tensors import ranges, symbols
from modelkiln.tensors.builder import Scope, Value, builder
from modelkiln.tensors.ranges import Bounds
from modelkiln.tensors.symbols import Number, Sym
from modelkiln.tensors.tensor import Size, Tensor

_MOST_SPLITS = 48
_INDEX_BYTES = 8


@dataclass
class Ledger:
    context: Context
    from_data: dict[Sym, bool] = field(default_factory=dict)
    assumed: dict[Sym, Bounds] = field(default_factory=dict)
    """Tighter bounds, which hold if the inputs' values are within the spec's `low` and `high`."""
    sides: dict[Sym, tuple[Number, Number]] = field(default_factory=dict)
    """For a number that an If returns, what it is on each side."""
    at_most: dict[Sym, Size] = field(default_factory=dict)
    """For a count, a size that it cannot exceed."""
    past_bound: dict[Scope, Number] = field(default_factory=dict)
    may_cut: bool = False
    """Whether any bound so far is the spec's, and not the graph's own."""
    trusts_the_spec: bool = False
    """Makes `highest` use the assumed bounds."""
    is_wanted: Number = True
    """A symbol on a side of an If that runs either way. Where it is false, nothing may fail."""


_current: ContextVar[Ledger] = ContextVar("ledger")


def ledger() -> Ledger:
    return _current.get()


@contextmanager
def counting(context: Context) -> Iterator[None]:
    token = _current.set(Ledger(context))
    try:
        yield
    finally:
        _current.reset(token)


def read(
    value: Value, bounds: Bounds, assumed: Bounds | None = None, *, from_data: bool = True
) -> Number:
    """The one element of an integer or bool tensor."""
    kind = bool if value.dtype == torch.bool else int
    if bounds[0] == bounds[1]:
        return kind(bounds[0])
    number = symbols.make("item", kind, value, bounds=bounds)
    ledger().from_data[number], ledger().assumed[number] = from_data, assumed or bounds
    return number


def kept(count: Tensor, among: Size) -> Size:
    """How many a selection keeps. The spec's `pad_to` applies here."""
    if isinstance(number := read(count.value, (0, most(among))), Sym):
        ledger().at_most[number] = among
    return capped(number, ledger().context.spec.pad_to)


def is_count(number: Number) -> bool:
    if not isinstance(number, Sym):
        return False
    known = ledger().from_data
    if number not in known:
        known[number] = any(map(is_count, _parts(number)))
    return known[number]


def _parts(number: Sym) -> list[Any]:
    return [a for _, atoms in number.args for a in atoms] if number.op == "sum" else [*number.args]


def assumed_bounds(number: Number) -> Bounds:
    if not is_count(number) or number.kind is bool:
        return symbols.extremes(number)
    known = ledger().assumed
    if number not in known:
        known[number] = ranges.bounds_of(number.op, number.args, assumed_bounds)
    return known[number]


def bounded(size: Size) -> Size:
    """The size, with a bound. One that the graph itself does not bound gets the spec's."""
    if not is_count(size):
        return size
    size = symbols.maximum(size, 0)
    low, high = symbols.extremes(size)
    if math.isinf(high):
        high = min(assumed_bounds(size)[1], ledger().context.spec.pad_to or math.inf)
        if math.isinf(high):
            raise RepairDeclined(
                "This size is computed from the data, and nothing bounds it. Give `low` and `high` "
                "for the inputs that it depends on, or set `pad_to`.",
                setting="pad_to",
            )
        return capped(size, max(int(high), int(low) + 1))
    return int(low) if low == high else size


def capped(size: Size, most: int | None) -> Size:
    """The size, cut at `most`. The graph notes when that happens."""
    if most is None or symbols.extremes(size)[1] <= most:
        return size
    note_past_bound(size > most)
    return symbols.minimum(size, most)


def note_past_bound(condition: Number) -> None:
    ledger().may_cut |= condition is not False
    ledger().past_bound[builder().scope] = symbols.either(past_bound(), condition)


def past_bound() -> Number:
    """Whether a size was cut so far in the scope that is being made."""
    return ledger().past_bound.get(builder().scope, False)


@contextmanager
def wanted_only_if(condition: Number) -> Iterator[None]:
    book, scope = ledger(), builder().scope
    outer, cut_before = book.is_wanted, book.past_bound.pop(scope, False)
    book.is_wanted = symbols.both(outer, condition)
    yield
    book.is_wanted = outer
    book.past_bound[scope] = symbols.either(cut_before, symbols.both(condition, past_bound()))


def most(size: Size) -> int:
    if math.isinf(high := symbols.extremes(size)[1]):
        raise RepairDeclined("The inputs' shapes put no bound on one of the sizes here.")
    return int(high)


def capacity(size: Size) -> Size:
    """The length of the axis that holds a size. It is never 0, so that row 0 can always be read."""
    if not is_count(size):
        return size
    afford(length := max(most(size), 1), _INDEX_BYTES)
    return length


def afford(elements: float, element_bytes: int) -> None:
    try:
        ledger().context.afford(bytes=int(elements) * element_bytes)
    except RepairDeclined as decline:
        reason = f"{decline.reason} A lower `pad_to` makes it smaller."
        raise RepairDeclined(reason, setting=decline.setting) from None


def highest(number: Number, splits: int = _MOST_SPLITS) -> float:
    """An upper bound that sees terms cancel through choices, as in min(n + 3, 9) - n."""
    high = (assumed_bounds if ledger().trusts_the_spec else symbols.extremes)(number)[1]
    if not isinstance(number, Sym) or splits < 2:
        return high
    terms = number.args if number.op == "sum" else [(1, (number,))]
    for factor, atoms in reversed(terms):
        if len(atoms) == 1 and factor > 0 and (limit := ledger().at_most.get(atoms[0])) is not None:
            return min(high, highest(number + factor * (limit - atoms[0]), splits - 1))
        if len(atoms) == 1 and (choices := _choices(atom := atoms[0])):
            each = [highest(number + factor * (c - atom), splits // 2) for c in choices]
            is_below_both = atom.op == ("min" if factor > 0 else "max")
            return min(high, min(each) if is_below_both else max(each))
    return high


def _choices(atom: Sym) -> tuple[Number, ...] | None:
    return atom.args[-2:] if atom.op in ("min", "max", "select") else ledger().sides.get(atom)


def smaller(a: Number, b: Number) -> Number:
    return (_in_order(a, b) or [symbols.minimum(a, b)])[0]


def larger(a: Number, b: Number) -> Number:
    return (_in_order(a, b) or [symbols.maximum(a, b)])[-1]


def _in_order(a: Number, b: Number) -> list[Number] | None:
    if not symbols.kind_of(a) is symbols.kind_of(b) is int:
        return None
    return [a, b] if highest(a - b) <= 0 else [b, a] if highest(b - a) <= 0 else None
