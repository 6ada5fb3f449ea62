"""The settings, and this machine's data directory."""

from __future__ import annotations

import difflib
import os
import re
import shutil
from collections.abc import Iterator

from pydantic import ByteSize

from app.keys.admin import admin_key, key_file
from app.operations.doctor.findings import Finding
from app.settings import Settings, SettingsError

_PREFIX = "MODELKILN_"
_OF_KUBERNETES = re.compile("_(SERVICE_(HOST|PORT)|PORT(_|$))")
_NEARLY_FULL = 100 * 1024**2


def of_settings(settings: Settings) -> list[Finding]:
    found = [*_misspelt(), *_mismatched(settings), *_of_admin_key(settings)]
    kind = "the production servers" if settings.database_url else "one machine"
    return found or [Finding("settings", "ok", f"They are for {kind}.")]


def _misspelt() -> Iterator[Finding]:
    """Only near misses: the client and Kubernetes set other variables with this prefix."""
    for name in sorted(name for name in os.environ if name.startswith(_PREFIX)):
        field = name.removeprefix(_PREFIX).lower()
        if _OF_KUBERNETES.search(name):
            continue
        near = difflib.get_close_matches(field, Settings.model_fields, n=1, cutoff=0.8)
        if near and near != [field]:
            fix = f"Did you mean {_PREFIX}{near[0].upper()}?"
            yield Finding("settings", "warning", f"{name} is not a setting.", fix)


def _mismatched(settings: Settings) -> Iterator[Finding]:
    effects = {
        "database_url": "the database is a file here, so no other machine can join",
        "storage_url": "files stay in the data directory, so no other machine can join",
        "broker_url": "a worker with another data directory hears of each job seconds late",
    }
    unset = [name for name in effects if getattr(settings, name) is None]
    if len(unset) < len(effects):
        for name in unset:
            detail = f"{_PREFIX}{name.upper()} is not set: {effects[name]}."
            yield Finding(
                "settings", "warning", detail, "For several machines, set all three URLs."
            )


def _of_admin_key(settings: Settings) -> Iterator[Finding]:
    if settings.admin_key is not None:
        try:
            admin_key(settings)
        except SettingsError as error:
            yield Finding("settings", "fault", str(error), "Make one: openssl rand -hex 32")
    elif settings.database_url and os.access(key_file(settings), os.F_OK):
        detail = f"The admin key is in {key_file(settings)}, so another API would make its own."
        yield Finding("settings", "warning", detail, "Give every API the same MODELKILN_ADMIN_KEY.")


def of_disk(settings: Settings) -> Finding:
    root = settings.data_dir
    nearest = next(path for path in (root, *root.parents) if os.access(path, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK | os.X_OK)):
        detail = f"{nearest} is not a folder that this user can write."
        return Finding("disk", "fault", detail, "Change its owner, or MODELKILN_DATA_DIR.")
    free = ByteSize(shutil.disk_usage(nearest).free)
    detail = f"{root} {'has' if nearest == root else 'will have'} {free.human_readable()} free."
    if free < _NEARLY_FULL:
        return Finding("disk", "fault", detail, "Free some space, or change MODELKILN_DATA_DIR.")
    if free < settings.max_upload:
        fix = f"An upload may take {settings.max_upload.human_readable()}. Free that much space."
        return Finding("disk", "warning", detail, fix)
    return Finding("disk", "ok", detail)
