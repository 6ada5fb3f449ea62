"""The command line's grammar."""

from __future__ import annotations

import argparse
import re
from importlib.metadata import version
from pathlib import Path

from app.cli import help_texts, key_flags, spec_flags
from app.cli.errors import WrongCall
from modelkiln.contracts.pretrained import CONFIG, files_of

_MODEL = "a TorchScript, `.pt2` or ONNX file, a Hugging Face folder, or a zip or tar of one"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="modelkiln",
        description="Turns PyTorch models into verified ONNX files and TensorRT engines.",
    )
    top.add_argument(
        "--version",
        action="version",
        version=f"modelkiln {version('modelkiln')}",
        help="print the version and exit",
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_local_jobs(commands)
    _add_service(commands)
    _add_operations(commands)
    return top


def _add_local_jobs(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    convert = help_texts.CONVERT.add_to(commands)
    convert.add_argument("model", type=Path, metavar="MODEL", help=_MODEL)
    convert.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the folder for the results"
    )
    spec_flags.add_to(convert)
    convert.add_argument(
        "--samples",
        type=Path,
        metavar="FILE",
        help="real inputs to test and calibrate with, as `.npz`, `.npy` or from `torch.save`",
    )
    convert.add_argument(
        "--json", action="store_true", help="print the report as JSON, and nothing else"
    )

    inspect = help_texts.INSPECT.add_to(commands)
    inspect.add_argument("model", type=Path, metavar="MODEL", help=_MODEL)
    inspect.add_argument(
        "--method",
        default="forward",
        metavar="NAME",
        help="the TorchScript method to describe (default: `%(default)s`)",
    )
    inspect.add_argument("--json", action="store_true", help="print the inspection as JSON")

    validate = help_texts.VALIDATE.add_to(commands)
    validate.add_argument(
        "folder",
        type=Path,
        metavar="DIR",
        help="a folder that `modelkiln convert` or `modelkiln-client download` wrote",
    )
    validate.add_argument(
        "--rebuild",
        type=Path,
        metavar="FILE",
        help="build a new engine for this GPU, check that one instead, and save it as `FILE` if it "
        "passes; `FILE` must not be a link or one of the job's own files",
    )
    validate.add_argument(
        "--json",
        action="store_true",
        help="print the report as JSON, with the new checks and measurements",
    )

    explain = help_texts.EXPLAIN.add_to(commands)
    explain.add_argument(
        "code", nargs="?", metavar="CODE", help="a code from a report, such as `timed-out`"
    )


def _add_service(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    serve = help_texts.SERVE.add_to(commands)
    serve.add_argument(
        "--host", help="the address to listen on (default: `MODELKILN_HOST`, or 127.0.0.1)"
    )
    serve.add_argument(
        "--port",
        type=int,
        help="the port to listen on; 0 takes a free one (default: `MODELKILN_PORT`, or 8000)",
    )
    serve.add_argument("--no-worker", action="store_true", help="start no worker")

    worker = help_texts.WORKER.add_to(commands)
    worker.add_argument(
        "--pool",
        type=_pool,
        default="default",
        metavar="NAME",
        help="the pool whose jobs it takes; give each kind of GPU and TensorRT a pool of its own "
        "(default: `%(default)s`)",
    )

    for service in (serve, worker):
        service.add_argument(
            "--concurrency",
            type=int,
            metavar="N",
            help="how many jobs the worker runs at a time (default: `MODELKILN_CONCURRENCY`, or 1)",
        )
        service.add_argument("--data-dir", type=Path, metavar="DIR", help=help_texts.DATA_DIR)
        service.add_argument(
            "--json",
            action="store_true",
            help="log one JSON object per line, with `time`, `level`, `message` and, in a line "
            "about a job, its id as `job`",
        )

    key_flags.add_to(help_texts.KEYS.add_to(commands))


def _add_operations(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    login_link = help_texts.LOGIN_LINK.add_to(commands)

    doctor = help_texts.DOCTOR.add_to(commands)
    doctor.add_argument(
        "--json",
        action="store_true",
        help="print JSON, as `{ok, findings: [{check, status, detail, fix}]}`",
    )
    doctor.add_argument(
        "--skip-machine", action="store_true", help="leave out the checks that load torch"
    )

    self_test = help_texts.SELF_TEST.add_to(commands)
    self_test.add_argument(
        "--json",
        action="store_true",
        help="print JSON, as `{ok, steps: [{place, name, status, detail, fix}]}`",
    )
    self_test.add_argument(
        "--data-dir",
        type=Path,
        metavar="DIR",
        help="test the GPU's lock on this folder's file system",
    )
    self_test.add_argument(
        "--save",
        type=Path,
        metavar="FILE",
        help="do not run the test, but save it as one new file to run on another machine",
    )

    migrate = help_texts.MIGRATE.add_to(commands)
    migrate.add_argument(
        "--create-bucket",
        action="store_true",
        help="also create the store's bucket or folder, unless it exists",
    )

    backup, restore = help_texts.BACKUP.add_to(commands), help_texts.RESTORE.add_to(commands)
    for copying in (backup, restore):
        copying.add_argument("folder", type=Path, metavar="DIR", help="the backup's folder")
        copying.add_argument(
            "--skip-lost",
            action="store_true",
            help="leave out the files that are lost or damaged, instead of failing",
        )
    restore.add_argument(
        "--secret-key",
        type=Path,
        metavar="FILE",
        help="the old service's secret key; a backup with encrypted secrets needs it, unless it is "
        "in `MODELKILN_SECRET_KEY` or in the store",
    )

    secret_key = help_texts.SECRET_KEY.add_to(commands)
    for forgetting, needs in ((restore, ""), (secret_key, "; stop the service first")):
        forgetting.add_argument(
            "--forget-secrets",
            action="store_true",
            help="if the secret key is lost, drop every hook, delivery, subscription and callback, "
            f"and cancel the jobs that wait for a download{needs}",
        )
    for command in (migrate, doctor, backup, restore, login_link, secret_key):
        command.add_argument("--data-dir", type=Path, metavar="DIR", help=help_texts.DATA_DIR)


def check_readable(file: Path) -> None:
    try:
        file.open("rb").close()
    except OSError as error:
        raise WrongCall(f"cannot read {file}: {error.strerror}") from None


def check_model(file: Path) -> None:
    """A model is read more than once, so a pipe will not do."""
    if file.is_dir() and not files_of(file):
        raise WrongCall(f"cannot read {file}: it is a folder, and has no Hugging Face {CONFIG}")
    if file.exists() and not (file.is_file() or file.is_dir()):
        raise WrongCall(f"cannot read {file}: it is not a regular file")
    for each in files_of(file):
        check_readable(each)


def _pool(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise argparse.ArgumentTypeError("use up to 64 letters, digits, - and _")
    return name
