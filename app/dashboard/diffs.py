"""Two dumps side by side. difflib would take hours over those of a large model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, zip_longest
from typing import Literal, NamedTuple

from rapidfuzz.distance import Indel, Levenshtein, Postfix, Prefix

from app.dashboard import listing, renumbering
from app.dashboard.listing import LONGEST_LINE, Line
from app.dashboard.prose import marked

MOST_LINES = 200_000
_CONTEXT = 3
# The best alignment keeps a bit for each pair of lines. The second best needs little memory.
_MOST_PAIRS = 400_000_000

Kind = Literal["same", "changed", "folded"]


class _Pair(NamedTuple):
    kind: Kind
    left: int | None = None
    right: int | None = None
    folded: int = 0


@dataclass(frozen=True)
class Row:
    kind: Kind
    left: Line | None
    right: Line | None
    folded: int


@dataclass(frozen=True)
class Diff:
    rows: list[Row]
    removed: int
    added: int
    page: int
    pages: int
    whole: bool
    """False if only the first MOST_LINES were compared."""


def diff(before: str, after: str, page: int) -> Diff:
    left, right = listing.split(before), listing.split(after)
    whole = max(len(left), len(right)) <= MOST_LINES
    del left[MOST_LINES:], right[MOST_LINES:]
    pairs = list(_pairs(left, right))
    lengths = (len(_text(left, p.left)) + len(_text(right, p.right)) for p in pairs)
    bounds = [*listing.page_starts(lengths), len(pairs)]
    page = min(page, len(bounds) - 1)
    changed = [pair for pair in pairs if pair.kind == "changed"]
    return Diff(
        [_row(pair, left, right) for pair in pairs[bounds[page - 1] : bounds[page]]],
        sum(pair.left is not None for pair in changed),
        sum(pair.right is not None for pair in changed),
        page,
        len(bounds) - 1,
        whole,
    )


def _pairs(left: Sequence[str], right: Sequence[str]) -> Iterator[_Pair]:
    a = b = 0
    for start, other_start, size in [*_runs(left, right), (len(left), len(right), 0)]:
        for one, other in zip_longest(range(a, start), range(b, other_start)):
            yield _Pair("changed", one, other)
        a, b = start + size, other_start + size
        head = _CONTEXT if start or other_start else 0
        tail = _CONTEXT if a < len(left) or b < len(right) else 0
        hidden = size - head - tail
        if hidden < 2:
            yield from (_Pair("same", start + i, other_start + i) for i in range(size))
            continue
        yield from (_Pair("same", start + i, other_start + i) for i in range(head))
        yield _Pair("folded", folded=hidden)
        yield from (_Pair("same", a - i, b - i) for i in range(tail, 0, -1))


def _runs(left: Sequence[str], right: Sequence[str]) -> Iterator[tuple[int, int, int]]:
    """Each stretch that both have: where it starts on either side, and its length."""
    for _, run in groupby(enumerate(_matches(left, right)), _offsets):
        matches = [match for _, match in run]
        yield (*matches[0], len(matches))


def _offsets(numbered: tuple[int, tuple[int, int]]) -> tuple[int, int]:
    index, (a, b) = numbered
    return a - index, b - index


def _matches(left: Sequence[str], right: Sequence[str]) -> Iterator[tuple[int, int]]:
    known: dict[str, int] = {}
    read = {line: renumbering.statement(line) for line in dict.fromkeys(chain(left, right))}
    ours, theirs = (
        [known.setdefault(read[line].outline, len(known)) for line in lines]
        for lines in (left, right)
    )
    # A line that only one side has cannot match, and without those little is left to align.
    shared = set(ours) & set(theirs)
    here, there = ([i for i, key in enumerate(keys) if key in shared] for keys in (ours, theirs))
    align = Indel.editops if len(here) * len(there) <= _MOST_PAIRS else Levenshtein.editops
    wiring = renumbering.Wiring()
    for block in align([ours[i] for i in here], [theirs[i] for i in there]).as_matching_blocks():
        alike = ((here[block.a + i], there[block.b + i]) for i in range(block.size))
        yield from ((a, b) for a, b in alike if wiring.is_kept(read[left[a]], read[right[b]]))


def _text(lines: Sequence[str], index: int | None) -> str:
    return "" if index is None else lines[index]


def _row(pair: _Pair, left: Sequence[str], right: Sequence[str]) -> Row:
    texts = _text(left, pair.left), _text(right, pair.right)
    shown = [text[:LONGEST_LINE] for text in texts]
    start = Prefix.similarity(shown[0], shown[1])
    ending = Postfix.similarity(shown[0][start:], shown[1][start:])
    edited = pair.kind == "changed" and all(texts)

    def side(index: int | None, text: str, part: str) -> Line | None:
        span = (start, len(part) - ending) if edited else None
        return None if index is None else Line(index + 1, marked(part, span), len(text) - len(part))

    one, other = map(side, (pair.left, pair.right), texts, shown)
    return Row(pair.kind, one, other, pair.folded)
