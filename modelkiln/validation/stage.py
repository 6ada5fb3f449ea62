"""The `validate` stage."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass

from modelkiln.contracts.requests import Request
from modelkiln.contracts.spec import Spec
from modelkiln.diagnose.codes import Caution, Code
from modelkiln.diagnose.refusal import Refusal, caution, gist
from modelkiln.journal import Journal
from modelkiln.targets.base import BuildOrder, Built, Target
from modelkiln.verify.checking import Checker, tie_warnings
from modelkiln.verify.runners import Runner
from modelkiln.verify.ties import TieProbe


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


def validate(outcome: Outcome) -> None:
    journal, spec, checker = outcome.journal, outcome.request.spec, outcome.checker
    if outcome.made is None:
        journal.skip(f"The target is {spec.target}, so there is no engine to run.")
        return
    target, built = outcome.made
    no_references = None if checker else "There are no reference outputs."
    if reason := target.why_not_runnable() or no_references:
        summary = f"The engine was built and not run. {reason}"
        skip_check(journal, spec, reason, Caution.ENGINE_NOT_RUN, summary)
    else:
        assert checker is not None
        probe = TieProbe(outcome.order.onnx, outcome.order.folder, checker.tolerance)
        with ExitStack() as running:
            check = checker.check(_load_engine(target, built, running), probe, "validate")
        journal.append("checks", check)
        journal.warn(tie_warnings(check))
    journal.publish([built.file], outcome.request.folder)
    engine = built.engine and built.engine.model_copy(update={"executed": not reason})
    journal.record(engine=engine, **built.fields)


def skip_check(journal: Journal, spec: Spec, reason: str, code: Caution, summary: str) -> None:
    if spec.require_validation:
        raise Refusal(
            Code.VALIDATION_REQUIRED,
            f"The spec requires this check, and it cannot run. {reason}",
            "Convert on a machine that can run it, or remove `require_validation`.",
        )
    journal.skip(reason)
    journal.warn([caution(code, summary)])


def _load_engine(target: Target, built: Built, running: ExitStack) -> Runner:
    try:
        return running.enter_context(target.runner(built))
    except Exception as error:
        raise Refusal(
            Code.RUN_FAILED,
            f"The engine was built, but does not load on this GPU: {gist(error)}",
            "Check that the driver suits the installed TensorRT, and that the GPU has memory free.",
            detail=error,
        ) from error
