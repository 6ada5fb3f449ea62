"""Opens a service's own servers for a command, which then needs no key and no running API."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from app import settings
from app.cli.errors import WrongCall
from app.settings import Settings
from app.storage.backend import Backend, blaming


@contextmanager
def existing_service(options: Namespace) -> Iterator[Backend]:
    loaded = settings.load(Settings, data_dir=options.data_dir)
    if loaded.database_url is None and not (loaded.data_dir / "modelkiln.db").exists():
        raise WrongCall(f"{loaded.data_dir} holds no service; name its --data-dir")
    with Backend(loaded) as backend, blaming("database", loaded), blaming("storage", loaded):
        yield backend
