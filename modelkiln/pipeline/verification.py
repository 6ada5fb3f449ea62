"""The `verify` stage: saves a candidate's graph, and holds that very file against the model."""

from __future__ import annotations

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.precision import Lowering
from modelkiln.contracts.refusal import Refusal, caution, gist
from modelkiln.export.route import Route
from modelkiln.extensions import operators
from modelkiln.graph import graphs, stripping
from modelkiln.graph.axis_names import name_axes
from modelkiln.pipeline import faults, fusions, recipes, unrepaired
from modelkiln.pipeline.candidate import Baseline, Candidate, Results
from modelkiln.pipeline.job import Job
from modelkiln.precision import tolerances
from modelkiln.repairs import checks
from modelkiln.repairs.repairer import is_dangerous
from modelkiln.repairs.rule import RepairDeclined
from modelkiln.runners.onnx_runtime import Runner
from modelkiln.targets import TARGETS, repair_trials
from modelkiln.targets.base import BuildOrder
from modelkiln.targets.releases import fitting
from modelkiln.verify import evidence
from modelkiln.verify.checker import Checker
from modelkiln.verify.mismatches import Disagreement
from modelkiln.verify.references import weak_checks
from modelkiln.verify.repeatable import random_output

log = logging.getLogger(__name__)


class ModelFault(Refusal):
    """The model itself failed on an input that the graph suggested. No other graph fixes that."""

    def __init__(self, found: Refusal) -> None:
        super().__init__(found.code, found.cause, *found.hints, detail=found.detail)
        self.op, self.location = found.op, found.location


def verified(job: Job, candidate: Candidate) -> Candidate:
    """Gives the candidate with its files and its check in place of its graph, or raises."""
    candidate = (
        _in_lower_precision(job, candidate) if candidate.lowered else _as_made(job, candidate)
    )
    return candidate.without_graphs().gaining(Results(companions(job, candidate)))


def companions(job: Job, candidate: Candidate) -> list[Path]:
    """Gives the files that are published beside its graph."""
    assert candidate.baseline is not None
    return [*candidate.baseline.companions, *(unrepaired.files(job) if candidate.repairs else ())]


def skipped_check(job: Job, reason: str, code: Caution, summary: str) -> Results:
    """Skips the running stage with a warning, unless the spec requires its check."""
    if job.spec.require_validation:
        raise Refusal(
            Code.VALIDATION_REQUIRED,
            f"The spec requires this check, and it cannot run. {reason}",
            "Convert on a machine that can run it, or remove `require_validation`.",
        )
    job.skip(reason)
    return Results(warnings=[caution(code, summary)])


def with_order(job: Job, candidate: Candidate) -> Candidate:
    """Notes what a build must know of a float32 graph, while that is still in memory."""
    graph, goal = candidate.graph, job.inspected.goal
    assert graph is not None
    order = BuildOrder(
        job.request.folder / "model.onnx",
        goal.shapes,
        goal.outputs,
        goal.samples,
        graphs.depends_on_sizes(graph),
        job.scratch,
        job.dump,
        job.spec.engine,
        timing_cache=job.request.timing_cache,
    )
    if candidate.repairs:
        order = repair_trials.order_for(candidate.repairs[-1].result, order)
    has_ends = job.spec.target in TARGETS and order.depends_on_sizes and order.shapes.dynamic
    return replace(
        candidate, order=order, structure=recipes.structure_of(graph) if has_ends else None
    )


def needs_repair(job: Job, candidate: Candidate) -> bool:
    """Whether the graph has something that the builder must not be shown."""
    assert candidate.graph is not None
    steps = candidate.repairs
    context = steps[-1].result if steps else job.context_of(candidate.graph)
    return is_dangerous(context, job.rules) or faults.may_have_one(job.spec, context)


def saved(job: Job, candidate: Candidate, graph: ir.Model, path: Path) -> list[Path]:
    """Writes a graph as it would be published: with its axes named, and for the spec's release."""
    assert candidate.order is not None
    name_axes(graph := graph.clone() if candidate.repairs else graph, candidate.order.shapes)
    return stripping.save(fitting.for_release(graph, job.spec), path)


def _as_made(job: Job, candidate: Candidate) -> Candidate:
    """Verifies a graph that a route or the repairs made."""
    graph, baseline = candidate.graph, candidate.baseline
    assert graph is not None
    own = graph if candidate.unrepaired is None else candidate.unrepaired
    first = baseline.checker if baseline else _checker_for(job, own, candidate.route)
    is_dangerous = not baseline and needs_repair(job, candidate)
    candidate, checker = with_order(job, candidate), first
    if candidate.repairs:
        context = candidate.repairs[-1].result
        checker = first and checks.checker_for(first, context)
        try:
            graph = checks.at_the_opset_asked_for(context)
        except RepairDeclined as why:
            raise Refusal(Code.OPSET_UNREACHABLE, why.reason) from why
    if first and candidate.unrepaired is not None:
        first.check(_loaded(job, unrepaired.keep(job, own), own), "verify")
    candidate, results = _fused_and_checked(job, candidate, graph, checker)
    evidence.forget_failures(job.request.folder)
    if job.has_own_scales:
        checker = checker and tolerances.in_precision(checker, job.spec, graph, has_own_scales=True)
        results += _of_own_scales(job, graph, results)
    assert candidate.order is not None
    return replace(
        candidate,
        baseline=baseline or _baseline(job, own, first, is_dangerous),
        order=replace(candidate.order, checker=checker),
        results=results,
    )


def _checker_for(job: Job, graph: ir.Model, route: Route) -> Checker | None:
    """Aims more test inputs at a route's graph. One that came in the precision gets its bounds."""
    try:
        checker = job.inspected.checker_for(graph, route.aimed)
    except Refusal as refusal:
        raise ModelFault(refusal) from refusal.__cause__
    checker, precision = (
        checker and tolerances.as_made(checker, job.spec, graph),
        job.spec.precision,
    )
    is_exact = job.spec.is_quantizing and (job.model.kind == "onnx" or not job.has_own_scales)
    if checker and precision != "fp32" and not is_exact and tolerances.is_in(precision, graph):
        return tolerances.in_precision(checker, job.spec, graph, has_own_scales=job.has_own_scales)
    return checker


def _fused_and_checked(
    job: Job, candidate: Candidate, graph: ir.Model, checker: Checker | None
) -> tuple[Candidate, Results]:
    """Falls back to fewer fusions, and at last to none, before it blames the graph."""
    written, fused = fusions.applied(job, candidate, graph)
    fallbacks = fusions.after_a_mismatch(fused)
    while True:
        try:
            results = _checked(job, candidate, written, checker)
            break
        except Refusal as refusal:
            if (barred := next(fallbacks, None)) is None:
                raise
            log.info(
                "The fused graph failed, so it is tried without %s. %s",
                ", ".join(barred),
                refusal.cause,
            )
            candidate = replace(candidate, unfused={**candidate.unfused, **barred})
            written, fused = fusions.applied(job, candidate, graph)
    as_saved = None if job.spec.tensorrt_release else written  # a release may respell its weights
    evidence.keep_primitives(job.request.folder, None if written is graph else graph, as_saved)
    if fused and written is not graph and job.is_in_its_precision(candidate):
        job.dump("fused.txt", graphs.as_text(written))
    fields = {"fusion": fused.summary(written)} if fused else {}
    return replace(candidate, fused=fused), results + Results(fields=fields)


def _checked(job: Job, candidate: Candidate, graph: ir.Model, checker: Checker | None) -> Results:
    source, folder = job.inspected.source, evidence.candidate(job.request.folder)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    files = saved(job, candidate, graph, folder / "model.onnx")
    if reason := source.cannot_run:
        summary = f"Nothing was checked. {reason}"
        return Results(files) + skipped_check(job, reason, Caution.NOT_VERIFIED, summary)
    if node := graphs.random_node(graph):
        raise random_output(source.random_operator() or (node.op_type, None))
    assert checker is not None
    try:
        return Results.of_check(files, checker.check(_loaded(job, files[0], graph), "verify"))
    except Disagreement as found:
        if not found.is_of_the_input:
            evidence.leave(folder, found.feed, found.wanted)
        raise


def _loaded(job: Job, file: Path, graph: ir.Model) -> Runner:
    try:
        return job.running.open(file, graph)
    except Exception as error:
        reason = gist(error).replace(str(file), file.name)
        raise Refusal(
            Code.INVALID_ONNX,
            f"ONNX Runtime cannot load the exported graph, so it cannot be checked: {reason}",
            "Write that step with other operators or types. ONNX Runtime lacks many operators for "
            "float64 and small integers, so .float() before it often helps.",
            detail=error,
        ) from error


def _baseline(job: Job, graph: ir.Model, checker: Checker | None, is_dangerous: bool) -> Baseline:
    source, warnings = job.inspected.source, []
    if checker:
        warnings += weak_checks(checker.references, checker.outputs)
        warnings += source.untaken_branches([reference.feed for reference in checker.references])
        warnings += operators.cautions(graph)
    return Baseline(checker, warnings, source.companion_files(job.request.folder), is_dangerous)


def _of_own_scales(job: Job, graph: ir.Model, results: Results) -> Results:
    if job.spec.precision == "fp8" and not tolerances.is_in("fp8", graph):
        raise Refusal(
            Code.SPEC_MISMATCH,
            "The model is already quantized to integers and keeps its scales, so it cannot be fp8.",
            'Set "precision": "int8", or upload the model from before it was quantized.',
        )
    size = sum(file.stat().st_size for file in results.files)
    fields = {
        "lowering": Lowering(precision=job.spec.precision, float32_bytes=size, own_scales=True)
    }
    if tolerances.is_in("int8", graph):
        return Results(fields=fields)
    summary = (
        "The model's own scales are kept, but the graph applies them in float32. It "
        "has the quantized model's results, and none of its speed."
    )
    return Results(warnings=[caution(Caution.KEPT_IN_FLOAT32, summary)], fields=fields)


def _in_lower_precision(job: Job, candidate: Candidate) -> Candidate:
    lowered, graph, order = candidate.lowered, candidate.graph, candidate.order
    assert lowered is not None
    assert graph is not None
    assert order is not None
    shutil.rmtree(folder := lowered.float32.with_name("lowered"), ignore_errors=True)
    folder.mkdir()
    files = saved(job, candidate, graph, folder / "model.onnx")
    if interface := lowered.subject.interface:
        shapes = ShapeRange(interface.retyped(order.shapes.inputs), order.shapes.values)
        order = replace(order, shapes=shapes, outputs=interface.retyped(order.outputs))
    results = Results.of_check(files, lowered.check(files[0]))
    return replace(candidate, order=replace(order, checker=lowered.checker), results=results)
