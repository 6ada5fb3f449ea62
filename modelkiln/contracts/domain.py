"""What a report says of the input values that a result is checked for."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from modelkiln.contracts.inputs import Input
from modelkiln.contracts.places import Frozen

PIXELS = 255
"""How far an image with no bounds is taken to go, to either side of zero."""
READINGS = 1024
"""The same for any other floats, such as pitches in hertz or pressures in hectopascals."""
LARGEST_SIZE = 1024
"""The same for an integer that decides a size."""
MOST_VALUES_OF_A_SIZE = 4096
"""The most elements of an input whose values a profile bounds, in case they decide a size."""
_CHANNELS = (1, 3, 4)


class ValueRange(Frozen):
    """The values of one input that the result is checked for. NaN is never among them."""

    input: str = Field(description="The name of the input.")
    low: int | float = Field(description="The lowest value.")
    high: int | float = Field(description="The highest value, inclusive.")
    basis: Literal["spec", "samples", "model", "default", "cache"] = Field(
        description="Where the bounds come from.\n"
        "- `spec`: the input's `low` and `high`, or its kind of `values`.\n"
        "- `samples`: the range of your samples.\n"
        "- `model`: the integers that the model was found to accept, such as a vocabulary's ids.\n"
        "- `default`: a guess. Images get ±255, and other floats ±1,024, unless the graph or the "
        "samples call for more.\n"
        "- `cache`: the input is a decoder's cache, and is checked only on caches that the model "
        "made."
    )
    axis: int | None = Field(
        None,
        description="For a table of integers whose columns have ranges of their own, the axis of "
        "the columns.",
    )
    columns: list[tuple[int, int]] = Field(
        [], description="The lowest and the highest value of each of those columns."
    )

    def of_columns(self) -> list[ValueRange]:
        return [
            ValueRange(input=self.input, low=low, high=high, basis=self.basis)
            for low, high in self.columns
        ]

    @classmethod
    def of(cls, item: Input) -> ValueRange:
        """From the spec alone."""
        basis: Literal["spec", "default"] = "default" if item.high is None else "spec"
        if "float" not in item.element_type:
            low, high = item.integer_bounds
            return cls(input=item.name, low=low, high=high, basis=basis)
        if item.low is not None and item.high is not None:
            return cls(input=item.name, low=item.low, high=item.high, basis=basis)
        most = PIXELS if is_image(item) else READINGS
        return cls(input=item.name, low=-most, high=most, basis=basis)


def is_image(item: Input) -> bool:
    """An image, a batch of them or a video, with its channels first or last."""
    shape = item.shape
    if len(shape) == 3:
        return 3 in (shape[0], shape[2]) and sorted(shape)[1] >= 16
    return len(shape) > 3 and any(shape[axis] in _CHANNELS for axis in (1, -3, -1))
