"""A step that reads only constants and fixed shapes is a constant."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from modelkiln.graph.graphs import subgraphs
from modelkiln.graph.normal_form import prepare
from modelkiln.repairs.rule import Change, Context, Rule
from modelkiln.targets.dlc.probe import has_fixed_inputs

_MOST_ELEMENTS = 2**26


class Constants(Rule):
    code = "constants"
    summary = "Steps on constants and on fixed shapes were computed in advance."
    order = 10
    exact = False
    comes_first = True  # most other rules wait for the shapes that this settles

    def matches(self, node: ir.Node, context: Context) -> bool:
        if node.op_type in ("Shape", "Size"):
            return has_fixed_inputs(node)
        is_result = node.op_type == "Identity" and node.outputs[0].is_graph_output()
        if is_result or (subgraphs(node) and node.op_type != "If"):
            return False
        return all(ir.convenience.get_const_tensor(v) is not None for v in node.inputs if v)

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        model, before = context.model, str(nodes[0])
        old = set(model.graph.all_nodes())
        optimizer.fold_constants(
            model,
            onnx_shape_inference=True,
            input_size_limit=_MOST_ELEMENTS,
            output_size_limit=_MOST_ELEMENTS,
            should_fold=lambda node: True,
        )
        passes.RemoveUnusedNodesPass()(model)
        prepare(model)
        passes.OutputFixPass()(model)
        new = set(model.graph.all_nodes())
        if not new.issuperset(nodes):
            context.changes.append(Change(nodes[0], before, [], len(old) - len(new)))
