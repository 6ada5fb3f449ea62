"""Runs a graph on ONNX Runtime to see the values inside it. Only for use in an experiment."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelkiln.graph import cuts, graphs
from modelkiln.graph.cuts import Seen
from modelkiln.graph.feeds import Array, Feed
from modelkiln.runners.choice import Running
from modelkiln.runners.onnx_runtime import Runner

_SHAPE_OF = "shape_of/"
_MOST_VALUES_OF_A_SIZE = 64


def seen_of(feed: Feed) -> dict[str, Seen]:
    return {name: Seen(a.dtype, [list(a.shape)] * 3, [a] * 3) for name, a in feed.items()}


def values(model: ir.Model, keep: Collection[str], feed: Feed, folder: Path) -> dict[str, Array]:
    """Every tensor that those nodes make, and the inputs."""
    inputs = cuts.cut(model := model.clone(), keep, seen_of(feed))
    model.graph.outputs[:] = [v for node in model.graph for v in node.outputs if v.name]
    if not model.graph.outputs:
        return dict(feed)
    found = _runner(model, folder).run({name: feed[name] for name in inputs})
    return {name: a for name, a in (found | dict(feed)).items() if isinstance(a, np.ndarray)}


def outlines(
    model: ir.Model, keep: Collection[str], feeds: Sequence[Feed], folder: Path
) -> dict[str, Seen]:
    """Their types and shapes on the three feeds, and the values of those that may be sizes."""
    inputs = cuts.cut(model := model.clone(), keep, seen_of(feeds[1]))
    made = [v for node in model.graph for v in node.outputs if v.name]
    large = {v: v.dtype.numpy() for v in made if _is_float(v) and v.dtype is not None}
    asked = [ir.node("Shape", [v], outputs=[ir.Value(name=f"{_SHAPE_OF}{v.name}")]) for v in large]
    model.graph.extend(asked)
    model.graph.outputs[:] = [*(v for v in made if v not in large), *(n.outputs[0] for n in asked)]
    runner = _runner(model, folder)
    runs = [runner.run({name: feeds[1][name] for name in inputs})] * 3
    with suppress(Exception):  # the ends may take only particular values
        if any(feeds[0][name].shape != feeds[2][name].shape for name in inputs):
            runs[0], runs[2] = (runner.run({n: feed[n] for n in inputs}) for feed in feeds[::2])
    seen = {}
    for value in made:
        if value in large:
            shapes = [run[f"{_SHAPE_OF}{value.name}"].tolist() for run in runs]
            seen[str(value.name)] = Seen(large[value], _in_order(shapes))
        elif isinstance((arrays := [run[str(value.name)] for run in runs])[1], np.ndarray):
            shapes = _in_order([list(array.shape) for array in arrays])
            small = all(a.shape == arrays[1].shape for a in arrays)
            small &= arrays[1].size <= _MOST_VALUES_OF_A_SIZE
            seen[str(value.name)] = Seen(arrays[1].dtype, shapes, arrays if small else None)
    return seen


def _in_order(shapes: list[list[int]]) -> list[list[int]]:
    """A size that follows the data need not grow with the input, and may be 0."""
    if len({len(shape) for shape in shapes}) > 1:
        shapes = [shapes[1]] * 3
    columns = [[max(size, 1) for size in sizes] for sizes in zip(*shapes, strict=True)]
    return [[*map(min, columns)], [sizes[1] for sizes in columns], [*map(max, columns)]]


def _is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def _runner(model: ir.Model, folder: Path) -> Runner:
    return Running(may_evaluate=True).open(graphs.save(model, folder / "observed.onnx")[0], model)
