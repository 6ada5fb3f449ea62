"""The `validate` stage."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.engine_options import EngineOptions
from modelkiln.contracts.refusal import Refusal, caution
from modelkiln.contracts.requests import Request
from modelkiln.contracts.spec import Spec
from modelkiln.pipeline.journal import Journal
from modelkiln.targets.base import BuildOrder, Built, Target
from modelkiln.validate import stored
from modelkiln.validate.rounds import Round, rounds_of
from modelkiln.validate.validation import Validation
from modelkiln.verify.checker import Checker


@dataclass(frozen=True)
class Outcome:
    """What the stages up to `build` have left."""

    request: Request
    journal: Journal
    order: BuildOrder
    checker: Checker | None
    """None for a model that cannot be run here."""
    made: tuple[Target, Built] | None
    """None if the ONNX file is the whole result."""

    @cached_property
    def rounds(self) -> list[Round]:
        """The checks of an engine, whether it is built here or on a device."""
        return rounds_of(self.checker, self.order) if self.checker else []


def validate(outcome: Outcome) -> None:
    journal, spec, checker = outcome.journal, outcome.request.spec, outcome.checker
    if outcome.made is None:
        journal.skip(f"The target is {spec.target}, so there is no engine to run.")
        return
    target, built = outcome.made
    no_references = None if checker else "There are no reference outputs."
    if reason := target.why_not_runnable() or no_references:
        summary = f"{'The engine' if built.engine else built.file.name} was built and not run."
        skip_check(journal, spec, reason, Caution.ENGINE_NOT_RUN, f"{summary} {reason}")
    else:
        assert checker is not None
        rounds = outcome.rounds if built.engine else [Round(0, checker)]
        Validation(target, built, outcome.order, journal).run(rounds)
    files, order = [built.file], outcome.order
    if built.engine and checker and not _onnx_tells_all(outcome.request):
        files.append(
            stored.save(order.folder / stored.NAME, stored.bounded(outcome.rounds, order), order)
        )
    journal.publish(files, outcome.request.folder)
    engine = built.engine and built.engine.model_copy(update={"executed": not reason})
    journal.record(engine=engine, **built.fields)


def _onnx_tells_all(request: Request) -> bool:
    """Whether a later check can make its own inputs, and take model.onnx for the model."""
    spec = request.spec
    return spec.precision == "fp32" and not request.samples and spec.engine == EngineOptions()


def skip_check(journal: Journal, spec: Spec, reason: str, code: Caution, summary: str) -> None:
    if spec.require_validation:
        raise Refusal(
            Code.VALIDATION_REQUIRED,
            f"The spec requires this check, and it cannot run. {reason}",
            "Convert on a machine that can run it, or remove `require_validation`.",
        )
    journal.skip(reason)
    journal.warn([caution(code, summary)])
