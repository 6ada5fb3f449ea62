"""A push to a model repository on the Hugging Face Hub."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any
from urllib.parse import quote

from pydantic import BaseModel, Field, TypeAdapter

from app.outgoing import urls
from app.outgoing.failures import RequestFailed
from app.outgoing.guard import Guard
from app.senders import proofs
from app.senders.base import LOOKUP_SECONDS, Event, Ignored, Model, quoted
from app.senders.configuration import HookSettings
from app.web.problems import invalid
from app.web.specs import shaped
from modelkiln.contracts.fields import Name, Text

HUB = "https://huggingface.co"
MAX_FILES = 20
# Anyone can open a pull request, and a model file is code, so those refs must be asked for.
_DEFAULT_REFS = ("refs/heads/main",)
_MAX_PAGES = 100
_PAGE_BYTES = 8 * 1024**2
_NEXT = re.compile(r'<([^>]+)>\s*;\s*rel="?next"?')


class _Kind(BaseModel):
    scope: str
    action: str


class _Repo(BaseModel):
    type: str
    name: str = Field(pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$", max_length=200)


class _Ref(BaseModel):
    ref: Name
    commit: Annotated[str, Field(pattern="^[0-9a-f]{40,64}$")] | None = Field(alias="newSha")


class _Head(BaseModel):
    event: _Kind


class _Body(BaseModel):
    repo: _Repo
    refs: list[_Ref] = Field([], alias="updatedRefs", max_length=10_000, fail_fast=True)


class _Stored(BaseModel):
    oid: str = Field(pattern="^[0-9a-f]{64}$")


class _Entry(BaseModel):
    type: str
    path: Text
    lfs: _Stored | None = None


_PAGE = TypeAdapter(Annotated[list[_Entry], Field(fail_fast=True)])


class Push(Event):
    OWN_SETTINGS = ("pattern", "refs")

    def __init__(self, settings: HookSettings, body: dict[str, Any]) -> None:
        super().__init__(settings, body)
        if (scope := shaped(_Head, body).event.scope) != "repo.content":
            raise Ignored(f"The scope is {quoted(scope)}; only repo.content is handled.")
        sent = shaped(_Body, body)
        if sent.repo.type != "model":
            raise Ignored(f"The repository is a {quoted(sent.repo.type)}, not a model.")
        self.name, self.labels = sent.repo.name, {"huggingface.repo": sent.repo.name}
        patterns = settings.refs or _DEFAULT_REFS
        wanted = (ref for ref in sent.refs if any(fnmatchcase(ref.ref, p) for p in patterns))
        self._commits = list(dict.fromkeys(ref.commit for ref in wanted if ref.commit))

    @classmethod
    def check_settings(cls, settings: HookSettings) -> None:
        super().check_settings(settings)
        if not settings.pattern:
            raise invalid("pattern", "is required: the files to convert, such as *.pt")

    @classmethod
    def verify(cls, headers: Mapping[str, str], body: bytes, secrets: Sequence[str]) -> str:
        if not proofs.any_equal([headers.get("x-webhook-secret", "")], secrets):
            raise proofs.unproved("X-Webhook-Secret is missing, or is not the hook's secret.")
        return hashlib.sha256(body).hexdigest()

    @property
    def endpoint(self) -> str:
        return self.settings.endpoint or HUB

    def check_wanted(self) -> None:
        if not self._commits:
            raise Ignored("The push has no new commit on any of the hook's refs.")

    def models(self, guard: Guard) -> list[Model]:
        models = []
        for commit in self._commits:
            for entry in self._tree(guard, commit):
                if entry.type == "file" and fnmatchcase(entry.path, str(self.settings.pattern)):
                    models.append(self._model(commit, entry))
                if len(models) > MAX_FILES:
                    raise RequestFailed(
                        f"More than {MAX_FILES} files match the hook's pattern.",
                        "Narrow the pattern, and send the delivery again.",
                    )
        if not models:
            raise Ignored("No file at that commit matches the hook's pattern.")
        return models

    def _model(self, commit: str, entry: _Entry) -> Model:
        labels = {"huggingface.commit": commit, "huggingface.file": entry.path}
        spec = self.spec(name=f"{self.name}/{entry.path}"[-1024:], labels=labels)
        url = f"{self.endpoint}/{self.name}/resolve/{commit}/{quote(entry.path)}"
        return Model(entry.path.rpartition("/")[2], url, spec, entry.lfs.oid if entry.lfs else None)

    def _tree(self, guard: Guard, commit: str) -> Iterator[_Entry]:
        url = f"{self.endpoint}/api/models/{self.name}/tree/{commit}?recursive=true"
        for _ in range(_MAX_PAGES):
            with self.get(guard, url, LOOKUP_SECONDS) as reply:
                reply.require_success()
                text, more = reply.whole(_PAGE_BYTES), _NEXT.search(reply.headers.get("link", ""))
            try:
                entries, url = _PAGE.validate_json(text), str(urls.parse(more[1])) if more else ""
            except ValueError:
                raise RequestFailed(f"{reply.host} did not answer with a list of files.") from None
            yield from entries
            if not url:
                return
        raise RequestFailed(f"The repository's list of files has more than {_MAX_PAGES} pages.")
