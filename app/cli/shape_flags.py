"""trtexec's flags for shapes, read into the spec's inputs."""

from __future__ import annotations

import argparse
import re
from typing import Any

from app.cli.errors import WrongCall
from modelkiln.contracts import notation

_FLAGS = {
    "minShapes": "the minimum shape of each input's range, as in `x:1x3x64x64,y:1x10`",
    "optShapes": "the usual shape of each input, which the engine is tuned for (default: the "
    "maximum shape)",
    "maxShapes": "the maximum shape of each input's range",
    "shapes": "the usual shapes of the inputs that `--optShapes` does not name",
}
_BETWEEN_INPUTS = re.compile(r",(?=[^,]*:)")

_Shapes = dict[str, list[int]]


def add_to(convert: argparse.ArgumentParser) -> None:
    for flag, text in _FLAGS.items():
        convert.add_argument(
            f"--{flag}", action="extend", type=_named_shapes, metavar="NAME:SHAPE,...", help=text
        )


def applied(options: argparse.Namespace, inputs: Any) -> Any:
    """`inputs` are those of --input or the spec, not yet checked. The flags add to them by name."""
    least, usual, most, fallback = (_by_name(flag, getattr(options, flag)) for flag in _FLAGS)
    usual |= {name: shape for name, shape in fallback.items() if name not in usual}
    if not (names := list(usual | least | most)):
        return inputs
    items = [{"name": name} for name in names] if inputs is None else _as_fields(inputs)
    known = [item.get("name") for item in items]
    if unknown := [name for name in names if name not in known]:
        raise WrongCall(
            f"a shape is given for {unknown[0]!r}, but the inputs are {', '.join(map(repr, known))}"
        )
    for name in names:
        item: dict[str, Any] = items[known.index(name)]
        for field, shapes in (("shape", usual), ("min_shape", least), ("max_shape", most)):
            if name in shapes:
                _set(item, field, shapes[name])
        if "shape" not in item:
            if name not in least or name not in most:
                raise WrongCall(f"{name!r} has only one end of a range; add it to --optShapes")
            item["shape"] = most[name]
    return items


def _named_shapes(text: str) -> list[tuple[str, list[int]]]:
    try:
        items = [notation.input_fields(part) for part in _BETWEEN_INPUTS.split(text)]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).replace("[:DTYPE]", "")) from None
    for item in items:
        if item["dtype"]:
            raise argparse.ArgumentTypeError("takes no type; give that with --input or --spec")
        if "*" in item["name"]:
            raise argparse.ArgumentTypeError("takes no wildcard; name each input")
    return [(item["name"], item["shape"]) for item in items]


def _by_name(flag: str, pairs: list[tuple[str, list[int]]] | None) -> _Shapes:
    shapes: _Shapes = {}
    for name, shape in pairs or ():
        if shapes.setdefault(name, shape) != shape:
            raise WrongCall(f"--{flag} gives {name!r} two shapes")
        if notation.DYNAMIC in shape:
            raise WrongCall(
                f"--{flag} has -1 for {name!r}, which is not a size; an axis is dynamic where "
                "--minShapes and --maxShapes differ"
            )
    return shapes


def _as_fields(inputs: Any) -> list[dict[str, Any]]:
    try:
        return [
            notation.input_fields(item) if isinstance(item, str) else {**item}
            for item in (inputs if isinstance(inputs, list) else [inputs])
        ]
    except (TypeError, ValueError):
        raise WrongCall("the spec's inputs must be a list, each with a name and a shape") from None


def _set(item: dict[str, Any], field: str, shape: list[int]) -> None:
    """A shape may be given twice only to fill in the sizes that were left as -1."""
    try:
        old = notation.shape(item.get(field))
    except ValueError as error:
        raise WrongCall(f"the {field} of {item['name']!r}: {error}") from None
    if isinstance(old, list) and (
        len(old) != len(shape)
        or any(a not in (b, notation.DYNAMIC, None) for a, b in zip(old, shape, strict=True))
    ):
        raise WrongCall(f"the {field} of {item['name']!r} is given as both {old} and {shape}")
    item[field] = shape
