"""Finds the inputs whose values decide a size, which a profile bounds by value."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.graph import graphs
from modelkiln.targets.base import BuildOrder
from modelkiln.targets.input_ranges import ranges_of

ValueRanges = dict[str, list[list[int]]]
"""By input: the least, usual and greatest value of each element."""


def small_integers(order: BuildOrder) -> ValueRanges:
    """Every input that could hold sizes."""
    ranges = ranges_of(order.shapes, {}, order.samples)
    return {name: [*map(list, r.values)] for name, r in ranges.items() if r.values}


def size_inputs(order: BuildOrder) -> ValueRanges:
    if not (candidates := small_integers(order)):
        return {}
    passes.InlinePass()(model := ir.load(order.onnx))
    names = graphs.inputs_for_sizes(model, _stacks_its_iterations)
    return {name: values for name, values in candidates.items() if name in names}


def _stacks_its_iterations(loop: ir.Node) -> bool:
    return len(loop.outputs) > len(loop.inputs) - 2
