"""What a conversion tells its caller as it goes."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from modelkiln.contracts.machine import Machine
from modelkiln.contracts.report import Frozen, Inspection, Report, StageName, StageStatus


class StageStarted(Frozen):
    type: Literal["stage_started"] = "stage_started"
    stage: StageName
    round: int


class StageEnded(Frozen):
    type: Literal["stage_ended"] = "stage_ended"
    stage: StageName
    round: int
    status: StageStatus
    seconds: float
    reason: str | None = None


class Logged(Frozen):
    """Whole lines that the stage printed, from Python or from native code."""

    type: Literal["log"] = "log"
    stage: StageName
    round: int
    text: str


class Dumped(Frozen):
    type: Literal["dump"] = "dump"
    stage: StageName
    round: int
    name: str = Field(pattern=r"^\w[\w.-]{0,63}$")
    text: str


class Draft(Frozen):
    """The report so far. It stands, with a failure added, if the child dies."""

    type: Literal["draft"] = "draft"
    report: Report


class Finished(Frozen):
    type: Literal["finished"] = "finished"
    result: Report | None = None
    inspection: Inspection | None = None
    machine: Machine | None = None


Event = StageStarted | StageEnded | Logged | Dumped
Message = Annotated[Event | Draft | Finished, Field(discriminator="type")]
