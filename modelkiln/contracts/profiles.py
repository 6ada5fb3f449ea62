"""An engine's optimization profiles, in terms of the spec's free dimensions."""

from __future__ import annotations

from dataclasses import dataclass

from modelkiln.contracts.dimensions import ShapeRange, Sizes
from modelkiln.contracts.engine_options import EngineOptions


@dataclass(frozen=True)
class Profile:
    least: Sizes
    usual: Sizes
    most: Sizes


def profiles_of(shapes: ShapeRange, options: EngineOptions) -> list[Profile]:
    """The spec's whole range, unless it lists profiles. Raises a Refusal for one that misfits."""
    whole = Profile(
        {d: d.least for d in shapes.free},
        {d: d.usual for d in shapes.free},
        {d: d.most for d in shapes.free},
    )
    found = []
    for inputs in options.profiles:
        ranges = {
            axis: sizes
            for item in inputs
            for axis, sizes in zip(shapes.axes[item.name], item.ranges(), strict=True)
        }
        ends = [ranges.get(d, (d.least, d.usual, d.most)) for d in shapes.free]
        found.append(
            Profile(*(dict(zip(shapes.free, (e[i] for e in ends), strict=True)) for i in range(3)))
        )
    return found or [whole]
