"""Turns what the caller has into the files and the spec of a job, and sends them."""

from __future__ import annotations

import io
import os
import stat
import sys
import tempfile
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx

from modelkiln_client import pretrained, specs, text
from modelkiln_client.connection import Connection, json_of
from modelkiln_client.examples import Example
from modelkiln_client.values import Job, Transfer

_SLOWEST_STORE = 1_000_000
"""Bytes a second. The service answers only once it has copied the files to its store."""


def submit(
    connection: Connection,
    model: object,
    example_inputs: object,
    spec: Mapping[str, Any] | str | os.PathLike[str] | None,
    samples: str | os.PathLike[str] | bool,
    save_as: str,
    idempotency_key: str | None,
    on_transfer: Callable[[Transfer], object],
) -> Job:
    key = uuid.uuid4().hex if idempotency_key is None else idempotency_key
    if not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise ValueError("An idempotency key must be printable ASCII, with no space around it.")
    with ExitStack() as stack:
        files = {} if isinstance(samples, bool) else {"samples": Path(samples)}
        if isinstance(model, (str, os.PathLike)) and example_inputs is None:
            files["model"] = Path(model)
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="modelkiln-")))
            spec = specs.fields_of(spec)
            files["model"], example = _prepare(model, example_inputs, spec, save_as, folder)
            if example is not None and samples is True:
                names = [item["name"] for item in spec.get("inputs") or ()]
                files["samples"] = folder / "samples.npz"
                example.save(files["samples"], names or list(example.tensors))
        if files["model"].is_dir():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="modelkiln-")))
            files["model"] = pretrained.packed(files["model"], folder)
        # The spec goes first, so that the service checks it before it stores a model. Each file is
        # opened once, so that a retry sends the same one even if a new checkpoint took its name.
        name = text.line(Path(spec).name) if isinstance(spec, (str, os.PathLike)) else "spec"
        form: list[tuple[str, Any]] = [("spec", (name, specs.encoded(spec)))]
        patience = connection.timeout
        for field, path in files.items():
            upload = stack.enter_context(_Upload(path, on_transfer))
            patience += upload.size / _SLOWEST_STORE
            form.append((field, (text.line(path.name), upload, "application/octet-stream")))
        reply = connection.request(
            "POST",
            "/v1/jobs",
            files=form,
            headers={"Idempotency-Key": key},
            timeout=httpx.Timeout(connection.timeout, read=patience),
        )
    return Job.of(json_of(reply))


def _prepare(
    model: object, example_inputs: object, spec: dict[str, Any], save_as: str, folder: Path
) -> tuple[Path, Example | None]:
    """Adds what the example tells to `spec`."""
    if isinstance(model, (str, os.PathLike)):
        example = _usable(Example.of(example_inputs, None))
        if example.constants.keys() & example.positional.keys():
            raise ValueError("With a file, name the arguments that are not tensors: pass a dict.")
        if spec.get("inputs"):
            spec["inputs"] = example.inputs(spec["inputs"])
        spec["constants"] = {**example.constants, **(spec.get("constants") or {})}
        return Path(model), example
    if "torch" not in sys.modules:  # then this is no module, and torch may not even be installed
        raise TypeError(f"The model must be a path or a torch module, not {type(model).__name__}.")
    from modelkiln_client.saving import choosing

    model = choosing.unwrapped(model)
    call = None
    if example_inputs is not None:
        signature = choosing.signature(model, spec.get("method", "forward"))
        call = _usable(Example.of(example_inputs, signature))
        spec["inputs"] = call.inputs(spec.get("inputs"))
    return choosing.save(model, call, spec, save_as, folder), call


def _usable(example: Example) -> Example:
    if not example.tensors:
        raise ValueError("The example inputs hold no tensor.")
    return example


class _Upload(io.FileIO):
    def __init__(self, path: Path, on_transfer: Callable[[Transfer], object]) -> None:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe could not be read again for a retry
            raise ValueError(f"{path} is not a file.")
        super().__init__(path)
        self._label, self._on_transfer = path.name, on_transfer
        self.size = os.fstat(self.fileno()).st_size

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        if chunk:
            self._on_transfer(Transfer("upload", self._label, self.tell(), self.size))
        return chunk
