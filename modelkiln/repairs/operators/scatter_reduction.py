"""scatter(data, index, updates, op) = op(data, totals), where each place's total is that of the
updates that land on it.

Whole rows of floats are added by matrix products. Otherwise, if places times updates is small, the
totals are a masked reduction, and if not, the updates are sorted by place and each run is combined
by doubling. An infinity or a NaN reaches only its own place. It declines only past the memory
limit.
"""

from __future__ import annotations

import math

import onnx_ir as ir
import torch

from modelkiln.repairs.lifted import Call, LiftedRule, attribute
from modelkiln.repairs.operators import column_sort, combination, segment_sums
from modelkiln.repairs.rule import Context
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.operators.arithmetic import floor_divide
from modelkiln.tensors.tensor import Size, Tensor, binary


class ScatterReduction(LiftedRule):
    code = "scatter-reduction"
    summary = "A scatter with a reduction became an ordinary reduction of each element's updates."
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
    most = call.g.sizes.most(call.input(2), axis), call.g.sizes.most(call.input(0), axis)
    totals = _totals(call, op, index, updates, axis, size, most)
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
    most = (call.g.sizes.elements(call.input(1)) or 0) // depth, places
    return arrays.reshape(_totals(call, op, index, rows, 0, size, most), data.shape)


def _totals(
    call: Call,
    op: str,
    index: Tensor,
    updates: Tensor,
    axis: int,
    size: Size,
    most: tuple[int | None, int | None],
) -> Tensor:
    """`most` bounds the numbers of updates and of places along the axis."""
    count, places = most
    is_a_sum_of_rows = op == "Add" and index.rank == 1 and updates.is_float
    if not (is_a_sum_of_rows and count and places and column_sort.serves(call)):
        return combination.totals(op, index, updates, axis, size, combination.are_few(call, places))
    length, *others = (moved := arrays.move(updates, axis, 0)).shape
    rows = arrays.reshape(moved, [length, symbols.product(others)])
    sums = segment_sums.sums(index, rows, size, (count, places))
    return arrays.move(arrays.reshape(sums, [size, *others]), 0, axis)
