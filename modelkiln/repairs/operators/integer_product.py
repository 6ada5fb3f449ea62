"""A product of 8-bit integers = the product of (q - zero) in float32, which is exact up to 2^24.

Where a sum could pass that, a factor is split into two digits of base 16, and the partial products
are added as integers. It declines sums of more than 65,536 terms.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch

from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.operators.quantization import LOSES_INT8, quantized
from modelkiln.repairs.rule import RepairDeclined
from modelkiln.tensors import arrays, windows
from modelkiln.tensors.operators import sliding_windows
from modelkiln.tensors.tensor import Tensor, constant, emit, scalar

_EXACT = 2**24


class IntegerProduct(LiftedRule):
    code = "integer-product"
    summary = "A quantized convolution or matrix product became the same product in floats."
    order = 1220
    exact = False
    slows = LOSES_INT8
    operators = ("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")

    def compute(self, call: Call) -> Tensor:
        is_scaled, is_conv = call.op.startswith("QLinear"), "Conv" in call.op
        first, first_zero, second, second_zero = (0, 2, 3, 5) if is_scaled else (0, 2, 1, 3)
        a, b = call[first], call[second]
        a = _centred(a, _along(call.optional(first_zero), a.rank - 2, a))
        b = _centred(b, _along(call.optional(second_zero), 0 if is_conv else b.rank - 1, b))
        axes = range(1, b.rank) if is_conv else [max(b.rank - 2, 0)]
        terms = math.prod(call.g.most(call.input(second), axis) for axis in axes)
        sums = _exactly(partial(_convolved, call) if is_conv else arrays.matmul, a, b, terms)
        if not is_scaled:
            return sums
        sums, zero = sliding_windows.biased(sums, call.optional(8)).to(torch.float32), call[7]
        rows = _along(call[1], sums.rank - 2, sums)
        gain = rows * _along(call[4], 1 if is_conv else sums.rank - 1, sums) / call[6]
        return quantized(sums * gain, zero.to(torch.float32), zero.dtype)


def _along(values: Tensor | None, axis: int, x: Tensor) -> Tensor:
    if values is None:
        return scalar(0, torch.float32)
    values = values.to(torch.float32)
    if values.numel == 1:
        return arrays.reshape(values, [])
    return arrays.along(values, axis, x.rank) if values.rank == 1 else values


def _centred(x: Tensor, zero: Tensor) -> Tensor:
    if x.constant is not None and zero.constant is not None:
        return constant(x.constant.float() - zero.constant)
    return x.to(torch.float32) - zero


def _convolved(call: Call, x: Tensor, weight: Tensor) -> Tensor:
    slides = windows.slides(call.node, weight.shape[2:], x.shape[2:])
    counts = [slide.count(size) for slide, size in zip(slides, x.shape[2:], strict=True)]
    options = {name: given.value for name, given in call.node.attributes.items()}
    return emit("Conv", [x, weight], x.dtype, [x.shape[0], weight.shape[0], *counts], **options)


def _exactly(
    product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, terms: int
) -> Tensor:
    if terms * 16 * 16 > _EXACT:
        raise RepairDeclined(
            f"Its sums have {terms:,} terms, and floats hold at most 65,536 exactly."
        )
    parts = [
        product(x, y).apply("Round").to(torch.int32) * (m * n)
        for x, m in _digits(a, terms * 255 * 255 > _EXACT)
        for y, n in _digits(b, terms * 255 * 16 > _EXACT)
    ]
    return sum(parts[1:], parts[0])


def _digits(x: Tensor, split: bool) -> list[tuple[Tensor, int]]:
    high = (x / 16).apply("Floor")
    return [(high, 16), (x - high * 16, 1)] if split else [(x, 1)]
