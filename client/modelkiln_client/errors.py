"""What the client raises. A wrong call raises ValueError, TypeError or OSError instead."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from modelkiln_client import text

if TYPE_CHECKING:
    from modelkiln_client.values import Job


class ModelkilnError(Exception):
    """Its message is safe to print."""

    def __init__(self, message: str) -> None:
        super().__init__(text.lines(message))

    def __reduce__(self) -> tuple[Any, ...]:
        # Training jobs pass errors between processes, and the default would call __init__ wrongly.
        return _restored, (type(self), self.args), self.__dict__


def _restored(kind: type[ModelkilnError], arguments: tuple[Any, ...]) -> ModelkilnError:
    error = kind.__new__(kind)
    error.args = arguments
    return error


class ApiError(ModelkilnError):
    """The service refused the request. `fields` says what is wrong with each field at fault."""

    def __init__(self, message: str, status: int, fields: Mapping[str, str]) -> None:
        super().__init__(message)
        self.status, self.fields = status, dict(fields)


class Unavailable(ModelkilnError):
    """No usable answer came, after every retry that could help."""


class ConversionFailed(ModelkilnError):
    """The job failed or was cancelled. The message is its report."""

    def __init__(self, job: Job, report: str) -> None:
        ending = "was cancelled" if job.status == "cancelled" else "failed"
        super().__init__(f"Job {job.id} {ending}.\n\n{report.rstrip()}")
        self.job, self.code = job, job.failure_code


class WaitTimedOut(ModelkilnError, TimeoutError):
    """The job has not ended in the time given."""

    def __init__(self, job_id: str, seconds: float) -> None:
        super().__init__(f"Job {job_id} has not ended after {seconds:g} s. It was not cancelled.")
        self.job_id = job_id


class BadDownload(ModelkilnError):
    """An artifact is not what the report says, or its name is not that of a plain file."""


class InTheWay(ModelkilnError, ValueError):
    """A result would take the place of a file that is the user's. Nothing was replaced."""


class DiskFull(OSError):
    """The disk or the quota ran out. `filename` is the folder that was being written to."""

    def __str__(self) -> str:
        return text.line(f"The disk that holds {self.filename} is full ({self.strerror}).")


class SaveFailed(ModelkilnError):
    """The module cannot be saved in a form that computes what it does. Nothing was sent."""
