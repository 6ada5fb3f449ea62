"""The three stores that the API and the workers share."""

from __future__ import annotations

from datetime import timedelta
from typing import Self

from app.blobs import BlobStore
from app.broker import Doorbell
from app.database import Database
from app.outgoing.guard import Guard
from app.outgoing.policy import Policy
from app.scratch import Scratch
from app.settings import Settings, SettingsError


class Backend:
    def __init__(self, settings: Settings) -> None:
        root = settings.data_dir
        self.settings = settings
        self.lease = timedelta(seconds=settings.lease_seconds)
        self.broker_folder = root / "queue"
        self.guard = Guard(Policy(settings.allowed_hosts), settings.stall_seconds)
        self._url_file = root / "url"
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.scratch = Scratch(root / "scratch")
        except OSError as error:
            raise SettingsError(f"cannot use the data directory {root}: {error.strerror}") from None
        self.blobs = BlobStore(root / "blobs")
        self.doorbell = Doorbell(self.broker_folder)
        self.database = Database(root / "modelkiln.db")
        self.database.migrate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.scratch.close()
        self.database.engine.dispose()

    def announce(self, url: str) -> None:
        """Tells the workers where the API listens, for the links that they send."""
        (new := self.scratch.path / "url").write_text(url)
        new.replace(self._url_file)

    def public_url(self) -> str:
        announced = self._url_file.read_text() if self._url_file.exists() else ""
        return self.settings.public_url or announced

    def remove_unused_blobs(self, candidates: set[str | None]) -> None:
        with self.database.writing() as session:
            self.blobs.remove_unused(session, set(filter(None, candidates)))
