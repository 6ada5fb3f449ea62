"""The modelkiln-client command. Results go to standard output, and progress to standard error."""

from __future__ import annotations

import io
import json
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from modelkiln_client import specs, text
from modelkiln_client.arguments import parser, spec_of
from modelkiln_client.client import Client
from modelkiln_client.destination import Destination
from modelkiln_client.errors import DiskFull, ModelkilnError
from modelkiln_client.progress import Progress

_TO_MEND_HERE = (ValueError, FileNotFoundError, NotADirectoryError, IsADirectoryError, DiskFull)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a report quotes source, in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    # CI stops a step with SIGTERM, which would otherwise leave a download's parts behind.
    previous = signal.signal(signal.SIGTERM, _stop)
    try:
        output, status = _run(arguments)
    except (ModelkilnError, OSError, ValueError) as error:
        print(f"error: {text.lines(error)}", file=sys.stderr)
        return 2 if isinstance(error, _TO_MEND_HERE) else 1
    except KeyboardInterrupt:
        print("Interrupted. A job that was submitted goes on.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(output.rstrip("\n"))
    return status


def _stop(number: int, _frame: object) -> NoReturn:
    raise SystemExit(128 + number)


def _run(arguments: Namespace) -> tuple[str, int]:
    command = arguments.command
    key = arguments.key_file and arguments.key_file.read_text(encoding="utf-8-sig")
    if arguments.key_file and not key.strip():
        raise ValueError(f"{arguments.key_file} is empty.")
    progress = Progress(sys.stderr, quiet=arguments.quiet, logs=getattr(arguments, "logs", False))
    with Client(arguments.url, key, retries=arguments.retries) as client, progress:
        if command == "cancel":
            return text.line(client.cancel(arguments.job).status), 0
        if command == "download":
            files = client.download(arguments.job, arguments.out, on_transfer=progress.on_transfer)
            return "\n".join(map(text.line, files.values())), 0
        spec = None if command == "wait" else spec_of(arguments)
        if command == "convert":
            inputs = (arguments.model, arguments.spec, arguments.samples)
            destination = Destination(arguments.out, inputs)
            destination.check(specs.results_of(spec))
        job_id = arguments.job if command == "wait" else _submit(client, arguments, spec, progress)
        if command == "submit":
            return text.line(job_id), 0
        job = client.wait(
            job_id, timeout=arguments.timeout, check=False, on_event=progress.on_event
        )
        succeeded = job.status == "succeeded"
        if command == "convert" and succeeded:
            client._download(job, destination, None, progress.on_transfer)
            progress.say(f"Saved in {arguments.out}")
        elif job.artifacts:
            progress.say(f"For its files, run: modelkiln-client download {job.id}")
        report = json.dumps(job.report, indent=2) if arguments.json else client.report(job)
        return report, 0 if succeeded else 1


def _submit(
    client: Client, arguments: Namespace, spec: dict[str, Any] | Path | None, progress: Progress
) -> str:
    job = client.submit(
        arguments.model,
        spec=spec,
        samples=arguments.samples or False,
        idempotency_key=arguments.idempotency_key,
        on_transfer=progress.on_transfer,
    )
    progress.say(f"{'job':9} {client.url}/jobs/{job.id}")
    return job.id
