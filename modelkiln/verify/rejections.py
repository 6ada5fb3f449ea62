"""Explains an input that the model itself rejects: a fault of the spec, or of a trace."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.dimensions import describe_shapes, shapes_of
from modelkiln.contracts.refusal import Refusal, caution, gist
from modelkiln.contracts.report import Finding
from modelkiln.graph.feeds import Array, Feed
from modelkiln.sources.base import Source
from modelkiln.sources.traps import SCRIPT_IT

PAST_A_TABLE = "index out of range in self"
EMPTY = "nothing selected"
_TAKE_A_SIZE = {"aten::view", "aten::reshape", "aten::expand", "aten::select", "prim::ListUnpack"}
_EXPECTATIONS = {
    r"to have (\d+) channels, but got (\d+)": "It expected {0} channels there, and got {1}.",
    r"cannot be multiplied \(\d+x(\d+) and (\d+)x": "It expected {1} features there, and got {0}.",
    r"Expected (\d)D .*?(\d)D .*input to (\w+)": "It expected {0} or {1} axes there.",
    r"same dtype, but got (\w+) and (\w+)": "It expected {1} there, and got {0}.",
    r"Input type \((.+?)\) and \w+ type \((.+?)\)": "It expected {1} there, and got {0}.",
    r"'indices' to have one of|indices must be": "It expected integers there.",
    PAST_A_TABLE: "It expected indices that are inside its embedding table.",
}
_TYPES = ("float32", "int64", "float64", "bool", "uint8", "float16")
_MOST_TRIES = 24
_MOST_GUESSES_REJECTED = 0.75
_MOST_ELEMENTS_TO_TRY = 2**24


@dataclass(frozen=True)
class Rejection:
    label: str
    feed: Feed
    error: Exception


def refusal(source: Source, what: str, rejection: Rejection, took_others: bool) -> Refusal:
    operator, place = source.place_of_error(rejection.error)
    reason = gist(rejection.error).rstrip(".")
    given = ", ".join(f"{name} {_kind(array)}" for name, array in rejection.feed.items())
    traps = [t for t in source.traps() if place and str(t.location) == str(place)]
    if not traps and (count := re.match(r"Expected (\d+) elements in a list", reason)):
        # Unpacking a list has no line of its own.
        traps = [t for t in source.traps() if f" {count[1]} rows" in t.summary]
        place = traps[0].location if traps else place
    if traps or (source.is_trace and took_others and operator in _TAKE_A_SIZE):
        kept = (
            traps[0].summary.removesuffix(f" {SCRIPT_IT}")
            if traps
            else "This step has a size that Python read from the tracing example, as with int(), "
            "len() or a loop, and that the trace has kept as a constant."
        )
        hints = [SCRIPT_IT]
        if not traps:
            hints.insert(0, "Use x.size(0) with no int() around it, or -1, and trace again.")
            hints.append("Or remove min_shape and max_shape, to convert at the traced shape alone.")
        cause = f"The trace fails on {what} ({given}): {reason}. {kept}"
        return Refusal(
            Code.FROZEN_TRACE, cause, *hints, op=operator, location=place, detail=rejection.error
        )
    matches = ((re.search(pattern, reason), text) for pattern, text in _EXPECTATIONS.items())
    expected = next((f" {text.format(*found.groups())}" for found, text in matches if found), "")
    hints = [*_cures(source, rejection, reason)] or [
        "Narrow the range so that it leaves that shape out."
        if took_others
        else "Check the shapes, the types and the order of `inputs`.",
        "If the model needs particular values, such as indices, set `low` and `high` or send "
        "`samples` of this shape.",
    ]
    return Refusal(
        Code.MODEL_REJECTS_INPUT,
        f"The spec does not fit the model, which fails on {what} ({given}): {reason}.{expected}",
        *hints,
        op=operator,
        location=place,
        detail=rejection.error,
    )


def warnings(source: Source, rejections: Sequence[Rejection], taken: int) -> list[Finding]:
    found, unchecked = [], "The converted model is not checked for such inputs."
    if source.is_trace and (empty := next((r for r in rejections if r.label == EMPTY), None)):
        summary = (
            f"The trace fails here when nothing is selected: {gist(empty.error).rstrip('.')}. A "
            f"trace keeps no `if` that guarded that case. {SCRIPT_IT}"
        )
        _, place = source.place_of_error(empty.error)
        if all(str(trap.location) != str(place) for trap in source.traps()):
            found.append(caution(Caution.TRACE_MAY_BE_FROZEN, summary, place))
    for first in rejections[:1]:
        summary = (
            f"The model itself rejected {len(rejections)} of {taken + len(rejections)} test "
            f"inputs, the first at {describe_shapes(shapes_of(first.feed))} ({first.label}): "
            f"{gist(first.error).rstrip('.')}. {unchecked}"
        )
        found.append(
            caution(Caution.INPUTS_REJECTED, summary, source.place_of_error(first.error)[1])
        )
    return found


def of_guesses(rejected: Sequence[Rejection], taken: int) -> list[Finding]:
    """If the model takes few of them, the domain that the report states has hardly been tested."""
    if len(rejected) <= _MOST_GUESSES_REJECTED * (taken + len(rejected)):
        return []
    summary = (
        f"The model rejected {len(rejected)} of {taken + len(rejected)} test inputs that were "
        f"generated to resemble real data, the first with: {gist(rejected[0].error).rstrip('.')}. "
        "Say what it takes with `low`, `high` or `values`, or send `samples`."
    )
    return [caution(Caution.WEAK_CHECK, summary)]


def _kind(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _cures(source: Source, rejection: Rejection, reason: str) -> Iterator[str]:
    """The first near miss of the input that the model does take."""
    feed = rejection.feed
    if sum(array.size for array in feed.values()) > _MOST_ELEMENTS_TO_TRY:
        return
    tries = [change for group in _near_misses(source, feed, reason) for change in group if change]
    for change in tries[:_MOST_TRIES]:
        try:
            source.run({**feed, **change})
        except Exception:
            continue
        changed = [n for n, array in change.items() if _kind(array) != _kind(feed[n])]
        takes = " and ".join(f"'{name}' as {_kind(change[name])}" for name in changed)
        if takes:
            yield f"The model does take {takes}. If that is what you meant, put it in the spec."
        else:
            names = " and ".join(f"'{name}'" for name in change)
            yield f"The model does take zeros in {names}, so correct `low` and `high` there."
        return


def _near_misses(source: Source, feed: Feed, reason: str) -> Iterator[list[Feed]]:
    def each(change: Callable[..., Array | None]) -> list[Feed]:
        """On each input alone, and then on all."""
        new = {name: change(old) for name, old in feed.items()}
        made = {name: np.asarray(x, order="C") for name, x in new.items() if x is not None}
        return [*({name: x} for name, x in made.items()), *[made] * (len(made) > 1)]

    yield [source.example_like(feed)]
    yield each(lambda x: np.moveaxis(x, -1, -3) if x.ndim >= 3 else None)
    yield each(lambda x: x[None])
    if channels := re.search(r"to have (\d+) channels", reason):
        yield each(lambda x: _resized(x, 1, int(channels[1])) if x.ndim > 2 else None)
    if sizes := re.search(r"and (\d+)x\d+\)", reason):
        yield each(lambda x: _resized(x, -1, int(sizes[1])) if x.ndim else None)
    yield each(lambda x: np.zeros_like(x) if x.dtype.kind in "iu" else None)
    for dtype in _TYPES if re.search(r"(?i)type|indices|not implemented for", reason) else ():
        yield each(lambda x, to=dtype: (x > 0).astype(to) if x.dtype != to else None)
    yield each(lambda x: x[0] if x.ndim and len(x) else None)  # a stack of samples


def _resized(array: Array, axis: int, size: int) -> Array:
    return np.asarray(array.take(np.arange(size) % array.shape[axis], axis))
