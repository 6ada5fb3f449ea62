"""Checks what a spec says of several inputs' axes at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from modelkiln.contracts import axis_sums
from modelkiln.contracts.fields import field_error, nearest
from modelkiln.contracts.inputs import Input

_Ranges = Mapping[str, tuple[int, int, int]]
_ENDS = ("min_shape", "shape", "max_shape")


def check(inputs: Sequence[Input], *, is_stored: bool) -> None:
    """A stored spec may have a name that only looks like a sum, and must still open."""
    ranges: dict[str, tuple[int, int, int]] = {}
    for index, item in enumerate(inputs):
        for name, sizes in zip(item.axes or (), item.ranges(), strict=False):
            if name and ranges.setdefault(name, sizes) != sizes:
                raise field_error(
                    f"inputs[{index}].axes",
                    f"'{name}' has the range {list(sizes)} here, {list(ranges[name])} earlier",
                )
    plain = {name: sizes for name, sizes in ranges.items() if not axis_sums.read(name)}
    for index, item in enumerate(inputs):
        for axis, name in enumerate(item.axes or ()):
            if name and name not in plain and not is_stored:
                _check_sum(f"inputs[{index}]", item, axis, name, plain)
            other = axis_sums.follower(name or "")[2]
            if other and not is_stored and plain.get(other) != item.ranges()[axis]:
                fault = f"'{other}' has another range" if other in plain else _unknown(other, plain)
                raise field_error(f"inputs[{index}].axes", f"in '{name}', {fault}")
        if item.into is not None and item.into not in ranges:
            raise field_error(f"inputs[{index}].into", _unknown(item.into, ranges))


def _check_sum(place: str, item: Input, axis: int, text: str, plain: _Ranges) -> None:
    total = axis_sums.read(text)
    assert total is not None
    unknown = [name for _, name in total.terms if name not in plain]
    if len(unknown) == len(total.terms):
        return  # a label, as the `height*width` or `past + 1` that an ONNX file may bring
    if unknown:
        raise field_error(f"{place}.axes", f"in '{text}', {_unknown(unknown[0], plain)}")
    if item.steps[axis] > 1:
        raise field_error(
            f"{place}.multiple_of", f"axis {axis} is the sum '{text}'; give multiples for its terms"
        )
    for end, (field, size) in enumerate(zip(_ENDS, item.ranges()[axis], strict=True)):
        wanted = total.offset + sum(factor * plain[name][end] for factor, name in total.terms)
        if size != wanted:
            parts = " and ".join(f"'{name}' is {plain[name][end]}" for _, name in total.terms)
            raise field_error(
                f"{place}.{field}",
                f"axis {axis} is {size}, but {place}.axes makes it '{text}', which is {wanted} "
                f"where {parts}",
            )


def _unknown(name: str, ranges: _Ranges) -> str:
    near = nearest(name, ranges)
    guess = f"did you mean '{near}'?" if near else "name one in an input's `axes`"
    return f"no axis is named '{name}'; {guess}"
