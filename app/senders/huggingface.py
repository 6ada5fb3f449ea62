"""A push to a model repository on the Hugging Face Hub."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Annotated, Any
from urllib.parse import quote, unquote

from pydantic import BaseModel, Field, TypeAdapter

from app.outgoing import urls
from app.outgoing.failures import RequestFailed
from app.outgoing.guard import Guard
from app.senders import proofs
from app.senders.base import LOOKUP_SECONDS, Event, Ignored, Member, Model, quoted
from app.senders.configuration import HookSettings
from app.web.specs import shaped
from modelkiln.contracts.fields import Name, Text
from modelkiln.contracts.pretrained import CONFIG, INDEX, NAMED, WEIGHTS

HUB = "https://huggingface.co"
MAX_FILES = 20
# Anyone can open a pull request, and a model file is code, so those refs must be asked for.
_DEFAULT_REFS = ("refs/heads/main",)
_MAX_PAGES = 100
_PAGE_BYTES = 8 * 1024**2
_SHARD = re.compile(r"model[\w.-]*\.safetensors", re.ASCII)
_EXTERNAL_DATA = re.compile(r"\.onnx[._]data(_\d+)?$")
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

    @property
    def sha256(self) -> str | None:
        return self.lfs.oid if self.lfs else None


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
        models, pattern = list[Model](), self.settings.pattern or CONFIG
        for commit in self._commits:
            files = self._files(guard, commit)
            configs = {own: config for config in files for own in _folder_of(config, files)}
            matching = (configs.get(path, path) for path in files if fnmatchcase(path, pattern))
            matching = (path for path in matching if not _EXTERNAL_DATA.search(path))
            for path in dict.fromkeys(matching):
                models.append(self._model(commit, files[path], is_folder=path in configs))
                if len(models) > MAX_FILES:
                    raise RequestFailed(
                        f"More than {MAX_FILES} files match the hook's pattern.",
                        "Narrow the pattern, and send the delivery again.",
                    )
        if not models:
            raise Ignored("No file at that commit matches the hook's pattern.")
        return models

    def members(self, guard: Guard, url: str) -> list[Member]:
        commit, path = self._place_of(url)
        if commit not in self._commits or PurePosixPath(path).name != CONFIG:
            return []
        files = self._files(guard, commit)
        return [
            Member(PurePosixPath(own).name, self._url(commit, own), files[own].sha256)
            for own in _folder_of(path, files)
        ]

    def companions(self, guard: Guard, url: str, names: Sequence[str]) -> list[Member]:
        commit, path = self._place_of(url)
        files = self._files(guard, commit) if commit in self._commits else {}
        paths = {name: str(PurePosixPath(path).parent / name) for name in names}
        return [
            Member(name, self._url(commit, own), files[own].sha256)
            for name, own in paths.items()
            if own in files
        ]

    def _place_of(self, url: str) -> tuple[str, str]:
        commit, _, path = url.removeprefix(f"{self.endpoint}/{self.name}/resolve/").partition("/")
        return commit, unquote(path)

    def _model(self, commit: str, entry: _Entry, *, is_folder: bool) -> Model:
        labels = {"huggingface.commit": commit, "huggingface.file": entry.path}
        name = PurePosixPath(self.name, entry.path)
        name = name.parent if is_folder else name
        spec, url = self.spec(name=str(name)[-1024:], labels=labels), self._url(commit, entry.path)
        if is_folder:
            return Model(f"{name.name}.zip", url, spec)
        return Model(name.name, url, spec, entry.sha256)

    def _url(self, commit: str, path: str) -> str:
        return f"{self.endpoint}/{self.name}/resolve/{commit}/{quote(path)}"

    def _files(self, guard: Guard, commit: str) -> dict[str, _Entry]:
        return {entry.path: entry for entry in self._tree(guard, commit) if entry.type == "file"}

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


def _folder_of(config: str, files: Collection[str]) -> list[str]:
    """Gives the files of the model that a config.json describes, and none for any other file."""
    if PurePosixPath(config).name != CONFIG:
        return []
    folder = config.removesuffix(CONFIG)
    names = [path.removeprefix(folder) for path in files if path.startswith(folder)]
    shards = [] if WEIGHTS in names else [name for name in names if _SHARD.fullmatch(name)]
    own = [name for name in (*NAMED, *shards) if name in names]
    return [folder + name for name in own] if WEIGHTS in own or INDEX in own else []
