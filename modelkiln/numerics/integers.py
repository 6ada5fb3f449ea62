"""Integer operators that ONNX Runtime computes in float64, which holds 53 bits and cannot wrap."""

from __future__ import annotations

import math

import onnx_ir as ir
import torch

from modelkiln.export.lifter import arrays, symbols
from modelkiln.export.lifter.rules.arithmetic import power
from modelkiln.export.lifter.tensor import Tensor, binary, item
from modelkiln.numerics.registry import Rewrite, Subject, corrects
from modelkiln.repairs.operators.lifted import Call

_EXACT = {ir.DataType.INT64: 2**53, ir.DataType.INT32: 2**31 - 1}
"""The largest result that each type's kernels get right."""
_LIMB = 2**26
_ANY_LENGTH = 2**26
"""Assumed for an axis whose size has no known bound."""


def _lengths(subject: Subject) -> dict[int, int]:
    if subject.dtype() not in _EXACT:
        return {}
    return {axis: n or _ANY_LENGTH for axis, n in subject.lengths(subject.reduced_axes()).items()}


@corrects("ReduceSum")
def integer_sum(subject: Subject) -> Rewrite | None:
    """The high and the low bits are summed apart, and joined by operators that are exact."""
    if not (lengths := _lengths(subject)):
        return None
    count, largest = math.prod(lengths.values()), subject.bounds().magnitude

    def total(x: Tensor, most: float, keep: bool) -> Tensor:
        if most * count <= _EXACT[ir.DataType.INT64] or most <= _LIMB:
            return arrays.total(x, list(lengths), keep)
        high = binary("Div", x, _LIMB)
        low = total(x - high * _LIMB, _LIMB, keep)
        return total(high, most / _LIMB, keep) * _LIMB + low

    def rewrite(call: Call) -> Tensor:
        keep = bool(call.attribute("keepdims", 1))
        return total(call[0].to(torch.int64), largest, keep).to(call[0].dtype)

    return rewrite if largest * count > _EXACT[subject.dtype()] else None


@corrects("ReduceProd")
def integer_product(subject: Subject) -> Rewrite | None:
    """Each axis is halved until one element is left, by multiplying its two halves."""
    lengths = _lengths(subject)
    if not lengths or subject.sizes.contents(subject.input()) is not None:  # a count of elements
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
