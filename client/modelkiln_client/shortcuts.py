"""The client's methods as functions, each with a connection of its own."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln_client.client import Client, SaveAs
from modelkiln_client.values import Event, Job, Result, Transfer


def convert(
    module_or_path: object,
    example_inputs: object = None,
    *,
    out: str | os.PathLike[str] = "out",
    spec: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    samples: str | os.PathLike[str] | bool = True,
    save_as: SaveAs = "auto",
    idempotency_key: str | None = None,
    timeout: float | None = None,
    on_event: Callable[[Event], object] | None = None,
    on_transfer: Callable[[Transfer], object] | None = None,
    url: str | None = None,
    key: str | None = None,
) -> Result:
    """Submits a model, waits for its job, and downloads the results into `out`.

    This does `submit`, `wait` and `download` in one call, and takes their arguments. If the job
    fails, it raises `ConversionFailed` and leaves `out` as it was. It checks `out` for files of
    yours before it uploads, and never replaces its own model, spec or samples.

    If the service has no NVIDIA GPU, the engine is built but not run. The result's
    `engine_executed` is then false, and a warning is logged. To make that a failure, put
    `"require_validation": true` in the spec.
    """
    with Client(url, key) as client:
        return client.convert(
            module_or_path,
            example_inputs,
            out=out,
            spec=spec,
            samples=samples,
            save_as=save_as,
            idempotency_key=idempotency_key,
            timeout=timeout,
            on_event=on_event,
            on_transfer=on_transfer,
        )


def submit(
    module_or_path: object,
    example_inputs: object = None,
    *,
    spec: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    samples: str | os.PathLike[str] | bool = True,
    save_as: SaveAs = "auto",
    idempotency_key: str | None = None,
    on_transfer: Callable[[Transfer], object] | None = None,
    url: str | None = None,
    key: str | None = None,
) -> Job:
    """Uploads a model and returns its queued job, so that training can go on.

    Args:
        module_or_path: A torch module, an `ExportedProgram`, the path of a model's file, or the
            path of a Hugging Face folder. Of a folder, only the configs and the safetensors are
            sent.
        example_inputs: One call of the model: a tensor, a tuple of arguments, or a dict of
            arguments by name. For a single argument that is a list or a dict, write `(batch,)`.
            NumPy arrays work in place of tensors.
        spec: A spec, as a dict or the path of a file. With a module or example inputs, the file
            must be plain JSON. An empty file is an error.
        samples: The path of a file of real inputs, or `False` to send none. By default, the
            example's values are sent as a sample.
        save_as: The form to save a module in: `script`, `trace`, `export` or `auto`. If the service
            cannot convert one form, another may work.
        idempotency_key: Every submission has such a key, so a retry makes no second job. Give your
            own to get the same job from a later run. The file must then have the same bytes, which
            a module that is saved again may not have.
        on_transfer: A function to call with a `Transfer` as each file is uploaded.

    Each tensor of the example becomes an input that has its shape and type, and is named after its
    argument. Other arguments become constants of the converted model. The example does not bound an
    input's values: the service finds out which integers the model accepts.

    Shapes are fixed unless the spec gives a shape range. The spec's `inputs` add to the example's,
    by name if they use the arguments' names, and otherwise in order, in which case you must list
    them all. The example must lie in the range, unless you pass `samples=False`.

        spec = {"inputs": [{"min_shape": [1, 3, 224, 224], "max_shape": [16, 3, 224, 224]}]}

    A module is saved from a copy, on the CPU and in eval mode. Your module and the random
    generators of torch, NumPy and `random` are left as they were. The copy runs your forward hooks,
    and shares any attribute that cannot be copied, such as a lock. A module that runs only on a GPU
    cannot be saved this way, so save it yourself and pass the path. `auto` keeps the first of these
    forms that agrees with the module on the example:

    - `script` uses `torch.jit.script`, which keeps branches and loops. It is skipped if the code
      does not compile.
    - `trace` uses `torch.jit.trace`. It is skipped if torch warns that it froze a value.
      `save_as="trace"` accepts that, but the service cannot check what was frozen.
    - `export` uses `torch.export`, with the spec's ranges as dynamic axes. It fails if the code
      branches on data.

    With no example inputs, a model of the transformers library is sent as its folder, which is how
    to send a decoder with a cache. Any other module is then only scripted, and is not compared. A
    `ScriptModule` or an `ExportedProgram` is sent as it is, with any example that it recorded.
    `DataParallel`, `DistributedDataParallel` and `torch.compile` are unwrapped. In distributed
    training, call this from one rank.
    """
    with Client(url, key) as client:
        return client.submit(
            module_or_path,
            example_inputs,
            spec=spec,
            samples=samples,
            save_as=save_as,
            idempotency_key=idempotency_key,
            on_transfer=on_transfer,
        )


def wait(
    job: Job | str,
    *,
    timeout: float | None = None,
    check: bool = True,
    on_event: Callable[[Event], object] | None = None,
    url: str | None = None,
    key: str | None = None,
) -> Job:
    """Waits until a job has ended, and returns it with its report.

    Args:
        timeout: The seconds after which to raise `WaitTimedOut`, which does not cancel the job. By
            default there is no limit.
        check: Whether to raise `ConversionFailed` if the job failed or was cancelled.
        on_event: A function to call with each `Event` of the job.
    """
    with Client(url, key) as client:
        return client.wait(job, timeout=timeout, check=check, on_event=on_event)


def events(
    job: Job | str,
    *,
    after: int = 0,
    timeout: float | None = None,
    url: str | None = None,
    key: str | None = None,
) -> Iterator[Event]:
    """Yields each `Event` of a job once and in order, until the job ends.

    Args:
        after: The id of the event to start after. By default, it starts at the job's first event.
        timeout: The seconds after which to raise `WaitTimedOut`. By default there is no limit.
    """
    with Client(url, key) as client:
        yield from client.events(job, after=after, timeout=timeout)


def download(
    job: Job | str,
    out: str | os.PathLike[str] = "out",
    *,
    names: Sequence[str] | None = None,
    on_transfer: Callable[[Transfer], object] | None = None,
    url: str | None = None,
    key: str | None = None,
) -> dict[str, Path]:
    """Downloads the files of a job that has ended, and returns their paths by name.

    It works for a failed job too.

    Args:
        out: The folder for the artifacts and `report.json`.
        names: Download only these artifacts. No report is then saved, and no other file is replaced
            or removed. The hidden file `.modelkiln-files.json` records them, so that a later
            download may replace them.
        on_transfer: A function to call with a `Transfer` as each file is downloaded.

    Files are streamed to hidden `.part` files and checked against the report's SHA-256. A file that
    differs is fetched up to three times, and the files get their names only once all have passed.
    An error or Ctrl-C removes the parts, and the next download removes those of a process that was
    killed.

    A download replaces only an earlier result, which means the unchanged files that the folder's
    `report.json` lists. It removes those that the new job does not have, so that an old engine
    cannot be mistaken for the new job's. If it needs the name of a link, a folder or a file of
    yours with other content, it raises `InTheWay`.
    """
    with Client(url, key) as client:
        return client.download(job, out, names=names, on_transfer=on_transfer)
