"""The `build` stage: gives a published graph to the target."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from modelkiln.contracts.refusal import lacks_memory
from modelkiln.pipeline import faults, fusions, unpadded
from modelkiln.pipeline.candidate import Candidate, Results
from modelkiln.pipeline.job import Job
from modelkiln.runners.gpu import holding_the_gpu
from modelkiln.targets.base import BuildOrder, Built, Target, TargetRefusal
from modelkiln.verify import evidence

log = logging.getLogger(__name__)

Prebuilt = Callable[[Target, BuildOrder], Built | None]
"""Gives what has already been built from that very graph, if anything."""


class FormRefusal(TargetRefusal):
    """The target refuses a fused or lowered graph, and builds its float32 primitives."""


def build(job: Job, candidate: Candidate, early: Prebuilt, gpu_lock: ExitStack) -> Candidate:
    """Leaves the GPU's lock in `gpu_lock`, so that `validate` follows with no job between."""
    if (target := job.target) is None:
        faults.refuse(job, candidate)
        job.skip(f"The target is {job.spec.target}, which needs no engine.")
        return candidate
    unpadded.refuse_danger(job, candidate)
    built = early(target, order := order_for(job, candidate))
    if order is not candidate.order:
        log.info("An earlier job built this graph, with other weights, at the ends of its range.")
    take_gpu(job, gpu_lock)
    try:
        built = built or target.build(order)
    except TargetRefusal as refusal:
        if not (candidate.lowered or fusions.has_any(candidate)):
            raise
        plain = replace(order, onnx=evidence.primitives(job.request.folder), dump=lambda *_: None)
        try:
            target.build(plain)
        except TargetRefusal as first:  # the repairs answer this one, whose nodes they have
            raise first from None
        raise FormRefusal(refusal, refusal.complaints, refusal.blockers) from None
    unpadded.refuse(job, candidate)
    faults.refuse(job, candidate)  # only now, since an open refusal may lead to its repair
    if not target.has_builder:
        job.skip(
            f"No builder was asked. The graph uses only what the table for {target.title} allows."
        )
    return replace(candidate, built=built).gaining(Results(warnings=built.findings))


def order_for(job: Job, candidate: Candidate) -> BuildOrder:
    """Leaves out the builds at the range's ends, if a graph of this structure has passed them."""
    assert candidate.order is not None
    if job.recipe and candidate.structure and job.recipe.structure == candidate.structure:
        return replace(candidate.order, depends_on_sizes=False)
    return candidate.order


def take_gpu(job: Job, gpu_lock: ExitStack) -> None:
    if job.target and job.target.uses_gpu:
        gpu_lock.enter_context(holding_the_gpu(job.request.gpu_lock))


def builds(job: Job, candidate: Candidate, onnx: Path) -> bool:
    """Whether the target builds another graph with the candidate's interface."""
    assert job.target is not None
    assert candidate.order is not None
    try:
        job.target.build(replace(candidate.order, onnx=onnx, dump=lambda *_: None))
    except Exception as error:
        if lacks_memory(error):
            raise
        return False
    return True
