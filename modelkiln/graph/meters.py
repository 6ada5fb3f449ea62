"""Makes a graph report a few numbers about chosen tensors, in branches and loops too."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.graph import graphs

NEVER_MADE = float(np.finfo(np.float32).min)
"""The reading of a tensor in a branch that was not taken, or in a loop with no iterations."""
_AXES_ARE_INPUTS = 18


@dataclass(frozen=True)
class Meter:
    """Over a loop's iterations, each reading is the greatest that any of them gave."""

    opset: int
    only: Collection[str] | None
    """The names of the tensors to read. None means every float32 one."""
    readings: Callable[[ir.tape.Tape, ir.Value], list[ir.Value]]
    """Gives `count` float32 tensors of the shape [1]."""
    count: int

    def table(self, graph: ir.Graph) -> tuple[list[str], ir.Value | None]:
        """Adds nodes that make one vector, with `count` readings for each name that is returned."""
        names: list[str] = []
        parts: list[ir.Value] = []
        nodes, tape = list(graph), ir.tape.Tape()
        for value in (*graph.inputs, *(value for node in nodes for value in node.outputs)):
            is_asked = value.name and (self.only is None or value.name in self.only)
            if is_asked and value.type == ir.TensorType(ir.DataType.FLOAT):
                names.append(str(value.name))
                parts += self.readings(tape, value)
        for node in nodes:
            if node.op_type in ("If", "Loop"):
                inner, part = self._of_bodies(tape, node)
                names, parts = names + inner, parts + [part] * bool(inner)
        if not names:
            return [], None
        table = _typed(tape.op("Concat", parts, {"axis": 0}), self.count * len(names))
        graph.extend(tape.nodes)
        return names, table

    def _of_bodies(self, tape: ir.tape.Tape, node: ir.Node) -> tuple[list[str], Any]:
        bodies = graphs.subgraphs(node)
        tables = [self.table(body) for body in bodies]
        if not (names := [name for own, _ in tables for name in own]):
            return [], None
        for body in bodies:  # each branch gives the other's tensors as never made
            inside = ir.tape.Tape()
            parts = [
                table if other is body else constant(inside, [NEVER_MADE] * self.count * len(own))
                for other, (own, table) in zip(bodies, tables, strict=True)
                if own
            ]
            whole = _typed(inside.op("Concat", parts, {"axis": 0}), self.count * len(names))
            body.extend(inside.nodes)
            body.outputs.append(whole)
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = f"{node.name}/readings"
        if node.op_type == "If":
            return names, node.outputs[-1]
        before = constant(tape, [[NEVER_MADE] * self.count * len(names)])
        iterations = tape.op("Concat", [before, node.outputs[-1]], {"axis": 0})
        if self.opset < _AXES_ARE_INPUTS:
            return names, tape.op("ReduceMax", [iterations], {"axes": [0], "keepdims": 0})
        return names, tape.op(
            "ReduceMax", [iterations, constant(tape, [0], np.int64)], {"keepdims": 0}
        )


def greatest(tape: ir.tape.Tape, value: ir.Value, otherwise: float) -> ir.Value:
    """A reading: the greatest element, or `otherwise` if that is more or the tensor is empty."""
    peak = tape.op("ReduceMax", [value], {"keepdims": 0})
    return tape.op("Max", [peak, constant(tape, [otherwise])])


def constant(tape: ir.tape.Tape, values: float | Sequence[Any], dtype: Any = np.float32) -> Any:
    return tape.op("Constant", [], {"value": ir.tensor(np.array(values, dtype))})


def _typed(vector: ir.Value, length: int) -> ir.Value:
    vector.type, vector.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([length])
    return vector
