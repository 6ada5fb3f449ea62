"""The operator's key."""

from __future__ import annotations

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from app.keys.service import new_secret
from app.settings import Settings, SettingsError


def key_file(settings: Settings) -> Path:
    return settings.data_dir / "admin.key"


def admin_key(settings: Settings) -> str:
    """The key from the settings, or else the one made at the first start."""
    if settings.admin_key is not None:
        key, origin = settings.admin_key.get_secret_value().strip(), "MODELKILN_ADMIN_KEY"
    else:
        file = key_file(settings)
        if not file.exists():
            with (
                tempfile.NamedTemporaryFile("w", dir=file.parent) as new,
                suppress(FileExistsError),
            ):
                print(new_secret(), file=new, flush=True)
                os.link(new.name, file)  # whole, and the first of two services wins
        key, origin = file.read_text().strip(), str(file)
    if not (key and key.isascii() and key.isprintable()):
        raise SettingsError(f"{origin}: a key must be printable ASCII, and not empty")
    return key
