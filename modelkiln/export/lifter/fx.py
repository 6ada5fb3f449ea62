"""Replays a graph of torch.fx on lifted values: an exported program, or a decomposition."""

from __future__ import annotations

import math
import operator as python
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from modelkiln.export.lifter.heap import List
from modelkiln.export.lifter.operators import Operator, operator_of
from modelkiln.tensors import symbols
from modelkiln.tensors.composites import from_torch
from modelkiln.tensors.errors import NoRule

ON_SIZES: dict[Any, Callable[..., Any]] = {
    **{getattr(python, name): getattr(python, name) for name in ("add", "sub", "mul", "neg")},
    **{getattr(python, name): getattr(python, name) for name in ("floordiv", "mod", "truediv")},
    **{getattr(python, name): getattr(python, name) for name in ("lt", "le", "gt", "ge")},
    python.eq: symbols.equal,
    python.ne: lambda a, b: symbols.negation(symbols.equal(a, b)),
    python.and_: symbols.both,
    python.or_: symbols.either,
    python.pow: lambda a, b: (
        symbols.product([a] * b) if isinstance(b, int) and b >= 0 else symbols.function("pow", a, b)
    ),
    torch.sym_not: symbols.negation,
    torch.sym_ite: symbols.select,
    torch.sym_float: symbols.to_float,
    torch.sym_int: symbols.to_int,
    torch.sym_sqrt: lambda a: symbols.function("sqrt", a),
    math.trunc: symbols.to_int,
    math.floor: lambda a: symbols.to_int(symbols.function("floor", a)),
    math.ceil: lambda a: -symbols.to_int(symbols.function("floor", -a)),
    torch.sym_max: symbols.maximum,
    torch.sym_min: symbols.minimum,
    torch.sym_sum: sum,
}
_ON_TRUTHS = (python.and_, python.or_)


@dataclass
class Replay:
    call: Callable[[Operator, Sequence[Any]], Any]
    held: Callable[[Any], Any]

    def run(self, module: Any, inputs: Sequence[Any]) -> Any:
        results: dict[Any, Any] = {}
        waiting = iter(inputs)

        def value(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return List(tuple(map(value, argument)))
            return results[argument] if isinstance(argument, torch.fx.Node) else argument

        *nodes, output = module.graph.nodes
        for node in nodes:
            if node.op == "placeholder":
                results[node] = next(waiting)
            elif node.op == "get_attr":
                results[node] = self.attribute(module, node.target)
            else:
                results[node] = self.step(node, value)
        [result] = output.args
        return tuple(map(value, result)) if isinstance(result, tuple) else value(result)

    def attribute(self, module: Any, path: str) -> Any:
        return self.held(from_torch(getattr(module, path)))

    def step(self, node: Any, value: Callable[[Any], Any]) -> Any:
        """`value` gives what an argument of the node stands for."""
        target = node.target
        if target is python.getitem:
            return parts_of(value(node.args[0]))[node.args[1]]
        if target in ON_SIZES:
            numbers = torch.fx.map_arg(node.args, value)
            if target in _ON_TRUTHS and {*map(symbols.kind_of, numbers)} != {bool}:
                raise NoRule("it combines the bits of sizes")
            return ON_SIZES[target](*numbers)
        if not hasattr(target, "_schema"):
            raise NoRule("it has no ONNX form")
        later = target._schema.arguments[len(node.args) :]
        given = [*node.args, *(node.kwargs.get(a.name, a.default_value) for a in later)]
        return self.call(operator_of(target), [*map(value, given)])


def parts_of(whole: Any) -> Sequence[Any]:
    parts: Sequence[Any] = whole.read() if isinstance(whole, List) else whole
    return parts
