"""Runs a graph on sizes alone, for one choice of the inputs' shapes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from modelkiln.graph import inference
from modelkiln.graph.graphs import subgraphs
from modelkiln.graph.inference import Array
from modelkiln.graph.nesting import owner_of
from modelkiln.graph.outlines import Outline, either, step

_MOST_STEPS_KEPT = 100_000
_steps: dict[Hashable, list[Outline]] = {}
"""The same steps come again at each point, and in the copy of the graph that each rule gets."""


class Point:
    def __init__(
        self,
        inputs: Mapping[str, Sequence[int]],
        counts: Mapping[str, Array],
        aliases: Mapping[ir.Value, ir.Value],
    ) -> None:
        """`counts` has the values of the inputs that count as sizes."""
        self.inputs, self._counts, self._aliases = inputs, counts, aliases
        self._known: dict[ir.Value, Outline] = {}

    def outline(self, value: ir.Value) -> Outline:
        waiting = [value]
        while waiting:  # not by recursion, which a deep graph would overflow
            if (top := waiting[-1]) in self._known:
                waiting.pop()
            elif missing := [v for v in self._needs(top) if v not in self._known]:
                waiting += missing
            elif (node := top.producer()) is None:
                self._known[top] = self._given(top)
            else:
                found, reached = self._run(node), self._is_reached(node)
                found += [Outline()] * (len(node.outputs) - len(found))
                found = [replace(outline, reached=reached) for outline in found]
                self._known |= zip(node.outputs, map(_completed, found, node.outputs), strict=True)
        return self._known[value]

    def _needs(self, value: ir.Value) -> list[ir.Value]:
        if (node := value.producer()) is None:
            return [first] if (first := self._first_value(value)) else []
        inner = [output for graph in subgraphs(node) for output in graph.outputs]
        owner = owner_of(node.graph)
        conditions = owner.inputs if owner and owner.op_type == "If" else ()
        return [v for v in (*node.inputs, *inner, *conditions) if v is not None]

    def _first_value(self, value: ir.Value) -> ir.Value | None:
        """What a loop's body is given in its first iteration."""
        if value in self._aliases:
            return self._aliases[value]
        owner = owner_of(value.graph)
        if owner and owner.op_type == "Loop" and value.graph and value.is_graph_input():
            index = value.graph.inputs.index(value)
            return owner.inputs[index] if index >= 2 else None
        return None

    def _given(self, value: ir.Value) -> Outline:
        if (tensor := value.const_value) is not None:
            shape = tuple(tensor.shape.numpy())
            return Outline(tensor.dtype, shape, inference.small_constant(value))
        if first := self._first_value(value):
            return replace(self._known[first], content=None)
        if value.name and value.name in self.inputs and owner_of(value.graph) is None:
            return Outline(
                value.dtype, tuple(self.inputs[value.name]), self._counts.get(value.name)
            )
        return _completed(Outline(), value)

    def _is_reached(self, node: ir.Node) -> bool:
        owner = owner_of(node.graph)
        if owner and owner.op_type == "If" and owner.inputs[0] is not None:
            condition = self._known[owner.inputs[0]]
            if not condition.reached:
                return False
            if _taken(owner, condition) not in (None, node.graph):
                return False
        return all(value is None or self._known[value].reached for value in node.inputs)

    def _run(self, node: ir.Node) -> list[Outline]:
        given = [self._known[value] if value else None for value in node.inputs]
        inner = [[self._known[value] for value in graph.outputs] for graph in subgraphs(node)]
        if node.op_type == "If":
            if (side := _taken(node, given[0] or Outline())) is not None:
                return [self._known[value] for value in side.outputs]
            return list(map(_after_branch, node.outputs, *inner))
        if node.op_type == "Loop":
            return _after_loop(node, given, inner[0])
        return list(_step(node, given))


def _step(node: ir.Node, given: Sequence[Outline | None]) -> list[Outline]:
    attributes = tuple((name, str(attribute.value)) for name, attribute in node.attributes.items())
    operands = tuple(outline and outline.key for outline in given)
    key = node.domain, node.op_type, node.version, len(node.outputs), attributes, operands
    if key not in _steps or any(
        a.type == ir.AttributeType.TENSOR for a in node.attributes.values()
    ):
        if len(_steps) > _MOST_STEPS_KEPT:
            _steps.clear()
        try:
            _steps[key] = step(node, given)
        except Exception:  # an unknown operator, or sizes that the model rejects
            _steps[key] = []
    return _steps[key]


def _completed(outline: Outline, value: ir.Value) -> Outline:
    """With what the graph declares, where the run could not tell."""
    if not isinstance(value.type, ir.TensorType | None):
        return outline
    shape = outline.shape
    if value.shape is not None and (shape is None or len(shape) == len(value.shape)):
        declared = [size if isinstance(size, int) else None for size in value.shape]
        pairs = zip(shape or declared, declared, strict=True)
        shape = tuple(other if size is None else size for size, other in pairs)
    return replace(outline, dtype=outline.dtype or value.dtype, shape=shape)


def _taken(branch: ir.Node, condition: Outline) -> ir.Graph | None:
    if condition.content is None or not condition.is_certain:
        return None
    return branch.attributes[
        "then_branch" if condition.content.item() else "else_branch"
    ].as_graph()


def _after_branch(value: ir.Value, one: Outline, other: Outline) -> Outline:
    if isinstance(value.type, ir.SequenceType) and None in (one.shape, other.shape):
        return one if other.shape is None else other  # an empty list has no outline
    return either(one, other)


def _after_loop(
    node: ir.Node, given: Sequence[Outline | None], results: Sequence[Outline]
) -> list[Outline]:
    iterations, found = given[0], []
    for value, first, last in zip(node.outputs, given[2:], results[1:], strict=False):
        shape = last.shape if isinstance(value.type, ir.SequenceType) else None
        if first and first.shape is not None and last.shape is not None:
            pairs = zip(first.shape, last.shape, strict=False)
            shape = tuple(a if a == b else None for a, b in pairs)
        found.append(Outline(last.dtype, shape, loose=last.loose))
    count = (
        None
        if iterations is None or iterations.content is None
        else max(int(iterations.content.item()), 0)
    )
    for piece in results[1 + len(found) :]:
        shape = None if piece.shape is None else (count, *piece.shape)
        found.append(Outline(piece.dtype, shape, loose=frozenset(a + 1 for a in piece.loose)))
    return found
