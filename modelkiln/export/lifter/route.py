"""The lifter as a route: from a bound call of a torch model to an ONNX model."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.contracts.dimensions import Dimension, ShapeRange
from modelkiln.contracts.refusal import Refusal
from modelkiln.export.lifter import aliasing, branches, front_ends, hidden_state
from modelkiln.export.lifter.explanations import refusal_for
from modelkiln.export.lifter.heap import Cell, Dict, List, Maybe, Ref, Unusable
from modelkiln.export.lifter.interpreter import Detour
from modelkiln.export.lifter.objects import Importer
from modelkiln.export.lifter.python import lists
from modelkiln.export.route import Goal
from modelkiln.extensions import operators
from modelkiln.graph.feeds import Feed
from modelkiln.sources import explicit_state
from modelkiln.sources.explicit_state import StatePart
from modelkiln.sources.torch_source import TorchSource
from modelkiln.tensors import composites, onnx_model, symbols
from modelkiln.tensors.builder import Value, builder, building
from modelkiln.tensors.errors import CannotLift, LiftError
from modelkiln.tensors.tensor import Tensor, item, scalar, wrap
from modelkiln.verify.repeatable import stateful

_PYTHON_FRAMES = 20_000  # the interpreter recurses for each call, branch and case


@dataclass
class Lifter:
    source: TorchSource
    name: str = "lifter"
    notes_true_shapes: bool = True
    detour: Detour | None = None
    """Only for diagnosis: the graph is then not the model's."""
    writes_qdq: bool = False
    aimed: Sequence[tuple[str, Feed]] = ()

    def export(self, goal: Goal) -> ir.Model:
        moved: set[str] = set()
        model = self._lift(goal.shapes, len(goal.outputs), self.source.exposed, moved)
        if not self.detour:
            operators.check_not_nested(model)
            if moved:
                self._check_state(goal, moved)
        return model

    def _check_state(self, goal: Goal, moved: set[str]) -> None:
        """Lifts again, with those attributes as inputs, to see whether the results follow them."""
        source, parts = self.source, []
        for attribute in sorted(moved):
            with suppress(Refusal):  # one that is saved as None moves on the first call
                parts.append(explicit_state.part_of(attribute, source.read_state(attribute)))
        if not parts:
            return
        try:
            shapes = ShapeRange([*goal.shapes.inputs, *(part.default_input() for part in parts)])
            model = self._lift(
                shapes, len(goal.outputs) + len(parts), source.exposed + parts, set()
            )
        except (Refusal, ValueError):  # a cache may have no form as an input
            return
        if kept := hidden_state.kept(model, [part.attribute for part in parts]):
            raise stateful(source, kept)

    def _lift(
        self, shapes: ShapeRange, count: int | None, state: Sequence[StatePart], moved: set[str]
    ) -> ir.Model:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _PYTHON_FRAMES))
        with building() as graph, torch.no_grad(), _collector_paused():
            graph.writes_qdq = self.writes_qdq
            try:
                inputs = _inputs(shapes)
                results = branches.in_cases(lambda: self._call(inputs, count, state, moved))
                graph.root.outputs = [_output(result).value for result in results]
            except LiftError as error:
                raise refusal_for(error) from error
            return onnx_model.to_model(graph.root)

    def _call(
        self,
        inputs: dict[str, Tensor],
        count: int | None,
        exposed: Sequence[StatePart],
        moved: set[str],
    ) -> Sequence[Any]:
        refs = {name: Ref(Cell(tensor)) for name, tensor in inputs.items()}
        state = {
            part.attribute: refs[part.input] if part.is_tensor else item(inputs[part.input])
            for part in exposed
        }
        importer = Importer(state)
        result, kept = self._results(refs, importer, list(state))
        moved |= importer.moved()
        flat = list(_flatten((result, *kept)))
        if count not in (len(flat), None) and not self.detour:
            raise CannotLift(f"for some inputs the model returns {len(flat)} tensors, not {count}")
        return flat

    def _results(
        self, inputs: front_ends.Inputs, importer: Importer, state: Sequence[str]
    ) -> front_ends.Called:
        return front_ends.call(self.source, inputs, importer, state, self.detour)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Nearly all that is made stays alive, so each collection would only walk a larger graph."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _inputs(shapes: ShapeRange) -> dict[str, Tensor]:
    graph, sizes, inputs = builder(), dict[Dimension, Any](), {}
    for spec in shapes.inputs:
        value = Value(graph.root, getattr(torch, spec.element_type), name=spec.name)
        graph.root.inputs.append(value)
        axes = shapes.axes[spec.name]
        for axis, size in enumerate(axes):
            if isinstance(size, Dimension) and size not in sizes:
                sizes[size] = symbols.make(
                    "dimension", int, value, axis, bounds=(size.least, size.most)
                )
        inputs[spec.name] = wrap(value, [s if isinstance(s, int) else sizes[s] for s in axes])
    graph.dimensions = list(sizes.values())
    return inputs


def _flatten(result: Any) -> Iterator[Tensor]:
    """As `TorchSource.results_of` does with what torch returns."""
    if isinstance(result, Unusable):
        result.fail()
    if isinstance(result, Maybe):
        result = result.value if result.present else None
    if isinstance(result, List):
        result = lists.items(result)
    if isinstance(result, Dict):
        result = tuple(result.read().values())
    if isinstance(result, tuple):
        for part in result:
            yield from _flatten(part)
    elif symbols.is_number(result):
        yield scalar(result, torch.float32 if symbols.kind_of(result) is float else None)
    elif result is not None:
        tensor = aliasing.plain(result)
        tensor = composites.as_real(tensor) if isinstance(tensor, composites.Complex) else tensor
        if not isinstance(tensor, Tensor):
            raise CannotLift("for some inputs the model returns something that is not a tensor")
        yield tensor


def _output(result: Tensor | Unusable) -> Tensor:
    if isinstance(result, Unusable):
        error = CannotLift(f"among the model's results, {result.why}")
        error.site = result.site
        raise error
    return result
