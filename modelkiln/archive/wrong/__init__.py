"""Names a file that is no model for what it is, with the code that makes the right one."""

from __future__ import annotations

from modelkiln.archive.wrong import by_magic, checkpoints, protobufs, safetensors, texts, zips
from modelkiln.archive.wrong.advice import unrecognised
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.refusal import Refusal

# Formats with a sure mark come first: text and protobuf have none.
_RECOGNISERS = (
    zips.recognise,
    by_magic.recognise,
    safetensors.recognise,
    checkpoints.recognise,
    texts.recognise,
    protobufs.recognise,
)


def refusal_for(suspect: Suspect) -> Refusal:
    for recognise in _RECOGNISERS:
        if refusal := recognise(suspect):
            return refusal
    return unrecognised(
        f"{suspect.subject} is not TorchScript, an exported program or an ONNX model. It has "
        f"{suspect.size:,} bytes, which start with {suspect.head[:8].hex(' ')}."
    )
