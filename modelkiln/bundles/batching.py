"""Whether Triton may join requests along the first axis, and cut the results apart again.

It may only if every input and output starts with one dynamic axis, every profile takes that axis
from 1 to its largest size, and rows that are run alone give the results that they give in a batch.
That is tested on the graph before it is lowered, within the default tolerance even if the spec's is
wider. So no request can change another's result.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from modelkiln.bundles.bundle import Outcome
from modelkiln.contracts.dimensions import Dimension
from modelkiln.contracts.inputs import array_type
from modelkiln.contracts.profiles import profiles_of
from modelkiln.contracts.report import AppliedTolerance
from modelkiln.precision.tolerances import own_precision
from modelkiln.runners.choice import Running
from modelkiln.runners.engines import DYNAMIC, Binding
from modelkiln.runners.onnx_runtime import Runner
from modelkiln.verify import evidence
from modelkiln.verify.compare import applied, compare
from modelkiln.verify.references import Reference

_BATCHES_TRIED = 4


def largest_batch(outcome: Outcome, bindings: Sequence[Binding]) -> tuple[int, str]:
    """Triton's max_batch_size, and the reason for it."""
    order, checker = outcome.order, outcome.order.checker
    axes = [
        [a if isinstance(a, int) else a.leader for a in own] for own in order.shapes.axes.values()
    ]
    batch = axes[0][0] if axes and axes[0] else None
    if not isinstance(batch, Dimension) or any(a[:1] != [batch] or batch in a[1:] for a in axes):
        return 0, "the inputs do not share a dynamic first axis that is used only as the batch"
    ranges = {(p.least[batch], p.most[batch]) for p in profiles_of(order.shapes, order.options)}
    least, most = max(ranges)
    if len(ranges) > 1 or least > 1 or most < 2:
        return 0, "not every profile takes every batch size from 1 to the largest"
    if any(binding.dims[:1] != (DYNAMIC,) or binding.holds_sizes for binding in bindings):
        return 0, "not every output has the batch as its first axis"
    # Lowering mixes no rows, but its rounding and its wide tolerance would blur the test.
    file, runner = evidence.before_lowering(outcome.folder), None
    with suppress(Exception):
        runner = Running().open(file, model := ir.load(file))
    if checker is None or runner is None:
        return 0, "the ONNX file does not run here, so its rows could not be tested one by one"
    default = dict(applied(None, own_precision(model)))
    tolerance = AppliedTolerance(**{n: min(bound, default[n]) for n, bound in checker.tolerance})
    batches = [r for r in checker.references if _rows(r) > 1]
    tried = [*batches[: _BATCHES_TRIED - 1], *sorted(batches, key=_rows)[-1:]]
    # The spec's `io_precision` is not yet in this graph.
    types = {
        value.name: array_type(value.dtype.numpy().name)
        for value in model.graph.inputs
        if value.dtype
    }
    tried = [replace(r, feed={n: a.astype(types[n]) for n, a in r.feed.items()}) for r in tried]
    if not (tried and all(_has_rows_apart(reference, tolerance, runner) for reference in tried)):
        return 0, "a row's results change with the other rows of its batch"
    return most, "rows that were run alone gave the results that they give in a batch"


def _rows(reference: Reference) -> int:
    return len(next(iter(reference.feed.values())))


def _has_rows_apart(reference: Reference, tolerance: AppliedTolerance, runner: Runner) -> bool:
    rows = _rows(reference)
    try:
        together = runner.run(reference.feed)
        for row in (0, rows - 1):
            alone = runner.run({name: a[row : row + 1] for name, a in reference.feed.items()})
            for name, whole in together.items():
                if len(whole) != rows or alone[name].shape != whole[:1].shape:
                    return False
                if not compare(alone[name], whole[row : row + 1], tolerance).agrees:
                    return False
    except Exception:  # a row that does not run alone is no request of its own
        return False
    return True
