"""The faults of one node: the shapes of its operands are past what its layer takes."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from modelkiln.graph.sizes import Sizes
from modelkiln.repairs.context import Context
from modelkiln.repairs.fault import Kind
from modelkiln.repairs.operators.crowded_scatter import CrowdedScatter
from modelkiln.repairs.operators.dynamic_convolution import has_dynamic_weights
from modelkiln.repairs.operators.long_sort import LongSort
from modelkiln.repairs.structure.high_rank import MAX_RANK
from modelkiln.repairs.structure.sequences import is_about_sequences
from modelkiln.tensors import windows


def kinds_at(node: ir.Node, context: Context) -> Iterator[Kind]:
    op, sizes = node.op_type, context.sizes
    if is_about_sequences(node):
        yield Kind.LIST
        return
    if any(_has_too_many_axes(value, sizes) for value in (*node.inputs, *node.outputs)):
        yield Kind.TOO_MANY_AXES
    if op in ("Conv", "ConvTranspose") and has_dynamic_weights(node, context):
        yield Kind.DYNAMIC_FILTER
    if op == "ConvTranspose" and all(windows.exceeds_one(node, a) for a in _SPREADS):
        yield Kind.STRIDED_DILATED_DECONVOLUTION
    if LongSort().matches(node, context):
        yield Kind.LONG_TOP_K
    if CrowdedScatter().matches(node, context):
        yield Kind.CROWDED_SCATTER
    if op == "OneHot" and (depth := node.inputs[1]) and not is_constant(depth, sizes):
        yield Kind.DYNAMIC_DEPTH
    if op == "Squeeze" and not any(node.inputs[1:]) and (x := node.inputs[0]):
        dynamic = [axis for axis in range(sizes.rank(x) or 0) if sizes.fixed(x, axis) is None]
        if any((sizes.least(x, axis) or 0) <= 1 for axis in dynamic):
            yield Kind.SQUEEZE_RANKS
        elif dynamic:
            yield Kind.DYNAMIC_SQUEEZE


_SPREADS = ("strides", "dilations")


def is_constant(value: ir.Value, sizes: Sizes) -> bool:
    """Whether a small tensor holds the same numbers at all the sizes of the range."""
    return len({content.tobytes() for content in sizes.contents(value) or ()}) == 1


def _has_too_many_axes(value: ir.Value | None, sizes: Sizes) -> bool:
    return value is not None and (sizes.rank(value) or 0) > MAX_RANK
