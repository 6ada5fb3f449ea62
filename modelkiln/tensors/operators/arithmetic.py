"""Elementwise arithmetic, comparison and logic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import (
    Operand,
    Tensor,
    as_tensor,
    binary,
    constant,
    emit,
    float_type,
    item,
    result_type,
    scalar,
    where,
)


def _as_float(op: str, x: Tensor) -> Tensor:
    return x.floating().apply(op)


def _rounding(op: str, x: Tensor) -> Tensor:
    return x.apply(op) if x.is_float else x


for _name in ("exp", "log", "sqrt", "reciprocal", "erf", "sigmoid", "sin", "cos", "tan"):
    RULES[_name] = partial(_as_float, _name.capitalize())
for _name in ("asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"):
    RULES[_name] = partial(_as_float, _name.capitalize())
for _name, _op in (("maximum", "Max"), ("minimum", "Min")):
    RULES[_name] = partial(binary, _op)
    RULES[f"{_op.lower()}.other"] = RULES[f"{_op.lower()}.out"] = partial(binary, _op)
RULES |= {
    "floor": partial(_rounding, "Floor"),
    "ceil": partial(_rounding, "Ceil"),
    "abs": abs,
    "neg": Tensor.__neg__,
    "sign": lambda x: where(x < 0, -1, (x > 0).to(torch.int32)).to(x.dtype),  # 0 for NaN
    "rsqrt": lambda x: 1 / _as_float("Sqrt", x),
    "log2": lambda x: _as_float("Log", x) / math.log(2),
    "log10": lambda x: _as_float("Log", x) / math.log(10),
    "exp2": lambda x: binary("Pow", 2.0, x.floating()),
    "logical_and": Tensor.__and__,
    "logical_or": Tensor.__or__,
    "logical_xor": Tensor.__xor__,
    "logical_not": Tensor.__invert__,
    "isinf": lambda x: abs(x.floating()).equals(math.inf),
    "isfinite": lambda x: abs(x.floating()) < math.inf,
    "clamp_min": lambda x, low: arrays.clamp(x, low),
    "clamp_max": lambda x, high: arrays.clamp(x, None, high),
    "where.self": where,
    "where.self_out": where,
    "where.ScalarSelf": where,
    "where.ScalarOther": where,
    "where.Scalar": where,
}


def _on_sizes(a: Operand, b: Operand, compute: Callable[[Number, Number], Number]) -> Tensor | None:
    """A trace does its arithmetic on sizes in tensors; this keeps the result known as a size."""
    numbers = []
    for x in (a, b):
        if isinstance(x, Tensor) and (x.rank or (x.constant is None and x.number is None)):
            return None
        numbers.append(item(x) if isinstance(x, Tensor) else x)
    if result_type(a, b) != torch.int64 or any(symbols.kind_of(n) is not int for n in numbers):
        return None
    return scalar(compute(*numbers))


def _compared(on_sizes: Any, on_tensors: Any, a: Operand, b: Operand) -> Tensor:
    size = _on_sizes(a, b, on_sizes)
    return on_tensors(a, b) if size is None else size


RULES |= {
    "lt": partial(_compared, operator.lt, partial(binary, "Less")),
    "le": partial(_compared, operator.le, partial(binary, "LessOrEqual")),
    "gt": partial(_compared, operator.gt, partial(binary, "Greater")),
    "ge": partial(_compared, operator.ge, partial(binary, "GreaterOrEqual")),
    "eq": partial(_compared, symbols.equal, partial(binary, "Equal")),
    "ne": partial(
        _compared,
        lambda x, y: symbols.negation(symbols.equal(x, y)),
        lambda a, b: ~binary("Equal", a, b),
    ),
}


def _scaled(x: Operand, alpha: Number) -> Operand:
    return x if alpha == 1 else x * alpha


@rule("add")
def add(a: Operand, b: Operand, alpha: Number = 1) -> Tensor:
    size = _on_sizes(a, b, lambda x, y: x + y * alpha)
    return binary("Add", a, _scaled(b, alpha)) if size is None else size


@rule("sub", "subtract")
def sub(a: Operand, b: Operand, alpha: Number = 1) -> Tensor:
    size = _on_sizes(a, b, lambda x, y: x - y * alpha)
    return binary("Sub", a, _scaled(b, alpha)) if size is None else size


@rule("rsub")
def rsub(a: Operand, b: Operand, alpha: Number = 1) -> Tensor:
    return sub(b, a, alpha)


@rule("mul", "multiply")
def mul(a: Operand, b: Operand) -> Tensor:
    size = _on_sizes(a, b, lambda x, y: x * y)
    return binary("Mul", a, b) if size is None else size


@rule("div", "divide", "true_divide")
def div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return binary("Div", a, b, float_type(a, b))
    if rounding_mode == "floor":
        return floor_divide(a, b)
    size = _on_sizes(a, b, lambda x, y: symbols.select(x * y >= 0, x // y, -(-x // y)))
    return trunc(binary("Div", a, b)) if size is None else size


@rule("floor_divide")
def floor_divide(a: Operand, b: Operand) -> Tensor:
    if (size := _on_sizes(a, b, lambda x, y: x // y)) is not None:
        return size
    dtype = result_type(a, b)
    a, b = as_tensor(a, dtype).widened(), as_tensor(b, dtype).widened()
    if not a.is_float:
        return binary("Div", a - remainder(a, b), b).to(dtype)
    # floor(a / b) is off by one where the division rounds up to a whole number.
    rest = fmod(a, b)
    whole = ((a - rest) / b - _wrong_side(rest, b).to(dtype)).apply("Round")
    return where(b.equals(0), a / b, whole)


def _wrong_side(rest: Tensor, divisor: Tensor) -> Tensor:
    return ~rest.equals(0) & ((rest < 0) ^ (divisor < 0))


@rule("remainder")
def remainder(a: Operand, b: Operand) -> Tensor:
    if (size := _on_sizes(a, b, lambda x, y: x % y)) is not None:
        return size
    if not (dtype := result_type(a, b)).is_floating_point:
        return binary("Mod", a, b)
    rest, b = fmod(a, b), as_tensor(b, dtype)
    return where(_wrong_side(rest, b), rest + b, rest)


@rule("fmod")
def fmod(a: Operand, b: Operand) -> Tensor:
    if result_type(a, b).is_floating_point:
        return binary("Mod", a, b, fmod=1)
    return binary("Sub", a, binary("Div", a, b) * b)


@rule("pow")
def power(base: Operand, exponent: Operand) -> Tensor:
    dtype = result_type(base, exponent)
    if dtype.is_floating_point:
        return binary("Pow", base, exponent)
    # Runtimes raise integers through floats, which loses digits, so this squares and multiplies.
    square, result = as_tensor(base, dtype), arrays.full([], 1, dtype)
    if isinstance(exponent, int) and exponent > 0:
        result = square
        for digit in f"{exponent:b}"[1:]:
            result = result * result * square if digit == "1" else result * result
        return result
    count = as_tensor(exponent, torch.int64)
    vanishes = (count < 0) & ~abs(square).equals(1)
    # Past 63 only 0, 1 and -1 do not overflow, and for those the parity is enough.
    count = where(abs(count) > 63, 64 + remainder(count, 2), abs(count))
    for bit in range(7):
        result = where(remainder(binary("Div", count, 2**bit), 2), result * square, result, dtype)
        square = square * square
    return where(vanishes, 0, result, dtype)


@rule("trunc", "fix")
def trunc(x: Tensor) -> Tensor:
    return where(x > 0, x.apply("Floor"), x.apply("Ceil")) if x.is_float else x


@rule("round")
def round_(x: Tensor, decimals: int = 0) -> Tensor:
    if not decimals or not x.is_float:
        return _rounding("Round", x)
    step = 10.0 ** abs(decimals)
    return (x * step).apply("Round") / step if decimals > 0 else (x / step).apply("Round") * step


@rule("log1p")
def log1p(x: Tensor) -> Tensor:
    x = x.floating()
    return where(abs(x) < 5e-3, x * (1 - x * (0.5 - x / 3)), (1 + x).apply("Log"))


@rule("expm1")
def expm1(x: Tensor) -> Tensor:
    x = x.floating()
    return where(abs(x) < 5e-3, x * (1 + x * (0.5 + x / 6)), x.apply("Exp") - 1)


@rule("isnan")
def isnan(x: Tensor) -> Tensor:
    if not x.is_float:
        return arrays.full(x.shape, False, torch.bool)
    return emit("IsNaN", [x], torch.bool, x.shape)


@rule("signbit")
def signbit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # the second test finds -0.0


@rule("copysign")
def copysign(size: Tensor, sign: Operand) -> Tensor:
    size = abs(size.to(float_type(size, sign)))
    return size * where(signbit(as_tensor(sign)), -1.0, 1.0, size.dtype)


@rule("hypot")
def hypot(a: Tensor, b: Tensor) -> Tensor:
    """Scaled by the larger, so that no square overflows."""
    large, small = (binary(op, abs(a), abs(b)) for op in ("Max", "Min"))
    ratio = where(large.equals(small), 1.0, small / large)
    return large * (1 + ratio * ratio).apply("Sqrt")


def _ignoring_nan(op: str, a: Tensor, b: Tensor) -> Tensor:
    dtype = result_type(a, b)
    return where(isnan(a), b, where(isnan(b), a, binary(op, a, b), dtype), dtype)


RULES |= {"fmax": partial(_ignoring_nan, "Max"), "fmin": partial(_ignoring_nan, "Min")}


@rule("atan2", "arctan2")
def atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = (t.to(float_type(y, x)) for t in (y, x))
    # 0 / 0 is taken as 0, and one infinity over another as 1 or -1.
    slope = where(abs(y).equals(abs(x)), y.apply("Sign") * x.apply("Sign"), y / x).apply("Atan")
    return where(signbit(x), slope + where(signbit(y), -math.pi, math.pi, x.dtype), slope)


@rule("clamp", "clip")
def clamp(x: Tensor, low: Operand = None, high: Operand = None) -> Tensor:
    bounds = [bound for bound in (low, high) if bound is not None]
    if not x.is_float or any(isinstance(bound, Tensor) for bound in bounds):
        return arrays.clamp(x, low, high)
    ends = [-math.inf if low is None else low, math.inf if high is None else high]
    return emit("Clip", [x, *(scalar(end, x.dtype) for end in ends)], x.dtype, x.shape)


@rule("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(mask, value, x, x.dtype)


def _bitwise(op: str, a: Operand, b: Operand) -> Tensor:
    return binary(op if result_type(a, b) == torch.bool else f"Bitwise{op}", a, b)


for _name in ("and", "or", "xor"):
    RULES[f"bitwise_{_name}"] = RULES[f"__{_name}__"] = partial(_bitwise, _name.capitalize())


@rule("bitwise_not")
def bitwise_not(x: Tensor) -> Tensor:
    return ~x if x.dtype == torch.bool else (-1 - x.widened()).to(x.dtype)


def _shift(apply: Callable[[Any, Any], Tensor], x: Operand, bits: Operand) -> Tensor:
    """ONNX shifts only unsigned integers, so this multiplies or divides by a power of two."""
    if (dtype := result_type(x, bits)).is_floating_point:
        raise NoRule("it shifts a float")
    powers, count = constant(2 ** torch.arange(63)), as_tensor(bits, torch.int64)
    factor = arrays.take(powers, 0, arrays.clamp(count, 0, 62))
    shifted = apply(as_tensor(x, torch.int64), factor)
    if not (isinstance(bits, int) and 0 <= bits <= 62):
        # In torch, a negative count shifts every bit out, as one that is too large does.
        spent = apply(apply(shifted, 2**62), 4)
        shifted = where(count > 62, apply(shifted, 2), shifted)
        shifted = where((count < 0) | (count > 63), spent, shifted)
    return shifted.to(dtype)


RULES["__lshift__"] = RULES["bitwise_left_shift"] = partial(_shift, mul)
RULES["__rshift__"] = RULES["bitwise_right_shift"] = partial(_shift, floor_divide)
