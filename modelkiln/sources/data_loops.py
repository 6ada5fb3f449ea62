"""Finds whether the values of a scripted model's inputs decide its work, and counts iterations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from modelkiln.sources import branches
from modelkiln.sources.script_program import ScriptProgram, nodes_in

_ENDLESS = 2**63 - 1
SIZES_FROM_VALUES = {"aten::repeat_interleave", "aten::bincount", "aten::one_hot"}
READ_A_VALUE = {f"aten::{name}" for name in ("Bool", "Int", "Float", "item", "_local_scalar_dense")}
READ_A_VALUE |= {f"aten::{kind}Implicit" for kind in ("Int", "Float", "Scalar")} | {"prim::tolist"}


def values_decide_work(program: ScriptProgram) -> bool:
    if any(_is_a_while_loop(site.node) for site in program.sites):
        return True  # which may end on a size or on `allclose`, and reads no value
    if not any(site.node.kind() in SIZES_FROM_VALUES | READ_A_VALUE for site in program.sites):
        return False
    graph = program.entry.inlined_graph
    moving = {value.unique() for value in list(graph.inputs())[1:]}
    moving |= {
        node.output().unique()  # state, which may be an input
        for node in graph.findAllNodes("prim::GetAttr")
        if graph.findNode("prim::SetAttr")
    }
    branches.follow(graph, moving, through_sizes=lambda _: False)
    return any(
        node.kind() in SIZES_FROM_VALUES | READ_A_VALUE
        and any(value.unique() in moving for value in node.inputs())
        for node in nodes_in(graph)
    )


def _is_a_while_loop(node: Any) -> bool:
    return bool(node.kind() == "prim::Loop" and node.inputsAt(0).toIValue() == _ENDLESS)


class IterationCounter:
    """A copy of the program that counts down in each iteration of each loop, and raises at zero."""

    def __init__(self, program: ScriptProgram) -> None:
        graph, self._module = program.entry.inlined_graph, program.module._c
        self._loops = graph.findAllNodes("prim::Loop")
        left = graph.addInput().setType(torch._C.ListType.ofInts())
        for loop in self._loops:
            [body] = loop.blocks()
            with graph.insert_point_guard(next(body.nodes(), body.returnNode())):
                zero, one = graph.insertConstant(0), graph.insertConstant(1)
                fewer = graph.insert(
                    "aten::sub", [graph.insert("aten::__getitem__", [left, zero]), one]
                )
                graph.insert("aten::_set_item", [left, zero, fewer])
                is_spent = graph.insert("aten::Int", [graph.insert("aten::lt", [fewer, zero])])
                graph.insert("aten::_set_item", [left, is_spent, fewer])  # out of range once spent
        self._function = torch._C._create_function_from_graph("counted", graph)

    def count(self, arguments: Sequence[Any], most: int) -> int:
        """Raises past `most`."""
        if not self._loops:
            return 0
        left = torch._C.ScriptList([most])
        with torch.no_grad(), torch.jit.optimized_execution(False):
            self._function(self._module, *arguments, left)
        return int(most - left[0])
