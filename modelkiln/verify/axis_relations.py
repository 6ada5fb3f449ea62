"""Finds the axes that the model needs equal, or a sum of others, by running it without that.

- Axes are one dimension if they have one range, and the model fails when their sizes differ.
- They broadcast if the model still accepts a size of 1 on one side.
- An axis is at least another if they have one range, and the model fails only when it is smaller.
- An axis is a sum or a multiple of others if its three sizes fit that, and the model fails when it
  is smaller or larger.

Axes that broadcast, or of which one is at least the other, stay separate in the file, and are
tested at both equal and unequal sizes. Among more than `_MOST_SEARCHED_WHOLE` axes with one range,
only likely sets are tried, such as those that share a position or a word of their inputs' names.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from modelkiln.contracts.axis_sums import AT_LEAST, BROADCAST
from modelkiln.contracts.dimensions import Dimension, ShapeRange, Sizes
from modelkiln.contracts.inputs import Input

Group = tuple[Dimension, ...]
"""Dimensions that have one range."""
_MOST_SEARCHED_WHOLE = 8
_MOST_TRIES, _MOST_TRIES_AT_ONE = 200, 32


@dataclass
class _Sum:
    """Each axis of a group is `offset` and a multiple of each of some others."""

    factors: dict[Group, int]
    offset: int


@dataclass
class _Search:
    shapes: ShapeRange
    accepts: Callable[[Sizes], bool]
    seen: Sequence[Sizes]
    """Sizes that the model is known to take."""
    sums: dict[Group, _Sum] = field(default_factory=dict)

    def takes(self, changed: Sizes, factors: Mapping[Group, _Sum] | None = None) -> bool:
        """With every other dimension at its least, and the sums following."""
        sizes = {d: changed.get(d, d.least) for d in self.shapes.dynamic}
        for group, total in (self.sums if factors is None else factors).items():
            size = total.offset + sum(f * sizes[part[0]] for part, f in total.factors.items())
            sizes |= dict.fromkeys(group, size)
        return self.accepts(sizes)

    def find_sum(self, group: Group, others: Sequence[Group]) -> None:
        for total in _sums_that_fit(group[0], others):
            start = {d: _pair(part)[0] for part in total.factors for d in part}
            size = total.offset + sum(f * start[part[0]] for part, f in total.factors.items())
            moved = start | dict.fromkeys(first := next(iter(total.factors)), _pair(first)[1])
            grown = total.offset + sum(f * moved[part[0]] for part, f in total.factors.items())
            apart = (moved | dict.fromkeys(group, size), start | dict.fromkeys(group, grown))
            if not any(map(self.takes, apart)) and self.takes(moved, self.sums | {group: total}):
                self.sums[group] = total
                return

    def classes(self, group: Group) -> list[Group]:
        """The parts of a group that can differ from each other."""
        found, rest, tries = list[Group](), group, itertools.count()
        while len(rest) > 1:
            parts = itertools.takewhile(lambda _: next(tries) < _MOST_TRIES, self._parts(rest))
            if not (part := next((p for p in parts if self._moves_alone(p, rest, group)), None)):
                # If they cannot even move together, nothing shows that the model needs them equal.
                if not any(self.takes(dict.fromkeys(group, size)) for size in _pair(group)):
                    return [*found, *((dimension,) for dimension in rest)]
                break
            found.append(part)
            rest = tuple(dimension for dimension in rest if dimension not in part)
        return [*found, rest]

    def floors(self, group: Group, classes: Sequence[Group]) -> dict[Group, Group]:
        """For each class that may be larger than another and not smaller, that other."""
        (small, large), found = _pair(group), dict[Group, Group]()
        in_sums = {part for total in self.sums.values() for part in total.factors}

        def takes_small(*parts: Group) -> bool:
            shrunk = dict.fromkeys(itertools.chain(*parts), small)
            return self.takes(dict.fromkeys(group, large) | shrunk)

        for own in classes if 1 < len(classes) <= _MOST_SEARCHED_WHOLE and small > 1 else ():
            if own not in (*in_sums, *found.values()) and not takes_small(own):
                others = (c for c in classes if c != own and c not in found and takes_small(c))
                if floor := next((other for other in others if takes_small(own, other)), None):
                    found[own] = floor
        return found

    def broadcasting(self, tied: Group) -> list[Group]:
        """The parts of a class that can be 1 where the others are not, or the reverse."""
        found, rest = list[Group](), tied
        size = next(size for size in _pair(tied) if size > 1) if tied[0].most > 1 else 0

        def broadcasts(part: Group) -> bool:
            ways = ((1, size), (size, 1))
            return any(self.takes(dict.fromkeys(tied, a) | dict.fromkeys(part, b)) for a, b in ways)

        while len(rest) > 1 and size and all(d.least <= 1 == d.step for d in tied):
            parts = itertools.islice(self._parts(rest), _MOST_TRIES_AT_ONE)
            if not (part := next(filter(broadcasts, parts), None)):
                break
            found.append(part)
            rest = tuple(dimension for dimension in rest if dimension not in part)
        return [*found, rest]

    def _parts(self, group: Group) -> Iterator[Group]:
        """All of a small group's, the smallest first. Of a large one, those that are likely."""
        if len(group) <= _MOST_SEARCHED_WHOLE:
            for size in range(1, len(group) // 2 + 1):
                for part in itertools.combinations(group, size):
                    if 2 * size < len(group) or group[0] in part:
                        yield part
            return
        places = {
            d: (name, axis)
            for name, axes in reversed(self.shapes.axes.items())
            for axis, d in enumerate(axes)
        }
        marks: dict[object, list[Dimension]] = defaultdict(list)
        for dimension in group:
            name, axis = places[dimension]
            for mark in (axis, *dict.fromkeys(name.replace("_", ".").split("."))):
                marks[mark].append(dimension)
        likely = [(d,) for d in group] + [tuple(marked) for marked in marks.values()]
        likely += [group[:end] for end in range(2, len(group) - 1)]
        yield from (part for part in dict.fromkeys(likely) if len(part) < len(group))

    def _moves_alone(self, part: Group, rest: Group, group: Group) -> bool:
        others = tuple(dimension for dimension in rest if dimension not in part)
        if any(
            len({at[d] for d in part}) == len({at[d] for d in others}) == 1
            and len({1, at[part[0]], at[others[0]]}) == 3
            for at in self.seen
        ):
            return True
        small, large = _pair(group)
        for sums in self._shared_out(rest, part, others):
            for own, theirs in ((large, small), (small, large)):
                if self.takes(dict.fromkeys(group, theirs) | dict.fromkeys(part, own), sums):
                    self.sums = sums
                    return True
        return False

    def _shared_out(self, whole: Group, part: Group, others: Group) -> Iterator[dict[Group, _Sum]]:
        """The sums, with each way to share the factor of a group between its two parts."""
        most = max((total.factors.get(whole, 0) for total in self.sums.values()), default=0)
        for share in dict.fromkeys((most, min(most, 1), 0)):
            sums = {}
            for group, total in self.sums.items():
                factors = dict(total.factors)
                own = min(share, both := factors.pop(whole, 0))
                factors |= {g: f for g, f in ((part, own), (others, both - own)) if f}
                sums[group] = _Sum(factors, total.offset)
            yield sums


def related(
    shapes: ShapeRange, accepts: Callable[[Sizes], bool], seen: Sequence[Sizes] = ()
) -> list[Input]:
    """The inputs, with `axes` that say what was found. Names that the spec gave stay."""
    given = {name for item in shapes.inputs for name in item.axes or ()}
    by_range: dict[tuple[int, int, int], list[Dimension]] = defaultdict(list)
    for dimension in shapes.dynamic:
        by_range[_ends(dimension)].append(dimension)
    groups = [tuple(group) for _, group in sorted(by_range.items(), key=lambda pair: pair[0][::-1])]
    search, names, leaders = _Search(shapes, accepts, seen), dict[str, str](), dict[str, str]()
    for index, group in enumerate(groups):
        if given.isdisjoint(dimension.name for dimension in group):
            search.find_sum(group, [other for other in groups[:index] if other not in search.sums])
    for group in groups:
        if group in search.sums or given.issuperset(dimension.name for dimension in group):
            continue
        classes = search.classes(group)
        floors = search.floors(group, classes)
        firsts = {c: next((d.name for d in c if d.name in given), c[0].name) for c in classes}
        for tied, first in firsts.items():
            leaders |= {d.name: first for d in tied if d.name not in given}
            if tied in floors and first not in given:
                floor = firsts[floors[tied]]
                names |= {d.name: f"{first}{AT_LEAST}{floor}" for d in tied} | {floor: floor}
                continue
            for part in search.broadcasting(tied) if len(tied) > 1 else ():
                is_apart = {first, *given}.isdisjoint(d.name for d in part)
                text = f"{part[0].name}{BROADCAST}{first}" if is_apart else first
                names |= {d.name: text for d in part if d.name not in given}
    for group, total in search.sums.items():
        terms = {leaders.get(g[0].name, g[0].name): f for g, f in total.factors.items()}
        names |= {name: name for name in terms}
        text = " + ".join(name if f == 1 else f"{f}*{name}" for name, f in terms.items())
        text += f" {'+-'[total.offset < 0]} {abs(total.offset)}" * bool(total.offset)
        names |= {dimension.name: text for dimension in group}
    return renamed(shapes, names)


def renamed(shapes: ShapeRange, names: Mapping[str, str]) -> list[Input]:
    """The inputs, with each axis in `names`, and each that an `into` means, named in `axes`."""
    pointed_at = {item.into: item.into for item in shapes.inputs if item.into}
    names, inputs = {**pointed_at, **names}, []
    for item in shapes.inputs:
        own = item.axes or [None] * len(item.shape)
        axes = [
            names.get(name, old) for name, old in zip(shapes.names[item.name], own, strict=True)
        ]
        changes = {"axes": axes if any(axes) else item.axes, "into": item.into and names[item.into]}
        inputs.append(item.model_copy(update=changes))
    return inputs


def _ends(dimension: Dimension) -> tuple[int, int, int]:
    return dimension.least, dimension.usual, dimension.most


def _pair(group: Group) -> tuple[int, int]:
    """Two small sizes that the model takes. A size of 1 may broadcast, and is tried apart."""
    first = group[0]
    sizes = sorted({size for size in _ends(first) if size > 1})
    if len(sizes) < 2 and (before := first.most - first.step) > max(1, first.least):
        sizes = [before, first.most]
    return (sizes[0], sizes[1]) if len(sizes) > 1 else (first.least, first.most)


def _sums_that_fit(total: Dimension, groups: Sequence[Group]) -> Iterator[_Sum]:
    """Those that give all three of its sizes."""
    choices = [{a: 1, b: 1} for a, b in itertools.combinations(groups, 2)]
    for group in groups:
        factor = (total.most - total.least) // (group[0].most - group[0].least)
        choices += [{group: factor}] * bool(factor)
    for factors in choices:
        offsets = {
            size - sum(factor * _ends(group[0])[end] for group, factor in factors.items())
            for end, size in enumerate(_ends(total))
        }
        if len(offsets) == 1:
            yield _Sum(factors, offsets.pop())
