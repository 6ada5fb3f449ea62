"""Fails a job whose graph lacks padding that its spec asks for, or that the builder needs."""

from __future__ import annotations

from contextlib import suppress

from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal
from modelkiln.graph import origins, stripping
from modelkiln.graph.normal_form import prepare
from modelkiln.pipeline.candidate import Candidate
from modelkiln.pipeline.job import Job
from modelkiln.repairs import interface
from modelkiln.repairs.report_entries import UNVERIFIABLE
from modelkiln.repairs.rule import Context
from modelkiln.targets.base import KEEPS_ONNX
from modelkiln.verify import evidence

_LEAVE_UNPADDED = (
    'With "repairs": "safe" and no `pad_to`, the outputs keep their own sizes, which this TensorRT '
    "takes."
)


def refuse(job: Job, candidate: Candidate) -> None:
    """Raises a Refusal if a size is left unpadded.

    It follows the build, since a builder that refuses the size tells more, and finds other faults.
    """
    if (context := _context(job, candidate)) and (node := interface.unpadded(context)):
        asks = "`pad_to`" if job.spec.pad_to else '"repairs": "all"'
        raise Refusal(
            Code.DATA_DEPENDENT_SHAPE,
            f"A size here depends on the data. The spec's {asks} asks for it to be padded, and it "
            "could not be.",
            *([] if candidate.repairer else [UNVERIFIABLE]),
            _LEAVE_UNPADDED,
            KEEPS_ONNX,
            op=origins.operator_of(node),
            location=origins.place_of(node),
        )


def refuse_danger(job: Job, candidate: Candidate) -> None:
    """Raises a Refusal at a size that would crash the builder, and that only `all` may pad."""
    assert job.target is not None
    if candidate.repairer and (danger := candidate.repairer.danger):
        raise Refusal(
            Code.DATA_DEPENDENT_SHAPE,
            f"A size here depends on the data, which {job.target.title} cannot build.",
            KEEPS_ONNX,
            location=danger.location,
        )


def _context(job: Job, candidate: Candidate) -> Context | None:
    """Of the float32 graph, if it can have such a size."""
    if candidate.repairer:
        return candidate.repairer.current
    assert candidate.baseline is not None
    if not (candidate.baseline.is_dangerous and interface.is_asked_for(job.spec)):
        return None
    model = stripping.load(evidence.before_lowering(job.request.folder))
    with suppress(Exception):  # a graph with plugins' nodes may have no normal form
        prepare(model)
    return job.context_of(model)
