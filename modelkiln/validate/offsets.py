"""Outputs that vary little about a large offset, of which a relative tolerance says nothing.

In fp16 and bf16, the default tolerance would pass a flat result for such an output. So it gets a
second check, to a quarter of the span of its values, if the simulated graph keeps to an eighth.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

import numpy as np
import onnx_ir as ir

from modelkiln.contracts.report import AppliedTolerance
from modelkiln.graph.feeds import Array
from modelkiln.targets.base import BuildOrder
from modelkiln.verify import onnx_reference
from modelkiln.verify.checker import Checker
from modelkiln.verify.compare import RTOL, applied, compare
from modelkiln.verify.padded_outputs import PastBound
from modelkiln.verify.tally import largest_magnitude

_SHARE_OF_SPAN = 1 / 4


def span(arrays: Sequence[Array]) -> float:
    """From the least value to the greatest, but for infinities and masks."""
    plain = (array[np.abs(array) <= largest_magnitude(array)] for array in arrays)
    ends = [float(end) for values in plain if values.size for end in (values.min(), values.max())]
    return max(ends, default=0) - min(ends, default=0)


def checkers(checker: Checker, order: BuildOrder) -> Iterator[Checker]:
    """One for each output on which a flat result would be within half precision's tolerance."""
    given = checker.tolerance
    if given not in (applied(None, "fp16"), applied(None, "bf16")):
        return
    for name, path in zip(checker.outputs, checker.references[0].results, strict=True):
        arrays = [reference.results[path] for reference in checker.references]
        if arrays[0].dtype.kind != "f":
            continue
        allowed = (given.rtol + given.atol_of_max) * median(map(largest_magnitude, arrays))
        if not 0 < (atol := _SHARE_OF_SPAN * span(arrays)) < allowed:
            continue
        references = [
            each if len(each.results) == 1 else replace(each, results={path: each.results[path]})
            for each in checker.references
        ]
        tolerance = AppliedTolerance(rtol=RTOL, atol=atol, atol_of_max=0)
        found = replace(checker, references=references, outputs=[name], tolerance=tolerance)
        if _graph_keeps_to_half(found, order):
            yield found


def _graph_keeps_to_half(checker: Checker, order: BuildOrder) -> bool:
    """An engine is not asked for more than its graph gives, and gets a margin for its rounding."""
    runner, [name] = onnx_reference.runner_of(ir.load(order.onnx), order.folder), checker.outputs
    half = checker.tolerance.model_copy(update={"atol": checker.tolerance.atol / 2})
    for reference in checker.references:
        try:
            got = checker.padding.trimmed(runner.run(reference.feed))[name]
        except PastBound:
            continue
        [wanted] = reference.results.values()
        if not compare(got, wanted, half).agrees:
            return False
    return True
