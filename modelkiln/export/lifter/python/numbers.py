"""Arithmetic on numbers of which at least one is symbolic, with TorchScript's meaning."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from modelkiln.tensors import symbols, tensor
from modelkiln.tensors.symbols import Number, function, kind_of, to_float, to_int


def _floor(x: Number) -> Number:
    return x if kind_of(x) is int else to_int(function("floor", x))


def _bitwise(logical: Callable[[Number, Number], Number], op: str) -> Callable[..., Number]:
    def apply(a: Number, b: Number) -> Number:
        if kind_of(a) is kind_of(b) is bool:
            return logical(a, b)
        return tensor.item(tensor.binary(op, tensor.scalar(a), b))

    return apply


def _differ(a: Number, b: Number) -> Number:
    return symbols.negation(symbols.equal(a, b))


def _power(base: Number, exponent: Number) -> Number:
    return function("pow", base, exponent)


def _range_length(start: Number, stop: Number, step: Number) -> Number:
    if step < 0:
        start, stop, step = stop, start, -step
    return symbols.maximum(symbols.ceil_divide(stop - start, step), 0)


NUMBERS: dict[str, Callable[..., Number]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    **{name: partial(function, name) for name in ("sqrt", "exp", "sin", "cos", "tanh", "round")},
    "log": lambda x, base=math.e: function("log", x) / function("log", base),
    "log10": lambda x: function("log", x) / math.log(10),
    "div": operator.truediv,
    "remainder": operator.mod,
    "divmod": lambda a, b: (a // b, a % b),
    "pow": _power,
    "abs": lambda x: symbols.maximum(x, -x),
    "fabs": lambda x: to_float(symbols.maximum(x, -x)),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "min": lambda *numbers: reduce(symbols.minimum, numbers),
    "max": lambda *numbers: reduce(symbols.maximum, numbers),
    "eq": symbols.equal,
    "ne": _differ,
    "isnan": lambda x: _differ(x, x),
    "__not__": symbols.negation,
    "__and__": _bitwise(symbols.both, "BitwiseAnd"),
    "__or__": _bitwise(symbols.either, "BitwiseOr"),
    "__xor__": _bitwise(_differ, "BitwiseXor"),
    "__lshift__": lambda x, bits: x * to_int(_power(2, bits)),
    "__rshift__": lambda x, bits: x // to_int(_power(2, bits)),
    "Int": to_int,
    "Float": to_float,
    "Bool": symbols.to_bool,
    "__range_length": _range_length,
    "__derive_index": lambda index, start, step: start + index * step,
}
