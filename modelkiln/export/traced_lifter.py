"""The route for a Hugging Face model: a trace of it, through the lifter.

A trace keeps whatever Python read from the example. Where the range and the bounds do not fix such
a reading, it is handled by its kind:

- For a size, or a test of sizes, `verify` gets inputs at which it differs from the example's.
- A test of values must change nothing, or else `verify` gets an input on its other side.
- For any other value, the model is refused.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from modelkiln.contracts.codes import Code
from modelkiln.contracts.dimensions import Dimension, ShapeRange, Sizes
from modelkiln.contracts.frames import Frame
from modelkiln.contracts.refusal import Refusal, gist, lacks_memory
from modelkiln.export import tracing
from modelkiln.export.lifter import aliasing, interpreter
from modelkiln.export.lifter.front_ends import Called, Inputs
from modelkiln.export.lifter.objects import Importer
from modelkiln.export.lifter.route import Lifter
from modelkiln.export.route import Goal
from modelkiln.export.tracing import Reading
from modelkiln.graph.bounds import Bounds, Interval
from modelkiln.graph.feeds import Feed
from modelkiln.sources.pretrained.source import PretrainedSource, own_frames
from modelkiln.sources.script_program import Node, Site, frames_of
from modelkiln.tensors import ranges, symbols
from modelkiln.tensors.builder import builder
from modelkiln.tensors.tensor import item
from modelkiln.verify import trials
from modelkiln.verify.patterns import NOISE, Pattern
from modelkiln.verify.repeatable import identical
from modelkiln.verify.trials import Trial

_MOST_SIZES = 16


@dataclass
class TracedLifter(Lifter):
    source: PretrainedSource
    name: str = "trace and lifter"
    at_largest: bool = False
    """Whether the example has the largest sizes, for a model that grows its tables on demand."""
    _open: list[Reading] = field(default_factory=list)
    """The readings that follow the inputs' values. Their tensors end the graph's outputs."""
    _sizes: list[Sizes] = field(default_factory=list)

    def export(self, goal: Goal) -> ir.Model:
        self._shapes, example = goal.shapes, self._example(goal)
        try:
            self._trace = tracing.trace(self.source.call, self.source.tensors(example))
        except Exception as error:
            if lacks_memory(error):
                raise
            raise Refusal(
                Code.EXPORT_FAILED,
                f"The model's code cannot be traced: {gist(error)}",
                "Save it with torch.export, and upload the .pt2.",
                location=self.source.place_of_error(error)[1],
                detail=error,
            ) from error
        try:
            model = self._lift(goal.shapes, None, (), set())
        finally:
            del self._trace  # which holds the weights
        unsure = self._unsure(model, goal.shapes)
        rng = np.random.default_rng(5)
        feeds: list[Feed] = [
            trials.draw(goal.shapes, Trial("", at), rng, goal.samples) for at in self._sizes
        ]
        feeds += self._on_the_other_side(unsure, example, goal)
        self.aimed = [("aimed at a decision of the trace", feed) for feed in feeds]
        return model

    def _example(self, goal: Goal) -> Feed:
        """Its masks are padded, since a model may leave out a mask that is all ones."""
        shapes, rng, sizes = goal.shapes, np.random.default_rng(0), dict[Dimension, int]()
        for d in shapes.dynamic:
            # Models take short cuts for a size of 1, for equal sizes, and for whole blocks.
            odd = (n for n in range(max(d.usual, 3) | 1, d.most + 1, 2) if n not in sizes.values())
            sizes[d] = (
                d.most if self.at_largest else next(odd, max(d.most - 1, min(d.most, 2), d.least))
            )
        feed = trials.draw(shapes, Trial("", sizes), rng, goal.samples)
        with suppress(Exception):
            self.source.run(feed)
            return feed
        return goal.example

    def _results(self, inputs: Inputs, importer: Importer, state: Sequence[str]) -> Called:
        trace, model = self._trace, self.source.call.model
        for path, weight in (*model.named_parameters(), *model.named_buffers()):
            importer.lifted(weight, path)  # which names it
        walker = _Interpreter(lambda _: None, importer, self.detour)  # a trace is flat
        given = [inputs[name] for name in self.source.names]
        results = walker.results(trace.graph, given)
        count = len(results) - len(trace.readings)
        self._open, kept = [], []
        for reading, result in zip(trace.readings, results[count:], strict=True):
            tensor = aliasing.plain(result)
            if tensor.number is not None and tensor.number.dimensions is not None:
                holds = symbols.equal(_number(tensor, reading), reading.value)
                if reading.is_a_loop and not symbols.known(holds):
                    raise self._unrolled(reading, holds)
                self._aim(holds)
            elif tensor.constant is None:
                self._open.append(reading)
                kept.append(result)
        return (*results[:count], *kept), []

    @property
    def _dimensions(self) -> dict[Any, Dimension]:
        """Gives the axis that each of the lifter's symbols stands for."""
        own = [d for axes in self._shapes.axes.values() for d in axes if isinstance(d, Dimension)]
        return dict(zip(builder().dimensions, dict.fromkeys(own), strict=True))

    def _unrolled(self, reading: Reading, holds: Any) -> Refusal:
        axes = [d for size, d in self._dimensions.items() if size in holds.dimensions]
        axes = [*dict.fromkeys(own for d in axes for own in [t for _, t in d.terms] or [d])]
        fixed = json.dumps({"axes": {d.name: d.usual for d in axes}})
        return Refusal(
            Code.FROZEN_TRACE,
            f"The model has a loop in Python whose length follows {', '.join(d.name for d in axes)}"
            ", and a graph would keep the length of one example.",
            f"Convert it for one size, and pad your inputs to that: {fixed}.",
            location=reading.location,
        )

    def _aim(self, holds: Any) -> None:
        """Notes the smallest and the largest sizes at which a condition of the trace fails."""
        if symbols.known(holds) or not ranges.fits_grid(holds.dimensions):
            return
        failing = np.argwhere(~ranges.on_grid(holds))
        for places in failing[[0, len(failing) // 2]].tolist() if len(failing) else ():
            pairs = zip(self._dimensions.items(), places, strict=True)
            at = {d: d.least + place for (size, d), place in pairs if size in holds.dimensions}
            at = self._in_own_terms(at)
            if at not in self._sizes and len(self._sizes) < _MOST_SIZES:
                self._sizes.append(at)

    def _in_own_terms(self, at: Sizes) -> dict[Dimension, int]:
        """A sum of axes cannot be chosen, so its terms are."""
        sizes = {d: size for d, size in at.items() if not d.terms}
        for total in (d for d in at if d.terms):
            for factor, term in total.terms:
                if term not in at:
                    size = term.size_at(sizes) + (at[total] - total.size_at(sizes)) // factor
                    sizes[term] = min(max(size, term.least), term.most)
        return sizes

    def _unsure(self, model: ir.Model, shapes: ShapeRange) -> list[Reading]:
        """Takes the readings' tensors out of the graph, and gives those that may vary."""
        if not self._open:
            return []
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        bounds, outputs = Bounds(model, shapes), model.graph.outputs
        found = [bounds.of(outputs.pop()) for _ in self._open][::-1]
        passes.RemoveUnusedNodesPass()(model)
        pairs = zip(self._open, found, strict=True)
        return [
            r for r, own in pairs if isinstance(r.value, list) or own != Interval.point(r.value)
        ]

    def _on_the_other_side(
        self, readings: Sequence[Reading], example: Feed, goal: Goal
    ) -> Iterator[Feed]:
        for reading in {(each.line, str(each.value)): each for each in readings}.values():
            if not isinstance(reading.value, bool):
                others = (
                    [reading.value + step for step in (-1, 1)] if type(reading.value) is int else []
                )
                # Only a check of the number, which one of its neighbours passes, can be left out.
                if {self._changes_results(reading, n, example) for n in others} - {None} != {False}:
                    raise _frozen(reading, "reads a number from the data")
            elif self._changes_results(reading, not reading.value, example):
                rng, patterns = np.random.default_rng(6), (NOISE, *trials.PATTERNS)
                tries = [Trial("", {}, masks=Pattern(texture="highest"))]
                tries += [Trial("", {}, pattern) for pattern in patterns]
                feeds = (trials.draw(goal.shapes, trial, rng, goal.samples) for trial in tries)
                found = next((feed for feed in feeds if self._falls_otherwise(reading, feed)), None)
                if found is None:
                    raise _frozen(
                        reading, "branches on the data, and no test input takes the other side"
                    )
                yield found

    def _changes_results(self, reading: Reading, other: Any, feed: Feed) -> bool | None:
        """Whether the model computes something else if it reads that. None if it raises."""
        wanted = self.source.run(feed)

        def turned(line: tracing.Line, _: torch.Tensor, value: Any) -> Any:
            return other if (line, value) == (reading.line, reading.value) else value

        with suppress(Exception), tracing.reading(turned):
            return not identical(self.source.run(feed), wanted)
        return None

    def _falls_otherwise(self, reading: Reading, feed: Feed) -> bool:
        seen: list[tuple[tracing.Line, Any]] = []

        def note(line: tracing.Line, _: torch.Tensor, value: Any) -> Any:
            seen.append((line, value))
            return value

        with suppress(Exception), tracing.reading(note):
            self.source.run(feed)
            return (reading.line, not reading.value) in seen
        return False


def _number(tensor: Any, reading: Reading) -> Any:
    return symbols.to_bool(item(tensor)) if isinstance(reading.value, bool) else item(tensor)


def _frozen(reading: Reading, what: str) -> Refusal:
    return Refusal(
        Code.NOT_LIFTABLE,
        f"The model's Python code {what}, and a traced graph would keep the result of one example "
        "for every input.",
        "Write that step with tensor operations in a copy of the model's class, and upload it "
        "scripted or as a .pt2.",
        location=reading.location,
    )


class _Site(Site):
    @cached_property
    def chain(self) -> list[Frame]:
        return own_frames(frames_of(self.node))


class _Interpreter(interpreter.Interpreter):
    def results(self, graph: Any, given: Sequence[Any]) -> Any:
        return self._run(self._read(graph), given, interpreter.Frame("", None, 0))[0]

    def _site(self, node: Node, frame: interpreter.Frame) -> Site:
        return _Site(node, node.scopeName().rpartition("/")[2])
