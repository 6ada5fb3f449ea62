"""`modelkiln login-link`: a link that signs the operator in to the dashboard, once."""

from __future__ import annotations

from argparse import Namespace

from app.cli.errors import WrongCall
from app.cli.existing_service import existing_service
from app.keys import sessions
from app.keys.admin import admin_key, key_file
from app.keys.callers import operator


def run(options: Namespace) -> int:
    with existing_service(options) as backend:
        loaded = backend.settings
        if not (base := backend.public_url()):
            raise WrongCall("no API has started on this database yet; run: modelkiln serve")
        if loaded.admin_key is None and not key_file(loaded).exists():
            raise WrongCall("set the API's MODELKILN_ADMIN_KEY, or name its --data-dir")
        print(sessions.link(backend.database, operator(admin_key(loaded)), base))
    return 0
