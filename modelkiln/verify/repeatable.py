"""Refuses a model whose results follow from anything but its inputs: chance, or earlier calls."""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch

from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import AppliedTolerance, Location
from modelkiln.sources.base import Results, Source
from modelkiln.verify.compare import compare
from modelkiln.verify.references import Reference

_FRESH_COPIES = 3
_BATCH_NORM_STATE = ("running_mean", "running_var", "num_batches_tracked")
_OBSERVED_RANGE = (".min_val", ".max_val")


class Watch:
    """Made before the references are computed, and asked after."""

    def __init__(self, source: Source, tolerance: AppliedTolerance) -> None:
        self._source, self._tolerance = source, tolerance
        self._state, self._generator = source.state(), _generator_state()
        self.saw_changes = False

    def check(self, references: Sequence[Reference]) -> None:
        source, first = self._source, references[0]
        drew = _generator_state() != self._generator
        changed = _changed(self._state, source.state())
        if changed:
            self.saw_changes = True
            self._check_state(references, changed, drew)
        if drew:
            # Drawing alone is no fault: some models draw, and use the number only in training.
            if not all(identical(source.run(r.feed), r.results) for r in references):
                raise random_output(source.random_operator())
        elif not all(self._agree(source.run(first.feed), first.results) for _ in range(2)):
            if operator := source.random_operator():
                raise random_output(operator)
            raise stateful(self._source, changed)

    def _check_state(self, references: Sequence[Reference], changed: list[str], drew: bool) -> None:
        """A cache is harmless: it settles, and a model that starts without it agrees."""
        source = self._source
        source.run(references[0].feed)
        before = source.state()
        source.run(references[0].feed)
        if still_moving := _changed(before, source.state()):
            raise stateful(self._source, still_moving)
        step = max(1, (len(references) - 1) // _FRESH_COPIES)
        for reference in [] if drew else references[:0:-step][:_FRESH_COPIES]:
            source.reset()
            if not self._agree(source.run(reference.feed), reference.results):
                raise stateful(self._source, changed)

    def _agree(self, got: Results, wanted: Results) -> bool:
        return got.keys() == wanted.keys() and all(
            got[path].shape == array.shape and compare(got[path], array, self._tolerance).agrees
            for path, array in wanted.items()
        )


def stateful(source: Source, attributes: list[str]) -> Refusal:
    hints = [
        'For TorchScript or a .pt2, set "state": "explicit" in the spec. The state then becomes '
        "extra inputs and outputs, which your program passes from each call to the next.",
        "Or take the state as an argument of forward, and return its new value.",
    ]
    if any(name.endswith(_BATCH_NORM_STATE) for name in attributes):
        hints = [
            "Batch normalisation was recorded in training mode, which also overwrote its "
            "statistics. Load the weights again, call model.eval(), and then trace."
        ]
    if any(name.endswith(_OBSERVED_RANGE) for name in attributes):
        hints = [
            "The observers of quantization-aware training are still on, so each call moves the "
            "scales. Switch them off, and save the model again:\n"
            "    model.apply(torch.ao.quantization.disable_observer)",
            "For a model from prepare_pt2e or prepare_qat_pt2e, save the result of convert_pt2e.",
        ]
    kept = f" It keeps state in {', '.join(attributes[:5])}." if attributes else ""
    return Refusal(
        Code.STATEFUL_MODEL,
        f"The model's results can depend on earlier calls, and a converted one's cannot.{kept}",
        *hints,
        location=source.place_of_state(attributes[0]) if attributes else None,
    )


def random_output(operator: tuple[str, Location | None] | None) -> Refusal:
    name, location = operator or (None, None)
    return Refusal(
        Code.RANDOM_OUTPUT,
        f"The model draws random numbers in eval mode{f' ({name})' if name else ''}, so two "
        "runs can differ and no conversion can be checked.",
        "Draw the noise outside the model, and pass it in as an input.",
        "If it is dropout in a trace, call model.eval() before tracing.",
        op=name,
        location=location,
    )


def _generator_state() -> int:
    return zlib.crc32(torch.get_rng_state().numpy().data)


def _changed(before: Mapping[str, Hashable], after: Mapping[str, Hashable]) -> list[str]:
    return sorted(name for name in before if before[name] != after.get(name))


def identical(got: Results, wanted: Results) -> bool:
    return got.keys() == wanted.keys() and all(
        np.array_equal(got[path], array, equal_nan=True) for path, array in wanted.items()
    )
