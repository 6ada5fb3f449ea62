"""Which axes are free, and which of them are one dimension."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from modelkiln.contracts.inputs import Input


@dataclass(frozen=True)
class Dimension:
    name: str
    least: int
    usual: int
    most: int


Sizes = Mapping[Dimension, int]


class ShapeRange:
    """The shapes of all inputs, in terms of their free dimensions."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.inputs = tuple(inputs)
        self.axes: dict[str, list[int | Dimension]] = {}
        self._taken = {name for item in inputs for name in item.axes or () if name}
        # An input that names no axes joins the first one that has the same range on that axis.
        shared: dict[tuple[int, ...], Dimension] = {}
        for item in sorted(inputs, key=lambda item: item.axes is None):
            axes = self.axes[item.name] = []
            for axis, sizes in enumerate(item.ranges()):
                key = (axis, *sizes)
                if sizes[0] == sizes[2]:
                    axes.append(sizes[1])
                elif item.axes is None and key in shared:
                    axes.append(shared[key])
                else:
                    name = (item.axes and item.axes[axis]) or self._new_name(item, axis)
                    axes.append(dimension := Dimension(name, *sizes))
                    shared.setdefault(key, dimension)
        found = (size for item in inputs for size in self.axes[item.name])
        self.free = list(dict.fromkeys(size for size in found if isinstance(size, Dimension)))

    def shapes_at(self, sizes: Sizes) -> dict[str, list[int]]:
        """Each input's shape; a dimension that `sizes` lacks has its usual size."""
        return {
            item.name: [
                size if isinstance(size, int) else sizes.get(size, size.usual)
                for size in self.axes[item.name]
            ]
            for item in self.inputs
        }

    def _new_name(self, item: Input, axis: int) -> str:
        name = re.sub(r"\W", "_", f"{item.name}_dim{axis}", flags=re.ASCII)
        while name in self._taken or name[0].isdigit():
            name = f"_{name}"
        self._taken.add(name)
        return name


def describe_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()) or "no inputs"
