"""Chooses the cures to try on a wrong engine: first some that make it right, and then fewer.

The plan is a plain search that asks for engines. Where it asks for one that has not been tried, it
stops, and it runs again from its start once that one's verdict is known.

The cures are tried in this order:

1. The first layer that differs is kept in float32, and then gets a barrier instead.
2. The layers near it get barriers, and then float32. This finds a fault that lies earlier in a
   fusion than the layer that shows it.
3. Every layer is kept in float32, and then every layer gets a barrier. The search starts here if no
   layer was named.
4. The optimization level goes down, one level at a time.
5. All three cures are tried at once.

If the engine is still wrong but first differs at a later layer, the cure is held, and the search
starts again at that layer. If that layer has the same operator as an earlier one, the earlier cure
is first tried on every layer of that operator. So a fault in each block of a transformer takes a
few engines, and not one for each block.

Once an engine is right, each cure is left out once, and its layers are narrowed down by a limited
bisection. A cure stays only if the engine is wrong without it, or loses more than half of the
margin that the first right engine had within the tolerance.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from modelkiln.contracts.measurements import Timing
from modelkiln.contracts.recipe import Cure, CureKind
from modelkiln.precision.search import small_set
from modelkiln.validate.sites import Site, near

MOST_ENGINES = 32
"""Besides the first."""
_MOST_AIMED = 16
"""After so many, only the cures for a whole graph are left to try."""
_FLOAT32: CureKind = "float32-layer"
_BARRIER: CureKind = "fusion-barrier"
_LEVEL: CureKind = "optimization-level"

Cures = tuple[Cure, ...]
_Aim = tuple[CureKind, bool]
"""A kind of cure, and whether it also takes in the layer's neighbours."""
_AIMS: tuple[_Aim, ...] = ((_FLOAT32, False), (_BARRIER, False), (_BARRIER, True), (_FLOAT32, True))
Key = frozenset[tuple[str, str | int | None]]


@dataclass(frozen=True)
class Verdict:
    """What became of the engine with some cures."""

    outcome: Literal["right", "wrong", "marginal", "unchecked"]
    """A marginal one passed, but with too little of the tolerance to spare."""
    is_searched: bool = False
    """Whether the search for its first wrong layer came to an end."""
    layer: str | None = None
    timing: Timing | None = None

    @property
    def is_right(self) -> bool:
        return self.outcome == "right"


class Trial(Exception):
    """An engine that the plan asks for."""

    def __init__(self, cures: Cures, suspect: str | None) -> None:
        """With a `suspect`, the plan wants to know whether that layer is still the first wrong."""
        self.cures, self.suspect = cures, suspect


def key_of(cures: Iterable[Cure]) -> Key:
    """Equal for cures that make the same engine."""
    return frozenset((cure.kind, at) for cure in cures for at in cure.nodes or [cure.level])


class CurePlan:
    def __init__(
        self,
        sites: Mapping[str, Site],
        first: Verdict,
        levels: Sequence[int],
        *,
        is_quantized: bool,
    ) -> None:
        """`levels` are the optimization levels that it may try, the highest first."""
        self._sites, self._levels, self._is_quantized = sites, levels, is_quantized
        self._positions = {name: at for at, name in enumerate(sites)}
        self._verdicts = {key_of(()): first}
        self._asked: set[Key] = set()
        self.held: Cures = ()
        """The cures that have moved the first wrong layer furthest, while none has been right."""

    def record(self, cures: Cures, verdict: Verdict) -> None:
        self._verdicts[key_of(cures)] = verdict

    def without(self, cure: Cure, cures: Iterable[Cure]) -> Verdict | None:
        """Of the engine with all the others, if that was tried."""
        return self._verdicts.get(key_of(other for other in cures if other != cure))

    def next_trial(self) -> Trial | None:
        """None once it has nothing more to try. The last engine that was right is then the best."""
        self._asked = set()
        try:
            if cures := self._right_cures():
                self._needed(self._narrowed(self._needed(cures)))
        except Trial as trial:
            return trial
        return None

    def _verdict(self, cures: Cures, suspect: str | None = None) -> Verdict:
        if (key := key_of(cures)) not in self._verdicts:
            raise Trial(cures, suspect)
        self._asked |= {key} if cures else set()
        return self._verdicts[key]

    def _right_cures(self) -> Cures | None:
        """A cure is held if the first wrong layer is then a later one, as with several faults."""
        self.held, aims = (), dict[str, _Aim]()
        layer = self._verdict(()).layer
        while True:
            layer = layer if layer in self._sites else None
            for aim, cures in self._proposals(layer, aims):
                if (verdict := self._verdict(cures, layer)).is_right:
                    return cures
                if layer and verdict.is_searched and self._is_past(verdict.layer, layer):
                    aims |= {self._sites[layer].op_type: aim} if aim else {}
                    self.held, layer = cures, verdict.layer
                    break
            else:
                return None

    def _is_past(self, new: str | None, old: str) -> bool:
        return new is None or self._positions.get(new, -1) > self._positions[old]

    def _proposals(
        self, layer: str | None, aims: Mapping[str, _Aim]
    ) -> Iterator[tuple[_Aim | None, Cures]]:
        """The cheapest first. `aims` have helped before, by the type of the layer."""
        held = self.held
        for aim, cure in self._aimed(layer, aims) if layer else ():
            if len(self._asked) < _MOST_AIMED and _adds(cure, held):
                yield aim, _joined(held, cure)
        everywhere = [self._everywhere(kind, layer) for kind in (_FLOAT32, _BARRIER)]
        levels = [Cure(kind=_LEVEL, level=level, seen_at=layer) for level in self._levels]
        for cure in (*everywhere, *levels):
            if _adds(cure, held):
                yield None, _joined(held, cure)
        at_once = held
        for cure in (*everywhere, *levels[-1:]):
            at_once = _joined(at_once, cure) if _adds(cure, at_once) else at_once
        if at_once != held:
            yield None, at_once

    def _aimed(self, layer: str, aims: Mapping[str, _Aim]) -> Iterator[tuple[_Aim, Cure]]:
        op_type = self._sites[layer].op_type
        if known := aims.get(op_type):  # a fault that comes twice may be in every block
            alike = [name for name, site in self._sites.items() if site.op_type == op_type]
            yield known, self._cure(known, [layer, *alike], layer)
        for aim in _AIMS:
            yield aim, self._cure(aim, [layer], layer)

    def _everywhere(self, kind: CureKind, layer: str | None) -> Cure:
        likeliest = near(self._sites, layer) if layer else []
        others = sorted(self._sites, key=lambda name: not self._sites[name].sums)
        cure = self._cure((kind, False), [*likeliest, *others], layer)
        if (
            kind == _FLOAT32 and self._is_quantized
        ):  # with no layer quantized, the job would fail anyway
            return cure.model_copy(update={"nodes": cure.nodes[:-1]})
        return cure

    def _cure(self, aim: _Aim, layers: Iterable[str], seen_at: str | None) -> Cure:
        (kind, is_wide), sites = aim, self._sites
        names = [name for layer in layers for name in (near(sites, layer) if is_wide else [layer])]
        if kind == _BARRIER:
            nodes = [name for name in names if sites[name].takes_barrier]
        else:
            inner = (each for name in names for each in (name, *sites[name].inside))
            nodes = [layer for name in inner if (layer := sites[name].lowered_as)]
        return Cure(kind=kind, nodes=tuple(dict.fromkeys(nodes)), seen_at=seen_at)

    def _needed(self, cures: Cures) -> Cures:
        """Leaves out each cure that the engine is right without."""
        for cure in cures:
            if self._verdict(others := tuple(each for each in cures if each != cure)).is_right:
                cures = others
        return cures

    def _narrowed(self, cures: Cures) -> Cures:
        """Leaves out the nodes of each cure that the engine is right without, by bisection."""
        for cure in cures:
            if len(cure.nodes) > 1:
                enough = len(self._asked) + 2 * math.ceil(math.log2(len(cure.nodes))) + 2
                most = min(enough, MOST_ENGINES - len(cures))  # the rest are for `_needed`
                nodes = small_set(cure.nodes, partial(self._is_enough, cures, cure, most))
                cures = _limited(cures, cure, nodes)
        return cures

    def _is_enough(self, cures: Cures, cure: Cure, most: int, nodes: list[str]) -> bool:
        return len(self._asked) < most and self._verdict(_limited(cures, cure, nodes)).is_right


def _adds(cure: Cure, held: Cures) -> bool:
    if cure.level is not None:
        return all(other.level is None or cure.level < other.level for other in held)
    return bool(cure.nodes) and not key_of([cure]) <= key_of(held)


def _joined(held: Cures, cure: Cure) -> Cures:
    """The new cure takes over the nodes that it shares with others, and puts those first."""
    taken, shared = set(cure.nodes), list[str]()
    for other in held:
        if other.kind == cure.kind:
            shared += [node for node in other.nodes if node in taken]
            held = _limited(held, other, [node for node in other.nodes if node not in taken])
    nodes = tuple(dict.fromkeys([*shared, *cure.nodes]))
    return (*held, cure.model_copy(update={"nodes": nodes}))


def _limited(cures: Cures, cure: Cure, nodes: Iterable[str]) -> Cures:
    """With that cure on only those of its nodes, or left out if there are none."""
    wanted = set(nodes)
    fewer = cure.model_copy(update={"nodes": tuple(n for n in cure.nodes if n in wanted)})
    return tuple(fewer if each == cure else each for each in cures if each != cure or fewer.nodes)
