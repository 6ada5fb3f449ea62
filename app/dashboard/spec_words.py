"""The form's own words for the fields of a spec."""

from __future__ import annotations

import re

LABELS = {
    "name": "Name",
    "dtype": "Type",
    "shape": "Usual shape",
    "min_shape": "Minimum shape",
    "max_shape": "Maximum shape",
    "axes": "Names of axes",
    "multiple_of": "Multiples of",
    "values": "Kind of values",
    "low": "Lowest value",
    "high": "Highest value",
    "into": "Within the axis",
    "inputs": "Inputs",
    "precision": "Precision",
    "tolerance": "Relative tolerance",
    "tensorrt_release": "TensorRT or JetPack of the device",
    "output_names": "Output names",
    "pad_to": "Rows of a padded output",
}
_PHRASES = {"shape's": "the usual shape's", "shape has": "the usual shape has", "dtype": "type"}
# What is in single quotes is the user's own text.
_NAMED = re.compile(r"(?<!\w)'[^']*'|`(\w+)`|\b(shape's|shape has|dtype|low|high|[a-z]+_[a-z]+)\b")


def in_form_words(message: str) -> str:
    """Rewrites a message that names the fields as JSON does."""

    def word(found: re.Match[str]) -> str:
        if found[2] in _PHRASES:
            return _PHRASES[found[2]]
        return f"“{label}”" if (label := LABELS.get(found[1] or found[2])) else found[0]

    return _NAMED.sub(word, message)
