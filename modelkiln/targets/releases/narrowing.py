"""Finds where TensorRT 8 would give other integers, since it has no int64.

Its parser clamps int64 constants to int32, its kernels wrap round, and it orders integers as
float32. Arithmetic whose bounds pass 32 bits is at fault. Where the bounds tell nothing either way,
the graph is run as TensorRT 8 would run it.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.refusal import Refusal
from modelkiln.graph import graphs
from modelkiln.graph.inference import constant
from modelkiln.graph.older_opset import Rewrite
from modelkiln.numerics.sums import EXACT_IN_FLOATS
from modelkiln.repairs.context import Context
from modelkiln.targets import width
from modelkiln.verify import onnx_reference
from modelkiln.verify.checker import Checker

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64
_IN_FLOATS = ("Abs", "ArgMax", "ArgMin", "TopK")


def first_changed(context: Context, checker: Checker | None, folder: Path) -> ir.Node | None:
    """Gives the first node that may overflow, or whose narrowing makes the graph fail its check."""
    return _overflowing(context) or (_by_running(context, checker, folder) if checker else None)


def _overflowing(context: Context) -> ir.Node | None:
    """A constant that stands for infinity is none: its clamped form orders as it does."""
    inputs = [value for value in context.model.graph.inputs if _is_int64(value)]
    wide = [v for v in inputs if not context.bounds.of(v).is_within(width.LEAST, width.MOST)]
    readers = (node for value in wide for node in value.consumers())
    making = (n for n in width.too_wide(context) if n.op_type in width.MAY_WRAP)
    return next(readers, None) or next((n for n in making if _is_int64(n.outputs[0])), None)


def _by_running(context: Context, checker: Checker, folder: Path) -> ir.Node | None:
    nodes = list(context.model.graph.all_nodes())
    doubtful = [index for index, node in enumerate(nodes) if _may_change(node, context)]

    def fails(count: int) -> bool:
        runner = onnx_reference.runner_of(_narrowed(context.model, doubtful[:count]), folder)
        try:
            checker.check(runner, "build")
        except Refusal:
            return True
        return False

    if not doubtful or not fails(len(doubtful)):
        return None
    return nodes[doubtful[bisect.bisect_left(range(1, len(doubtful)), True, key=fails)]]


def _may_change(node: ir.Node, context: Context) -> bool:
    if _is_made_in_floats(node) and context.bounds.of(node.inputs[0]).magnitude > EXACT_IN_FLOATS:
        return True
    stored = [v for v in node.inputs if constant(v) is not None and node.op_type != "Slice"]
    wide = (v for v in (*stored, *node.outputs) if v is not None and _is_int64(v))
    return any(not context.bounds.of(value).is_within(width.LEAST, width.MOST) for value in wide)


def _is_made_in_floats(node: ir.Node) -> bool:
    x = node.inputs[0] if node.op_type in _IN_FLOATS else None
    return x is not None and x.dtype in (_INT32, _INT64)


def _is_int64(value: ir.Value) -> bool:
    return value.type == ir.TensorType(_INT64)


def _narrowed(model: ir.Model, indices: Collection[int]) -> ir.Model:
    copy = model.clone()
    nodes = list(copy.graph.all_nodes())
    for call in (Rewrite(nodes[index]) for index in indices):
        node = call.node
        for at, value in enumerate(node.inputs):
            if value is not None and _is_int64(value) and (array := constant(value)) is not None:
                node.replace_input_with(at, call.constant(array.clip(width.LEAST, width.MOST)[...]))
        if _is_made_in_floats(node):
            rounded = call.before("Cast", x := call.input(0), to=int(ir.DataType.FLOAT))
            node.replace_input_with(0, call.before("Cast", rounded, to=int(x.dtype or _INT64)))
        for value in filter(_is_int64, node.outputs):
            _wrap(value, node)
    graphs.name_uniquely(copy)
    return copy


def _wrap(value: ir.Value, maker: ir.Node) -> None:
    down = graphs.cast(value, _INT32)
    [wrapped] = (up := graphs.cast(down.outputs[0], _INT64)).outputs
    value.replace_all_uses_with(wrapped, replace_graph_outputs=True)
    down.replace_input_with(0, value)
    wrapped.name, value.name = value.name, wrapped.name
    maker.append([down, up])
