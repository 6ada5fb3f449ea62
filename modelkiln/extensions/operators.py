"""A custom operator of torch as an ONNX node, which TensorRT's parser gives to a plugin.

`acme::warp(x, grid, scale=2.0)` is the node `acme.warp<scale=2.0>(x, grid)`: its tensors are the
inputs, in order, and its other arguments are attributes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.refusal import Refusal, caution
from modelkiln.contracts.report import Finding
from modelkiln.extensions import libraries
from modelkiln.graph import origins

_TENSORS = ("Tensor", "Optional[Tensor]", "List[Tensor]")


class NoNode(Exception):
    """The call has no form as a node. The message says why, of "it"."""


@dataclass(frozen=True)
class CustomOperator:
    name: str

    @classmethod
    def named(cls, name: str) -> CustomOperator | None:
        """Only from an installed library: a node must not reach any other operator of torch."""
        is_installed = any(name in library.operators for library in libraries.installed())
        return cls(name) if is_installed else None

    @classmethod
    def of(cls, node: ir.Node) -> CustomOperator | None:
        return cls.named(f"{node.domain}::{node.op_type}")

    @property
    def domain(self) -> str:
        return self.name.partition("::")[0]

    @property
    def op_type(self) -> str:
        return self.name.partition("::")[2]

    @property
    def overload(self) -> Any:
        libraries.load_all()
        packet = getattr(getattr(torch.ops, self.domain), self.op_type)
        if len(names := packet.overloads()) > 1:
            raise NoNode("it has several overloads, which one plugin's name cannot tell apart")
        return getattr(packet, names[0])

    def split(self, given: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The node's inputs and attributes, for the arguments by name. Raises NoNode."""
        self._check_schema()
        inputs: list[Any] = []
        attributes = {}
        for argument in self.overload._schema.arguments:
            value = given.get(argument.name, argument.default_value)
            if str(argument.type) in _TENSORS:
                inputs += value if isinstance(value, list | tuple) else [value]
            elif value is not None:
                attributes[argument.name] = _attribute(argument, value)
        while inputs and inputs[-1] is None:
            inputs.pop()
        if any(value is None for value in inputs):
            raise NoNode(
                "it omits a tensor before another one, and a plugin's inputs go by position"
            )
        return inputs, attributes

    def call(
        self, inputs: Sequence[torch.Tensor], attributes: Mapping[str, Any]
    ) -> list[torch.Tensor]:
        """The inverse of `split`, run by torch."""
        waiting, keywords = iter(inputs), {}
        for argument in self.overload._schema.arguments:
            kind = str(argument.type)
            if kind in _TENSORS:
                keywords[argument.name] = list(waiting) if "List" in kind else next(waiting, None)
            elif argument.name in attributes:
                keywords[argument.name] = _argument(kind, attributes[argument.name])
            elif kind.startswith("Optional"):
                keywords[argument.name] = None
        with torch.no_grad():
            result = self.overload(**keywords)
        return [result] if isinstance(result, torch.Tensor) else list(result)

    def _check_schema(self) -> None:
        schema = self.overload._schema
        if any(part.alias_info for part in (*schema.arguments, *schema.returns)):
            raise NoNode("it writes to an argument or returns a view, which a plugin cannot")
        if {str(result.type) for result in schema.returns} != {"Tensor"}:
            raise NoNode("it does not return a fixed number of tensors, as a plugin must")
        kinds = [str(a.type) for a in schema.arguments if str(a.type) in _TENSORS]
        if "List[Tensor]" in kinds[:-1]:
            raise NoNode("it takes a list of tensors before other tensors")


def _attribute(argument: Any, value: Any) -> Any:
    parts = list(value) if isinstance(value, list | tuple) else [value]
    what = f"its argument '{argument.name}'"
    if not parts or not all(isinstance(part, int | float | str) for part in parts):
        raise NoNode(f"{what} is not a constant number, text or list, as a plugin's field must be")
    if "float" in str(argument.type):
        parts = [float(part) for part in parts]
    if any(isinstance(part, int) and not -(2**31) <= part < 2**31 for part in parts):
        raise NoNode(f"{what} is past 32 bits, to which TensorRT's parser would cut it")
    parts = [int(part) if isinstance(part, int) else part for part in parts]
    return parts if isinstance(value, list | tuple) else parts[0]


def _argument(kind: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_argument(kind, part) for part in value]
    return bool(value) if "bool" in kind else value


def nodes_of(model: ir.Model) -> list[ir.Node]:
    return [
        node
        for node in model.graph.all_nodes()
        if node.op_identifier() not in model.functions and CustomOperator.of(node)
    ]


def check_not_nested(model: ir.Model) -> None:
    """torch can stand in only for a node of the main graph."""
    for node in nodes_of(model):
        if node.graph is not model.graph:
            name = f"{node.domain}::{node.op_type}"
            raise Refusal(
                Code.UNSUPPORTED_OPERATOR,
                f"The custom operator {name} is inside a branch or loop that stays in the graph, "
                "where it cannot be verified.",
                "Call it before the branch, and choose with torch.where. Give a loop a fixed "
                "number of iterations. If the branch depends on a dynamic size, narrow the range.",
                op=name,
                location=origins.place_of(node),
            )


def cautions(model: ir.Model) -> list[Finding]:
    """For a graph that passed `verify`, which says nothing of any plugin."""
    first = {(node.domain, node.op_type): node for node in reversed(nodes_of(model))}
    return [
        caution(
            Caution.NEEDS_PLUGIN,
            f"model.onnx has the node {domain}.{name}, which needs a plugin of that name. `verify` "
            f"ran torch's {domain}::{name} in its place; only `validate`, on a GPU, checks the "
            "plugin itself.",
            origins.place_of(node),
        )
        for (domain, name), node in sorted(first.items())
    ]
