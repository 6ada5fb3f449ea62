"""Makes each constant of a branch or a loop an operand of it. Lowering fails on them otherwise."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

import torch
from executorch.backends.transforms.utils import create_constant_placeholder
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

_FLOW = (torch.ops.higher_order.cond, torch.ops.higher_order.scan)


def hoist_constants(program: ExportedProgram) -> None:
    top, numbers = program.graph_module, count()
    _hoist_into(top, numbers)
    for node, tensor in _constants(top):
        with top.graph.inserting_before(next(iter(top.graph.nodes))):
            name, kind = f"c_hoisted_{next(numbers)}", InputKind.CONSTANT_TENSOR
            given = create_constant_placeholder(program, top.graph, name, kind, tensor.clone())
        _replace(top, node, given)
    top.recompile()


def _hoist_into(outer: fx.GraphModule, numbers: Iterator[int]) -> None:
    for call in [node for node in outer.graph.nodes if node.target in _FLOW]:
        named = (node for node in call.all_input_nodes if node.op == "get_attr")
        found = (getattr(outer, node.target) for node in named)
        bodies = [body for body in found if isinstance(body, fx.GraphModule)]
        for body in bodies:
            _hoist_into(body, numbers)
        for owner, node, tensor in [(b, *pair) for b in bodies for pair in _constants(b)]:
            name = f"hoisted_{next(numbers)}"
            outer.register_buffer(name, tensor)
            with outer.graph.inserting_before(call):
                operand = outer.graph.get_attr(name)
            operand.meta = dict(node.meta)
            call.args = (*call.args[:-1], (*call.args[-1], operand))
            for body in bodies:  # both sides of a branch take the same operands
                first = next(n for n in body.graph.nodes if n.op != "placeholder")
                with body.graph.inserting_before(first):
                    given = body.graph.placeholder(f"{name}_given")
                given.meta = dict(operand.meta)
                if body is owner:
                    _replace(body, node, given)
        for body in bodies:
            for name, _ in list(body.named_buffers(recurse=False)):
                delattr(body, name)
            body.recompile()


def _constants(module: fx.GraphModule) -> list[tuple[fx.Node, Tensor]]:
    named = ((n, getattr(module, n.target)) for n in module.graph.find_nodes(op="get_attr"))
    return [(node, value) for node, value in named if isinstance(value, Tensor)]


def _replace(module: fx.GraphModule, node: fx.Node, given: fx.Node) -> None:
    node.replace_all_uses_with(given)
    module.graph.erase_node(node)
    if hasattr(module, name := str(node.target)):
        delattr(module, name)
