"""The user's own test inputs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError

import numpy as np
from pydantic import ValidationError

from modelkiln.contracts.codes import Code
from modelkiln.contracts.dimensions import ShapeRange, shapes_of
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.limits import in_force, too_large
from modelkiln.contracts.parsing import field_errors
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.graph.feeds import Feed
from modelkiln.sources.sample_files import arrays_in
from modelkiln.sources.stored_arrays import Sample, StoredArray

_NUMBERED = re.compile(r"(\d+)/(.+)")
_POSITIONAL = re.compile(r"arr_\d+")
_LAYOUT = (
    "Save one array for each input, under its name: numpy.savez('samples.npz', image=array). "
    "For several samples, name the arrays '0/image', '1/image' and so on, or stack them along a "
    "new first axis."
)


class Samples:
    def __init__(self, path: Path) -> None:
        try:
            arrays = arrays_in(path)
        except Refusal:
            raise
        except Exception as error:
            why = "it holds a pickled object" if isinstance(error, UnpicklingError) else gist(error)
            cause = f"The samples are not arrays in an .npz or .npy file, or saved tensors: {why}"
            raise _bad(cause) from error
        groups: dict[str, dict[str, StoredArray]] = {}
        for key, array in arrays.items():
            if array.dtype.kind not in "biuf":
                raise _bad(f"The sample '{key}' is not an array of real numbers.")
            numbered = _NUMBERED.fullmatch(key)
            number, name = numbered.groups() if numbered else ("", key)
            if not 0 < len(name) < 256 or not name.isprintable():
                raise _bad(f"{key[:80]!r} cannot be the name of an input.")
            _check_numbers(key, array)
            groups.setdefault(number, {})[name] = array
        if not groups:
            raise _bad("The samples file holds no arrays.")
        self._groups = [*map(_in_order, groups.values())]
        self._prefixes = [number and f"{number}/" for number in groups]
        for number, group in groups.items():
            if odd := sorted(group.keys() ^ self._groups[0].keys()):
                cause = f"The samples do not all have the same arrays: '{number}' "
                raise _bad(cause + f"{'has' if odd[0] in group else 'lacks'} '{odd[0]}'.")

    def as_inputs(
        self, models_names: Sequence[str], ranks: Sequence[int | None] = ()
    ) -> list[Input]:
        """Inputs that span the samples' shapes and values. The model's `ranks` tell a stack."""
        keys = list(self._groups[0])
        # Named as the model's arguments, or their parts, they go in the model's order.
        roots = list(dict.fromkeys(name.partition(".")[0] for name in models_names))
        if all(key.partition(".")[0] in roots for key in keys):
            keys.sort(key=lambda key: roots.index(key.partition(".")[0]))
        positional = all(map(_POSITIONAL.fullmatch, keys)) and len(keys) == len(models_names)
        names = models_names if positional else keys
        stacked = [len(self._groups[0][key].shape) - 1 for key in keys] == list(ranks)
        return [self._spanning(name, key, stacked) for name, key in zip(names, keys, strict=True)]

    def _spanning(self, name: str, key: str, stacked: bool) -> Input:
        arrays = [group[key] for group in self._groups]
        if len({len(array.shape) for array in arrays}) > 1:
            raise _bad(f"The samples of '{key}' differ in rank.")
        shapes = np.array([array.shape[stacked:] for array in arrays], dtype=np.int64)
        least, most = shapes.min(0).tolist(), shapes.max(0).tolist()
        fields = {"name": name, "shape": list(arrays[0].shape[stacked:])}
        if least != most:
            fields |= {"min_shape": least, "max_shape": most}
        # Random integers must stay among valid indices; random floats need no such care.
        integers = (piece for a in arrays if a.dtype.kind in "iu" for piece in a.pieces())
        if ends := [end.item() for piece in integers for end in (piece.min(), piece.max())]:
            fields |= {"low": min(ends), "high": max(ends)}
        try:
            return Input.model_validate(fields)
        except ValidationError as error:
            fault = field_errors(error.errors())[0]
            cause = f"The sample '{key}' cannot be an input: its {fault.field} {fault.message}."
            raise _bad(cause) from None

    def dtypes(self, inputs: Sequence[Input]) -> dict[str, str]:
        """float64 is numpy's default rather than a choice, so it is read as float32."""
        first = self._by_name(self._groups[0], inputs)
        return {name: a.dtype.name.replace("float64", "float32") for name, a in first.items()}

    def feeds(self, shapes: ShapeRange) -> list[Feed]:
        """Each reads its arrays when they are asked for."""
        samples: list[dict[str, StoredArray]] = []
        for prefix, group in zip(self._prefixes, self._groups, strict=True):
            arrays = self._by_name(group, shapes.inputs)
            for item in shapes.inputs:
                _check_type(arrays[item.name], item, prefix)
            new = _unstacked(
                {i.name: arrays[i.name] for i in shapes.inputs}, shapes.inputs, len(samples), prefix
            )
            _check_range(new[0], shapes, prefix)  # those of a stack have one shape
            samples += new
        dtypes = {item.name: item.array_type for item in shapes.inputs}
        return [Sample(sample, dtypes, position) for position, sample in enumerate(samples)]

    @staticmethod
    def _by_name(group: dict[str, StoredArray], inputs: Sequence[Input]) -> dict[str, StoredArray]:
        names = [item.name for item in inputs]
        if len(group) == len(names) and all(map(_POSITIONAL.fullmatch, group)):
            return dict(zip(names, group.values(), strict=True))
        if set(group) != set(names):
            raise _bad(f"The samples are named {list(group)}, but the inputs are {names}.")
        return group


def _in_order(group: dict[str, StoredArray]) -> dict[str, StoredArray]:
    """arr_0 is the first input, wherever it lies in the file."""
    if not all(map(_POSITIONAL.fullmatch, group)):
        return group
    return {key: group[key] for key in sorted(group, key=lambda key: (len(key), key))}


def _check_numbers(key: str, array: StoredArray) -> None:
    count = sum(int(np.isnan(piece).sum()) for piece in array.pieces() if piece.dtype.kind == "f")
    if count:
        raise Refusal(
            Code.BAD_SAMPLES,
            f"The sample '{key}' has NaN in {count:,} of its places.",
            "Leave that sample out, or fix the code that made it.",
        )


def _check_type(array: StoredArray, item: Input, prefix: str) -> None:
    for piece in array.pieces() if array.dtype != item.array_type else ():
        with np.errstate(over="ignore", invalid="ignore"):
            converted = piece.astype(item.array_type)
        if piece.dtype.kind == converted.dtype.kind == "f":  # rounding is fine, and overflow not
            piece, converted = np.isinf(piece), np.isinf(converted)
        if not np.array_equal(piece, converted):
            raise _bad(
                f"The {array.dtype} sample '{prefix}{item.name}' does not fit {item.element_type}."
            )


def _unstacked(
    feed: dict[str, StoredArray], inputs: Sequence[Input], earlier: int, prefix: str
) -> list[dict[str, StoredArray]]:
    """Arrays that all have one more axis than their inputs are a stack of samples."""
    if not all(len(feed[item.name].shape) == len(item.shape) + 1 for item in inputs):
        return [feed]
    (first, count), *others = ((prefix + name, array.shape[0]) for name, array in feed.items())
    for name, other in others:
        if other != count:
            raise _bad(f"The array '{first}' stacks {count} samples, and '{name}' {other}.")
    if not count:
        raise _bad(f"The array '{first}' is a stack of no samples.")
    if earlier + count > (most := in_force().members):
        raise too_large(f"There are more than {most:,} samples, which is the limit.", "MAX_MEMBERS")
    return [{name: array.row(index) for name, array in feed.items()} for index in range(count)]


def _check_range(feed: dict[str, StoredArray], shapes: ShapeRange, prefix: str) -> None:
    for item in shapes.inputs:
        if not item.holds(shape := feed[item.name].shape):
            multiples = f", in multiples of {item.multiple_of}" * bool(item.multiple_of)
            raise Refusal(
                Code.BAD_SAMPLES,
                f"A sample in '{prefix}{item.name}' is {list(shape)}, outside the spec's range "
                f"of {item.smallest} to {item.largest}{multiples}.",
                "Widen the range with min_shape and max_shape, or leave that sample out.",
                _LAYOUT,
            )
    own = shapes_of(feed)
    for name, wanted in shapes.shapes_at(shapes.sizes_in(own)).items():
        for size, other, axis in zip(own[name], wanted, shapes.names[name], strict=True):
            if size != other:
                raise Refusal(
                    Code.BAD_SAMPLES,
                    f"With '{prefix}{name}', one sample has both {other} and {size} for the "
                    f"dimension {axis}.",
                    "Axes with one name in `axes` are one dimension. Rename one to set them apart.",
                )


def _bad(cause: str) -> Refusal:
    return Refusal(Code.BAD_SAMPLES, cause, _LAYOUT)
