"""Numbers that are known only at run time: sizes, and what the model computes from them.

Equal expressions are one object, so `==` tells whether two are known to be the same. Integers are
kept as polynomials, which makes `b * h * w // h` the same as `w * b`. Using a symbol as a Python
bool or index is safe: it gives the answer if the range decides it, and otherwise asks for a case.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from modelkiln.tensors import ranges
from modelkiln.tensors.builder import Scope, Value, builder
from modelkiln.tensors.errors import NeedsCase, Raised

Number = Any
"""A bool, int or float, or a Sym."""
Terms = dict[tuple["Sym", ...], int]


class Sym:
    __slots__ = ("args", "bounds", "dimensions", "kind", "op", "order", "scope")
    op: str
    args: tuple[Any, ...]
    kind: type
    bounds: ranges.Bounds
    dimensions: frozenset[Sym] | None
    """The inputs' dimensions that it follows from; None if it depends on more than those."""
    scope: Scope
    order: int

    def __add__(self, other: Number) -> Number:
        return _arithmetic("add", self, other)

    def __radd__(self, other: Number) -> Number:
        return _arithmetic("add", other, self)

    def __sub__(self, other: Number) -> Number:
        return _arithmetic("sub", self, other)

    def __rsub__(self, other: Number) -> Number:
        return _arithmetic("sub", other, self)

    def __mul__(self, other: Number) -> Number:
        return _arithmetic("mul", self, other)

    def __rmul__(self, other: Number) -> Number:
        return _arithmetic("mul", other, self)

    def __truediv__(self, other: Number) -> Number:
        return _arithmetic("div", self, other)

    def __rtruediv__(self, other: Number) -> Number:
        return _arithmetic("div", other, self)

    def __floordiv__(self, other: Number) -> Number:
        return _arithmetic("floordiv", self, other)

    def __rfloordiv__(self, other: Number) -> Number:
        return _arithmetic("floordiv", other, self)

    def __mod__(self, other: Number) -> Number:
        return _arithmetic("mod", self, other)

    def __rmod__(self, other: Number) -> Number:
        return _arithmetic("mod", other, self)

    def __neg__(self) -> Number:
        return self * -1

    def __lt__(self, other: Number) -> Number:
        return _compare("lt", self, other)

    def __le__(self, other: Number) -> Number:
        return _compare("le", self, other)

    def __gt__(self, other: Number) -> Number:
        return _compare("lt", other, self)

    def __ge__(self, other: Number) -> Number:
        return _compare("le", other, self)

    def __bool__(self) -> bool:
        condition = to_bool(self)
        if (outcome := decide(condition)) is None:
            raise NeedsCase(condition)
        return outcome

    def __index__(self) -> int:
        return int(static(self))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Sym)


def kind_of(number: Number) -> type:
    return number.kind if isinstance(number, Sym) else type(number)


def make(op: str, kind: type, *args: Any, bounds: ranges.Bounds | None = None) -> Sym:
    symbols, key = builder().symbols, (op, kind, args)
    if key not in symbols:
        symbol = symbols[key] = Sym()
        symbol.op, symbol.kind, symbol.args, symbol.order = op, kind, args, len(symbols)
        if isinstance(args[0], Value):
            symbol.scope, symbol.bounds = args[0].scope, bounds or ranges.UNBOUNDED
            symbol.dimensions = frozenset([symbol]) if op == "dimension" else None
        else:
            parts = [a for _, atoms in args for a in atoms] if op == "sum" else args
            inner = [part for part in parts if isinstance(part, Sym)]
            symbol.scope = max((part.scope for part in inner), key=lambda scope: scope.depth)
            known = [part.dimensions for part in inner if part.dimensions is not None]
            symbol.dimensions = frozenset().union(*known) if len(known) == len(inner) else None
            symbol.bounds = (0, 1) if kind is bool else ranges.bounds_of(op, args)
    found: Sym = symbols[key]
    return found


def visible(number: Number) -> bool:
    """Whether it can be computed here, and not only inside a branch that has ended."""
    return not isinstance(number, Sym) or number.scope.is_open


def decide(condition: Number) -> bool | None:
    """Its value, if that is the same for every input that can reach this point."""
    if not isinstance(condition, Sym):
        return bool(condition)
    if condition.op == "not":
        inner = decide(condition.args[0])
        return None if inner is None else not inner
    for scope in builder().scopes:
        if condition in scope.facts:
            return scope.facts[condition]
    if condition.op == "and":
        sides = [decide(side) for side in condition.args]
        if False in sides or None not in sides:
            return all(sides)
    values = ranges.possible_values(condition)
    if values is None or values.any() != values.all():
        return None
    return bool(values.all())


def known(condition: Number) -> bool:
    return decide(condition) is True


def assume(condition: Sym, holds: bool) -> None:
    if condition.op == "not":
        return assume(condition.args[0], not holds)
    if condition.op == "and" and holds:
        for side in condition.args:
            assume(side, True)
    builder().scope.facts[condition] = holds
    return None


def simplest(number: Number) -> Number:
    """The plain number, if only one is possible."""
    values = ranges.possible_values(number) if isinstance(number, Sym) else None
    if values is not None and values.size and values.min() == values.max():
        return values[0].item()
    return number


def static(number: Number) -> Any:
    """The plain number. If several are possible, the graph is made once for each."""
    if not isinstance(number := simplest(number), Sym):
        return number
    if number.kind is bool:
        return bool(number)
    values = ranges.possible_values(number)
    if values is not None:
        if not (options := np.unique(values)).size:
            raise Raised("no input in the range gets here")
        raise NeedsCase(number <= options[(len(options) - 1) // 2].item())
    low, high = number.bounds
    if number.kind is not int or math.isinf(high - low):
        raise NeedsCase(None)
    return next((n for n in range(int(low), int(high)) if equal(number, n)), int(high))


def extremes(number: Number) -> ranges.Bounds:
    values = ranges.possible_values(number) if isinstance(number, Sym) else None
    if values is None or not values.size:
        return ranges.bounds(number)
    return values.min().item(), values.max().item()


def _arithmetic(op: str, a: Number, b: Number) -> Number:
    if not (is_number(a) and is_number(b)):
        return NotImplemented
    if op == "div" or float in (kind_of(a), kind_of(b)):
        if op == "floordiv":
            return make("floor", float, a / b)
        return make(op, float, to_float(a), to_float(b))
    a, b = to_int(a), to_int(b)
    if op in ("floordiv", "mod"):
        return _divide(op, a, b)
    terms: Terms = Counter()
    if op == "mul":
        for left, x in _terms(a).items():
            for right, y in _terms(b).items():
                terms[tuple(sorted(left + right, key=_order))] += x * y
    else:
        terms.update(_terms(a))
        for atoms, factor in _terms(b).items():
            terms[atoms] += factor if op == "add" else -factor
    return _polynomial(terms)


def _order(atom: Sym) -> int:
    return atom.order


def _terms(number: Number) -> Terms:
    if not isinstance(number, Sym):
        return {(): number}
    if number.op == "sum":
        return {atoms: factor for factor, atoms in number.args}
    return {(number,): 1}


def _polynomial(terms: Terms) -> Number:
    kept = sorted(((f, a) for a, f in terms.items() if f), key=lambda t: [*map(_order, t[1])])
    if not kept or not kept[-1][1]:
        return kept[0][0] if kept else 0
    if len(kept) == 1 and kept[0][0] == len(kept[0][1]) == 1:
        return kept[0][1][0]
    return make("sum", int, *kept)


def _divide(op: str, a: Number, b: Number) -> Number:
    """Terms that the divisor divides exactly are taken out of the floor division."""
    if b == 0:
        raise Raised("division by zero")
    exact: Terms = {}
    rest: Terms = {}
    [(divisor, by), *more] = _terms(b).items()
    for atoms, factor in _terms(a).items():
        if not more and factor % by == 0 and not Counter(divisor) - Counter(atoms):
            exact[tuple((Counter(atoms) - Counter(divisor)).elements())] = factor // by
        else:
            rest[atoms] = factor
    whole, left = _polynomial(exact), _polynomial(rest)
    if left == b:
        whole, left = whole + 1, 0
    if not isinstance(left, Sym) and not isinstance(b, Sym):
        return whole + left // b if op == "floordiv" else left % b
    if left == 0 or (ranges.bounds(left)[0] >= 0 and ranges.bounds(left)[1] < ranges.bounds(b)[0]):
        return whole if op == "floordiv" else left
    part = simplest(make(op, int, left, b))
    return whole + part if op == "floordiv" else part


def _compare(op: str, a: Number, b: Number) -> Number:
    if not (is_number(a) and is_number(b)):
        return NotImplemented
    if float in (kind_of(a), kind_of(b)):
        return make(op, bool, to_float(a), to_float(b))
    difference = to_int(a) - to_int(b) + (op == "lt")
    low, high = ranges.bounds(difference)
    if op == "eq":
        return low == 0 if low == high or low > 0 or high < 0 else make("eq", bool, difference, 0)
    if high <= 0 or low > 0:
        return high <= 0
    # One of a condition and its opposite is written as the other's negation, so that facts match.
    if next(reversed(_terms(difference).values())) < 0:
        return make("not", bool, make("le", bool, 1 - difference, 0))
    return make("le", bool, difference, 0)


def equal(a: Number, b: Number) -> Number:
    return _compare("eq", a, b) if isinstance(a, Sym) or isinstance(b, Sym) else a == b


def negation(a: Number) -> Number:
    if not isinstance(a, Sym):
        return not a
    return a.args[0] if a.op == "not" else make("not", bool, a)


def both(a: Number, b: Number) -> Number:
    if not isinstance(a, Sym):
        return b if a else False
    return make("and", bool, a, b) if isinstance(b, Sym) else both(b, a)


def either(a: Number, b: Number) -> Number:
    return negation(both(negation(a), negation(b)))


def select(condition: Number, a: Number, b: Number) -> Number:
    if a == b:
        return a
    if (outcome := decide(condition)) is not None:
        return a if outcome else b
    if kind_of(a) is kind_of(b) is bool:
        return either(both(condition, a), both(negation(condition), b))
    if float in (kind_of(a), kind_of(b)):
        return make("select", float, condition, to_float(a), to_float(b))
    return simplest(make("select", int, condition, a, b))


def minimum(a: Number, b: Number) -> Number:
    return _extreme("min", a, b, a <= b)


def maximum(a: Number, b: Number) -> Number:
    return _extreme("max", a, b, a >= b)


def _extreme(op: str, a: Number, b: Number, first_wins: Number) -> Number:
    if float in (kind_of(a), kind_of(b)):
        a, b = to_float(a), to_float(b)
    if (outcome := decide(first_wins)) is not None:
        return a if outcome else b
    if known(b <= a if op == "min" else b >= a):
        return b
    return make(op, kind_of(a), a, b)


def product(numbers: Iterable[Number]) -> Number:
    return reduce(operator.mul, numbers, 1)


def ceil_divide(a: Number, b: Number) -> Number:
    return (a + b - 1) // b


def function(op: str, *args: Number) -> Number:
    """One of the float functions in ranges.FUNCTIONS."""
    if any(isinstance(arg, Sym) for arg in args):
        return make(op, float, *map(to_float, args))
    return float(ranges.FUNCTIONS[op](*map(float, args)))


def to_bool(number: Number) -> Number:
    return number if kind_of(number) is bool else negation(equal(number, 0))


def to_float(number: Number) -> Number:
    if not isinstance(number, Sym):
        return float(number)
    return number if number.kind is float else make("float", float, number)


def to_int(number: Number) -> Number:
    """Toward zero, as Python's int()."""
    if not isinstance(number, Sym):
        return int(number)
    if number.kind is int:
        return number
    if number.op == "float":
        return to_int(number.args[0])
    result = make("int", int, number)
    # TensorRT has no float64, so integer arithmetic is used where it is the same at every shape.
    ratio = _ratio(number.args[0] if number.op == "floor" else number)
    if ratio and ranges.fits_grid(result.dimensions):
        whole = ratio[0] // ratio[1]
        if np.all(ranges.on_grid(whole) == ranges.on_grid(result)):
            return whole
    return simplest(result)


def _ratio(number: Number) -> tuple[Number, Number] | None:
    if not isinstance(number, Sym):
        short = math.isfinite(number) and abs(number) < 2**31 and number * 1024 % 1 == 0
        return number.as_integer_ratio() if short else None
    if number.op == "float":
        return to_int(number.args[0]), 1
    if number.op not in ("add", "sub", "mul", "div"):
        return None
    left, right = map(_ratio, number.args)
    if left is None or right is None or (number.op == "div" and right[0] == 0):
        return None
    (a, b), (c, d) = left, right[::-1] if number.op == "div" else right
    if number.op in ("mul", "div"):
        return a * c, b * d
    return (a * d + c * b if number.op == "add" else a * d - c * b), b * d
