"""scatter(data, index, updates, op) = op(data, totals), where each place's total is that of the
updates that land on it.

If places times updates is small, the totals are a masked reduction. If not, the updates are sorted
by place and each run is combined by doubling, in the updates' own memory. Neither multiplies by
zero, so an infinity or a NaN reaches only its own place. It declines only past the memory limit.
"""

from __future__ import annotations

import math

import onnx_ir as ir
import torch

from modelkiln.repairs.lifted import Call, LiftedRule, attribute
from modelkiln.repairs.operators import combination
from modelkiln.repairs.rule import Context
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.operators.arithmetic import floor_divide
from modelkiln.tensors.tensor import Tensor, binary


class ScatterReduction(LiftedRule):
    code = "scatter-reduction"
    summary = "A scatter that combines values became a reduction of the values for each place."
    order = 1020
    exact = False
    operators = ("ScatterElements", "ScatterND")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return bool(attribute(node, "reduction", "none") != "none")

    def compute(self, call: Call) -> Tensor:
        data, updates, op = call[0], call[2].widened(), call.attribute("reduction").capitalize()
        method = _by_slices if call.op == "ScatterND" else _by_elements
        if op == "Mean":  # which counts the place's own value too
            ones = arrays.full(updates.shape, 1, updates.dtype)
            total, count = (
                data + method(call, "Add", data, updates),
                method(call, "Add", data, ones),
            )
            return (total / (count + 1) if data.is_float else floor_divide(total, count + 1)).to(
                data.dtype
            )
        return binary(op, data, method(call, op, data, updates)).to(data.dtype)


def _by_elements(call: Call, op: str, data: Tensor, updates: Tensor) -> Tensor:
    axis = data.axis(call.attribute("axis", 0))
    index = combination.targets(call, axis, size := data.shape[axis])
    few = combination.are_few(call, call.g.sizes.most(call.input(0), axis))
    totals = combination.totals(op, index, updates, axis, size, few)
    return combination.grown(totals, data, combination.neutral(op, totals.dtype))


def _by_slices(call: Call, op: str, data: Tensor, updates: Tensor) -> Tensor:
    tuples, depth = call[1].to(torch.int64), call.g.most(call.input(1), -1)
    count, width = symbols.product(tuples.shape[:-1]), symbols.product(data.shape[depth:])
    tuples = arrays.reshape(tuples, [count, depth])
    index = combination.from_start(arrays.take(tuples, 1, 0), data.shape[0])
    for axis, size in enumerate(data.shape[1:depth], 1):
        index = index * size + combination.from_start(arrays.take(tuples, 1, axis), size)
    places = math.prod(call.g.sizes.most(call.input(0), axis) or 2**31 for axis in range(depth))
    rows, size = arrays.reshape(updates, [count, width]), symbols.product(data.shape[:depth])
    totals = combination.totals(op, index, rows, 0, size, combination.are_few(call, places))
    return arrays.reshape(totals, data.shape)
