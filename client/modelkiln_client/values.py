"""What the client returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelkiln_client.errors import Unavailable

ENDINGS = ("succeeded", "failed", "cancelled")


@dataclass(frozen=True)
class Artifact:
    name: str
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Job:
    """A job as it was when the service was asked."""

    id: str
    status: str
    name: str
    report: Mapping[str, Any] | None = field(repr=False)
    artifacts: tuple[Artifact, ...] = field(repr=False)

    @classmethod
    def of(cls, data: Any) -> Job:
        try:
            report = data["report"]
            artifacts = tuple(
                Artifact(str(item["name"]), int(item["bytes"]), str(item["sha256"]))
                for item in (report["artifacts"] if report else ())
            )
            return cls(str(data["id"]), str(data["status"]), str(data["name"]), report, artifacts)
        except (KeyError, TypeError, ValueError):
            raise Unavailable("The reply is not a job. Is the URL a modelkiln service's?") from None

    @property
    def ended(self) -> bool:
        return self.status in ENDINGS

    @property
    def failure_code(self) -> str | None:
        failure = (self.report or {}).get("failure")
        return failure["code"] if failure else None

    @property
    def warnings(self) -> dict[str, str]:
        """A summary for each code. The report has every one, with its location."""
        return {item["code"]: item["summary"] for item in (self.report or {}).get("warnings", ())}

    @property
    def engine_executed(self) -> bool:
        """True only if there is an engine, and it ran on a GPU and agreed with the model."""
        return bool(((self.report or {}).get("engine") or {}).get("executed"))


@dataclass(frozen=True)
class Event:
    """`type` is status, stage, log or dump. The text in `data` is raw: it may hold controls."""

    id: int
    type: str
    data: Mapping[str, Any]


@dataclass(frozen=True)
class Transfer:
    """How many bytes of a file have gone up or come down."""

    direction: str
    name: str
    done: int
    total: int


@dataclass(frozen=True)
class Result:
    """A conversion that succeeded. It prints as its report."""

    job: Job
    files: Mapping[str, Path]
    text: str = field(repr=False)

    @property
    def onnx(self) -> Path | None:
        return self.files.get("model.onnx")

    @property
    def engine(self) -> Path | None:
        return self.files.get("model.engine")

    @property
    def engine_executed(self) -> bool:
        return self.job.engine_executed

    def __str__(self) -> str:
        return self.text
