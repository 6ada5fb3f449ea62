"""Whether Triton may join requests along the first axis, and cut the results apart again."""

from __future__ import annotations

from collections.abc import Sequence

from modelkiln.contracts.dimensions import Dimension
from modelkiln.contracts.profiles import profiles_of
from modelkiln.targets.base import BuildOrder
from modelkiln.validation.engines import FREE, Binding
from modelkiln.verify.checking import Checker
from modelkiln.verify.compare import compare
from modelkiln.verify.references import Reference
from modelkiln.verify.runners import Runner

_BATCHES_TRIED = 4


def largest_batch(
    order: BuildOrder, bindings: Sequence[Binding], checker: Checker | None, runner: Runner | None
) -> tuple[int, str]:
    """Triton's max_batch_size, and the reason for it. `runner` runs the ONNX file."""
    axes = list(order.shapes.axes.values())
    batch = axes[0][0] if axes and axes[0] else None
    if not isinstance(batch, Dimension) or any(a[:1] != [batch] or batch in a[1:] for a in axes):
        return 0, "the inputs do not share a free first axis that is nothing but a batch"
    ranges = {(p.least[batch], p.most[batch]) for p in profiles_of(order.shapes, order.options)}
    least, most = max(ranges)
    if len(ranges) > 1 or least > 1 or most < 2:
        return 0, "not every profile takes each batch from 1 to the largest"
    if any(binding.dims[:1] != (FREE,) or binding.holds_sizes for binding in bindings):
        return 0, "not every output has the batch as its first axis"
    if checker is None or runner is None:
        return 0, "the ONNX file does not run here, so its rows could not be tried apart"
    batches = [r for r in checker.references if _rows(r) > 1]
    tried = [*batches[: _BATCHES_TRIED - 1], *sorted(batches, key=_rows)[-1:]]
    if not (tried and all(_has_rows_apart(reference, checker, runner) for reference in tried)):
        return 0, "a row's results change with the other rows of its batch"
    return most, "rows that were run alone gave the results that they give in a batch"


def _rows(reference: Reference) -> int:
    return len(next(iter(reference.feed.values())))


def _has_rows_apart(reference: Reference, checker: Checker, runner: Runner) -> bool:
    rows = _rows(reference)
    try:
        together = runner.run(reference.feed)
        for row in (0, rows - 1):
            alone = runner.run({name: a[row : row + 1] for name, a in reference.feed.items()})
            for name, whole in together.items():
                if len(whole) != rows or alone[name].shape != whole[:1].shape:
                    return False
                if not compare(alone[name], whole[row : row + 1], checker.tolerance).agrees:
                    return False
    except Exception:  # a row that does not run alone is no request of its own
        return False
    return True
