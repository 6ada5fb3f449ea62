"""Makes a graph of a bfloat16 model valid, since ONNX has that type only for some operators."""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.graph import graphs
from modelkiln.graph.typing_rules import retyping, widen
from modelkiln.runners.simulation import BF16_OPSET

_TYPE = ir.DataType.BFLOAT16


def opset_for(model: ir.Model) -> int | None:
    """Gives the later opset in which more of its nodes can stay in bfloat16, if there is one."""
    helps = any(retyping(node, _TYPE, _TYPE, BF16_OPSET) for node in _invalid(model))
    return BF16_OPSET if helps and model.opset_imports[""] < BF16_OPSET else None


def widen_the_rest(model: ir.Model) -> None:
    """Computes in float32 each node that the graph's opset does not have for bfloat16."""
    for node in (invalid := _invalid(model)):
        if change := retyping(node, _TYPE, ir.DataType.FLOAT, model.opset_imports[""]):
            widen(node, change, _TYPE)
    if invalid:
        graphs.name_uniquely(model)


def _invalid(model: ir.Model) -> list[ir.Node]:
    return [
        node
        for node in model.graph.all_nodes()
        if any(value is not None and value.dtype == _TYPE for value in node.inputs)
        if not retyping(node, _TYPE, _TYPE, model.opset_imports[""])
    ]
