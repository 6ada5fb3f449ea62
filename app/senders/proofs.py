"""Checks that a delivery comes from who has the secret."""

from __future__ import annotations

import hmac
import re
import time
from collections.abc import Iterable, Mapping

from app.web.problems import ApiError
from app.web.signatures import signature

TOLERANCE_SECONDS = 300


def unproved(reason: str) -> ApiError:
    return ApiError(401, reason, headers={"WWW-Authenticate": "Signature"})


def any_equal(given: Iterable[str], expected: Iterable[str]) -> bool:
    wanted = [text.encode() for text in expected]
    return any(hmac.compare_digest(text.encode(), one) for text in given for one in wanted)


def check_signed(
    headers: Mapping[str, str], names: tuple[str, str, str], body: bytes, keys: Iterable[bytes]
) -> str:
    """`names` are the headers of the id, the timestamp and the signatures. Gives the id."""
    if missing := [name for name in names if not headers.get(name)]:
        raise unproved(f"The delivery is not signed: it lacks {', '.join(missing)}.")
    message_id, timestamp, signatures = (headers[name] for name in names)
    expected = (signature(key, message_id, timestamp, body) for key in keys)
    if not any_equal(signatures.split(), expected):
        raise unproved("The signature does not match the hook's secret.")
    recent = re.fullmatch("[0-9]{1,12}", timestamp) and (
        abs(time.time() - int(timestamp)) <= TOLERANCE_SECONDS
    )
    if not recent:
        raise unproved(f"The timestamp is not within {TOLERANCE_SECONDS} s of the service's clock.")
    return message_id
