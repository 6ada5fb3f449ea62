"""The steps that make candidates. Each takes one and returns another, or raises a Refusal.

All but `export` run in the stage `optimize`. None writes into the report, and none is believed:
a new graph is verified next. A step that finds nothing to change returns a candidate with none.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

import onnx_ir as ir

from modelkiln.contracts.codes import Code
from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.refusal import Refusal, gist, lacks_memory
from modelkiln.export import interface
from modelkiln.graph import graphs
from modelkiln.graph.optimizer import optimized
from modelkiln.numerics import match_torch
from modelkiln.pipeline import build, fusions, unrepaired
from modelkiln.pipeline.candidate import Candidate
from modelkiln.pipeline.job import Job
from modelkiln.precision.lowered import Lowered, in_lower_precision
from modelkiln.repairs.checks import Trial
from modelkiln.repairs.repairer import Repairer
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.targets import repair_trials
from modelkiln.verify import evidence

log = logging.getLogger(__name__)

Step = Callable[[Job, Candidate], Candidate]


def export(job: Job, candidate: Candidate) -> Candidate:
    route, source, goal = candidate.route, job.inspected.source, job.inspected.goal
    log.info("Route: %s.", route.name)
    job.inspected.refresh()
    graph = route.export(goal)
    trusted = route.notes_true_shapes or source.cannot_run is not None
    is_upload = isinstance(source, OnnxSource)
    if not is_upload:  # these are published, and only an upload's are its author's words
        graph.metadata_props.clear()
        graph.doc_string = None
    interface.conform(graph, goal, trust_shapes=trusted, correct=None if is_upload else match_torch)
    job.dump("onnx.txt", graphs.as_text(graph))
    log.info("%d nodes at opset %s.", graph.graph.num_nodes(), graph.opset_imports.get(""))
    return candidate.with_graph(graph)


def optimize(job: Job, candidate: Candidate) -> Candidate:
    """Folds constants and removes dead nodes, where that works and can be verified."""
    graph = candidate.graph
    assert graph is not None
    if job.inspected.source.cannot_run:
        job.skip("The result could not be verified, so the graph is left as it is.")
        return candidate
    try:
        simpler = optimized(graph, keeps_weights=job.spec.engine.refit)
    except Exception as error:
        if lacks_memory(error):
            raise
        job.skip(f"The optimizer failed: {gist(error.__cause__ or error)}")
        return candidate
    job.dump("onnx.txt", graphs.as_text(simpler))
    log.info("%d nodes became %d.", graph.graph.num_nodes(), simpler.graph.num_nodes())
    return replace(candidate.with_graph(simpler), optimized=True, exported=graph)


def as_exported(job: Job, candidate: Candidate) -> Candidate:
    assert candidate.exported is not None
    job.skip("The optimized graph failed verification.")
    return replace(candidate.with_graph(candidate.exported), optimized=False, exported=None)


def follow_recipe(job: Job, candidate: Candidate) -> Candidate:
    """Optimizes and repairs as an earlier job did, without asking the target."""
    recipe = job.recipe
    assert recipe is not None
    if recipe.optimized:
        candidate = optimize(job, candidate)
    elif not recipe.repairs:
        job.skip("An earlier job of this model passed only without optimization.")
    if not recipe.repairs:
        return candidate
    log.info("Making the repairs of an earlier job.")
    assert candidate.graph is not None
    repairer = _repairer_of(job, candidate.graph.clone())
    if not repairer.replay(recipe.repairs):
        raise Refusal(Code.EXPORT_FAILED, "The repairs of an earlier job no longer hold.")
    return replace(_repaired(job, candidate, repairer), unrepaired=candidate.graph)


def repair(job: Job, candidate: Candidate, complaints: Sequence[Complaint]) -> Candidate:
    """Applies the rules that answer the target's complaints, and those that need none."""
    if not complaints:
        assert job.target is not None
        log.info("The graph is repaired before %s sees it.", job.target.title)
    if candidate.repairer:
        repairer = candidate.repairer.copy()
    else:
        unrepaired.keep(job, ir.load(evidence.before_lowering(job.request.folder)))
        repairer = _repairer_of(job, fusions.primitives(job))
    repairer.advance(complaints)
    return _repaired(job, candidate, repairer)


def drop_repair(
    job: Job, candidate: Candidate, failed: Candidate, complaints: Sequence[Complaint]
) -> Candidate:
    """Repairs `candidate` again, without the first rule that made `failed` fail verification."""
    assert failed.repairer is not None
    assert candidate.baseline is not None
    assert candidate.baseline.checker is not None
    repairer, passed = failed.repairer.copy(), len(candidate.repairs)
    trial = Trial(candidate.baseline.checker, job.scratch / "repaired", job.running)
    index, why = trial.first_fault([step.result for step in repairer.steps[passed:]])
    repairer.drop(passed + index, why.reason, why.setting)
    repairer.advance(() if index else complaints)
    return _repaired(job, candidate, repairer)


def _repairer_of(job: Job, graph: ir.Model) -> Repairer:
    assert job.target is not None
    return repair_trials.repairer_for(job.context_of(graph), job.rules, job.target, job.scratch)


def _repaired(job: Job, candidate: Candidate, repairer: Repairer) -> Candidate:
    """Rules are about float32, so a repaired graph is lowered anew."""
    if not (new := repairer.steps[len(candidate.repairs) :]):
        return replace(candidate, repairer=repairer)
    for step in new:
        job.dump(*step.dump)
    return replace(candidate.with_graph(repairer.current.model), repairer=repairer, lowered=None)


def lower(job: Job, candidate: Candidate) -> Candidate:
    """Takes a verified float32 graph to the spec's precision."""
    order = candidate.order
    assert order is not None
    if order.checker is None:
        raise Refusal(
            Code.VALIDATION_REQUIRED,
            f"The model cannot be run here, so what {job.spec.precision} loses cannot be measured.",
            'Set "precision": "fp32".',
        )
    assert candidate.fused is not None
    graph_files = [file for file in candidate.results.files if file.name.startswith("model.onnx")]
    lowered, graph = in_lower_precision(
        evidence.keep_float32(job.request.folder, graph_files),
        candidate.fused,
        job.spec,
        ShapeRange(order.shapes.inputs, job.inspected.goal.shapes.values),
        order.checker,
        job.inspected.calibration,
        job.recipe.kept if job.recipe else (),
    )
    return _with(job, candidate, lowered, graph)


def fall_back(job: Job, candidate: Candidate) -> Candidate:
    """Undoes the fusions that the target refuses, or else keeps layers in float32."""
    assert job.target is not None

    def builds(graph: ir.Model) -> bool:
        return build.builds(job, candidate, graphs.save(graph, job.scratch / "asked.onnx")[0])

    with ExitStack() as gpu_lock:
        build.take_gpu(job, gpu_lock)
        if refused := fusions.refused(job, candidate, builds):
            log.info("%s", " ".join(refused.values()))
            plain = candidate.with_graph(fusions.primitives(job))
            return replace(plain, unfused={**candidate.unfused, **refused}, lowered=None)
        assert candidate.lowered is not None
        lowered, graph = candidate.lowered.keeping_refused(builds, job.target.title)
    return _with(job, candidate, lowered, graph)


def _with(job: Job, candidate: Candidate, lowered: Lowered, graph: ir.Model) -> Candidate:
    job.dump("lowered.txt", graphs.as_text(graph))
    return replace(candidate.with_graph(graph), lowered=lowered)
