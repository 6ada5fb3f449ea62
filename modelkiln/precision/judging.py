"""How much the held-out samples can tell of an int8 graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from modelkiln.contracts.precision import Lowering
from modelkiln.contracts.report import Finding
from modelkiln.diagnose.codes import Caution, Code
from modelkiln.diagnose.refusal import Refusal, caution
from modelkiln.verify.checking import Checker
from modelkiln.verify.references import Reference

_FEWEST_HELD_OUT = 10


def held_out(checker: Checker) -> list[Reference]:
    return [reference for reference in checker.references if reference.held_out]


def check_outputs(checker: Checker) -> None:
    """Any graph would meet the budget on an output that has no values to judge."""
    for index, name in enumerate(checker.outputs):
        if _has_values(checker.references, index) and not _has_values(held_out(checker), index):
            raise Refusal(
                Code.SAMPLES_NEEDED,
                f"The output '{name}' is empty or not finite on every held-out sample, so what "
                "int8 does to its values cannot be judged.",
                "Send more samples on which it has values. About every fourth is held out.",
                'Or set "precision": "fp16".',
            )


def _has_values(references: Sequence[Reference], output: int) -> bool:
    return any(np.isfinite([*each.results.values()][output]).any() for each in references)


def cautions(summary: Lowering, checker: Checker) -> Iterator[Finding]:
    if (count := len(held_out(checker))) < _FEWEST_HELD_OUT:
        samples = "sample" if count == 1 else "samples"
        text = f"The budget was judged on only {count} held-out {samples}. Send 100 to 500 in all."
        yield caution(Caution.WEAK_CHECK, text)
    if any(layer.kept == "accuracy" for layer in summary.layers):
        text = (
            "The held-out samples that the budget was judged on also chose the layers that stay in "
            "float32. Other inputs may miss the budget, so measure on some before you deploy."
        )
        yield caution(Caution.WEAK_CHECK, text)
