"""The step that applies cures to a candidate whose engine was wrong, and the check of its graph.

No cure changes an input or an output. Layers kept in float32 and fusion barriers are in model.onnx.
A lowered optimization level is not, so it is kept in checks.npz and the device bundle's build.sh.
"""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.recipe import Cure
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Location, Repair
from modelkiln.graph import origins, stripping
from modelkiln.pipeline.candidate import Candidate, Results
from modelkiln.pipeline.job import Job
from modelkiln.pipeline.verification import companions, saved
from modelkiln.repairs import checks
from modelkiln.validate.barriers import Barriers

log = logging.getLogger(__name__)


def cured(
    job: Job,
    candidate: Candidate,
    cures: Sequence[Cure],
    folder: Path,
    dump: Callable[[str, str], None],
) -> Candidate:
    """Applies them to a published candidate that has none. The result is built in `folder`."""
    order, lowered = candidate.order, candidate.lowered
    assert order is not None
    log.info("Building with %s.", "; ".join(map(str, cures)))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    graph = stripping.load(order.onnx)
    nodes, entries = {node.name: node for node in graph.graph.all_nodes()}, dict[Cure, Repair]()
    order = replace(order, folder=folder, dump=dump)
    # Lowering makes the graph anew, and so comes before the barriers.
    for cure in sorted(cures, key=lambda cure: cure.kind != "float32-layer"):
        if not all(name in nodes for name in cure.nodes):
            raise Refusal(Code.EXPORT_FAILED, "The cures of an earlier job no longer hold.")
        size = _size(graph)
        if cure.kind == "float32-layer":
            assert lowered is not None
            lowered, graph = lowered.keeping_miscompiled(set(cure.nodes))
        elif cure.kind == "fusion-barrier":
            Barriers(graph).put_before(set(cure.nodes))
        else:
            options = order.options.model_copy(update={"optimization_level": cure.level})
            order = replace(order, options=options)
        node = nodes.get(cure.nodes[0] if cure.nodes else cure.seen_at)
        entries[cure] = _entry(cure, node, _size(graph) - size)
    candidate = replace(candidate, order=order, cures={cure: entries[cure] for cure in cures})
    if not any(cure.nodes for cure in cures):
        return candidate
    # What is not of the earlier graph's own check still holds.
    warnings = [each for each in candidate.results.warnings if each.code != Caution.NEAR_TIES]
    results = Results(warnings=warnings, fields=candidate.results.fields)
    return replace(candidate.with_graph(graph), lowered=lowered, results=results)


def remembered(job: Job, candidate: Candidate, cures: Sequence[Cure]) -> Candidate:
    """Applies a recipe's cures, with no wrong engine built first."""
    candidate = cured(job, candidate, cures, job.scratch / "cured", job.dump)
    why = "An earlier checkpoint's engine was wrong without that."
    entries = {cure: explained(entry, why) for cure, entry in candidate.cures.items()}
    return replace(candidate, cures=entries)


def verified(job: Job, candidate: Candidate) -> Candidate:
    """Holds a cured graph to the check that it passed before it was cured, or raises."""
    graph, order, baseline = candidate.graph, candidate.order, candidate.baseline
    assert graph is not None
    assert order is not None
    assert baseline is not None
    assert baseline.checker is not None
    files = saved(job, candidate, graph, order.folder / "model.onnx")
    if candidate.lowered:
        check = candidate.lowered.check(files[0])
    else:
        checker = baseline.checker
        if candidate.repairs:
            checker = checks.checker_for(checker, candidate.repairs[-1].result)
        check = checker.check(job.running.open(files[0]), "verify")
    results = Results.of_check([*files, *companions(job, candidate)], check) + candidate.results
    return replace(candidate.without_graphs(), order=replace(order, onnx=files[0]), results=results)


def explained(entry: Repair, why: str) -> Repair:
    return entry.model_copy(update={"summary": f"{entry.summary} {why}"})


def _size(graph: ir.Model) -> int:
    return sum(1 for _ in graph.graph.all_nodes())


def _entry(cure: Cure, node: ir.Node | None, gained: int) -> Repair:
    op = origins.operator_of(node) if node else None
    others = len(cure.nodes) - 1
    more = f" and {others:,} more {'layer' if others == 1 else 'layers'}" if others else ""
    summaries = {
        "float32-layer": f"The engine computes {op}{more} in float32.",
        "fusion-barrier": f"A barrier keeps TensorRT from fusing {op}{more} with earlier layers.",
        "optimization-level": f"The engine is built at optimization level {cure.level}.",
    }
    return Repair(
        code=cure.kind,
        summary=summaries[cure.kind],
        location=origins.place_of(node) if node else Location(),
        op=op,
        count=len(cure.nodes) or 1,
        exact=False,
        nodes=gained,
        cures_engine=True,
    )
