"""The range that a spec gives to an axis by its name."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from modelkiln.contracts import notation
from modelkiln.contracts.inputs import MAX_ELEMENTS


def _read(value: Any) -> Any:
    """Takes 4, [1, 8] and [1, 4, 8], and the same as text: 4, 1:8 and 1:4:8."""
    parts = value.split(":") if isinstance(value, str) else value
    return [*map(notation.integer, parts if isinstance(parts, list | tuple) else [parts])]


def _check(sizes: list[int]) -> list[int]:
    if not 1 <= len(sizes) <= 3 or sizes != sorted(sizes):
        raise ValueError("must be one size, [min, max] or [min, usual, max], in rising order")
    return sizes


AxisRange = Annotated[
    list[Annotated[StrictInt, Field(ge=0, le=MAX_ELEMENTS)]],
    Field(fail_fast=True),
    BeforeValidator(_read),
    AfterValidator(_check),
]


def ends_of(sizes: list[int], usual: int | None) -> tuple[int, int, int]:
    """Gives its minimum, usual and maximum size. `usual` is the model's own, if it has one."""
    least, most = sizes[0], sizes[-1]
    return least, sizes[1] if len(sizes) == 3 else min(max(usual or most, least), most), most
