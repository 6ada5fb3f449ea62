"""Whether a graph computes in a lower precision, and the bounds that it is then held to."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from modelkiln.contracts.spec import Spec
from modelkiln.contracts.targets import Precision
from modelkiln.runners.simulation import has_halves
from modelkiln.verify import budget, calibration
from modelkiln.verify.aimed_inputs import AT_A_THRESHOLD
from modelkiln.verify.checker import Checker
from modelkiln.verify.compare import applied

TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


def is_in(precision: Precision, graph: ir.Model) -> bool:
    """Whether any of it computes in that precision. Quantized weights alone do not."""
    if precision in TYPES:
        return has_halves(graph, [TYPES[precision]])
    operators = {node.op_type for node in graph.graph.all_nodes()}
    return calibration.is_quantized(operators - {"DequantizeLinear"})


def in_precision(checker: Checker, spec: Spec, *, has_own_scales: bool = False) -> Checker:
    """Gives the checker the tolerance or the budget of the spec's precision."""
    clear = [each for each in checker.references if each.label != AT_A_THRESHOLD]
    checker = replace(checker, references=clear)
    if spec.precision != "int8":
        return replace(checker, tolerance=applied(spec.tolerance, spec.precision))
    checker = replace(checker, budget=spec.accuracy or budget.DEFAULT)
    if not has_own_scales:
        return checker
    references = [replace(reference, held_out=True) for reference in checker.references]
    return replace(checker, references=references, judges_each=True)
