"""Fetches the files of one model, and packs them into one upload if there are several."""

from __future__ import annotations

import hashlib
import shutil
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, cast

from app.outgoing.failures import RequestFailed
from app.senders.base import Check, Event, Member
from app.storage.backend import Backend
from app.storage.blobs import Staged, Staging
from modelkiln.archive import sidecars
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

_LOOK_SECONDS = 1


@dataclass(frozen=True)
class Fetcher:
    backend: Backend
    event: Event
    cleanup: ExitStack
    check_wanted: Check

    def model(self, url: str, sha256: str | None) -> Staged:
        guard = self.backend.guard
        if members := self.event.members(guard, url):
            return self._packed(members)
        staging = self._staging()
        self._stream(Member("The download", url, sha256), staging, staging.write)
        file = staging.finish()
        names = sidecars.named_in(file.path)
        if companions := self.event.companions(guard, url, names) if names else []:
            return self._packed(companions, file)
        return file

    def _staging(self) -> Staging:
        staging = Staging(self.backend.scratch.path)
        self.cleanup.callback(staging.discard)
        return staging

    def _packed(self, members: Sequence[Member], graph: Staged | None = None) -> Staged:
        """The archive has no dates, so that the same files make the same upload."""
        staging = self._staging()
        with zipfile.ZipFile(cast(IO[bytes], staging), "w") as archive:

            def entry(name: str) -> IO[bytes]:
                return archive.open(zipfile.ZipInfo(name), "w", force_zip64=True)

            if graph:
                with graph.path.open("rb") as source, entry(f"{graph.sha256[:8]}.onnx") as file:
                    shutil.copyfileobj(source, file)
            for member in members:
                with entry(member.name) as file:
                    self._stream(member, staging, file.write)
        return staging.finish()

    def _stream(self, member: Member, staging: Staging, write: Callable[[bytes], object]) -> None:
        """Fetches one file, as long as all that is staged keeps within the limit."""
        settings, digest, start = self.backend.settings, hashlib.sha256(), staging.size
        too_large = RequestFailed(
            f"The file is past the limit of {int(settings.max_upload):,} bytes.",
            "The operator can raise MODELKILN_MAX_UPLOAD.",
        )
        self.check_wanted()
        guard, seconds = self.backend.guard, settings.download_seconds
        with self.event.get(guard, member.url, seconds, self.check_wanted) as reply:
            reply.require_success()
            if start + reply.length > settings.max_upload:
                raise too_large
            looked = time.monotonic()
            for chunk in reply.chunks:
                if staging.size + len(chunk) > settings.max_upload:
                    raise too_large
                write(chunk)
                if member.sha256:
                    digest.update(chunk)
                if time.monotonic() - looked > _LOOK_SECONDS:
                    self.check_wanted()
                    looked = time.monotonic()
        if member.sha256 not in (None, digest.hexdigest()):
            raise Refusal(
                Code.DAMAGED_FILE,
                f"{member.name} ({staging.size - start:,} bytes) has the SHA-256 "
                f"{digest.hexdigest()}, but {member.sha256} was announced.",
                "Announce a file only once it is whole, and give each checkpoint a URL of its own.",
            )
