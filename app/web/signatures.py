"""Signatures as Standard Webhooks defines them, and secrets that can be rotated."""

from __future__ import annotations

import base64
import hmac
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator, Field, SecretStr

from app.storage.clock import now
from app.storage.tables import Signer
from app.web.problems import invalid
from modelkiln.contracts.fields import Closed

PREFIX = "whsec_"
SHORTEST_KEY = 16
_DAY = 24 * 3600


def key_of(secret: str) -> bytes:
    encoded = secret.removeprefix(PREFIX).rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < SHORTEST_KEY:
        raise ValueError(
            f"must be {PREFIX} and then at least {SHORTEST_KEY} bytes in base64; "
            f"make one with: echo {PREFIX}$(openssl rand -base64 32)"
        )
    return key


def check_standard(secret: str) -> None:
    """Raises a 422 unless the secret holds a key."""
    try:
        key_of(secret)
    except ValueError as error:
        raise invalid("secret", str(error)) from None


def signature(key: bytes, message_id: str, timestamp: str, body: bytes) -> str:
    digest = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


def headers(signing_secrets: Iterable[str], message_id: str, body: bytes) -> dict[str, str]:
    timestamp = str(int(time.time()))
    signatures = (signature(key_of(s), message_id, timestamp, body) for s in signing_secrets)
    return {
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(signatures),
    }


def _plain(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value()
    if not (text.isascii() and text.isprintable() and text == text.strip()):
        raise ValueError("must be printable ASCII, with no space at either end")
    return secret


def _standard(secret: SecretStr) -> SecretStr:
    key_of(secret.get_secret_value())
    return secret


Secret = Annotated[SecretStr, Field(min_length=1, max_length=8192), AfterValidator(_plain)]
StandardSecret = Annotated[Secret, AfterValidator(_standard)]


class Rotation(Closed):
    """A new secret for a hook or a subscription.

    Only one earlier secret is kept, so a second rotation ends the first overlap at once. Sending
    the current secret again can shorten the overlap, but never lengthens it.
    """

    secret: Secret = Field(description="The new secret, in the same form as the old one.")
    overlap_seconds: float = Field(
        _DAY,
        ge=0,
        le=30 * _DAY,
        description="How long the old secret stays valid too, up to 30 days.",
    )

    def apply(self, row: Signer) -> None:
        until = now() + timedelta(seconds=self.overlap_seconds)
        if (secret := self.secret.get_secret_value()) != row.secret:
            row.old_secret, row.secret, row.old_secret_until = row.secret, secret, until
        elif row.old_secret_until:  # a repeat may end the overlap sooner, and never later
            row.old_secret_until = min(row.old_secret_until, until)


def valid_secrets(row: Signer) -> list[str]:
    overlaps = row.old_secret_until is not None and row.old_secret_until > now()
    return [row.secret, row.old_secret] if overlaps and row.old_secret else [row.secret]
