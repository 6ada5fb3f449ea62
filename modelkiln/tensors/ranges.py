"""What a symbolic number can be: bounds on it, or its value at every shape in the range."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from modelkiln.tensors.builder import builder

if TYPE_CHECKING:
    from modelkiln.tensors.symbols import Sym

Bounds = tuple[float, float]

UNBOUNDED: Bounds = (-math.inf, math.inf)
MAX_GRID = 2_200_000  # every height and width of a 1080p frame
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
    "select": np.where,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.logical_and,
    "not": np.logical_not,
    "floor": np.floor,
    "round": np.rint,
    "int": lambda x: np.asarray(x).astype(np.int64),
    "float": lambda x: np.asarray(x).astype(np.float64),
    **{name: getattr(np, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
}


def bounds(number: Any) -> Bounds:
    return (number, number) if isinstance(number, int | float) else number.bounds


def bounds_of(op: str, args: tuple[Any, ...], of: Callable[[Any], Bounds] = bounds) -> Bounds:
    """Bounds one step of a symbol's formula, given a way to bound its parts."""
    if op == "sum":
        terms = [reduce(_times, map(of, atoms), (factor, factor)) for factor, atoms in args]
        return sum(low for low, _ in terms), sum(high for _, high in terms)
    parts = [of(arg) for arg in args]
    (low, high), (other_low, other_high) = parts[0], parts[-1]
    if op == "select":
        return hull(parts[1:])
    if op in ("min", "max"):
        pick = min if op == "min" else max
        return pick(low, other_low), pick(high, other_high)
    if op == "mod" and other_low > 0:
        return 0, other_high - isinstance(other_high, int)
    if op in ("floordiv", "div") and other_low > 0:
        low, high = _times(parts[0], (1 / other_high, 1 / other_low))
        return _outward(low - 1e-9 * abs(low), high + 1e-9 * abs(high), whole=op == "floordiv")
    if op == "mul":
        return _times(*parts)
    if op == "float":
        return low, high
    if op in ("int", "floor", "round"):
        return _outward(low, high + 1, whole=True)
    return UNBOUNDED


def hull(parts: Iterable[Bounds]) -> Bounds:
    lows, highs = zip(*parts, strict=True)
    return min(lows), max(highs)


def _times(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _outward(low: float, high: float, *, whole: bool) -> Bounds:
    if not whole:
        return low, high
    return (
        low if math.isinf(low) else math.floor(low),
        high if math.isinf(high) else math.floor(high),
    )


def fits_grid(dimensions: frozenset[Sym] | None) -> bool:
    if dimensions is None:
        return False
    return math.prod(d.bounds[1] - d.bounds[0] + 1 for d in dimensions) <= MAX_GRID


def on_grid(number: Any) -> Any:
    """Its value at every shape: an array with one axis for each dynamic dimension."""
    return number if isinstance(number, int | float) else _on_grid(number)


@lru_cache(maxsize=48)
def _on_grid(symbol: Sym) -> Any:
    if symbol.op == "dimension":
        dimensions = builder().dimensions
        sizes = np.arange(symbol.bounds[0], symbol.bounds[1] + 1, dtype=np.int64)
        return sizes.reshape([-1 if other is symbol else 1 for other in dimensions])
    if symbol.op == "sum":
        return sum(factor * math.prod(map(on_grid, atoms)) for factor, atoms in symbol.args)
    with np.errstate(all="ignore"):
        return FUNCTIONS[symbol.op](*map(on_grid, symbol.args))


def possible_values(symbol: Sym) -> Any:
    """Every value that it takes where the open scopes run; None if that cannot be listed."""
    dimensions = symbol.dimensions
    if dimensions is None or not fits_grid(dimensions):
        return None
    values, reached = on_grid(symbol), np.True_
    for scope in builder().scopes:
        for condition, holds in scope.facts.items():
            others = condition.dimensions
            if others and others & dimensions and fits_grid(others | dimensions):
                dimensions |= others
                reached = reached & (on_grid(condition) == holds)
    values, mask = np.broadcast_arrays(values, reached)
    return values[mask]
