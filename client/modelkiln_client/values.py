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
    """One file of a job, as its report lists it.

    Attributes:
        name: The file's name, such as `model.onnx`.
        bytes: Its size.
        sha256: Its hash.
    """

    name: str
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Job:
    """A job, as it was when the service was asked.

    Attributes:
        id: The job's id.
        status: `queued`, `running`, `succeeded`, `failed` or `cancelled`.
        name: The spec's name, or else the file's.
        report: The report as a dict, or `None` until the job has ended.
        artifacts: An `Artifact` for each file that the report lists.
    """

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
        """Whether the job has succeeded, failed or been cancelled."""
        return self.status in ENDINGS

    @property
    def failure_code(self) -> str | None:
        """The code of the failure, or `None` if the job has not failed."""
        failure = (self.report or {}).get("failure")
        return failure["code"] if failure else None

    @property
    def warnings(self) -> dict[str, str]:
        """A summary for each warning code. The report has every warning, with its location."""
        return {item["code"]: item["summary"] for item in (self.report or {}).get("warnings", ())}

    @property
    def engine_executed(self) -> bool:
        """True only if there is an engine, and it ran on a GPU and agreed with the model."""
        return bool(((self.report or {}).get("engine") or {}).get("executed"))


@dataclass(frozen=True)
class Event:
    """One event of a job.

    Attributes:
        id: Its number within the job.
        type: `status`, `stage`, `log` or `dump`.
        data: Its fields, as the HTTP API gives them. Their text is raw, and may hold control
            characters.
    """

    id: int
    type: str
    data: Mapping[str, Any]


@dataclass(frozen=True)
class Transfer:
    """The progress of one file's upload or download.

    Attributes:
        direction: `upload` or `download`.
        name: The file's name.
        done: The bytes transferred so far.
        total: The file's size.
    """

    direction: str
    name: str
    done: int
    total: int


@dataclass(frozen=True)
class Result:
    """A conversion that succeeded. Printing it prints its report.

    Attributes:
        job: The `Job` that has ended.
        files: The path of each downloaded file, by its name.
        text: The report as text.
    """

    job: Job
    files: Mapping[str, Path]
    text: str = field(repr=False)

    @property
    def onnx(self) -> Path | None:
        """The path of `model.onnx`, or `None` if there is none."""
        return self.files.get("model.onnx")

    @property
    def engine(self) -> Path | None:
        """The path of `model.engine`, or `None` if there is none."""
        return self.files.get("model.engine")

    @property
    def engine_executed(self) -> bool:
        """True only if there is an engine, and it ran on a GPU and agreed with the model."""
        return self.job.engine_executed

    def __str__(self) -> str:
        return self.text
