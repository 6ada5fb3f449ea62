"""`modelkiln migrate`: brings the database's schema up to this release's."""

from __future__ import annotations

from argparse import Namespace

from app import settings
from app.operations import schema
from app.settings import Settings
from app.storage.backend import blaming, store_of, upgrade


def run(options: Namespace) -> int:
    loaded = settings.load(Settings, data_dir=options.data_dir)
    with schema.as_found(loaded) as database:
        before = database.revision()
        upgrade(database, loaded)
        after = database.revision()
    if before == after:
        print(f"The schema is {after} already.")
    else:
        print(f"Migrated from {before or 'an empty database'} to the schema {after}.")
    if options.create_bucket:
        with blaming("storage", loaded):
            store = store_of(loaded)
            store.create()
            store.check()
        print("The store is ready.")
    return 0
