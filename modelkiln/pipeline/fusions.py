"""Decides which fused operators a job may use, and falls back from those that are refused.

A candidate's graph is always of primitives, which the repairs understand. Only its file is fused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx_ir as ir

from modelkiln.contracts.releases import release_of
from modelkiln.fusion.fusing import OPSETS, REGULARIZING, Barred, Fused, fuse
from modelkiln.graph import stripping
from modelkiln.pipeline.candidate import Candidate
from modelkiln.pipeline.job import Job
from modelkiln.precision.search import small_set
from modelkiln.targets import TARGETS
from modelkiln.targets.releases import operators
from modelkiln.verify import evidence

_NAME_A_RELEASE = (
    "The file is for a runtime whose release is not known. Set `tensorrt_release`, or an `opset` "
    "of {opset} or later."
)
_FAILED = "With it, the graph failed verification."
_EVERYTHING = (*OPSETS, REGULARIZING)


def applied(job: Job, candidate: Candidate, graph: ir.Model) -> tuple[ir.Model, Fused | None]:
    """Gives a fused copy, or the graph itself if nothing is fused."""
    assert candidate.order is not None
    if job.spec.target not in ("tensorrt", "onnx"):
        return graph, None
    is_final, shapes = job.is_in_its_precision(candidate), candidate.order.shapes
    return fuse(graph, shapes, _barred(job, candidate), is_to_be_lowered=not is_final)


def _barred(job: Job, candidate: Candidate) -> Barred:
    if not candidate.optimized:
        return dict.fromkeys(_EVERYTHING, "The graph is as it was exported, with no optimization.")
    found = {op: why for op, opset in OPSETS.items() if (why := _why_not(job, op, opset))}
    return found | dict(candidate.unfused)


def _why_not(job: Job, op: str, opset: int) -> str | None:
    spec = job.spec
    if spec.opset and spec.opset < opset:
        return f"It needs opset {opset}, and the spec asks for {spec.opset}."
    if spec.engine.dla_core is not None:
        return "A DLA has no such operator."
    if spec.tensorrt_release:
        return operators.lacking_fused(release_of(spec.tensorrt_release), op, opset)
    if not spec.opset and (spec.target == "onnx" or "device" in spec.bundles):
        return _NAME_A_RELEASE.format(opset=opset)
    return TARGETS[spec.target].lacking_fused(op, opset) if spec.target in TARGETS else None


def after_a_mismatch(fused: Fused | None) -> Iterator[Barred]:
    """Gives what to bar at each try, when a fused graph fails verification.

    A runtime's group normalization is the likeliest to lose digits.
    """
    made = {*fused.operators} if fused else set()
    if fused and any(not layer.why_not for layer in fused.layers):
        made.add(REGULARIZING)
    if {"GroupNormalization"} < made:
        yield {"GroupNormalization": _FAILED}
    if made:
        yield dict.fromkeys(made, _FAILED)


def has_any(candidate: Candidate) -> bool:
    return bool(candidate.fusion and candidate.fusion.operators)


def refused(job: Job, candidate: Candidate, builds: Callable[[ir.Model], bool]) -> Barred:
    """Finds the fusions that the builder refuses in a graph whose primitives it builds."""
    fused, lowered, order, target = candidate.fused, candidate.lowered, candidate.order, job.target
    if not (fused and order and target and has_any(candidate)):
        return {}

    def barring(kinds: list[str]) -> Barred:
        return {kind: f"{target.title} does not build {kind} here." for kind in kinds}

    def builds_without(kinds: list[str]) -> bool:
        barred = {**fused.barred, **barring(kinds)}
        return builds(fuse(primitives(job), order.shapes, barred)[0])

    def builds_lowered_without(kinds: list[str]) -> bool:
        return bool(kinds and lowered and builds(lowered.lowerer.graph(barred=barring(kinds))))

    if builds_lowered_without(fused.attention_kinds):
        return barring(small_set(fused.attention_kinds, builds_lowered_without))
    kinds = [*fused.attention_kinds, *fused.operators]
    return barring(small_set(kinds, lambda some: bool(some or lowered) and builds_without(some)))


def primitives(job: Job) -> ir.Model:
    """Loads the latest verified graph as it was before it was fused and lowered."""
    ir.external_data.load_to_model(graph := stripping.load(evidence.primitives(job.request.folder)))
    return graph
