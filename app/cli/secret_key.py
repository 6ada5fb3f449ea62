"""`modelkiln secret-key`: prints the key to the secrets, or goes on without one that is lost."""

from __future__ import annotations

from argparse import Namespace

from app.cli.errors import WrongCall
from app.cli.existing_service import existing_service
from app.operations import stored_secrets
from app.pools import service as pools
from app.storage import secret_keys
from app.storage.backend import Backend


def run(options: Namespace) -> int:
    with existing_service(options) as backend:
        print(_forget(backend) if options.forget_secrets else backend.secret_key().text)
    return 0


def _forget(backend: Backend) -> str:
    if backend.shares_the_store() is False:
        raise WrongCall("this store is not the API's. Set the API's MODELKILN_STORAGE_URL.")
    with backend.database.writing() as session:
        fingerprint = secret_keys.fingerprint_in(session)
        if not fingerprint or secret_keys.find(fingerprint, backend.settings, backend.blobs.store):
            raise WrongCall("no key is lost, so nothing was deleted")
        if any(worker.live for worker in pools.fleet(session).items):
            raise WrongCall("a worker is still running; stop every worker and API first")
        stored_secrets.forget(session)
    return "Deleted every hook, subscription and callback. The API's next start makes a new key."
