"""Finds where TensorRT 8 would give other integers, since it has no int64.

Its parser clamps int64 constants to int32, its kernels wrap round, and it orders integers as
float32. Where the bounds on a step's values do not rule that out, the graph is run so.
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
from modelkiln.verify import onnx_reference
from modelkiln.verify.checker import Checker

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64
_LEAST, _MOST = int(_INT32.min), int(_INT32.max)
_IN_FLOATS = ("Abs", "ArgMax", "ArgMin", "TopK")


def first_changed(context: Context, checker: Checker, folder: Path) -> ir.Node | None:
    """Gives the first node whose narrowing makes the graph fail its check."""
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
    return any(not context.bounds.of(value).is_within(_LEAST, _MOST) for value in wide)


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
                node.replace_input_with(at, call.constant(array.clip(_LEAST, _MOST)[...]))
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
