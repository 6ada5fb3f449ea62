"""What is true of sizes throughout the shape range, found without making torch assume it."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from types import MappingProxyType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, statically_known_true
from torch.utils._sympy.printers import PythonPrinter

from modelkiln.contracts.dimensions import Dimension
from modelkiln.graph.spread import sizes_of
from modelkiln.targets.executorch.translation.values import Size, is_fixed, plain

_MOST_POINTS = 100_000
_EDGE = 8

DYNAMIC: ContextVar[Mapping[Any, Dimension]] = ContextVar("DYNAMIC", default=MappingProxyType({}))
"""The dimension that each of torch's symbols stands for, in the program being traced."""


def holds(condition: Any) -> bool:
    """True only if it is so at every size."""
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    formula, dynamic = condition.node.expr, DYNAMIC.get()
    if formula.free_symbols <= dynamic.keys():
        among = tuple((symbol, dynamic[symbol]) for symbol in sorted(formula.free_symbols, key=str))
        is_whole = _count(_chosen(dimension for _, dimension in among)) <= _MOST_POINTS
        if not (never_fails := _never_fails(formula, among)) or is_whole:
            return never_fails
    return statically_known_true(condition)


@lru_cache(4096)
def _never_fails(formula: Any, among: tuple[tuple[Any, Dimension], ...]) -> bool:
    return next(exceptions(formula, dict(among)), None) is None


def exceptions(formula: Any, dynamic: Mapping[Any, Dimension]) -> Iterator[dict[Dimension, int]]:
    """Sizes at which it is false: all of them, or in a very large range those of a sample."""
    symbols = sorted(formula.free_symbols, key=str)
    dimensions = _chosen(dynamic[symbol] for symbol in symbols)
    # The text is torch's own arithmetic on its own symbols, with nothing of the model's in it.
    code = compile(PythonPrinter().doprint(formula), "<size>", "eval")
    names = [(str(s), dynamic[s]) for s in symbols]
    places, functions = {d.name: at for at, d in enumerate(dimensions)}, dict(SYMPY_INTERP)

    def size(dimension: Dimension, point: tuple[int, ...]) -> int:
        if not dimension.terms:  # looked up by name, as hashing a dimension is slow
            return point[places[dimension.name]]
        return dimension.size_at(dict(zip(dimensions, point, strict=True)))

    for point in _points(dimensions):
        try:
            is_true = eval(code, functions, {name: size(d, point) for name, d in names})
        except ZeroDivisionError:
            is_true = False
        if not is_true:
            yield dict(zip(dimensions, point, strict=True))


def _chosen(dimensions: Iterable[Dimension]) -> list[Dimension]:
    """The dimensions that decide these: a sum stands for its terms."""
    parts = ([term for _, term in d.terms] or [d] for d in dimensions)
    return list(dict.fromkeys(itertools.chain.from_iterable(parts)))


def _count(dimensions: Iterable[Dimension]) -> int:
    return math.prod(len(sizes_of(d)) for d in dimensions)


def _points(dimensions: list[Dimension]) -> Iterator[tuple[int, ...]]:
    spans = [*map(sizes_of, dimensions)]
    if _count(dimensions) <= _MOST_POINTS:
        yield from itertools.product(*spans)
        return
    rng = random.Random(0)
    for _ in range(_MOST_POINTS // 10):
        yield tuple(rng.choice(rng.choice((s, s[:_EDGE], s[-_EDGE:]))) for s in spans)


def least(a: Size, b: Size) -> Size:
    return a if holds(a <= b) else b if holds(b <= a) else plain(torch.sym_min(a, b))


def most(a: Size, b: Size) -> Size:
    return a if holds(a >= b) else b if holds(b >= a) else plain(torch.sym_max(a, b))


def is_below(a: Size, b: Size) -> Size:
    """1 or 0. It is arithmetic because the runtime has no `and` or `or` for sizes."""
    return 1 if holds(a < b) else 0 if holds(a >= b) else least(most(b - a, 0), 1)


def ceil_divided(a: Size, b: Size) -> Size:
    return plain((a + b - 1) // b)


def bounds_of(size: Size) -> tuple[float, float]:
    if is_fixed(size):
        return size, size
    found = size.node.shape_env.bound_sympy(size.node.expr)
    return float(found.lower), float(found.upper)
