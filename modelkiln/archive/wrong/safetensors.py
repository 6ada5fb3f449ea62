"""safetensors: the length of a JSON header, that header, and the weights."""

from __future__ import annotations

import json
from contextlib import suppress

from modelkiln.archive.wrong import weights
from modelkiln.archive.wrong.advice import damaged
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.refusal import Refusal

_MOST_HEADER_BYTES = 100_000_000
"""The format's own limit."""
_FROM_TRANSFORMERS = (
    "If it is of a Hugging Face model, give its whole folder, with the config.json, or a zip or a "
    "tar of that folder."
)


def recognise(suspect: Suspect) -> Refusal | None:
    length = int.from_bytes(suspect.head[:8], "little")
    if suspect.head[8:10] not in (b'{"', b"{}") or length > _MOST_HEADER_BYTES:
        return None
    with suspect.path.open("rb") as file:
        file.seek(8)
        try:
            header = json.loads(file.read(length))
        except (ValueError, RecursionError):
            return damaged(suspect, "starts as safetensors, but is cut short or damaged.")
    with suppress(LookupError, TypeError, ValueError):
        end = max(own["data_offsets"][1] for name, own in header.items() if name != "__metadata__")
        if 8 + length + end > suspect.size:
            return damaged(suspect, "starts as safetensors, but is cut short.")
    shapes = {
        name: entry["shape"]
        for name, entry in header.items()
        if isinstance(entry, dict) and "shape" in entry and name != "__metadata__"
    }
    return weights.refusal(
        f"{suspect.subject} is in the safetensors format: {weights.summary(shapes)}.",
        shapes,
        [
            "from safetensors.torch import load_file",
            f"weights = load_file({suspect.name('model.safetensors')!r})",
        ],
        *([_FROM_TRANSFORMERS] if header.get("__metadata__") == {"format": "pt"} else []),
    )
