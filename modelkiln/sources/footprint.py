"""Tells a job that cannot fit in its memory so, before the model is loaded."""

from __future__ import annotations

import zipfile

import psutil

from modelkiln.archive.upload import ModelFile
from modelkiln.contracts.codes import Code
from modelkiln.contracts.limits import in_force
from modelkiln.contracts.pretrained import files_of
from modelkiln.contracts.refusal import Refusal

# The least that any job was seen to take, and what is enough, in times the weights. Lowering the
# precision, repairs and the edge targets hold further copies.
LEAST, ENOUGH = 2, 4


def stored_bytes(model: ModelFile) -> int:
    """Of the weights, near enough, from the file's size or its table of contents."""
    if model.kind in ("onnx", "huggingface") or not zipfile.is_zipfile(model.path):
        return sum(file.stat().st_size for file in files_of(model.path))
    with zipfile.ZipFile(model.path) as archive:
        return sum(entry.file_size for entry in archive.infolist())


def check(weights: int) -> None:
    memory = psutil.Process().memory_info()
    held = memory.rss - memory.shared  # by the libraries, which the limit counts too
    if held < (limit := in_force().memory) < held + LEAST * weights:
        raise Refusal(
            Code.OUT_OF_MEMORY,
            f"The model has {weights / 1e9:.3g} GB of weights, and converting it takes "
            f"{LEAST} to {ENOUGH} times that, besides {held / 1e9:.2g} GB for the libraries. "
            f"The job's memory limit is {limit / 1e9:.3g} GB.",
            f"Use a worker with {(held + ENOUGH * weights) / 1e9:.3g} GB for each job, and raise "
            "MODELKILN_JOB_MEMORY there if it is set.",
            "Or convert the model in parts, such as its encoder and its decoder.",
        )
