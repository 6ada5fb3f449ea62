"""Makes the report of a child that died or was stopped, from the last draft that it sent."""

from __future__ import annotations

from collections.abc import Callable

from modelkiln.contracts.codes import Code
from modelkiln.contracts.events import Event, Logged, StageEnded
from modelkiln.contracts.report import Report
from modelkiln.sandbox.supervision import CutShort


def salvaged(ending: Report | CutShort, on_event: Callable[[Event], None]) -> Report:
    """Also sends the events with which the child would have ended its stage."""
    if isinstance(ending, Report):
        return ending
    stage, number, seconds = ending.stage, ending.round, ending.seconds
    report = ending.draft.with_stage(stage, seconds=ending.draft.stage(stage).seconds + seconds)
    if ending.refusal is None:
        report = report.cancelled(during=stage)
        status, reason = report.stage(stage).status, report.stage(stage).reason
    else:
        failure, status, reason = ending.refusal.at(stage), "failed", None
        why = f"{failure.code}: {failure.cause}"
        on_event(Logged(stage=stage, round=number, text=f"{why}\n"))
        # A crash while answering a refusal says less about the model than that refusal does.
        # So does a limit that is met in the search for what cures a wrong engine.
        is_wrong = report.failure is not None and report.failure.stage == "validate"
        is_curing = is_wrong and failure.code != Code.WORKER_LOST and not report.followed_recipe
        if (failure.code == Code.CRASHED or is_curing) and report.failure and report.attempts:
            *earlier, last = report.attempts
            attempts = [*earlier, last.model_copy(update={"lost": why})]
            failure, report = report.failure, report.model_copy(update={"attempts": attempts})
        report = report.failed(failure)
    on_event(StageEnded(stage=stage, round=number, status=status, seconds=seconds, reason=reason))
    return report
