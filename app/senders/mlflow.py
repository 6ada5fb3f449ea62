"""A new version in MLflow's model registry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlencode

from pydantic import BaseModel, Field

from app.outgoing.failures import RequestFailed
from app.outgoing.guard import Guard
from app.senders import mlmodel, proofs
from app.senders.base import LOOKUP_SECONDS, Event, Ignored, Model, quoted
from app.senders.configuration import HookSettings
from app.web.problems import invalid
from app.web.specs import shaped
from modelkiln.contracts.fields import Name

_HEADERS = ("x-mlflow-delivery-id", "x-mlflow-timestamp", "x-mlflow-signature")
_MLMODEL_BYTES = 1024**2
_TAG_CHARACTERS = 1000


class _Version(BaseModel, coerce_numbers_to_str=True):
    name: Name
    version: Name


class _Body(BaseModel):
    data: _Version
    workspace: str | None = Field(None, pattern=r"^[A-Za-z0-9_.-]{1,255}$")


class NewVersion(Event):
    OWN_SETTINGS = ("pattern", "ranges", "path")
    WRITES_BACK = True

    def __init__(self, settings: HookSettings, body: dict[str, Any]) -> None:
        super().__init__(settings, body)
        if (kind := f"{body.get('entity')}.{body.get('action')}") != "model_version.created":
            raise Ignored(f"The event is {quoted(kind)}; only model_version.created is handled.")
        sent = shaped(_Body, body)
        self._version, self._workspace = sent.data, sent.workspace
        self.name = f"{sent.data.name} v{sent.data.version}"
        self.labels = {"mlflow.model": sent.data.name, "mlflow.version": sent.data.version}

    @classmethod
    def check_settings(cls, settings: HookSettings) -> None:
        super().check_settings(settings)
        if not settings.endpoint:
            raise invalid("endpoint", "is required: the URL of the tracking server")
        if settings.ranges and settings.spec.inputs:
            raise invalid("ranges", "would have no effect, since the spec has `inputs`")

    @classmethod
    def verify(cls, headers: Mapping[str, str], body: bytes, secrets: Sequence[str]) -> str:
        return proofs.check_signed(headers, _HEADERS, body, map(str.encode, secrets))

    def check_wanted(self) -> None:
        if not fnmatchcase(self._version.name, self.settings.pattern or "*"):
            raise Ignored("The model's name does not match the hook's pattern.")

    def models(self, guard: Guard) -> list[Model]:
        text = self._file(guard, "MLmodel", _MLMODEL_BYTES)
        if text is None and not self.settings.path:
            raise RequestFailed(
                "MLflow has no such version, or no MLmodel file in it.",
                "Log the model with log_model, or name its file in the hook's `path`.",
            )
        described = mlmodel.read(text) if text else mlmodel.Description()
        *others, path = [self.settings.path] if self.settings.path else described.files()
        path = next((other for other in others if self._file(guard, other, 1) is not None), path)
        fields: dict[str, Any] = {"name": self.name}
        ranges = self.settings.ranges or {}
        # These two kinds of file know their own shapes, and better than the signature does.
        tells_itself = path.endswith((".pt2", ".onnx")) and not ranges
        if not (self.settings.spec.inputs or tells_itself):
            fields["inputs"] = described.inputs(ranges)
        return [Model(path.rpartition("/")[2], self._url(path), self.spec(**fields))]

    def _file(self, guard: Guard, path: str, size: int) -> bytes | None:
        with self.get(guard, self._url(path), LOOKUP_SECONDS) as reply:
            if reply.status == 404:
                return None
            reply.require_success()
            return reply.start(size)

    def _url(self, path: str) -> str:
        query = urlencode(self._version.model_dump() | {"path": path})
        return f"{self.endpoint}/model-versions/get-artifact?{query}"

    def credentials(self, url: str) -> dict[str, str]:
        workspace = {"X-MLflow-Workspace": self._workspace} if self._workspace else {}
        return super().credentials(url) | workspace

    @property
    def outcome_url(self) -> str:
        return f"{self.endpoint}/api/2.0/mlflow/model-versions/set-tag"

    def write_back(self, ending: dict[str, Any]) -> list[dict[str, str]]:
        """Every tag is set each time, so that none is left from an earlier job."""
        failure, engine = ending["failure"], ending["engine"]
        said = "none"
        if failure:
            place = failure["location"] or {}
            line = f" at {place['file']}:{place['line']}" if place.get("file") else ""
            said = f"{failure['code']}{line}: {failure['cause']}"[:_TAG_CHARACTERS]
        ran = engine and ("ran" if engine["executed"] else "built, not run")
        tags = {
            "job": ending["id"],
            "page": ending["page"],
            "artifacts": " ".join(artifact["url"] for artifact in ending["artifacts"]) or "none",
            "engine": f"{engine['runtime']} {engine['version']}, {ran}" if engine else "none",
            "failure": said,
            "status": ending["status"],  # last, so that who waits for it finds the others
        }
        version = self._version.model_dump()
        return [version | {"key": f"modelkiln.{k}", "value": value} for k, value in tags.items()]
