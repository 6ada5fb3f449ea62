"""Reads a listed profile as a part of the spec's range."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from modelkiln.contracts.dimensions import Dimension, ShapeRange, Sizes
from modelkiln.contracts.fields import nearest
from modelkiln.contracts.inputs import Input

_Ends = tuple[int, int, int]


@dataclass(frozen=True)
class Profile:
    least: Sizes
    usual: Sizes
    most: Sizes


class Misfit(ValueError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(f"{field}: {message}")
        self.field, self.message = field, message


def fitted(shapes: ShapeRange, profiles: Sequence[Sequence[Input]]) -> list[Profile]:
    """A dimension that a profile's inputs lack keeps its whole range. Raises Misfit."""
    return [_fit(shapes, inputs, f"engine.profiles[{i}]") for i, inputs in enumerate(profiles)]


def _fit(shapes: ShapeRange, inputs: Sequence[Input], place: str) -> Profile:
    ranges = {d: (d.least, d.usual, d.most) for d in shapes.dynamic}
    set_by: dict[Dimension, str] = {}
    for index, item in enumerate(inputs):
        field = f"{place}[{index}]"
        pairs = zip(_axes(shapes, item, field), item.ranges(), strict=True)
        for axis, (size, ends) in enumerate(pairs):
            what = f"axis {axis} of '{item.name}'"
            _check_inside(size, ends, what, field)
            if isinstance(size, int):
                continue
            if size in set_by and ranges[size] != ends:
                raise Misfit(
                    field,
                    f"{what} and {set_by[size]} are one dimension, but have the ranges "
                    f"{list(ends)} and {list(ranges[size])}; give both the same, or tell them "
                    "apart with `axes` in `inputs`",
                )
            ranges[size], set_by[size] = ends, what
    sizes = [{d: ranges[d][end] for d in shapes.dynamic} for end in range(3)]
    for size, what in set_by.items():
        if (possible := tuple(size.size_at(at) for at in sizes)) != ranges[size]:
            why = f"is '{size.name}'" if size.terms else f"is a multiple of {size.step}"
            raise Misfit(
                place,
                f"{what} has the range {list(ranges[size])}, but it {why}, which makes that "
                f"{list(possible)}",
            )
    return Profile(*sizes)


def _axes(shapes: ShapeRange, item: Input, field: str) -> list[int | Dimension]:
    if (axes := shapes.axes.get(item.name)) is None:
        near = nearest(item.name, shapes.axes)
        guess = f"; did you mean '{near}'?" if near else ""
        raise Misfit(f"{field}.name", f"there is no input '{item.name}'{guess}")
    if len(axes) != len(item.shape):
        raise Misfit(
            f"{field}.shape", f"has {len(item.shape)} axes, but '{item.name}' has {len(axes)}"
        )
    return [axis if isinstance(axis, int) else axis.leader for axis in axes]


def _check_inside(size: int | Dimension, ends: _Ends, what: str, field: str) -> None:
    least, most = (size, size) if isinstance(size, int) else (size.least, size.most)
    if outside := [end for end in ends if not least <= end <= most]:
        allowed = f"is fixed at {least}" if least == most else f"ranges from {least} to {most}"
        raise Misfit(
            field,
            f"has {outside[0]} for {what}, which {allowed}; only that is verified, so widen "
            "min_shape and max_shape in `inputs`",
        )
