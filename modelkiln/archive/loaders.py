"""Says which releases of torch reject an archive for its form. Their operators are not known."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from modelkiln.archive.traits import UNNUMBERED_BYTECODE, Traits
from modelkiln.contracts.report import Rejection, Releases

_LAST_TRIED = "2.14"
_NEWEST_FORMAT, _NEWEST_BYTECODE = 10, 9
# For each version, the last release that cannot read it.
_TOO_OLD_FOR_FORMAT = {
    2: "1.3",
    3: "1.4",
    **dict.fromkeys((4, 5), "1.5"),
    6: "1.8",
    **dict.fromkeys((7, 8, 9), "1.10"),
    10: "1.11",
}
_TOO_OLD_FOR_BYTECODE = {4: "1.6", 5: "1.8", 6: "1.9", 7: "1.9", 8: "1.10"}
_SKEW = "Expected Tuple but got String"
_NO_XNNPACK = "It lacks XNNPACK, whose operators optimize_for_mobile put in the code."

_jit = partial(Rejection, loader="torch.jit.load")
_lite = partial(Rejection, loader="lite interpreter")


def rejections(traits: Traits) -> list[Rejection]:
    if traits.container == "flatbuffer":
        reason = "They do not read flatbuffers."
        return [loader(torch=Releases(newest="1.12"), reason=reason) for loader in (_jit, _lite)]
    if traits.container == "legacy-zip":
        return [
            _jit(
                torch=Releases(oldest="1.11", newest=_LAST_TRIED),
                reason="They no longer read the layout of torch 1.2 and earlier.",
                error="Legacy model format is not supported",
            )
        ]
    return [*_for_format(traits), *_for_code(traits), *_for_bytecode(traits)]


def _for_format(traits: Traits) -> Iterator[Rejection]:
    version = traits.format_version or 0
    newest = _LAST_TRIED if version > _NEWEST_FORMAT else _TOO_OLD_FOR_FORMAT.get(version)
    oldest = None
    if ".data/version" in traits.records and "version" not in traits.records:
        oldest = "1.9"
        yield _jit(
            torch=Releases(newest="1.8"),
            reason="They look for the format version in `version`, and it is in `.data/version`.",
            error="file not found",
        )
        if newest == "1.8":
            return
    if newest:
        yield _jit(
            torch=Releases(oldest=oldest, newest=newest),
            reason=f"Format version {version} is newer than they read.",
            error=f"Attempted to read a PyTorch file with version {version}",
        )
    elif version == 1:
        yield _jit(torch=Releases(newest="1.2"), reason="They need the layout with model.json.")


def _for_code(traits: Traits) -> Iterator[Rejection]:
    if "\n  __buffers__ = " in traits.code:
        yield _jit(
            torch=Releases(newest="1.5"),
            reason="They cannot parse `__buffers__` in the code, and may crash on it.",
        )
    if traits.names_none_type:
        aborts = " Reporting that, they abort on the newer debug records. It is version skew."
        yield _jit(
            torch=Releases(newest="1.8"),
            reason="They do not know the type name `NoneType`, which the code uses."
            + (aborts if traits.string_table else ""),
            error=_SKEW if traits.string_table else "Unknown type name 'NoneType'",
        )
    if traits.string_table:
        yield _jit(
            torch=Releases(newest="1.11"),
            reason="If the code has anything that they lack, such as a newer operator, they abort "
            "on the newer debug records while reporting it. This message then hides the real "
            "error: it means version skew, not a damaged file.",
            error=_SKEW,
            certain=False,
        )
    if traits.is_prepacked:
        yield _jit(
            torch=Releases(oldest=_LAST_TRIED, newest=_LAST_TRIED),
            reason=f"{_NO_XNNPACK} modelkiln rewrites them as plain ones.",
        )


def _for_bytecode(traits: Traits) -> Iterator[Rejection]:
    version = traits.bytecode_version or 0
    newest = _LAST_TRIED if version > _NEWEST_BYTECODE else _TOO_OLD_FOR_BYTECODE.get(version)
    if newest:
        reason = f"Bytecode version {version} is newer than they read."
        yield _lite(torch=Releases(newest=newest), reason=reason)
    if version == UNNUMBERED_BYTECODE:
        yield _lite(
            torch=Releases(oldest="1.12", newest=_LAST_TRIED),
            reason=f"Bytecode version {version} is older than they read.",
            error="version number does not match",
        )
    if traits.lite and traits.is_prepacked:
        yield _lite(torch=Releases(oldest=_LAST_TRIED, newest=_LAST_TRIED), reason=_NO_XNNPACK)
    if traits.lite and traits.string_table:
        yield _lite(
            torch=Releases(oldest="1.9", newest="1.11"),
            reason="If they are built to read debug records, as on desktops, they fail on the "
            "newer form of those. It is version skew, not a damaged file.",
            error=_SKEW,
            certain=False,
        )
