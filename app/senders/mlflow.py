"""A new version in MLflow's model registry."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from pydantic import BaseModel, Field, ValidationError

from app.outgoing.failures import RequestFailed
from app.outgoing.guard import Guard, Reply
from app.senders import mlmodel, proofs
from app.senders.base import LOOKUP_SECONDS, Check, Event, Ignored, Member, Model, quoted
from app.senders.configuration import HookSettings
from app.web.problems import invalid
from app.web.specs import shaped
from modelkiln.contracts.fields import Name

_HEADERS = ("x-mlflow-delivery-id", "x-mlflow-timestamp", "x-mlflow-signature")
_MLMODEL_BYTES = 1024**2
_LISTING_BYTES = 16 * 1024**2
_PROBE_SECONDS = 1800
_TAG_CHARACTERS = 1000
_EXAMPLE = ("example_model", "models:/123")
_LOGGED_MODEL = re.compile(r"models:?/(m-[0-9a-f]+)(?:/artifacts)?/?$")
_RUN = re.compile(r"(?:^runs:/([0-9a-f]{32})|/([0-9a-f]{32})/artifacts)(?:/(?P<path>.*))?$")


class _Version(BaseModel, coerce_numbers_to_str=True):
    name: Name
    version: Name


class _File(BaseModel):
    path: str


class _Listing(BaseModel):
    files: list[_File] = Field([], fail_fast=True)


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
        self._source, self._listed = str(body["data"].get("source")), dict[str, set[str]]()
        if (sent.data.name, self._source) == _EXAMPLE:
            raise Ignored("This is MLflow's test delivery. Its signature is right.")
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
        path = self.settings.path
        is_described = not path or self._has(guard, "MLmodel")
        described = self._description(guard) if is_described else mlmodel.Description()
        *others, path = [path] if path else described.files()
        path = next((other for other in others if self._has(guard, other)), path)
        fields: dict[str, Any] = {"name": self.name}
        ranges = self.settings.ranges or {}
        # These two kinds of file know their own shapes, and better than the signature does.
        tells_itself = path.endswith((".pt2", ".onnx")) and not ranges
        if not (self.settings.spec.inputs or tells_itself):
            fields["inputs"] = described.inputs(ranges)
        return [Model(path.rpartition("/")[2], self._url(path), self.spec(**fields))]

    def companions(self, guard: Guard, url: str, names: Sequence[str]) -> list[Member]:
        folder = PurePosixPath(dict(parse_qsl(urlsplit(url).query))["path"]).parent
        return [Member(name, self._url(str(folder / name))) for name in names]

    def get(
        self, guard: Guard, url: str, seconds: float, check: Check = lambda: None
    ) -> AbstractContextManager[Reply]:
        """MLflow fetches all of a file from its own store before it sends the first byte."""
        return guard.open(url, seconds=seconds, headers=self.credentials(url), while_waiting=check)

    def _description(self, guard: Guard) -> mlmodel.Description:
        listed = self._names_in(guard, ".")
        if "MLmodel" in listed or not listed:
            with self.get(guard, self._url("MLmodel"), LOOKUP_SECONDS) as reply:
                if reply.status != 404:
                    reply.require_success()
                    return mlmodel.read(reply.start(_MLMODEL_BYTES))
        raise RequestFailed(
            "MLflow has no such version, or no MLmodel file in it.",
            "Log the model with log_model, or name its file in the hook's `path`.",
        )

    def _has(self, guard: Guard, path: str) -> bool:
        file = PurePosixPath(path)
        if listed := self._names_in(guard, str(file.parent)):
            return file.name in listed
        with self.get(guard, self._url(path), _PROBE_SECONDS) as reply:
            if reply.status in (404, 500):  # the latter is what a missing file on S3 gives
                return False
            reply.require_success()
            return True

    def _names_in(self, guard: Guard, folder: str) -> set[str]:
        """Lists a folder of the version. It is empty if MLflow cannot list that, or will not."""
        if folder not in self._listed and (url := self._listing_url(folder)):
            with self.get(guard, url, LOOKUP_SECONDS) as reply:
                if reply.status == 429 or reply.status >= 500:
                    reply.require_success()
                self._listed[folder] = set()
                with suppress(ValidationError):
                    files = _Listing.model_validate_json(reply.whole(_LISTING_BYTES)).files
                    self._listed[folder] = {PurePosixPath(file.path).name for file in files}
        return self._listed.get(folder, set())

    def _listing_url(self, folder: str) -> str | None:
        """Only logged models and runs have a route that lists their files."""
        api = f"{self.endpoint}/api/2.0/mlflow"
        if model := _LOGGED_MODEL.search(self._source):
            query = urlencode({} if folder == "." else {"artifact_directory_path": folder})
            return f"{api}/logged-models/{model[1]}/artifacts/directories?{query}"
        if run := _RUN.search(self._source):
            path = str(PurePosixPath(run["path"] or "", folder))
            query = urlencode(
                {"run_id": run[1] or run[2]} | ({} if path == "." else {"path": path})
            )
            return f"{api}/artifacts/list?{query}"
        return None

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
