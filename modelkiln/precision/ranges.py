"""Measures every float32 tensor of a graph, in branches and loops too, one input at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln import graphs
from modelkiln.diagnose.codes import Code
from modelkiln.diagnose.refusal import Refusal, gist, lacks_memory
from modelkiln.precision.simulation import simulated
from modelkiln.samples import Sample
from modelkiln.sources.base import Array, Feed
from modelkiln.verify.runners import OnnxRuntimeRunner

_NEVER_MADE = -1.0
_AXES_ARE_INPUTS = 18


@dataclass(frozen=True)
class Range:
    largest: float
    """The largest finite magnitude."""
    is_whole: bool


def of_constant(array: Array) -> Range:
    largest = max(array.max(initial=0), -array.min(initial=0))
    if not np.isfinite(largest):
        largest = np.abs(array[np.isfinite(array)]).max(initial=0)
    return Range(float(largest), is_whole=False)


def measure(
    model: ir.Model, feeds: Iterable[Feed], folder: Path, only: Collection[str] | None = None
) -> dict[str, Range]:
    """By the tensor's name. One that no feed reaches is left out."""
    copy = simulated(model)
    names, table = _Meter(copy.opset_imports[""], only).table(copy.graph)
    if table is None:
        return {}
    copy.graph.outputs[:] = [table]
    graphs.name_uniquely(copy)
    runner = OnnxRuntimeRunner(graphs.save(copy, folder / "measured.onnx")[0])
    most = np.full(2 * len(names), _NEVER_MADE, np.float32)
    for feed in feeds:
        most = np.maximum(most, _run(runner, feed)[str(table.name)])
    pairs = zip(names, most.reshape(-1, 2).tolist(), strict=True)
    return {name: Range(size, not fraction) for name, (size, fraction) in pairs if size >= 0}


def _run(runner: OnnxRuntimeRunner, feed: Feed) -> dict[str, Array]:
    """The model itself has run on only a few of the samples that calibrate."""
    try:
        return runner.run(feed)
    except Exception as error:
        if lacks_memory(error) or not isinstance(feed, Sample):
            raise
        raise Refusal(
            Code.BAD_SAMPLES,
            f"The float32 graph fails on sample {feed.position}, counted from 0: {gist(error)}",
            "Check that the model takes that sample, and leave it out if it does not.",
            detail=error,
        ) from error


@dataclass(frozen=True)
class _Meter:
    """Gives each graph a vector with two numbers a tensor: its size, and its largest fraction."""

    opset: int
    only: Collection[str] | None

    def table(self, graph: ir.Graph) -> tuple[list[str], ir.Value | None]:
        names: list[str] = []
        parts: list[ir.Value] = []
        nodes, tape = list(graph), ir.tape.Tape()
        for value in (*graph.inputs, *(value for node in nodes for value in node.outputs)):
            is_asked = value.name and (self.only is None or value.name in self.only)
            if is_asked and value.type == ir.TensorType(ir.DataType.FLOAT):
                names.append(str(value.name))
                parts += self._readings(tape, value)
        for node in nodes:
            if node.op_type in ("If", "Loop"):
                inner, part = self._of_bodies(tape, node)
                names, parts = names + inner, parts + [part] * bool(inner)
        if not names:
            return [], None
        table = _typed(tape.op("Concat", parts, {"axis": 0}), 2 * len(names))
        graph.extend(tape.nodes)
        return names, table

    def _readings(self, tape: ir.tape.Tape, value: ir.Value) -> list[ir.Value]:
        size, zero = tape.op("Abs", [value]), _constant(tape, 0.0)
        size = tape.op("Where", [tape.op("Less", [size, _constant(tape, np.inf)]), size, zero])
        fraction = tape.op("Sub", [size, tape.op("Floor", [size])])
        # The zero gives the result one axis, and is what an empty tensor measures.
        peaks = (tape.op("ReduceMax", [each], {"keepdims": 0}) for each in (size, fraction))
        return [tape.op("Max", [peak, _constant(tape, [0.0])]) for peak in peaks]

    def _of_bodies(self, tape: ir.tape.Tape, node: ir.Node) -> tuple[list[str], Any]:
        bodies = graphs.subgraphs(node)
        tables = [self.table(body) for body in bodies]
        if not (names := [name for own, _ in tables for name in own]):
            return [], None
        for body in bodies:  # each branch gives the other's tensors as never made
            inside = ir.tape.Tape()
            parts = [
                table if other is body else _constant(inside, [_NEVER_MADE] * 2 * len(own))
                for other, (own, table) in zip(bodies, tables, strict=True)
                if own
            ]
            whole = _typed(inside.op("Concat", parts, {"axis": 0}), 2 * len(names))
            body.extend(inside.nodes)
            body.outputs.append(whole)
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = f"{node.name}/ranges"
        if node.op_type == "If":
            return names, node.outputs[-1]
        before = _constant(tape, [[_NEVER_MADE] * 2 * len(names)])
        turns = tape.op("Concat", [before, node.outputs[-1]], {"axis": 0})
        if self.opset < _AXES_ARE_INPUTS:
            return names, tape.op("ReduceMax", [turns], {"axes": [0], "keepdims": 0})
        return names, tape.op("ReduceMax", [turns, _constant(tape, [0], np.int64)], {"keepdims": 0})


def _constant(tape: ir.tape.Tape, values: float | Sequence[Any], dtype: type = np.float32) -> Any:
    return tape.op("Constant", [], {"value": ir.tensor(np.array(values, dtype))})


def _typed(vector: ir.Value, length: int) -> ir.Value:
    vector.type, vector.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([length])
    return vector
