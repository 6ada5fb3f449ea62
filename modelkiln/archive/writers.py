"""Dates an archive. It does not name the torch that wrote it, but each release leaves marks.

Only marks that saving makes anew count. An attribute that a later torch added to its modules does
not, since an earlier torch that loads and saves the file keeps it. So the range is that of the last
save.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from modelkiln.archive.traits import UNNUMBERED_BYTECODE, Traits
from modelkiln.contracts.report import Evidence, Releases

_BY_FORMAT = {
    1: Releases(oldest="1.3", newest="1.4"),
    2: Releases(oldest="1.5", newest="1.5"),
    **dict.fromkeys((3, 4, 5), Releases(oldest="1.6")),
    **dict.fromkeys((7, 8, 9), Releases(oldest="1.11")),
    10: Releases(oldest="1.12"),
}
# No upper ends from 4 on: a later torch writes those too, when asked to backport.
_BY_BYTECODE = {
    UNNUMBERED_BYTECODE: Releases(newest="1.6"),
    4: Releases(oldest="1.7"),
    5: Releases(oldest="1.9"),
    **dict.fromkeys((6, 7), Releases(oldest="1.10")),
    8: Releases(oldest="1.12"),
}


def evidence(traits: Traits) -> list[Evidence]:
    return [Evidence(sign=sign, torch=releases) for sign, releases in _signs(traits)]


def common_range(found: Sequence[Evidence]) -> Releases:
    """Where the evidence conflicts the upper end goes: a mark is more easily lost than gained."""
    oldest = max(filter(None, (item.torch.oldest for item in found)), key=_order, default=None)
    newest = min(filter(None, (item.torch.newest for item in found)), key=_order, default=None)
    conflict = oldest and newest and _order(oldest) > _order(newest)
    return Releases(oldest=oldest, newest=None if conflict else newest)


def _order(release: str) -> list[int]:
    return [int(part) for part in release.split(".")]


def _signs(traits: Traits) -> Iterator[tuple[str, Releases]]:
    if traits.container == "flatbuffer":
        yield "It is a flatbuffer.", Releases(oldest="1.13")
        return
    if traits.container == "legacy-zip":
        yield "It keeps its modules in model.json.", Releases(newest="1.2")
        return
    if releases := _BY_FORMAT.get(traits.format_version or 0):
        yield f"Its format version is {traits.format_version}.", releases
    if releases := _BY_BYTECODE.get(traits.bytecode_version or 0):
        yield f"Its bytecode version is {traits.bytecode_version}.", releases
    if traits.names_none_type:
        yield "Its code calls the type of None `NoneType`.", Releases(oldest="1.9")
    elif re.search(r"^  \w+ : None$", traits.code, re.MULTILINE):
        yield "Its code calls the type of None `None`.", Releases(newest="1.8")
    if traits.string_table:
        yield "Its debug records have a string table.", Releases(oldest="1.12")
    elif traits.string_table is False:
        yield "Its debug records have no string table.", Releases(newest="1.11")
    if "traced_inputs.pkl" in traits.records:
        yield "It has the record traced_inputs.pkl.", Releases(oldest="2.0")
    if traits.records & {"byteorder", ".data/serialization_id"}:
        yield "It records its byte order or a serialization id.", Releases(oldest="2.1")
    else:
        yield "It records no byte order and no serialization id.", Releases(newest="2.0")
