"""What a conversion tells its caller as it goes."""

from __future__ import annotations

from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import Field

from modelkiln.contracts.report import Frozen, Report, StageName, StageStatus

T = TypeVar("T")
Round = Annotated[int, Field(ge=0, le=1000)]


class StageStarted(Frozen):
    type: Literal["stage_started"] = "stage_started"
    stage: StageName
    round: Round


class StageEnded(Frozen):
    type: Literal["stage_ended"] = "stage_ended"
    stage: StageName
    round: Round
    status: StageStatus
    seconds: float = Field(ge=0, le=1e9)
    reason: str | None = Field(None, max_length=10_000)


class Logged(Frozen):
    """Whole lines that the stage printed, from Python or from native code."""

    type: Literal["log"] = "log"
    stage: StageName
    round: Round
    text: str


class Dumped(Frozen):
    type: Literal["dump"] = "dump"
    stage: StageName
    round: Round
    name: str = Field(pattern=r"^\w[\w.-]{0,63}$")
    text: str


class Draft(Frozen):
    """The report so far. It stands, with a failure added, if the child dies."""

    type: Literal["draft"] = "draft"
    report: Report


class Finished(Frozen, Generic[T]):
    type: Literal["finished"] = "finished"
    result: T


Event = StageStarted | StageEnded | Logged | Dumped
Message = Event | Draft | Finished[Any]
