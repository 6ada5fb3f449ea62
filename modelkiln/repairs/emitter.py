"""Writes the nodes that take another's place."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from modelkiln.graph import inference, nesting
from modelkiln.graph.graphs import subgraphs
from modelkiln.graph.origins import REFUSED, REPLACED_OP, REPLACES
from modelkiln.repairs.context import Change, Context, RepairDeclined

Operand = Any
"""A value, None for an input that is left out, an array, a number or a list of numbers."""
INT64, BOOL = ir.DataType.INT64, ir.DataType.BOOL


class Emitter:
    """`g.Add(x, 1)` emits a node, with the source origin of the node that it stands for.

    Nothing enters the graph before `replace` or `insert`.
    """

    def __init__(self, context: Context, origin: ir.Node) -> None:
        self.context, self.origin = context, origin
        self.sizes = context.sizes
        self._before, self._source = str(origin), origin
        self._scopes: list[list[ir.Node]] = [[]]
        self._added: list[ir.Node] = []
        self._constants: list[ir.Value] = []
        self._notes: dict[str, str] = {}

    def __getattr__(self, op: str) -> Callable[..., ir.Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.op, op)

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.multi(op, 1, *inputs, **attributes)[0]

    def multi(self, op: str, outputs: int, *inputs: Operand, **attributes: Any) -> list[ir.Value]:
        given = {name: value for name, value in attributes.items() if value is not None}
        node = self._emit(op, self._operands(op, inputs), given, outputs)
        inference.annotate(node, self.context.opset)
        return list(node.outputs)

    def const(self, content: Any, dtype: ir.DataType | None = None) -> ir.Value:
        """Python's integers become int64, and its floats float32."""
        array = np.asarray(content, None if dtype is None else dtype.numpy())
        if dtype is None and not isinstance(content, np.ndarray | np.generic):
            is_float = array.dtype.kind == "f" and array.size
            array = array if array.dtype == bool else array.astype("f" if is_float else np.int64)
        name = fresh("constant")
        self._constants.append(value := ir.val(name, const_value=ir.tensor(array, name=name)))
        value.dtype, value.shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
        return value

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.op("Cast", value, to=int(dtype))

    def dtype(self, value: ir.Value) -> ir.DataType:
        if (dtype := value.dtype or self.sizes.dtype(value)) is None:
            raise RepairDeclined("The type of one of its tensors is not known.")
        return dtype

    def rank(self, value: ir.Value) -> int:
        if (rank := self.sizes.rank(value)) is None:
            raise RepairDeclined("The number of axes of one of its tensors is not known.")
        return rank

    def most(self, value: ir.Value, axis: int) -> int:
        """The greatest size of the axis over the spec's range."""
        if (most := self.sizes.most(value, axis)) is None:
            raise RepairDeclined("The inputs' shapes put no bound on one of its sizes.")
        return most

    def dim(self, value: ir.Value, axis: int) -> ir.Value:
        """The size of an axis, as an int64 tensor of shape [1]."""
        if value.shape is not None and isinstance(size := value.shape[axis], int):
            return self.const([size])
        return self.op("Shape", value, start=axis, end=axis + 1 or None)

    def shape(self, *sizes: int | ir.Value) -> ir.Value:
        """Joins numbers and int64 vectors into one vector."""
        if all(isinstance(size, int) for size in sizes):
            return self.const(sizes, INT64)
        parts = [self.const([size]) if isinstance(size, int) else size for size in sizes]
        return self.op("Concat", *parts, axis=0)

    def arange(self, size: int | ir.Value) -> ir.Value:
        """0, 1, ... as int64. `size` has one element."""
        return self.op("Range", 0, size if isinstance(size, int) else self.scalar(size), 1)

    def scalar(self, value: ir.Value) -> ir.Value:
        return self.op("Reshape", value, self.const([], INT64))

    def branch(
        self,
        condition: ir.Value,
        then: Callable[[], Sequence[ir.Value]],
        otherwise: Callable[[], Sequence[ir.Value]],
    ) -> list[ir.Value]:
        sides = {"then_branch": self._graph([], then), "else_branch": self._graph([], otherwise)}
        results = sides["then_branch"].outputs
        node = self._emit("If", [condition], sides, len(results))
        for value, a, b in zip(node.outputs, results, sides["else_branch"].outputs, strict=True):
            value.type = a.type
            if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
                pairs = zip(a.shape, b.shape, strict=True)
                value.shape = ir.Shape([m if m == n else None for m, n in pairs])
        return list(node.outputs)

    def loop(
        self,
        iterations: Operand,
        condition: Operand,
        carried: Sequence[ir.Value],
        body: Callable[..., Sequence[ir.Value]],
    ) -> list[ir.Value]:
        """`body(iteration, *carried)` gives whether to go on, what is carried, what to stack."""
        inputs = [ir.val(fresh("turn"), INT64, []), ir.val(fresh("going"), BOOL, [])]
        inputs += [ir.Value(name=fresh("carried"), type=v.type, shape=v.shape) for v in carried]
        operands = self._operands("Loop", [iterations, condition, *carried])
        for inner, outer in zip(inputs[2:], carried, strict=True):
            self.sizes.alias(inner, outer)
        graph = self._graph(inputs, lambda: body(inputs[0], *inputs[2:]))
        node = self._emit("Loop", operands, {"body": graph}, len(graph.outputs) - 1)
        for value, result in zip(node.outputs, graph.outputs[1:], strict=True):
            value.type = result.type
        for value, first in zip(node.outputs, carried, strict=False):
            value.shape = first.shape
        return list(node.outputs)

    def like(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> list[ir.Value]:
        """A copy of a node that has no subgraph, on other inputs."""
        with self.standing_for(node):
            copy = self._emit(node.op_type, inputs, dict(node.attributes), len(node.outputs))
        copy.domain = node.domain
        with suppress(onnx.defs.SchemaError, onnx.shape_inference.InferenceError):
            inference.annotate(copy, self.context.opset)
        for new, old in zip(copy.outputs, node.outputs, strict=True):
            new.type = new.type or old.type
        return list(copy.outputs)

    def include(self, graph: ir.Graph, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        """Moves in the nodes of a graph that is no longer needed, and gives its results."""
        results, nodes, inner = list(graph.outputs), list(graph), list(graph.all_nodes())
        weights = {v: self.const(inference.constant(v)) for v in graph.initializers.values()}
        graph.outputs.clear()
        for old, new in (given := dict(zip(graph.inputs, inputs, strict=True)) | weights).items():
            old.replace_all_uses_with(new)
        graph.remove(nodes)
        for node in inner:
            node.name = fresh(node.op_type)
            self._note(node)
            for value in (*node.outputs, *(v for body in subgraphs(node) for v in body.inputs)):
                value.name, value.shape = value.name and fresh("value"), _without_names(value.shape)
            nesting.adopt(node)
        self.context.afford(nodes=len(self._added) + len(inner))
        self._scopes[-1] += nodes
        self._added += inner
        return [given.get(value, value) for value in results]

    @contextmanager
    def standing_for(self, node: ir.Node) -> Iterator[None]:
        """What is emitted inside has that node's source origin."""
        outer, self._source = self._source, node
        try:
            yield
        finally:
            self._source = outer

    @contextmanager
    def aside(self) -> Iterator[list[ir.Node]]:
        """Collects the start of a branch, for `resume`."""
        self._scopes.append([])
        yield self._scopes[-1]
        self._scopes.pop()

    def resume(self, nodes: Sequence[ir.Node]) -> None:
        self._scopes[-1] += nodes

    def replace(
        self, results: ir.Value | Sequence[ir.Value | None], summary: str | None = None
    ) -> None:
        """Puts what was emitted in the origin's place, and records that for the report."""
        node = self.origin
        given = [results] if isinstance(results, ir.Value) else results
        self.substitute([pair for pair in zip(node.outputs, given, strict=False) if pair[1]])
        added = self.insert()
        removed = 1 + len(nesting.inside(node))
        if not any(value.uses() for value in node.outputs):
            nesting.remove(node)
        self.context.changes.append(Change(node, self._before, added, removed, summary))

    def substitute(self, pairs: Sequence[tuple[ir.Value, Any]]) -> None:
        """Whatever read the first of each pair now reads the second."""
        if not pairs:
            return
        pairs = [(a, self.op("Identity", b) if a.is_graph_output() else b) for a, b in pairs]
        self.context.afford(bytes=self.sizes.largest_bytes(self._added) or 0)
        for old, new in pairs:
            if old.is_graph_output():
                new.name, old.name = old.name, fresh("replaced")
            if new.producer() in self._added:
                new.type = new.type or old.type
                new.shape = new.shape if old.shape is None else old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)

    def mark(self, value: ir.Value, note: str) -> None:
        """Leaves a note on the node that makes the value, for a later `matches` to find."""
        maker = value.producer()
        assert maker is not None
        maker.metadata_props[note] = "1"

    def mark_all(self, *notes: str) -> None:
        """Leaves the notes on every node that is emitted from now on."""
        self._notes |= dict.fromkeys(notes, "1")

    def insert(self, *, after: bool = False) -> list[ir.Node]:
        """Puts what was emitted beside the origin, and returns it. Records nothing."""
        graph, added = self.origin.graph, self._added
        assert graph is not None
        if self._scopes[0]:
            (graph.insert_after if after else graph.insert_before)(self.origin, self._scopes[0])
        for value in self._constants:
            self.context.model.graph.register_initializer(value)
        self._scopes, self._added, self._constants = [[]], [], []
        return added

    def discard(self) -> None:
        for node in self._added:
            nesting.detach(node)
        self._scopes, self._added, self._constants = [[]], [], []

    def _emit(
        self, op: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], outputs: int
    ) -> ir.Node:
        self.context.afford(nodes=len(self._added))
        name = fresh(op)
        values = [ir.Value(name=f"{name}:{index}") for index in range(outputs)]
        node = ir.node(op, inputs, attributes, outputs=values, name=name)
        node.version = self.context.opset
        self._note(node)
        nesting.adopt(node)
        self._scopes[-1].append(node)
        self._added.append(node)
        return node

    def _note(self, node: ir.Node) -> None:
        """Gives a new node the origin of the one that it stands for."""
        node.metadata_props.update(self._source.metadata_props | self._notes)
        node.metadata_props.pop(REFUSED, None)
        node.metadata_props.setdefault(REPLACES, self._source.name or "")
        node.metadata_props.setdefault(REPLACED_OP, self._source.op_type)

    def _operands(self, op: str, inputs: Sequence[Operand]) -> list[ir.Value | None]:
        """A plain number takes the type that the operator's schema ties it to."""
        formal = onnx.defs.get_schema(op, self.context.opset).inputs
        kinds = [formal[min(index, len(formal) - 1)].type_str for index in range(len(inputs))]
        known = {
            kind: value
            for kind, value in zip(kinds, inputs, strict=True)
            if isinstance(value, ir.Value)
        }
        values: list[ir.Value | None] = []
        for kind, value in zip(kinds, inputs, strict=True):
            if value is None or isinstance(value, ir.Value):
                values.append(value)
            elif kind in known and not isinstance(value, np.ndarray):
                values.append(self.const(value, self.dtype(known[kind])))
            else:
                values.append(self.const(value))
        return values

    def _graph(self, inputs: list[ir.Value], body: Callable[[], Sequence[ir.Value]]) -> ir.Graph:
        self._scopes.append([])
        outputs = [self.op("Identity", result) for result in body()]
        return ir.Graph(inputs, outputs, nodes=self._scopes.pop(), name=fresh("body"))


def _without_names(shape: ir.Shape | None) -> ir.Shape | None:
    """A name of a size means nothing outside the graph that it was inferred in."""
    return shape and ir.Shape([size if isinstance(size, int) else None for size in shape])


FRESH = "repair/"


def fresh(stem: str) -> str:
    """A name that no graph has. The loop numbers these anew, so that its result is repeatable."""
    return f"{FRESH}{stem}_{uuid.uuid4().hex[:12]}"
