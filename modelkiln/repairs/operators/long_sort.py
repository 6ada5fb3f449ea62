"""TopK(x, k) = the first k of x after a bitonic sorting network.

The network compares values and then positions, so ties keep their order, and NaN is the greatest,
as in torch. Every comparison puts the earlier element first, so one with a partner past the end is
left out, and no padding is needed. It takes about log2(n)² / 2 passes over the tensor. TensorRT
checks k only if it is fixed, so this does not wait for it to refuse. It declines only past the
memory limit.
"""

from __future__ import annotations

import math

import onnx_ir as ir
import torch

from modelkiln.repairs.lifted import Call, LiftedRule, Results, attribute
from modelkiln.repairs.rule import Context
from modelkiln.tensors import arrays
from modelkiln.tensors.iteration import repeat
from modelkiln.tensors.operators.arithmetic import isnan
from modelkiln.tensors.tensor import Tensor, binary, constant, where

MOST_SELECTED = 3840
_NAN_OFFSET = 2**30


class LongSort(LiftedRule):
    code = "long-sort"
    summary = f"A sort or top-k of more than {MOST_SELECTED:,} elements became a sorting network."
    order = 1010
    targets = ("tensorrt",)
    preempts = True
    operators = ("TopK",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        values, axis = node.outputs[0], attribute(node, "axis", -1)
        is_long = (context.sizes.most(values, axis) or 0) > MOST_SELECTED
        return is_long and not context.sizes.follows_data(values)

    def compute(self, call: Call) -> Results:
        x, [count] = call[0], call.sizes(1)
        axis = x.axis(call.attribute("axis", -1))
        order = _order(x.widened(), axis, bool(call.attribute("largest", 1)))
        order = arrays.narrow(order, axis, 0, count).to(torch.int64)
        return arrays.gather(x, axis, order), order


def _order(keys: Tensor, axis: int, descending: bool) -> Tensor:
    size, rank = keys.shape[axis], keys.rank
    places = arrays.arange(size, torch.int32)
    ties = arrays.expand(arrays.along(places, axis, rank), keys.shape)
    if keys.is_float:  # a NaN is an infinity that wins or loses every tie
        ties = where(isnan(keys), ties + (-_NAN_OFFSET if descending else _NAN_OFFSET), ties)
        keys = where(isnan(keys), math.inf, keys)
    # For each pass: the length of the runs that it merges, and half of the block that it works in.
    passes = torch.tensor([(2**run, 2**half) for run in range(30) for half in range(run, -1, -1)])
    if arrays.is_static(size):
        passes = passes[passes[:, 0] < size]
    runs, halves = (constant(column.int()) for column in passes.T)

    def compare(iteration: Tensor, keys: Tensor, ties: Tensor) -> list[Tensor]:
        run, half = arrays.take(runs, 0, iteration), arrays.take(halves, 0, iteration)
        offset = binary("Mod", places, half * 2)
        is_first = offset < half
        across = where(run.equals(half), (half - offset) * 2 - 1, where(is_first, half, -half))
        partner = where(places + across < size, places + across, places)
        other, other_ties = arrays.take(keys, axis, partner), arrays.take(ties, axis, partner)
        ahead = other > keys if descending else other < keys
        ahead = ahead | (other.equals(keys) & (other_ties < ties))
        stays = ahead ^ arrays.along(is_first, axis, rank)
        return [where(stays, keys, other), where(stays, ties, other_ties)]

    count = len(passes) if arrays.is_static(size) else arrays.total(runs < size, 0)
    return binary("Mod", repeat(count, [keys, ties], compare)[1], _NAN_OFFSET)
