"""Integer operators that ONNX Runtime computes in float64, which holds 53 bits and cannot wrap."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import onnx_ir as ir
import torch

from modelkiln.numerics.registry import Rewrite, Subject, corrects
from modelkiln.repairs.lifted import Call, attribute
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.operators.arithmetic import power
from modelkiln.tensors.operators.linear_algebra import einsum
from modelkiln.tensors.tensor import Tensor, binary, item, where

_EXACT = {ir.DataType.INT64: 2**53, ir.DataType.INT32: 2**31 - 1}
"""The largest result that each type's kernels get right."""
_LIMB = 2**26
_ANY_LENGTH = 2**26
"""Assumed for an axis whose size has no known bound."""


def _lengths(subject: Subject) -> dict[int, int]:
    if subject.dtype() not in _EXACT:
        return {}
    return {axis: n or _ANY_LENGTH for axis, n in subject.lengths(subject.axes()).items()}


def _by_limbs(total: Callable[[Tensor], Tensor], x: Tensor, most: float, count: int) -> Tensor:
    """Sums the high and the low bits apart, and joins them with operators that are exact."""
    if most * count <= _EXACT[ir.DataType.INT64] or most <= _LIMB:
        return total(x)
    high = binary("Div", x, _LIMB)
    return _by_limbs(total, high, most / _LIMB, count) * _LIMB + total(x - high * _LIMB)


@corrects("ReduceSum")
def integer_sum(subject: Subject) -> Rewrite | None:
    if not (lengths := _lengths(subject)):
        return None
    count, most = math.prod(lengths.values()), subject.bounds().magnitude

    def rewrite(call: Call) -> Tensor:
        total = partial(arrays.total, dims=list(lengths), keep=bool(call.attribute("keepdims", 1)))
        return _by_limbs(total, call[0].to(torch.int64), most, count).to(call[0].dtype)

    return rewrite if most * count > _EXACT[subject.dtype()] else None


@corrects("Einsum")
def integer_einsum(subject: Subject) -> Rewrite | None:
    """Each axis that only one operand has is summed first, since the runtime's sum is inexact."""
    left, arrow, right = subject.attribute("equation").replace(" ", "").partition("->")
    if subject.dtype() != ir.DataType.INT64 or "." in left or not arrow:
        return None
    terms = left.split(",")
    shared = {c for term in terms for c in term if (left + right).count(c) > term.count(c)}
    kept = ["".join(dict.fromkeys(c for c in term if c in shared)) for term in terms]
    most = [subject.bounds(index).magnitude for index in range(len(terms))]

    def summed(call: Call, index: int) -> Tensor:
        equation = f"{terms[index]}->{kept[index]}"
        return _by_limbs(lambda x: einsum(equation, [x]), call[index], most[index], _ANY_LENGTH)

    def rewrite(call: Call) -> Tensor:
        operands = [summed(call, index) for index in range(len(terms))]
        return einsum(f"{','.join(kept)}->{right}", operands)

    pairs = zip(terms, most, strict=True)
    return rewrite if any(set(term) - shared and size > _LIMB for term, size in pairs) else None


@corrects("Div")
def floor_division(subject: Subject) -> Rewrite | None:
    """(a - a % b) / b wraps around where `a` is near an end of its type."""
    maker = subject.input(0).producer()
    if subject.dtype() not in _EXACT or maker is None or maker.op_type != "Sub":
        return None
    difference = Subject(maker, subject.context)
    rest = difference.input(1).producer()
    if rest is None or rest.op_type != "Mod" or attribute(rest, "fmod"):
        return None
    if list(rest.inputs) != [difference.input(0), subject.input(1)]:
        return None

    def rewrite(call: Call) -> Tensor:
        a, b, remainder = call.lift(difference.input(0)), call[1], call.lift(difference.input(1))
        toward_zero = binary("Div", a, b)
        return where((toward_zero * b + remainder).equals(a), toward_zero, toward_zero - 1)

    most = difference.bounds().magnitude + subject.bounds(1).magnitude
    return rewrite if most > 2 ** (subject.dtype().bitwidth - 1) else None


@corrects("ReduceProd")
def integer_product(subject: Subject) -> Rewrite | None:
    """Each axis is halved until one element is left, by multiplying its two halves."""
    lengths = _lengths(subject)
    if not lengths or subject.sizes.contents(subject.input(0)) is not None:  # a count of elements
        return None

    def rewrite(call: Call) -> Tensor:
        x = call[0]
        for axis, length in lengths.items():
            for _ in range((length - 1).bit_length() or 1):
                half = symbols.maximum(symbols.ceil_divide(x.shape[axis], 2), 1)
                pads = [(0, 2 * half - x.shape[axis]), *[(0, 0)] * (x.rank - axis - 1)]
                x = arrays.pad(x, pads, 1)
                x = arrays.narrow(x, axis, 0, half) * arrays.narrow(x, axis, half, half)
            x = arrays.narrow(x, axis, 0, 1)
        return x if call.attribute("keepdims", 1) else arrays.squeeze(x, list(lengths))

    bits = math.log2(max(subject.bounds().magnitude, 1)) * math.prod(lengths.values())
    return rewrite if bits > math.log2(_EXACT[subject.dtype()]) else None


@corrects("Pow")
def integer_power(subject: Subject) -> Rewrite | None:
    if subject.dtype() not in _EXACT or not subject.dtype(1).is_integer():
        return None

    def rewrite(call: Call) -> Tensor:
        is_number = call[1].constant is not None and not call[1].rank
        return power(call[0], item(call[1]) if is_number else call[1]).to(call[0].dtype)

    bits = math.log2(max(subject.bounds().magnitude, 1)) * subject.bounds(1).high
    return rewrite if bits > math.log2(_EXACT[subject.dtype()]) else None
