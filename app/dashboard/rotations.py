"""The form that gives a hook or a subscription a new secret."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime

from fastapi import Request, Response

from app.dashboard.forms import Form
from app.dashboard.once import Done, once
from app.storage.tables import Signer
from app.web.problems import invalid
from app.web.signatures import Rotation, valid_secrets

_FIELDS = ("secret", "overlap_seconds", "ends_overlap")
OVERLAPS = {"86400": "for a day", "3600": "for an hour", "604800": "for a week", "0": "no longer"}


def overlap_of(row: Signer) -> datetime | None:
    """Gives the time until which the secret before this one is valid, if it still is."""
    return row.old_secret_until if len(valid_secrets(row)) > 1 else None


def rotate(
    request: Request, form: Form, row: Signer, page: str, apply: Callable[[Rotation], object]
) -> Response | None:
    """Leads back to the row's page. None if the form has errors, which it then holds."""

    def act() -> Done:
        rotation, notice = _read(form, row)
        apply(rotation)
        return Done(page, notice)

    with form.checked(_FIELDS):
        return once(request, form, act)
    return None


def _read(form: Form, row: Signer) -> tuple[Rotation, str]:
    """Gives the rotation, and the notice that confirms it."""
    rotation = Rotation.model_validate(form.given("secret", "overlap_seconds"))
    if rotation.secret.get_secret_value() == row.secret:
        if not overlap_of(row):
            raise invalid("secret", "is already the current secret")
        return (
            rotation,
            "That is already the current secret. The previous secret's overlap may have been "
            "shortened, but was not extended.",
        )
    if overlap_of(row) and not form.given("ends_overlap"):
        raise invalid(
            "ends_overlap",
            "the previous secret is still valid, and this rotation would end that at once. "
            "Tick the box to continue",
        )
    lasts = OVERLAPS.get(f"{rotation.overlap_seconds:.0f}", "for the time that was given")
    old = f"stays valid {lasts}" if rotation.overlap_seconds else "is no longer valid"
    return rotation, f"The secret has been rotated. The old one {old}."
