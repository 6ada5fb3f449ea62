"""Which axes are dynamic, which of them are one dimension, and what values the inputs hold."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from modelkiln.contracts import axis_sums
from modelkiln.contracts.domain import ValueRange
from modelkiln.contracts.inputs import Input

_ENDS = ("least", "usual", "most")


@dataclass(frozen=True)
class Dimension:
    name: str
    least: int
    usual: int
    most: int
    step: int = 1
    """Each of its sizes is a multiple of this."""
    terms: tuple[tuple[int, Dimension], ...] = ()
    """If it is a sum of other dimensions: each with its factor. `offset` is added to them."""
    offset: int = 0
    follows: str = ""
    """If it usually equals its one term and need not: `BROADCAST` or `AT_LEAST`."""

    @property
    def leader(self) -> Dimension:
        return self.terms[0][1] if self.follows else self

    def size_at(self, sizes: Sizes) -> int:
        """Its usual size if `sizes` lacks it. A size between two multiples is rounded up."""
        if self.terms and not (self.follows and self in sizes):
            return self.offset + sum(factor * term.size_at(sizes) for factor, term in self.terms)
        return -(-sizes.get(self, self.usual) // self.step) * self.step


Sizes = Mapping[Dimension, int]


class ShapeRange:
    """The shapes of all inputs, in terms of their dynamic dimensions.

    Axes are one dimension only if `axes` gives them one name. `inspect` names those that the model
    needs equal.
    """

    def __init__(self, inputs: Sequence[Input], values: Sequence[ValueRange] = ()) -> None:
        self.inputs = tuple(inputs)
        self.values = tuple(values)
        """What `inspect` found of the inputs' values. Read it through `value_range`."""
        self._taken = {name for item in inputs for name in item.axes or () if name}
        self.names = {
            item.name: [
                (item.axes and item.axes[axis]) or self._new_name(item, axis)
                for axis in range(len(item.shape))
            ]
            for item in inputs
        }
        self.named = self._dimensions()
        """Each axis by its name: a dimension, or a size if it is fixed."""
        self.axes: dict[str, list[int | Dimension]] = {
            name: [self.named[axis] for axis in axes] for name, axes in self.names.items()
        }
        self.dynamic = [d for d in self.named.values() if isinstance(d, Dimension) and not d.terms]
        """The dimensions that can be chosen. Those that are sums follow from them."""
        self.least = {d: d.least for d in self.dynamic}
        self.most = {d: d.most for d in self.dynamic}

    def shapes_at(self, sizes: Sizes) -> dict[str, list[int]]:
        """Each input's shape; a dimension that `sizes` lacks has its usual size."""
        return {
            name: [size if isinstance(size, int) else size.size_at(sizes) for size in axes]
            for name, axes in self.axes.items()
        }

    def sizes_in(self, shapes: Mapping[str, Sequence[int]]) -> dict[Dimension, int]:
        """The inverse of `shapes_at`."""
        found = {
            axis: size
            for name, axes in self.axes.items()
            for axis, size in zip(axes, shapes[name], strict=True)
            if isinstance(axis, Dimension) and not axis.leader.terms
        }
        return {d: size for d, size in found.items() if not d.terms or size != found[d.leader]}

    def value_range(self, name: str) -> ValueRange:
        """The values of one input that the result is checked for."""
        found = next((each for each in self.values if each.input == name), None)
        return found or ValueRange.of(next(item for item in self.inputs if item.name == name))

    def _dimensions(self) -> dict[str, int | Dimension]:
        ranges: dict[str, tuple[int, int, int]] = {}
        steps: dict[str, int] = {}
        for item in self.inputs:
            for name, sizes, step in zip(
                self.names[item.name], item.ranges(), item.steps, strict=True
            ):
                ranges[name], steps[name] = sizes, math.lcm(step, steps.get(name, 1))
        found: dict[str, int | Dimension] = {
            name: sizes[1] if sizes[0] == sizes[2] else Dimension(name, *sizes, steps[name])
            for name, sizes in ranges.items()
        }
        for name, sizes in ranges.items():
            total = axis_sums.read(name)
            if total and sizes[0] != sizes[2] and all(term in found for _, term in total.terms):
                parts = [(factor, found[term]) for factor, term in total.terms]
                terms = tuple((factor, d) for factor, d in parts if isinstance(d, Dimension))
                offset = total.offset + sum(f * size for f, size in parts if isinstance(size, int))
                made = Dimension(name, *sizes, terms=terms, offset=offset)
                ends = (made.size_at({d: getattr(d, end) for _, d in terms}) for end in _ENDS)
                if tuple(ends) == sizes:  # in a stored spec it may be a mere label
                    found[name] = made
            own, how, other = axis_sums.follower(name)
            if isinstance(leader := found.get(other), Dimension) and ranges[other] == sizes:
                found[name] = Dimension(own, *sizes, terms=((1, leader),), follows=how)
        return found

    def _new_name(self, item: Input, axis: int) -> str:
        name = re.sub(r"\W", "_", f"{item.name}_dim{axis}", flags=re.ASCII)
        while name in self._taken or name[0].isdigit():
            name = f"_{name}"
        self._taken.add(name)
        return name


def shapes_of(arrays: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in arrays.items()}


_LONGEST_RUN = 3


def describe_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    """Shortens a long run of one shape, such as a cache's."""
    parts = []
    for shape, run in groupby(shapes, key=lambda name: list(shapes[name])):
        if len(names := list(run)) > _LONGEST_RUN:
            names = [f"{names[0]} to {names[-1]}"]
        parts += [f"{name} {shape}" for name in names]
    return ", ".join(parts) or "no inputs"
