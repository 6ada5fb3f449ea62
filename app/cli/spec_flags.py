"""The flags of `modelkiln convert` that make its spec."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from app.cli import shape_flags
from app.cli.errors import WrongCall
from modelkiln.contracts import notation
from modelkiln.contracts.parsing import SpecLimits, read_file, validate_spec
from modelkiln.contracts.spec import Spec
from modelkiln.contracts.targets import TARGET_FACTS

_FIELDS = ("target", "precision", "bundles", "repairs", "tensorrt_release", "component")


def add_to(convert: argparse.ArgumentParser) -> None:
    convert.add_argument(
        "--input",
        action="append",
        type=_input,
        metavar="NAME:SHAPE[:DTYPE]",
        help="one input, as in `x:1x3x224x224:float32`; repeat it for each input, in order. A "
        "shape may also be written `1,3,224,224` or `scalar`",
    )
    shape_flags.add_to(convert)
    convert.add_argument(
        "--axis",
        action="append",
        type=_axis,
        metavar="NAME=MIN:MAX",
        help="the range of a dynamic axis that the model names, as in `batch_size=1:8`; repeat it "
        "for each axis. `NAME=SIZE` and `NAME=MIN:USUAL:MAX` work too",
    )
    convert.add_argument(
        "--spec",
        type=Path,
        metavar="FILE",
        help="a spec, as JSON or YAML. The flags below replace its fields. If it has `inputs`, "
        "`--input` is refused",
    )
    *others, last = (f"`{target}`" for target in TARGET_FACTS)
    convert.add_argument(
        "--target", help=f"what to build: {', '.join(others)} or {last} (default: `tensorrt`)"
    )
    convert.add_argument(
        "--precision",
        help="the precision to convert to: `fp32`, `fp16`, `bf16`, `int8` or `fp8` (default: "
        "`fp32`)",
    )
    convert.add_argument(
        "--bundles", help="the bundles to make for deploying: `device`, `triton` or `device,triton`"
    )
    convert.add_argument(
        "--repairs", help="which repairs may be made: `safe`, `all` or `none` (default: `safe`)"
    )
    convert.add_argument(
        "--tensorrt-release",
        metavar="NAME",
        help="make a device bundle for this release of TensorRT or JetPack, such as `8.6` or "
        "`jetpack-6.1`",
    )
    convert.add_argument(
        "--component", help="the part of a Hugging Face model to convert: `encoder` or `decoder`"
    )


def spec_from(options: argparse.Namespace, limits: SpecLimits | None = None) -> Spec:
    fields, limits = {}, limits or SpecLimits()
    if options.spec:
        with options.spec.open("rb") as file:
            fields = read_file(str(options.spec), file.read(limits.bytes + 1), limits)
    if options.input and fields.get("inputs") is not None:
        raise WrongCall(f"{options.spec} has inputs too; give them there or with --input")
    inputs = shape_flags.applied(options, options.input or fields.get("inputs"))
    for item in inputs if options.input else ():
        if notation.DYNAMIC in item["shape"] and not {"min_shape", "max_shape"} <= item.keys():
            raise WrongCall(
                f"-1 makes an axis of {item['name']!r} dynamic but gives no range, which an engine "
                "needs; add --minShapes NAME:SHAPE and --maxShapes NAME:SHAPE, or give a fixed size"
            )
    flags = {"inputs": inputs} | {name: getattr(options, name, None) for name in _FIELDS}
    if axes := getattr(options, "axis", None):
        flags["axes"] = (own if isinstance(own := fields.get("axes"), dict) else {}) | dict(axes)
    return validate_spec(fields | {name: v for name, v in flags.items() if v is not None})


def _axis(text: str) -> tuple[str, str]:
    name, equals, sizes = text.rpartition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError("write it as NAME=MIN:MAX, such as batch_size=1:8")
    return name, sizes


def _input(text: str) -> dict[str, Any]:
    try:
        return notation.input_fields(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
