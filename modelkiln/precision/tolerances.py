"""Whether a graph computes in a lower precision, and the bounds that it is then held to."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from modelkiln.contracts.spec import Spec
from modelkiln.contracts.targets import Precision
from modelkiln.graph import graphs
from modelkiln.runners.simulation import has_halves
from modelkiln.verify import boxes, budget, calibration
from modelkiln.verify.aimed_inputs import AT_A_THRESHOLD
from modelkiln.verify.checker import Checker
from modelkiln.verify.compare import applied

TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


def is_in(precision: Precision, graph: ir.Model) -> bool:
    """Whether any of it computes in that precision. Quantized weights alone do not."""
    if precision in TYPES:
        return has_halves(graph, [TYPES[precision]])
    nodes = [node for node in graph.graph.all_nodes() if node.op_type != "DequantizeLinear"]
    if precision == "fp8":
        return any(v.dtype == ir.DataType.FLOAT8E4M3FN for node in nodes for v in node.outputs)
    return calibration.is_quantized({node.op_type for node in nodes})


def as_made(checker: Checker, spec: Spec, graph: ir.Model) -> Checker:
    """Gives the checker the tolerance of the type in which the model itself computes.

    A deep bfloat16 model differs from itself by more than that when it rounds differently. The
    referee then runs it again on most inputs, which makes the job several times as long.
    """
    if (own := own_precision(graph)) == "fp32":
        return checker
    return _with_tolerance(_away_from_thresholds(checker), spec, own)


def own_precision(graph: ir.Model) -> Precision:
    """Gives the coarsest type of the floats that the graph computes from its inputs.

    Half-precision weights that are widened before they meet the data round nothing at run time.
    """
    computed, waiting = set[ir.Value](), [*graph.graph.inputs]
    while waiting:
        if (value := waiting.pop()) not in computed:
            computed.add(value)
            for node in value.consumers():
                inner = [own for body in graphs.subgraphs(node) for own in body.inputs]
                waiting += [*node.outputs, *inner]
    types = {value.dtype for value in computed if value.producer()}
    coarsest: tuple[Precision, ...] = ("bf16", "fp16")
    return next((name for name in coarsest if TYPES[name] in types), "fp32")


def _with_tolerance(checker: Checker, spec: Spec, precision: Precision) -> Checker:
    """A bfloat16 model whose other layers are lowered to fp16 keeps its own tolerance."""
    tolerances = (checker.tolerance, applied(spec.tolerance, precision))
    return replace(checker, tolerance=max(tolerances, key=lambda each: each.rtol))


def _away_from_thresholds(checker: Checker) -> Checker:
    return replace(checker, references=[r for r in checker.references if r.label != AT_A_THRESHOLD])


def in_precision(
    checker: Checker, spec: Spec, graph: ir.Model, *, has_own_scales: bool = False
) -> Checker:
    """Gives the checker the tolerance or the accuracy budget of the spec's precision.

    A model with its own scales needs no samples. Its budget holds over all test inputs, and the
    default budget holds on each.
    """
    checker = _away_from_thresholds(checker)
    if not spec.is_quantizing:
        return _with_tolerance(checker, spec, spec.precision)
    detections = boxes.detections_of(graph, checker.outputs, checker.references)
    checker = replace(checker, budget=spec.accuracy or budget.DEFAULT, detections=detections)
    if not has_own_scales:
        return checker
    references = [replace(reference, held_out=True) for reference in checker.references]
    return replace(checker, references=references, judges_each=True)
