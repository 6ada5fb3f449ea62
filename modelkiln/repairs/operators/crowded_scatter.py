"""A scatter with more updates than places = a gather of the last update that lands on each place.

The last is the one with the greatest position, which is a scatter with a maximum. TensorRT checks
the sizes only where they are fixed, so this does not wait for it to refuse. It declines only past
the memory limit.
"""

from __future__ import annotations

import onnx_ir as ir
import torch

from modelkiln.repairs.lifted import Call, LiftedRule, attribute
from modelkiln.repairs.operators import combination
from modelkiln.repairs.rule import Context
from modelkiln.tensors import arrays
from modelkiln.tensors.tensor import Tensor, where


class CrowdedScatter(LiftedRule):
    code = "crowded-scatter"
    summary = (
        "A scatter with more updates than its target has elements became a gather of the last "
        "update to each element."
    )
    order = 1030
    targets = ("tensorrt",)
    preempts = True
    operators = ("ScatterElements",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        data, index, axis = node.inputs[0], node.inputs[1], attribute(node, "axis", 0)
        if attribute(node, "reduction", "none") != "none" or data is None or index is None:
            return False
        pairs = ([at.outline(v).size(axis) for v in (data, index)] for at in context.sizes.points)
        return any(places is not None and (count or 0) > places for places, count in pairs)

    def compute(self, call: Call) -> Tensor:
        axis = (data := call[0]).axis(call.attribute("axis", 0))
        index = combination.targets(call, axis, data.shape[axis])
        few = combination.are_few(call, call.g.sizes.most(call.input(0), axis))
        return overwritten(data, axis, index, call[2], few)


def overwritten(data: Tensor, axis: int, index: Tensor, updates: Tensor, few: bool) -> Tensor:
    own = 0 if index.rank == 1 else axis
    order = combination.spread(arrays.arange(index.shape[own], torch.int32), own, index.rank)
    last = combination.totals(
        "Max", index, arrays.expand(order, index.shape), own, data.shape[axis], few
    )
    inside = arrays.clamp(last, 0).to(torch.int64)
    values = combination.pick(combination.one_more(updates.widened(), axis, 0), axis, inside)
    last = arrays.expand(combination.spread(last, axis, data.rank), values.shape)
    written = combination.grown(last, data, -1) >= 0
    return where(written, combination.grown(values, data, 0), data, data.dtype)
