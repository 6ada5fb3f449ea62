"""The user's own test inputs, from an .npz file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from modelkiln.archive.sizes import check_zip
from modelkiln.contracts.dimensions import Dimension, ShapeRange
from modelkiln.contracts.spec import Input
from modelkiln.diagnose.codes import Code
from modelkiln.diagnose.refusal import Refusal, gist
from modelkiln.sandbox.limits import in_force, too_large
from modelkiln.sources.base import Array, Feed

_NUMBERED = re.compile(r"(\d+)/(.+)")
_POSITIONAL = re.compile(r"arr_\d+")
_LAYOUT = (
    "Save one array for each input, under its name: numpy.savez('samples.npz', image=array). "
    "For several samples, name the arrays '0/image', '1/image' and so on."
)


class Samples:
    def __init__(self, path: Path) -> None:
        try:
            check_zip(path, "The samples file")
            with np.load(path, allow_pickle=False) as file:
                arrays = {key: file[key] for key in file.files}
        except Refusal:
            raise
        except Exception as error:
            raise _bad(f"The samples are not an .npz file of arrays: {gist(error)}") from error
        groups: dict[str, dict[str, Array]] = {}
        for key, array in arrays.items():
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
                raise _bad(f"The sample '{key}' is not an array of real numbers.")
            numbered = _NUMBERED.fullmatch(key)
            number, name = numbered.groups() if numbered else ("", key)
            if not 0 < len(name) < 256 or not name.isprintable():
                raise _bad(f"{key[:80]!r} cannot be the name of an input.")
            groups.setdefault(number, {})[name] = array
        if not groups:
            raise _bad("The samples file holds no arrays.")
        self._groups = list(groups.values())
        if any(group.keys() != self._groups[0].keys() for group in self._groups):
            raise _bad("The samples do not all have the same arrays.")

    def as_inputs(self, models_names: Sequence[str]) -> list[Input]:
        """Inputs whose shapes and values span those of the samples."""
        keys = list(self._groups[0])
        # Named as the model's arguments, or their parts, they go in the model's order.
        roots = list(dict.fromkeys(name.partition(".")[0] for name in models_names))
        if all(key.partition(".")[0] in roots for key in keys):
            keys.sort(key=lambda key: roots.index(key.partition(".")[0]))
        positional = all(map(_POSITIONAL.fullmatch, keys)) and len(keys) == len(models_names)
        names = models_names if positional else keys
        return [self._spanning(name, key) for name, key in zip(names, keys, strict=True)]

    def _spanning(self, name: str, key: str) -> Input:
        arrays = [group[key] for group in self._groups]
        if len({array.ndim for array in arrays}) > 1:
            raise _bad(f"The samples of '{key}' differ in rank.")
        shapes = np.array([array.shape for array in arrays], dtype=np.int64)
        least, most = shapes.min(0).tolist(), shapes.max(0).tolist()
        fields = {"name": name, "shape": list(arrays[0].shape)}
        if least != most:
            fields |= {"min_shape": least, "max_shape": most}
        # Random integers must stay among valid indices; random floats need no such care.
        filled = [array for array in arrays if array.size and array.dtype.kind in "iu"]
        if filled:
            fields["low"] = min(array.min().item() for array in filled)
            fields["high"] = max(array.max().item() for array in filled)
        return Input.model_validate(fields)

    def dtypes(self, inputs: Sequence[Input]) -> dict[str, str]:
        """float64 is numpy's default rather than a choice, so it is read as float32."""
        first = self._by_name(self._groups[0], inputs)
        return {name: a.dtype.name.replace("float64", "float32") for name, a in first.items()}

    def feeds(self, shapes: ShapeRange) -> list[Feed]:
        feeds: list[Feed] = []
        for group in self._groups:
            arrays = self._by_name(group, shapes.inputs)
            feed = {item.name: _converted(arrays[item.name], item) for item in shapes.inputs}
            feeds += _unstacked(feed, shapes.inputs, len(feeds))
        for sample in feeds:
            _check_range(sample, shapes)
        return feeds

    @staticmethod
    def _by_name(group: dict[str, Array], inputs: Sequence[Input]) -> dict[str, Array]:
        names = [item.name for item in inputs]
        if len(group) == len(names) and all(map(_POSITIONAL.fullmatch, group)):
            return dict(zip(names, group.values(), strict=True))
        if set(group) != set(names):
            raise _bad(f"The samples are named {list(group)}, but the inputs are {names}.")
        return group


def _converted(array: Array, item: Input) -> Array:
    converted = array.astype(item.element_type, order="C")
    both_floats = array.dtype.kind == converted.dtype.kind == "f"
    if not both_floats and not np.array_equal(array, converted):
        raise _bad(f"The {array.dtype} sample of '{item.name}' does not fit {item.element_type}.")
    return converted


def _unstacked(feed: dict[str, Array], inputs: Sequence[Input], earlier: int) -> list[Feed]:
    """Arrays that all have one more axis than their inputs are a stack of samples."""
    stacked = all(feed[item.name].ndim == len(item.shape) + 1 for item in inputs)
    if not stacked or len({len(array) for array in feed.values()}) != 1:
        return [feed]
    count = len(next(iter(feed.values())))
    if earlier + count > (most := in_force().members):
        raise too_large(f"There are more than {most:,} samples, which is the limit.", "MAX_MEMBERS")
    return [{name: array[index, ...] for name, array in feed.items()} for index in range(count)]


def _check_range(feed: Feed, shapes: ShapeRange) -> None:
    sizes: dict[Dimension, int] = {}
    for item in shapes.inputs:
        shape = feed[item.name].shape
        fits = len(shape) == len(item.shape) and all(
            least <= size <= most
            for size, (least, _, most) in zip(shape, item.ranges(), strict=True)
        )
        if not fits:
            raise Refusal(
                Code.BAD_SAMPLES,
                f"A sample of '{item.name}' is {list(shape)}, outside the spec's range of "
                f"{item.smallest} to {item.largest}.",
                "Widen the range with min_shape and max_shape, or leave that sample out.",
                _LAYOUT,
            )
        for size, axis in zip(shape, shapes.axes[item.name], strict=True):
            if isinstance(axis, Dimension) and sizes.setdefault(axis, size) != size:
                raise Refusal(
                    Code.BAD_SAMPLES,
                    f"One sample has both {sizes[axis]} and {size} for the dimension {axis.name}.",
                    "Axes with the same range are one dimension. Use `axes` to set them apart.",
                )


def _bad(cause: str) -> Refusal:
    return Refusal(Code.BAD_SAMPLES, cause, _LAYOUT)
