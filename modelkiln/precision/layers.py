"""The steps of a model, each of which is lowered or kept as a whole."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from modelkiln.contracts.precision import KeptFor
from modelkiln.graph import origins


@dataclass(frozen=True, eq=False)
class Step:
    nodes: tuple[ir.Node, ...]
    """Of the float32 graph. Its copies have the same names."""

    @property
    def op(self) -> str:
        return origins.operator_of(self.nodes[0])

    @property
    def weight_bytes(self) -> int:
        tensors = (value.const_value for node in self.nodes for value in node.inputs if value)
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)


@dataclass(frozen=True)
class Reason:
    kept: KeptFor
    why: str


class Method(Protocol):
    """One precision's way to lower a graph."""

    @property
    def steps(self) -> Sequence[Step]:
        """Those that it could lower, in running order."""
        ...

    @property
    def unsafe(self) -> Mapping[Step, Reason]:
        """Those that their tensors' ranges rule out."""
        ...

    def lowered(self, kept: Collection[Step]) -> ir.Model:
        """A copy, with every other step in the lower precision."""
        ...


def grouped(nodes: Iterable[ir.Node]) -> list[Step]:
    """Neighbours that one call in the model's code made are one step."""
    groups: list[list[ir.Node]] = []
    for node in nodes:
        if groups and _origin(groups[-1][-1]) == _origin(node):
            groups[-1].append(node)
        else:
            groups.append([node])
    return [Step(tuple(group)) for group in groups]


def by_line_and_weight(steps: Iterable[Step]) -> list[list[Step]]:
    """The steps of each line of code, as of each block's query layer. The heaviest come first."""
    lines: dict[str, list[Step]] = {}
    for step in steps:
        lines.setdefault(str(origins.place_of(step.nodes[0])), []).append(step)
    return sorted(lines.values(), key=lambda line: -sum(step.weight_bytes for step in line))


def _origin(node: ir.Node) -> object:
    notes = [node.metadata_props.get(k) for k in (origins.STACK, origins.MODULE, origins.OPERATOR)]
    return (notes, id(node.graph)) if notes[0] else node
