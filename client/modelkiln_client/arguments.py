"""The command line's flags."""

from __future__ import annotations

import argparse
import math
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from modelkiln_client import specs, text

_FIELDS = ("target", "precision", "bundles", "tensorrt_release", "component", "name")
_DESCRIPTION = """\
Converts a model on a modelkiln service. It needs the service's address in
`MODELKILN_URL`, and a key in `MODELKILN_KEY` or else `MODELKILN_ADMIN_KEY`.
Results go to standard output, and progress goes to standard error."""
_EXIT_STATUSES = """\
exit status:
  0         The command succeeded.
  1         The job failed, was cancelled or outlasted `--timeout`, or a
            request or a download failed.
  2         The call is wrong, a file of yours is in the way, or the disk is full.
  130, 143  Ctrl-C or SIGTERM stopped the command. The job goes on."""
_COMMANDS = {
    "convert": (
        "submit a model, follow its job, and download the results",
        "Submits a model, follows its job to the end, and prints the report. If the job succeeds, "
        "its artifacts and `report.json` are downloaded into `--out`.",
    ),
    "submit": (
        "submit a model, and print its job's id",
        "Uploads a model and prints the id of its job, without waiting for the conversion.",
    ),
    "wait": (
        "follow a job to its end, and print its report",
        "Follows a job until it ends, and prints its report.",
    ),
    "download": (
        "download the results of a job that has ended",
        "Downloads the artifacts and `report.json` of a job that has ended, checks their hashes, "
        "and prints their paths. It works for a failed job too. It replaces an earlier result in "
        "`--out`, but never a file that you made or edited.",
    ),
    "cancel": (
        "stop a job",
        "Asks a job to stop unless it has ended, and prints its status. A queued job ends at once, "
        "and a running one within seconds.",
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(text.line(message))


def parser() -> argparse.ArgumentParser:
    root = _Parser(
        prog="modelkiln-client",
        description=_DESCRIPTION,
        epilog=_EXIT_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, description) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=description)
        add = command.add_argument
        if name in ("convert", "submit"):
            _add_submission(command)
        else:
            add("job", metavar="JOB", help="the job's id")
        if name in ("convert", "download"):
            add(
                "--out",
                type=Path,
                default=Path("out"),
                metavar="DIR",
                help="the folder for the results (default: `out`)",
            )
        if name in ("convert", "wait"):
            add(
                "--timeout",
                type=_seconds,
                metavar="SECONDS",
                help="stop waiting after this long, which does not cancel the job",
            )
            add("--logs", action="store_true", help="also show what the stages print")
            add("--json", action="store_true", help="print the report as JSON")
        add("--url", help="the service's address (default: `MODELKILN_URL`)")
        add(
            "--key-file",
            type=Path,
            metavar="FILE",
            help="read the key from this file, instead of `MODELKILN_KEY`",
        )
        add(
            "--retries",
            type=int,
            default=8,
            metavar="N",
            help="how many times in a row a failed request is tried again (default: 8)",
        )
        add("--quiet", action="store_true", help="show no progress")
    return root


def _add_submission(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", type=Path, metavar="MODEL", help="a model's file, or a Hugging Face folder")
    add(
        "--input",
        action="append",
        metavar="NAME:SHAPE[:DTYPE]",
        help="one input, as in `x:1x3x224x224:float32`; repeat it for each input, in order",
    )
    add(
        "--axis",
        action="append",
        type=partial(_pair, form="NAME=MIN:MAX"),
        metavar="NAME=MIN:MAX",
        help="the range of a dynamic axis that the model names; repeat it for each axis",
    )
    add(
        "--spec",
        type=Path,
        metavar="FILE",
        help="a spec, as JSON or YAML. It must be JSON if other flags add to it",
    )
    add(
        "--samples",
        type=Path,
        metavar="FILE",
        help="real inputs to test and calibrate with, as `.npz`, `.npy` or from `torch.save`",
    )
    add(
        "--target",
        help="what to build: `tensorrt`, `onnx`, `executorch` or `dlc` (default: `tensorrt`)",
    )
    add(
        "--precision",
        help="the precision to convert to: `fp32`, `fp16`, `bf16`, `int8` or `fp8` (default: "
        "`fp32`)",
    )
    add(
        "--bundles", help="the bundles to make for deploying: `device`, `triton` or `device,triton`"
    )
    add(
        "--tensorrt-release",
        metavar="NAME",
        help="make a device bundle for this release of TensorRT or JetPack, such as `8.6` or "
        "`jetpack-6.1`",
    )
    add("--component", help="the part of a Hugging Face model to convert: `encoder` or `decoder`")
    add("--name", metavar="TEXT", help="the job's name (default: the file's name)")
    add(
        "--label",
        action="append",
        type=partial(_pair, form="KEY=VALUE"),
        metavar="KEY=VALUE",
        help="a label to find the job by; repeat it for each label",
    )
    add(
        "--idempotency-key",
        metavar="TEXT",
        help="a later run with the same key, model and spec gets the same job instead of a new one",
    )


def spec_of(arguments: argparse.Namespace) -> dict[str, Any] | Path | None:
    """A file that no flag adds to is sent as it is, so it may be in any form."""
    flags = {"inputs": arguments.input, **{field: getattr(arguments, field) for field in _FIELDS}}
    flags = {field: value for field, value in flags.items() if value is not None}
    file: Path | None = arguments.spec
    if not (flags or arguments.label or arguments.axis):
        return file
    fields = specs.fields_of(file)
    if arguments.input and fields.get("inputs"):
        raise ValueError(f"{file} has inputs already, so --input cannot be used with it.")
    for field, pairs in (("labels", arguments.label), ("axes", arguments.axis)):
        if pairs:
            flags[field] = {**(fields.get(field) or {}), **dict(pairs)}
    return {**fields, **flags}


def _pair(given: str, form: str) -> tuple[str, str]:
    key, equals, value = given.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"write it as {form}")
    return key, value


def _seconds(given: str) -> float:
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise argparse.ArgumentTypeError("must be a number of seconds, 0 or more")
    return seconds
