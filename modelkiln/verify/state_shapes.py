"""Finds the shapes that explicit state goes through, and a first state that has one of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modelkiln.contracts.codes import Code
from modelkiln.contracts.dimensions import ShapeRange, Sizes
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.refusal import Refusal
from modelkiln.graph.feeds import Array, Feed
from modelkiln.sources.base import Results, Source
from modelkiln.sources.explicit_state import NEXT, StatePart
from modelkiln.sources.torch_source import TorchSource
from modelkiln.verify import sequences, trials
from modelkiln.verify.patterns import NOISE
from modelkiln.verify.repeatable import identical
from modelkiln.verify.trials import Trial
from modelkiln.verify.work import Leash

_CALLS_TO_SETTLE, _MOST_CALLS = 6, 1100
_FEWEST_FIRST_CALLS = 6
_MOST_BYTES = 2**29
"""Of growing state, over all calls."""


@dataclass(frozen=True)
class State:
    parts: list[StatePart]
    """Each with the value to feed to the first call."""
    fields: list[dict[str, Any]]
    """For each, an input that holds every shape that was seen."""
    feeds: list[Feed]
    """A first and a later call at each of the three shapes."""


@dataclass
class Calls:
    source: TorchSource
    shapes: ShapeRange
    """Of the inputs that are not state."""
    samples: Sequence[Feed]
    given: Mapping[str, Input]
    """The state inputs that the spec lists."""

    def __post_init__(self) -> None:
        self._saved = {part.input: part.initial for part in self.source.exposed}
        self._leash, self._rng = Leash(self.source), np.random.default_rng(0)
        ends = [self.shapes.least, self.shapes.most]
        self._places: list[Sizes] = [{}, *ends] if self.shapes.dynamic else [{}]

    def state(self, affordable: int) -> State:
        runs = [self._in_a_row(sizes) for sizes in self._places]
        later = [feed for run in runs for feed in run[1:]]
        if not runs[0][1:]:  # computing the references says why the model takes no input
            fields = [part.default_input().model_dump() for part in self.source.exposed]
            return State(self.source.exposed, fields, [])
        first = self._first(runs[0][1:], affordable)
        parts = [replace(p, initial=first[p.input], is_unset=False) for p in self.source.exposed]
        usual = runs[0][min(2, len(runs[0]) - 1)]
        fields = [self._spanning(part, usual[part.input], later) for part in parts]
        feeds = [each for run in runs if run[1:] for each in ({**run[0], **first}, run[-1])]
        return State(parts, fields, feeds)

    def _in_a_row(self, sizes: Sizes) -> list[Feed]:
        """What each call is fed, until no part of the state has grown for some calls."""
        feeds, spent = list[Feed](), 0
        state, most, grew = self._saved, dict.fromkeys(self._saved, -1), dict[str, int]()
        for call in range(_MOST_CALLS):
            if call > max(grew.values(), default=0) + _CALLS_TO_SETTLE:
                return feeds
            if (made := self._call(sizes, state)) is None:
                return feeds
            if feeds[1:]:  # of all but the first and the last, only the shapes are needed
                feeds[-1] = {name: _hollow(array) for name, array in feeds[-1].items()}
            feeds.append(made[0])
            state = sequences.next_state(made[1])
            for name in self._saved:
                self._check_form(name, state.get(name), made[0][name] if call else None)
                if name in self.given and not self.given[name].holds(state[name].shape) and call:
                    return feeds
                if state[name].size > most[name] and name not in self.given:
                    most[name], grew[name] = state[name].size, call
                    if (spent := spent + state[name].nbytes) > _MOST_BYTES and call > 1:
                        raise outgrown(self.source, name, f"still grows after {call:,} calls")
        name = max(grew, key=lambda name: grew[name])
        raise outgrown(self.source, name, f"still grows after {_MOST_CALLS:,} calls")

    def _call(self, sizes: Sizes, state: Feed) -> tuple[Feed, Results] | None:
        at = self.shapes.shapes_at(sizes)
        fitting = (s for s in self.samples if all(list(s[n].shape) == at[n] for n in at))
        for own in (self._draw(Trial("", sizes)), *itertools.islice(fitting, 1)):
            if results := self._leash.attempt({**own, **state}, is_guess=False):
                return {**own, **state}, results
        return None

    def _draw(self, trial: Trial) -> Feed:
        return trials.draw(self.shapes, trial, self._rng, self.samples)

    def _check_form(self, name: str, new: Array | None, before: Array | None) -> None:
        if new is None:
            raise self._refusal(name, "is None after a call, and only a tensor can be an output")
        if before is not None and (new.ndim, new.dtype) != (before.ndim, before.dtype):
            was, now = (f"{array.dtype}{list(array.shape)}" for array in (before, new))
            raise self._refusal(
                name, f"goes from {was} to {now}, and an input has one rank and type"
            )

    def _first(self, later: Sequence[Feed], affordable: int) -> Feed:
        """The saved state, or one in the form of the later ones that gives the same results."""
        unlike = [
            part
            for part in self.source.exposed
            if part.is_unset
            or (part.initial.shape, part.initial.dtype)
            != (later[0][part.input].shape, later[0][part.input].dtype)
        ]
        if not unlike:
            return self._saved
        patterns = (NOISE, *trials.PATTERNS)[: max(_FEWEST_FIRST_CALLS, affordable)]
        places = zip(itertools.cycle(self._places), patterns * len(self._places))
        feeds = [self._draw(Trial("", sizes, pattern)) for sizes, pattern in places]
        feeds += self.samples[:_FEWEST_FIRST_CALLS]
        wanted = [self._leash.attempt({**feed, **self._saved}, is_guess=True) for feed in feeds]
        choices = [[*_stand_ins(part, [feed[part.input] for feed in later])] for part in unlike]
        for arrays in itertools.islice(itertools.product(*choices), 64):
            state = self._saved | {p.input: a for p, a in zip(unlike, arrays, strict=True)}
            if all(
                identical(self._leash.attempt({**feed, **state}, is_guess=True) or {}, results)
                for feed, results in zip(feeds, wanted, strict=True)
                if results
            ):
                return state
        part, steady = unlike[0], later[0][unlike[0].input]
        saved = "None" if part.is_unset else f"{part.initial.dtype}{list(part.initial.shape)}"
        why = f"is saved as {saved}, and is {steady.dtype}{list(steady.shape)} after a call. "
        why += "No first value of that shape and type gives the same results as the saved one"
        raise self._refusal(part.input, why)

    def _spanning(self, part: StatePart, usual: Array, later: Sequence[Feed]) -> dict[str, Any]:
        shapes = np.array([part.initial.shape, *(feed[part.input].shape for feed in later)], int)
        dtype = self.source.type_of((NEXT + part.input,), usual)
        fields = {"name": part.input, "shape": list(usual.shape), "dtype": dtype}
        if (least := shapes.min(0).tolist()) != (most := shapes.max(0).tolist()):
            fields |= {"min_shape": least, "max_shape": most}
        return fields

    def _refusal(self, name: str, why: str) -> Refusal:
        attribute = name.partition(".")[2]
        return Refusal(
            Code.STATEFUL_MODEL,
            f"The state '{attribute}' {why}.",
            "Keep it in a tensor of one rank and type, and give it a value before saving.",
            location=self.source.place_of_state(attribute),
        )


def outgrown(source: Source, name: str, how: str) -> Refusal:
    attribute = name.partition(".")[2]
    return Refusal(
        Code.STATEFUL_MODEL,
        f"The state '{attribute}' {how}, and an input needs a largest shape.",
        f"List '{name}' among `inputs`, with the min_shape and max_shape that you will feed it.",
        "Or keep only its newest part in the model.",
        location=source.place_of_state(attribute),
    )


def _stand_ins(part: StatePart, later: Sequence[Array]) -> Iterator[Array]:
    """Values that may mean "no call yet" to the model. One that keeps the shape fixed is best."""
    steady, saved = later[0], part.initial
    if saved.size == 1 or saved.shape == steady.shape:
        yield np.resize(saved, steady.shape).astype(steady.dtype)
    growing = [axis for axis in range(steady.ndim) if len({a.shape[axis] for a in later}) > 1]
    if not growing:
        yield np.zeros_like(steady)
    if not part.is_unset and saved.ndim == steady.ndim:
        yield saved.astype(steady.dtype)
    for axis in dict.fromkeys([*growing, *range(steady.ndim)]):
        yield np.zeros([size * (at != axis) for at, size in enumerate(steady.shape)], steady.dtype)


def _hollow(array: Array) -> Array:
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)
