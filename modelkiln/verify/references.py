"""Runs the uploaded model on every trial, once, for the outputs that all checks compare with."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln.contracts.dimensions import ShapeRange, describe_shapes
from modelkiln.contracts.report import Finding
from modelkiln.diagnose.codes import Caution, Code
from modelkiln.diagnose.refusal import Refusal, caution, lacks_memory
from modelkiln.precision.calibration import Split
from modelkiln.sources.base import Feed, Results, Source
from modelkiln.verify import emptying, rejections, trials
from modelkiln.verify.compare import ATOL_FLOOR
from modelkiln.verify.rejections import Rejection
from modelkiln.verify.trials import Trial

log = logging.getLogger(__name__)

_DRAWS_FOR_A_REQUIRED_SHAPE = 4
_MOST_BYTES_FOR_EXTRAS = 256 * 1024**2


@dataclass(frozen=True)
class Reference:
    label: str
    feed: Feed
    results: Results
    held_out: bool = False
    """Whether an int8 budget is judged on it."""

    @property
    def shapes(self) -> dict[str, list[int]]:
        return _shapes(self.feed)


def compute(
    source: Source,
    shapes: ShapeRange,
    plan: Sequence[Trial],
    samples: Sequence[Feed],
    operators: Collection[str],
    split: Split | None = None,
    at_first: Callable[[Reference], None] = lambda _: None,
) -> tuple[list[Reference], list[Finding]]:
    """The references, with one at the usual shape first."""
    recorder = _Recorder(source, at_first)
    for index in split.checked if split else range(len(samples)):
        held_out = split is not None and index in split.held_out
        if not recorder.attempt(f"sample {index}", samples[index], held_out=held_out):
            raise recorder.refusal(f"sample {index}")
    rng = np.random.default_rng(0)
    for trial in plan:
        if trial.extra and recorder.bytes > _MOST_BYTES_FOR_EXTRAS:
            break
        others = [trial] * (_DRAWS_FOR_A_REQUIRED_SHAPE - 1)
        tries = [trial, *(others if trial.required else trials.rounded(trial))]
        taken = any(recorder.attempt(t.label, trials.draw(shapes, t, rng)) for t in tries)
        wanted = shapes.shapes_at(trial.sizes)
        if trial.required and not taken and all(r.shapes != wanted for r in recorder.references):
            raise recorder.refusal(f"the {trial.label} shape")
    usual = shapes.shapes_at({})
    references = sorted(recorder.references, key=lambda reference: reference.shapes != usual)
    planned = len(references)
    ends = [trial.sizes for trial in plan if trial.required and trial.sizes]
    for label, feed in emptying.feeds(source, shapes, references[0].feed, operators, ends):
        recorder.attempt(label, feed)
    references += recorder.references[planned:]
    _check_structure(source, references)
    log.info("Ran the model on %d inputs; it rejected %d more.", *recorder.counts())
    warnings = rejections.warnings(source, recorder.rejections, len(references))
    return references, [*source.traps(), *warnings]


class _Recorder:
    def __init__(self, source: Source, at_first: Callable[[Reference], None]) -> None:
        self._source, self._at_first = source, at_first
        self.references: list[Reference] = []
        self.rejections: list[Rejection] = []
        self.bytes = 0

    def attempt(self, label: str, feed: Feed, *, held_out: bool = False) -> bool:
        try:
            results = self._source.run(feed)
        except Exception as error:
            if isinstance(error, Refusal) or lacks_memory(error):
                raise
            self.rejections.append(Rejection(label, feed, error.with_traceback(None)))
            return False
        self.references.append(Reference(label, feed, results, held_out))
        if len(self.references) == 1:
            self._at_first(self.references[0])
        self.bytes += sum(array.nbytes for array in (*feed.values(), *results.values()))
        return True

    def refusal(self, what: str) -> Refusal:
        return rejections.refusal(self._source, what, self.rejections[-1], bool(self.references))

    def counts(self) -> tuple[int, int]:
        return len(self.references), len(self.rejections)


def weak_checks(references: Sequence[Reference], names: Sequence[str]) -> list[Finding]:
    """Outputs on which nearly any graph would pass."""
    findings = []
    for name, path in zip(names, references[0].results, strict=True):
        arrays = [reference.results[path] for reference in references]
        if not any(array.size for array in arrays):
            problem = "was empty"
        elif not any(np.isfinite(array).any() for array in arrays):
            raise Refusal(
                Code.NO_FINITE_OUTPUT,
                f"The output '{name}' is NaN or infinite on every test input, so comparing it "
                "would prove nothing.",
                "Set `low` and `high` on the inputs to values that the model expects.",
                "Or send real inputs as `samples`. If those give NaN too, check the weights.",
            )
        elif not any((np.abs(array.astype(np.float64)) > ATOL_FLOOR).any() for array in arrays):
            problem = f"was zero, or within {ATOL_FLOOR} of it,"
        else:
            continue
        summary = (
            f"The output '{name}' {problem} on every test input, so its check says little. "
            "Send real inputs as `samples`."
        )
        findings.append(caution(Caution.WEAK_CHECK, summary))
    return findings


def _check_structure(source: Source, references: Sequence[Reference]) -> None:
    first = references[0]
    if not first.results:
        raise Refusal(
            Code.UNSUPPORTED_OUTPUT, "The model returns no tensor.", "Return what it computes."
        )
    for other in references:
        if list(other.results) != list(first.results):
            raise Refusal(
                Code.OUTPUT_STRUCTURE_VARIES,
                f"The model returns {len(first.results)} tensors for "
                f"{describe_shapes(first.shapes)}, but {len(other.results)}, or other keys, for "
                f"{describe_shapes(other.shapes)}. A graph has one fixed set of outputs.",
                "Stack or concatenate the items into one tensor, or fix the size that they follow.",
                location=source.place_of_result(),
            )


def _shapes(feed: Feed) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in feed.items()}
