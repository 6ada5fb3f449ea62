"""Reads what a child sends. A model may have taken the child over, so nothing is believed."""

from __future__ import annotations

import re
from functools import cache
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.events import Draft, Dumped, Event, Finished, Logged, Message
from modelkiln.contracts.report import STAGES, Failure, Inspection, Report
from modelkiln.contracts.requests import Request
from modelkiln.sandbox.artifacts import ARTIFACT_NAMES
from modelkiln.sandbox.output import cut_dump

MOST_MESSAGES = 10_000
MOST_REPORT_BYTES = 16 * 1024**2
MOST_DUMPS = 200
_DUMPS_OF_FULL_SIZE = 32
_BYTES_A_CHARACTER = 6
_MARK = 64
"""Space for the words that end a dump which the child has cut."""
_MOST_OBJECTS = 200_000

_ONE_STRING = re.compile(rb'\{"type":"dump",[^\[{]{0,200}?"text":"(?:[^"\\]++|\\.)*+"\}')
_NUL = re.compile(rb"(\\\\)|\\u0000")
_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)


class Inbox:
    def __init__(self, request: Request[Any]) -> None:
        self._request, self._received = request, bytearray()
        self._messages = self._dumps = self._dumped = 0

    def add(self, data: bytes) -> Message | None:
        """The child waits after each message, so there is never more than one.

        Raises ValueError, with what the child did.
        """
        self._received += data
        most = MOST_REPORT_BYTES + _BYTES_A_CHARACTER * self._request.limits.dump_characters
        if len(self._received) > most:
            raise ValueError(f"sent a message of more than {most:,} bytes")
        if not data.endswith(b"\n"):
            return None
        text, self._received = bytes(self._received[:-1]), bytearray()
        self._messages += 1
        if self._messages > MOST_MESSAGES:
            raise ValueError(f"sent more than {MOST_MESSAGES:,} messages")
        is_large = len(text) > MOST_REPORT_BYTES or text.count(b"{") > _MOST_OBJECTS
        if is_large and not _ONE_STRING.fullmatch(text):
            raise ValueError("sent a report that is too large")
        message = _parsed(text, _messages_with(self._request.gives))
        if isinstance(message, Dumped):
            return self._bounded(message)
        if not _is_sound(message):
            raise ValueError("sent a message that contradicts itself or its task")
        return message

    def _bounded(self, dump: Dumped) -> Dumped:
        self._dumps += 1
        if self._dumps > MOST_DUMPS or not _NAME.fullmatch(dump.name):
            raise ValueError(f"sent more than {MOST_DUMPS} dumps, or one with a strange name")
        most = self._request.limits.dump_characters
        room = max(0, min(most, _DUMPS_OF_FULL_SIZE * most - self._dumped))
        text = dump.text if len(dump.text) <= room + _MARK else cut_dump(dump.text, room)
        self._dumped += len(text)
        return dump.model_copy(update={"text": text})


def _is_sound(message: Message) -> bool:
    if isinstance(message, Draft):
        return _is_well_formed(message.report)
    if not isinstance(message, Finished):
        return not isinstance(message, Logged)  # logs come by the pipe, where they are capped
    if isinstance(found := message.result, Inspection):
        return bool(
            (found.model or found.failure)
            and _is_known(found.failure)
            and {finding.code for finding in found.warnings} <= set(Caution)
        )
    return not isinstance(found, Report) or _is_ended(found)


@cache
def _messages_with(result: Any) -> TypeAdapter[Message]:
    return TypeAdapter(Annotated[Event | Draft | Finished[result], Field(discriminator="type")])


def _parsed(text: bytes, messages: TypeAdapter[Message]) -> Message:
    if b"\\u0000" in text:  # PostgreSQL stores no NUL
        text = _NUL.sub(rb"\1", text)
    try:
        message = messages.validate_json(text)
        if not isinstance(message, Dumped):  # a NaN is written as null, and would not read back
            messages.validate_json(messages.dump_json(message))
    except ValueError as error:
        raise ValueError("sent a message that cannot be read") from error
    return message


def _is_known(failure: Failure | None) -> bool:
    return failure is None or failure.code in set(Code)


def _is_well_formed(report: Report) -> bool:
    artifacts = [artifact.name for artifact in report.artifacts]
    names = [name for stage in report.stages for name in stage.dumps]
    names += [item.code for item in (*report.warnings, *report.repairs)]
    return (
        tuple(stage.name for stage in report.stages) == STAGES
        and sorted(artifacts) == sorted(set(artifacts) & set(ARTIFACT_NAMES))
        and _is_known(report.failure)
        and {blocker.code for blocker in report.blockers} <= set(Code)
        and all(map(_NAME.fullmatch, names))
    )


def _is_ended(report: Report) -> bool:
    """Only the caller cancels."""
    has_model = any(artifact.name == "model.onnx" for artifact in report.artifacts)
    status = "failed" if report.failure else "succeeded" if has_model else None
    return _is_well_formed(report) and report.status == status
