"""Measures how far an input is from changing the result of each of a graph's comparisons."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.graph import graphs
from modelkiln.graph.feeds import Array, Feed
from modelkiln.graph.meters import NEVER_MADE, Meter, constant, greatest
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from modelkiln.runners.simulation import has_halves, simulated
from modelkiln.verify import comparisons

GOALS = ("true somewhere", "false somewhere", "true everywhere", "false everywhere", "equal")
_MOST_COMPARISONS = 128
_SECONDS_FOR_A_RUN = 30


class Margins:
    def __init__(self, model: ir.Model, folder: Path, *, only_steering: bool) -> None:
        """The graph is cut after its last comparison, which is often near its start."""
        copy = simulated(model) if has_halves(model) else model.clone()
        passes.InlinePass()(copy)
        found = sorted(comparisons.in_graph(copy.graph), key=lambda each: not each.steers)
        found = [each for each in found if each.steers or not only_steering][:_MOST_COMPARISONS]
        by_name = {_subtracted(each, index): each for index, each in enumerate(found)}
        names, table = Meter(copy.opset_imports[""], by_name, _readings, 3).table(copy.graph)
        assert table is not None
        copy.graph.outputs[:] = [table]
        passes.RemoveUnusedNodesPass()(copy)
        passes.NameFixPass()(copy)
        graphs.name_uniquely(copy)
        self._runner = OnnxRuntimeRunner(graphs.save(copy, folder / "margins.onnx")[0])
        self.steers = np.array([by_name[name].steers for name in names])
        self.is_branch = np.array([by_name[name].node.op_type == "If" for name in names])

    def of(self, feed: Feed) -> Array:
        """A row for each comparison and a column for each of `GOALS`. Above zero, it is met."""
        [table] = self._runner.run(feed, _SECONDS_FOR_A_RUN).values()
        above, below, nearest = table.reshape(-1, 3).T.astype(np.float64)
        scores = np.stack([above, below, -below, -above, np.where(nearest == 0, 1, nearest)], 1)
        return np.where((above > NEVER_MADE)[:, None], scores, -np.inf)


def _subtracted(comparison: comparisons.Comparison, index: int) -> str:
    """Adds the difference of its two sides to the graph, and gives the name of that."""
    tape, other = ir.tape.Tape(), comparison.other
    sides = [comparison.value, constant(tape, other) if isinstance(other, float) else other]
    wide = [tape.op("Cast", [side], {"to": int(ir.DataType.DOUBLE)}) for side in sides]
    margin = tape.op("Cast", [tape.op("Sub", wide)], {"to": int(ir.DataType.FLOAT)})
    margin.name, margin.type = f"modelkiln.margin.{index}", ir.TensorType(ir.DataType.FLOAT)
    comparison.node.prepend(tape.nodes)
    return margin.name


def _readings(tape: ir.tape.Tape, margin: ir.Value) -> list[ir.Value]:
    size = tape.op("Abs", [margin])
    is_finite, never = tape.op("Less", [size, constant(tape, np.inf)]), constant(tape, NEVER_MADE)
    parts = (margin, tape.op("Neg", [margin]), tape.op("Neg", [size]))
    return [greatest(tape, tape.op("Where", [is_finite, p, never]), NEVER_MADE) for p in parts]
