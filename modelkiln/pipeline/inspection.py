"""The `inspect` stage: what the model is, how it is called, and what it computes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

import onnx_ir as ir
import torch

from modelkiln.archive.description import describe_archive
from modelkiln.archive.upload import open_upload
from modelkiln.archive.wrong.advice import counted
from modelkiln.contracts.codes import Code
from modelkiln.contracts.dimensions import ShapeRange, describe_shapes
from modelkiln.contracts.events import Draft
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.profiles import profiles_of
from modelkiln.contracts.refusal import Refusal, as_refusal
from modelkiln.contracts.report import Inspection, Output, Report
from modelkiln.contracts.requests import ConvertRequest, InspectRequest
from modelkiln.contracts.spec import Spec
from modelkiln.contracts.targets import TARGET_FACTS
from modelkiln.export.interface import output_names
from modelkiln.export.route import Goal
from modelkiln.graph.feeds import Feed
from modelkiln.pipeline.journal import Journal
from modelkiln.sources import footprint, open_source
from modelkiln.sources.base import Source
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.sources.samples import Samples
from modelkiln.targets import TARGETS
from modelkiln.verify import (
    aimed_inputs,
    caches,
    calibration,
    references,
    sequences,
    settled_inputs,
    trials,
)
from modelkiln.verify.checker import Checker
from modelkiln.verify.compare import applied
from modelkiln.verify.references import Recorder, Reference
from modelkiln.verify.repeatable import Watch
from modelkiln.verify.settled_inputs import SettledInputs
from modelkiln.verify.state_shapes import outgrown

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inspected:
    source: Source
    goal: Goal
    checker: Checker | None
    """None for a model that cannot be run here."""
    calibration: Sequence[Feed] = ()
    """The samples that a quantized graph takes its scales from."""
    recorder: Recorder | None = None
    has_caches: bool = False
    settled: SettledInputs | None = None

    def refresh(self) -> None:
        """No route may start from what test inputs left behind, nor they write to its weights."""
        if self.has_caches:
            self.source.reset()

    def checker_for(
        self, graph: ir.Model, aimed: Sequence[tuple[str, Feed]] = ()
    ) -> Checker | None:
        """With more inputs, aimed at what this graph compares with and where it branches."""
        if not (self.checker and self.recorder):
            return self.checker
        self.refresh()
        feeds = aimed_inputs.feeds(graph, self.recorder, self.goal.scratch)
        found = self.recorder.extended(chain(aimed, feeds))
        if self.settled:
            _check_state_fits(self.source, self.settled, found)
        return replace(self.checker, references=found)


def describe(request: InspectRequest, emit: Callable[[Draft], None]) -> Inspection:
    """What the upload is, without running it."""
    archive = None
    try:
        model = open_upload(request.model, request.folder, sidecars=request.sidecars)
        archive = describe_archive(model.path)
        emit(Draft(report=Report(archive=archive)))  # loading it may kill this process
        source = open_source(model, request.folder, request.spec)
        method = request.spec.model_dump(include={"method"}, exclude_defaults=True)
        return Inspection(
            model=source.describe(),
            archive=archive,
            suggested_spec=method | settled_inputs.suggested_spec(source),
            warnings=[*source.findings, *settled_inputs.of_suggested_spec(source)],
        )
    except Exception as error:
        return Inspection(archive=archive, failure=as_refusal(error).at("inspect"))


def inspect_model(
    request: ConvertRequest,
    journal: Journal,
    early: Callable[[Inspected], None] = lambda _: None,
) -> Inspected:
    """`early` is told of the outputs when the file declares them, and when the model has run."""
    spec, scratch = request.spec, request.folder / "scratch"
    scratch.mkdir(exist_ok=True)
    model = open_upload(request.model, scratch, sidecars=request.sidecars)
    journal.record(archive=describe_archive(model.path))
    journal.save()  # loading it may kill this process
    footprint.check(footprint.stored_bytes(model))
    samples = Samples(request.samples) if request.samples else None
    source = open_source(model, scratch, spec)
    info = source.describe()
    journal.record(model=info)
    operators = sum(info.operators.values())
    log.info("%s: %s parameters, %d operators.", info.kind, f"{info.parameters:,}", operators)
    for name, text in source.dumps().items():
        journal.dump(name, text)

    def before_running(bound: list[Input]) -> None:
        journal.record(inputs=bound)
        journal.save()  # the model may kill this process

    saved = source.state()
    settled = settled_inputs.settle(source, spec, samples, before_running)
    if any(saved.get(name) != now for name, now in source.state().items()):
        source.reset()  # or what made-up inputs left behind would pass for its weights
    shapes, cache = (
        (settled.shapes, {})
        if spec.precision == "fp32"
        else caches.narrowed(source, settled.shapes)
    )
    journal.record(inputs=list(shapes.inputs), domain=list(shapes.values))
    _check_fixed(shapes, spec)
    if (
        spec.io_precision != "fp32"
        and spec.is_quantizing
        and calibration.is_quantized(info.operators)
    ):
        raise Refusal(
            Code.SPEC_MISMATCH,
            "The model is already quantized and keeps its types, so `io_precision` cannot apply.",
            "Remove `io_precision`.",
        )
    profiles = profiles_of(shapes, spec.engine)
    if kind := TARGETS.get(spec.target):
        kind.check_precision(spec.precision)
        quantized = spec.is_quantizing or calibration.is_quantized(info.operators)
        kind.check_options(spec.engine, request.timing_cache, quantized=quantized)
    journal.warn([*source.findings, *settled.findings])
    journal.save()
    log.info("Inputs: %s.", describe_shapes(shapes.shapes_at({})))
    log.info("Computing with %s.", counted(torch.get_num_threads(), "thread"))
    if isinstance(source, OnnxSource):
        goal = Goal(shapes, _declared_outputs(source, spec, shapes), {}, spec.opset, scratch)
        early(Inspected(source, replace(goal, samples=settled.samples), None))
        if not source.loads():
            journal.record(outputs=list(goal.outputs))
            return Inspected(source, goal, None)
        journal.record(model=info.model_copy(update={"evaluated": source.is_evaluated}))

    split = None
    if spec.is_quantizing and not calibration.is_quantized(info.operators):
        split = calibration.split(settled.samples if samples else (), shapes.inputs)
    tolerance = applied(spec.tolerance)
    watch = Watch(source, tolerance)
    plan = trials.at_profiles(shapes, profiles)
    plan = sorted(
        [*trials.plan(shapes, info.parameters, source.thresholds()), *plan],
        key=lambda trial: trial.extra,
    )

    def goal_at(usual: Reference) -> Goal:
        names = output_names(source.named(list(usual.results)), spec.output_names, usual.feed)
        outputs = [
            Output(name=name, dtype=source.type_of(path, array), shape=list(array.shape))
            for name, (path, array) in zip(names, usual.results.items(), strict=True)
        ]
        return Goal(shapes, outputs, usual.feed, spec.opset, scratch, settled.samples)

    def at_first(reference: Reference) -> None:
        with suppress(Refusal):  # it is raised again below, after earlier checks
            early(Inspected(source, goal_at(reference), None))

    recorder = Recorder(
        source, shapes, settled.samples, trials.affordable(shapes, info.parameters), cache
    )
    warnings = recorder.compute(plan, info.operators, settled.first_state, split, at_first)
    watch.check(found := recorder.references)
    _check_state_fits(source, settled, found)
    goal = goal_at(found[0])
    names = [output.name for output in goal.outputs]
    journal.record(outputs=list(goal.outputs))
    references.check_finite(found, names)
    journal.warn(warnings)
    calibrating = [settled.samples[index] for index in split.calibrating] if split else []
    checker = Checker(found, names, tolerance)
    return Inspected(source, goal, checker, calibrating, recorder, watch.saw_changes, settled)


def _check_state_fits(source: Source, settled: SettledInputs, found: Sequence[Reference]) -> None:
    """A range that we found ourselves must hold the state after any call within it."""
    own = {i.name: i for i in settled.shapes.inputs if i.name not in settled.given_state}
    for reference in found if settled.first_state else ():
        for name, array in sequences.next_state(reference.results).items():
            if name in own and not own[name].holds(array.shape):
                how = f"can become {list(array.shape)}, but other calls reach {own[name].largest}"
                raise outgrown(source, name, how)


def _check_fixed(shapes: ShapeRange, spec: Spec) -> None:
    """The spec's own ranges were refused when it was read. These come from the file or samples."""
    if shapes.dynamic and (why := TARGET_FACTS[spec.target].why_fixed_shapes):
        first = shapes.dynamic[0]
        raise Refusal(
            Code.FIXED_SHAPES_NEEDED,
            f"The size {first.name} ranges from {first.least} to {first.most}, but {why}.",
            "Give each input one `shape` in the spec, and convert once for each size.",
        )


def _declared_outputs(source: OnnxSource, spec: Spec, shapes: ShapeRange) -> list[Output]:
    declared = source.declared_outputs()
    names = output_names([(output.name,) for output in declared], spec.output_names, shapes.axes)
    pairs = zip(names, declared, strict=True)
    return [Output(name=name, dtype=output.dtype) for name, output in pairs]
