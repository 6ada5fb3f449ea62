"""What every kind of hook provides."""

from __future__ import annotations

import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

from app.outgoing import urls
from app.outgoing.guard import Guard, Reply
from app.senders.configuration import HookSettings
from app.web import specs
from app.web.problems import invalid
from app.web.signatures import SHORTEST_KEY
from modelkiln.contracts.parsing import FieldError, SpecError

LOOKUP_SECONDS = 120
Check = Callable[[], object]
"""Raises to stop a download."""
_COMMON_SETTINGS = ("name", "spec", "endpoint", "token", "username")


class Ignored(Exception):
    """The event is sound, and there is nothing to convert. The text says why."""


@dataclass(frozen=True)
class Model:
    """One file to fetch and convert."""

    filename: str
    url: str
    spec: specs.JobSpec
    sha256: str | None = None


@dataclass(frozen=True)
class Member:
    """One of a model's several files."""

    name: str
    url: str
    sha256: str | None = None


class Event(ABC):
    """A delivery's body, read. Making one raises `Ignored`, or `SpecError` if it is malformed."""

    OWN_SETTINGS: ClassVar[tuple[str, ...]]
    NEEDS_LOOKUP: ClassVar[bool] = True
    """Whether `models` asks another server, and so is left to a worker."""
    WRITES_BACK: ClassVar[bool] = False

    name: str
    labels: dict[str, str]

    def __init__(self, settings: HookSettings, body: dict[str, Any]) -> None:
        self.settings = settings

    @classmethod
    def read(cls, settings: HookSettings, body: bytes) -> Event:
        try:
            fields = json.loads(body)
            json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise SpecError([FieldError(field="body", message="must be a JSON object")])
        return cls(settings, fields)

    @classmethod
    def check_settings(cls, settings: HookSettings) -> None:
        for name in HookSettings.model_fields:
            if name not in (*_COMMON_SETTINGS, *cls.OWN_SETTINGS) and getattr(settings, name):
                raise invalid(name, "is not a setting of this kind of hook")
        if settings.username and not settings.token:
            raise invalid("token", "is required with `username`, as its password")

    @classmethod
    def check_secret(cls, secret: str) -> None:
        if len(secret) < SHORTEST_KEY:
            raise invalid("secret", f"must have at least {SHORTEST_KEY} characters")

    @classmethod
    @abstractmethod
    def verify(cls, headers: Mapping[str, str], body: bytes, secrets: Sequence[str]) -> str | None:
        """Gives what a repeat would have in common with it, if that is known, or raises a 401."""

    def check_wanted(self) -> None:  # noqa: B027
        """Raises `Ignored` if the hook's settings leave this event out."""

    @abstractmethod
    def models(self, guard: Guard) -> list[Model]:
        """Raises `RequestFailed`, or a `Refusal` if what was announced cannot be converted."""

    def members(self, guard: Guard, url: str) -> list[Member]:
        """Gives the files of the folder that a model's URL stands for, if it is a folder."""
        return []

    def companions(self, guard: Guard, url: str, names: Sequence[str]) -> list[Member]:
        """Gives the files that the ONNX file at this URL names as its external data."""
        return []

    def write_back(self, ending: dict[str, Any]) -> list[dict[str, str]]:
        """The bodies that tell the sender of a job's end, given a callback's `data`."""
        return []

    @property
    def endpoint(self) -> str | None:
        return self.settings.endpoint

    @property
    def outcome_url(self) -> str:
        raise NotImplementedError

    def spec(self, **fields: Any) -> specs.JobSpec:
        """The hook's default, under what the event says."""
        default = self.settings.revealed()["spec"]
        labels = default.get("labels", {}) | (fields.get("labels") or {}) | self.labels
        return specs.validate(default | fields | {"labels": labels})

    def credentials(self, url: str) -> dict[str, str]:
        if not (self.endpoint and self.settings.token):
            return {}
        if urls.origin(urls.parse(url)) != urls.origin(urls.parse(self.endpoint)):
            return {}
        token, user = self.settings.token.get_secret_value(), self.settings.username
        basic = base64.b64encode(f"{user}:{token}".encode()).decode()
        return {"Authorization": f"Basic {basic}" if user else f"Bearer {token}"}

    def get(
        self, guard: Guard, url: str, seconds: float, check: Check = lambda: None
    ) -> AbstractContextManager[Reply]:
        """`check` is called now and then while a sender that is slow to start is silent."""
        return guard.open(url, seconds=seconds, headers=self.credentials(url))


def quoted(value: object) -> str:
    """A sender's word, fit for a log line."""
    return json.dumps(str(value)[:100])
