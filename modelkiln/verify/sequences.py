"""Calls in a row, each of which is fed the state that the last one gave."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from modelkiln.contracts.dimensions import Dimension, ShapeRange
from modelkiln.graph.feeds import Array, Feed
from modelkiln.sources.base import Results
from modelkiln.sources.explicit_state import NEXT, PREFIX
from modelkiln.sources.pretrained.calls import PAST, PRESENT
from modelkiln.verify.noise import Model, Noise, Outcome
from modelkiln.verify.patterns import Pattern
from modelkiln.verify.trials import Trial

_FEWEST_CALLS, _MOST_CALLS = 6, 64


def plan(shapes: ShapeRange, affordable: int) -> list[tuple[Trial, int]]:
    """What each sequence is fed, and its number of calls."""
    patterns = (Pattern("unit", "tones"), Pattern("0 to 255", "noise"), None)
    short = [Trial("usual", {}, pattern) for pattern in patterns]
    own = [shapes.axes[item.name] for item in shapes.inputs if not item.name.startswith(PREFIX)]
    if any(isinstance(axis, Dimension) for axes in own for axis in axes):
        short += [Trial("smallest", shapes.least), Trial("largest", shapes.most)]
    longest = min(max(affordable, 2 * _FEWEST_CALLS), _MOST_CALLS)
    return [(Trial("usual", {}), longest), *((trial, _FEWEST_CALLS) for trial in short)]


def next_state(results: Results) -> dict[str, Array]:
    """By the names of the inputs that it is fed to."""
    found: dict[str, Array] = {}
    for name, array in ((str(path[0]), a) for path, a in results.items() if len(path) == 1):
        if name.startswith(NEXT + PREFIX):
            found[name.removeprefix(NEXT)] = array
        elif name.startswith(f"{PRESENT}."):
            found[PAST + name.removeprefix(PRESENT)] = array
    return found


def fits(state: Feed, shapes: ShapeRange) -> bool:
    """Whether it is within the shapes and the bounds of its inputs."""
    return all(
        item.holds(state[item.name].shape)
        and (item.high is None or bool((state[item.name] <= item.high).all()))
        and (item.low is None or bool((state[item.name] >= item.low).all()))
        for item in shapes.inputs
        if item.name in state
    )


@dataclass(frozen=True)
class AfterCalls:
    """A model that makes the earlier calls with the same noise, so that its errors add up too."""

    model: Model
    earlier: Sequence[Feed]
    reached: dict[Noise, tuple[int, Feed]]
    """For each noise, how many calls it has made, and its state. One sequence shares it."""

    def run(self, feed: Feed, noise: Noise) -> Outcome:
        made, state = self.reached.get(noise, (0, {}))
        made, state = (made, state) if made <= len(self.earlier) else (0, {})
        for each in (*self.earlier[made:], feed):
            outcome = self.model.run({**each, **state}, noise)
            state = next_state(outcome.results)
        self.reached[noise] = len(self.earlier) + 1, state
        return outcome

    def after(self, feed: Feed) -> AfterCalls:
        return replace(self, earlier=(*self.earlier, feed))
