"""Where the key to the database's secrets is kept: in the store, or in the operator's settings.

Every process already reaches the store, so the key needs no set-up, and neither server alone gives
a secret away. The database knows only the key's fingerprint.
"""

from __future__ import annotations

from contextlib import suppress

from sqlalchemy.orm import Session

from app.settings import Settings, SettingsError
from app.storage.database import fact, upsert
from app.storage.encryption import KEY_CHARACTERS, SecretKey
from app.storage.stores import Missing, Store
from app.storage.tables import Fact

FACT = "secret key"


def fingerprint_in(session: Session) -> str | None:
    return fact(session, FACT)


def file_name(fingerprint: str) -> str:
    return f"secret-{fingerprint}.key"


def find(fingerprint: str, settings: Settings, store: Store) -> SecretKey | None:
    if (key := _given(settings)) and key.fingerprint == fingerprint:
        return key
    with suppress(Missing):
        stored = b"".join(store.read(file_name(fingerprint), 0, KEY_CHARACTERS))
        if (key := SecretKey(stored.decode(errors="replace"))).fingerprint == fingerprint:
            return key
    return None


def load(fingerprint: str | None, settings: Settings, store: Store) -> SecretKey:
    if fingerprint is None:
        raise SettingsError("there is no secret key until `modelkiln serve` has started once")
    if (given := _given(settings)) and given.fingerprint != fingerprint:
        raise SettingsError(
            "MODELKILN_SECRET_KEY is not the key that this database's secrets are encrypted with. "
            "Correct it, or unset it if the key is in the store."
        )
    if key := find(fingerprint, settings, store):
        return key
    raise SettingsError(
        f"the key to this database's secrets is missing. Put {file_name(fingerprint)} back in the "
        "store, or set MODELKILN_SECRET_KEY. If it is lost for good, run: "
        "modelkiln secret-key --forget-secrets"
    )


def load_or_make(session: Session, settings: Settings, store: Store) -> SecretKey:
    """The caller holds a lock that keeps other processes from making one too."""
    if fingerprint := fingerprint_in(session):
        return load(fingerprint, settings, store)
    if (key := _given(settings)) is None:
        key = SecretKey.new()
        store.write(file_name(key.fingerprint), f"{key.text}\n".encode())
    return adopt(session, key)


def adopt(session: Session, key: SecretKey) -> SecretKey:
    upsert(session, Fact, name=FACT, value=key.fingerprint)
    return key


def _given(settings: Settings) -> SecretKey | None:
    return SecretKey(settings.secret_key.get_secret_value()) if settings.secret_key else None
