"""`modelkiln backup`: the database and every file, into a folder."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable

from pydantic import ByteSize
from sqlalchemy.exc import DBAPIError

from app import settings
from app.operations.backup import back_up
from app.operations.backup_folder import BackupError, Outcome
from app.settings import Settings
from app.storage.backend import Backend
from app.storage.outages import OUTAGES, reason
from app.storage.stores import key_of


def run(options: Namespace) -> int:
    loaded = settings.load(Settings, data_dir=options.data_dir)
    with Backend(loaded, migrate=False) as backend:
        return reporting(
            lambda: back_up(backend, options.folder, skip_lost=options.skip_lost),
            options,
            "Backed up",
        )


def reporting(work: Callable[[], Outcome], options: Namespace, verb: str) -> int:
    try:
        outcome = work()
    except (BackupError, OSError, DBAPIError, *OUTAGES) as error:
        print(f"modelkiln {options.command}: error: {reason(error)}", file=sys.stderr)
        return 1
    for sha256 in outcome.lost:
        print(f"Left out, since it is lost or damaged: {key_of(sha256)}", file=sys.stderr)
    size = ByteSize(sum(outcome.files.values())).human_readable()
    print(
        f"{verb} the service as of {outcome.taken_at:%Y-%m-%d %H:%M:%S} UTC. "
        f"Jobs: {outcome.jobs}. Files: {len(outcome.files)} "
        f"({size}), of which {outcome.copied} were copied now."
    )
    if outcome.needs_key:
        print(
            "The secrets of its hooks and callbacks are encrypted, and their key is not in the "
            "backup. To restore them, keep what `modelkiln secret-key` prints in another place."
        )
    return 0
