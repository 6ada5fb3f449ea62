"""Measures every float32 tensor of a graph, in branches and loops too, one input at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelkiln import graphs
from modelkiln.diagnose.codes import Code
from modelkiln.diagnose.refusal import Refusal, gist, lacks_memory
from modelkiln.metering import NEVER_MADE, Meter, constant, greatest
from modelkiln.precision.simulation import simulated
from modelkiln.samples import Sample
from modelkiln.sources.base import Array, Feed
from modelkiln.verify.runners import OnnxRuntimeRunner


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
    names, table = Meter(copy.opset_imports[""], only, _readings, 2).table(copy.graph)
    if table is None:
        return {}
    copy.graph.outputs[:] = [table]
    graphs.name_uniquely(copy)
    runner = OnnxRuntimeRunner(graphs.save(copy, folder / "measured.onnx")[0])
    most = np.full(2 * len(names), NEVER_MADE, np.float32)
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


def _readings(tape: ir.tape.Tape, value: ir.Value) -> list[ir.Value]:
    """The tensor's largest finite magnitude, and its largest fraction."""
    size, zero = tape.op("Abs", [value]), constant(tape, 0.0)
    size = tape.op("Where", [tape.op("Less", [size, constant(tape, np.inf)]), size, zero])
    fraction = tape.op("Sub", [size, tape.op("Floor", [size])])
    return [greatest(tape, each, 0.0) for each in (size, fraction)]
