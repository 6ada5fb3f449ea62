"""The command line's grammar."""

from __future__ import annotations

import argparse
import re
from importlib.metadata import version
from pathlib import Path

from app.cli import key_flags, spec_flags
from app.cli.errors import WrongCall
from modelkiln.contracts.pretrained import CONFIG, files_of

_MODEL = "TorchScript, .pt2, ONNX or a Hugging Face folder; may be in a zip or tar"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="modelkiln",
        description="Turns PyTorch models into verified ONNX files and TensorRT engines.",
    )
    top.add_argument("--version", action="version", version=f"modelkiln {version('modelkiln')}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    serve = commands.add_parser("serve", help="run the API, and by default a worker")
    serve.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=int, help="0 takes a free one (default: 8000)")
    serve.add_argument("--no-worker", action="store_true", help="run the API alone")

    worker = commands.add_parser("worker", help="run one worker")
    worker.add_argument("--pool", type=_pool, default="default", help="(default: %(default)s)")

    for service in (serve, worker):
        service.add_argument("--concurrency", type=int, help="jobs at a time (default: 1)")
        service.add_argument("--data-dir", type=Path, help="(default: ./modelkiln-data)")
        service.add_argument("--json", action="store_true", help="log JSON lines")

    key_flags.add_to(commands.add_parser("keys", help="make, list and revoke the API's keys"))
    _add_operations(commands)

    convert = commands.add_parser(
        "convert",
        help="convert one model, with no service",
        epilog="Exit status: 0 converted, 1 failed with a report, 2 wrong call.",
    )
    convert.add_argument("model", type=Path, help=_MODEL)
    spec_flags.add_to(convert)
    convert.add_argument(
        "--samples", type=Path, metavar="FILE", help="real inputs: .npz, .npy or .pt"
    )
    convert.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the results")
    convert.add_argument("--json", action="store_true", help="print the report, and only that")

    inspect = commands.add_parser(
        "inspect",
        help="say what a model file is, without running it",
        epilog="Exit status: 0 inspected, 1 the file cannot be loaded, 2 wrong call.",
    )
    inspect.add_argument("model", type=Path, help=_MODEL)
    inspect.add_argument(
        "--method", default="forward", metavar="NAME", help="of TorchScript (default: %(default)s)"
    )
    inspect.add_argument("--json", action="store_true", help="print the inspection as JSON")

    validate = commands.add_parser(
        "validate",
        help="check a downloaded job's files, and its engine on this machine's GPU",
        epilog="Exit status: 0 it agrees with the model, 1 it does not or a file is damaged, "
        "2 wrong call, 3 this machine cannot check it.",
    )
    validate.add_argument("folder", type=Path, metavar="DIR", help="report.json and the artifacts")
    validate.add_argument(
        "--rebuild",
        type=Path,
        metavar="FILE",
        help="check a new engine built for this GPU instead, and save it there if it passes",
    )
    validate.add_argument("--json", action="store_true", help="print the report, and only that")

    explain = commands.add_parser(
        "explain",
        help="say what a failure or warning code means, and what to do",
        epilog="Exit status: 0 explained, 2 wrong call or no such code.",
    )
    explain.add_argument("code", nargs="?", metavar="CODE", help="with none, all are listed")
    return top


def _add_operations(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    migrate = commands.add_parser("migrate", help="bring the database's schema up to date")
    migrate.add_argument("--create-bucket", action="store_true", help="unless it is there")

    doctor = commands.add_parser(
        "doctor",
        help="check the set-up, and say what to fix",
        epilog="Exit status: 0 no fault, 1 a fault, 2 wrong call.",
    )
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    doctor.add_argument(
        "--skip-machine", action="store_true", help="leave out the GPU, TensorRT and confinement"
    )

    self_test = commands.add_parser(
        "self-test",
        help="test that a confined job can use this machine's GPU",
        epilog="Exit status: 0 passed, 1 a fault, 2 wrong call, 3 passed only unconfined.",
    )
    self_test.add_argument("--json", action="store_true", help="print the steps as JSON")
    self_test.add_argument("--data-dir", type=Path, help="a folder in which to test the GPU's lock")
    self_test.add_argument(
        "--save", type=Path, metavar="FILE", help="write it as one new file for another machine"
    )

    statuses = "Exit status: 0 done, 1 not done, 2 wrong call or settings."
    backup = commands.add_parser("backup", help="copy the service into a folder", epilog=statuses)
    restore = commands.add_parser(
        "restore", help="load a backup into empty servers", epilog=statuses
    )
    for copying in (backup, restore):
        copying.add_argument("folder", type=Path, metavar="DIR", help="the backup's folder")
        copying.add_argument(
            "--skip-lost", action="store_true", help="go on without files that are lost or damaged"
        )
    restore.add_argument(
        "--secret-key", type=Path, metavar="FILE", help="the key to the backup's secrets"
    )

    login_link = commands.add_parser("login-link", help="print a link that signs the operator in")
    secret_key = commands.add_parser(
        "secret-key", help="print the key that encrypts the secrets of hooks and callbacks"
    )
    for forgetting in (restore, secret_key):
        forgetting.add_argument(
            "--forget-secrets",
            action="store_true",
            help="if the key is lost: delete every hook, subscription and callback",
        )
    for command in (migrate, doctor, backup, restore, login_link, secret_key):
        command.add_argument("--data-dir", type=Path, help="(default: ./modelkiln-data)")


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
