"""The flags of `modelkiln convert` that make its spec."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

from app.cli.errors import WrongCall
from modelkiln.contracts.parsing import read_fields, validate_spec
from modelkiln.contracts.spec import Spec

_INPUT = re.compile(r"(?P<name>.+?):(?P<shape>\d+(?:x\d+)*|scalar)(?::(?P<dtype>[a-z]\w*))?")


def add_to(convert: argparse.ArgumentParser) -> None:
    convert.add_argument(
        "--input",
        action="append",
        type=_input,
        metavar="NAME:SHAPE[:DTYPE]",
        help="as in x:1x3x224x224:float32; once for each input, in order",
    )
    convert.add_argument("--spec", type=Path, metavar="FILE", help="a spec, as JSON")
    convert.add_argument("--target", help="tensorrt or onnx; replaces the spec's")


def spec_from(options: argparse.Namespace) -> Spec:
    fields = read_fields(options.spec.read_bytes()) if options.spec else {}
    if options.input and fields.get("inputs") is not None:
        raise WrongCall(f"{options.spec} has inputs too; give them there or with --input")
    flags = {"inputs": options.input, "target": options.target}
    return validate_spec(fields | {name: value for name, value in flags.items() if value})


def _input(text: str) -> dict[str, Any]:
    if not (match := _INPUT.fullmatch(text)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME:SHAPE[:DTYPE], as in x:1x3x224x224:float32. "
            "For a free axis, give min_shape and max_shape with --spec."
        )
    shape = [] if match["shape"] == "scalar" else [int(n) for n in match["shape"].split("x")]
    return {"name": match["name"], "shape": shape, "dtype": match["dtype"]}
