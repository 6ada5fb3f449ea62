"""Columns that the database holds only in encrypted form."""

from __future__ import annotations

import base64
import hmac
import json
import secrets
from collections.abc import Callable
from typing import Any

from cryptography.fernet import Fernet
from sqlalchemy import JSON, Dialect, Engine, LargeBinary, String, TypeDecorator

KEY_CHARACTERS = 64


class SecretKey:
    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self.fingerprint = self._derived(b"fingerprint").hex()[:16]
        """Tells keys apart, and gives nothing away."""
        fernet = Fernet(base64.urlsafe_b64encode(self._derived(b"encryption")))
        self.encrypt, self.decrypt = fernet.encrypt, fernet.decrypt

    @classmethod
    def new(cls) -> SecretKey:
        return cls(secrets.token_hex(KEY_CHARACTERS // 2))

    def _derived(self, purpose: bytes) -> bytes:
        return hmac.digest(self.text.encode(errors="replace"), purpose, "sha256")


def use_key(engine: Engine, key: Callable[[], SecretKey]) -> None:
    """A column's type is handed only the dialect, of which each engine has its own."""
    vars(engine.dialect)["secret_key"] = key


def _key(dialect: Dialect) -> SecretKey:
    key: SecretKey = vars(dialect)["secret_key"]()
    return key


class EncryptedBytes(TypeDecorator[bytes]):
    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: bytes | None, dialect: Dialect) -> bytes | None:
        return None if value is None else _key(dialect).encrypt(value)

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> bytes | None:
        return None if value is None else _key(dialect).decrypt(value)


class EncryptedText(TypeDecorator[Any]):
    impl: Any = String
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else _key(dialect).encrypt(json.dumps(value).encode()).decode()

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else json.loads(_key(dialect).decrypt(value))


class EncryptedJson(EncryptedText):
    impl = JSON(none_as_null=True)
    cache_ok = True
