"""Formats that are zip archives, and no mere container of a model."""

from __future__ import annotations

import io
import zipfile

from modelkiln.archive.kind import ZIP_DAMAGE, ZIP_MAGIC, is_compiled_package, members
from modelkiln.archive.pickles import outline
from modelkiln.archive.wrong import checkpoints, tensorflow, weights
from modelkiln.archive.wrong.advice import (
    FROM_THE_SOURCE,
    OR_TRACE,
    SCRIPT,
    counted,
    damaged,
    listed,
    unrecognised,
    with_code,
)
from modelkiln.archive.wrong.by_magic import AS_SAMPLES
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

_WEIGHT_NAMES = ("weight", "bias", "kernel")


def recognise(suspect: Suspect) -> Refusal | None:
    """None for a zip that only holds other files."""
    if not suspect.head.startswith(ZIP_MAGIC):
        return None
    try:
        with zipfile.ZipFile(suspect.path) as archive:
            return _by_members(suspect, archive)
    except UnicodeDecodeError as error:
        return Refusal(
            Code.DAMAGED_FILE,
            f"{suspect.subject} is a zip archive with a member whose name is marked as UTF-8, and "
            f"is not: {error.object[:80]!r}.",
            "torch names the members after the file that it saves to, so renaming the file does "
            "not help. Save it again under a name in ASCII or UTF-8.",
        )
    except ZIP_DAMAGE as error:
        what = "one that torch wrote" if _starts_as_torchs(suspect.head) else "a zip archive"
        return damaged(
            suspect,
            f"starts as {what}, but is cut short or damaged: its {suspect.size:,} bytes cannot "
            "be read as a whole zip archive.",
            detail=error,
        )


def _starts_as_torchs(head: bytes) -> bool:
    return b"ZZZZ" in head[:512]  # how torch pads a member's header


def _by_members(suspect: Suspect, archive: zipfile.ZipFile) -> Refusal | None:
    names, paths = members(archive), archive.namelist()
    if "data.pkl" in names and names.keys() & {"version", ".data/version"}:
        with archive.open(names["data.pkl"]) as member:
            data = io.BytesIO(member.read(checkpoints.MOST_PICKLE_BYTES))
        return checkpoints.explain(suspect, outline(data), by_torch=True)
    if ".data/extern_modules" in names:
        return _package(suspect, [name for name in names if name.endswith(".pkl")])
    if is_compiled_package(names):
        return Refusal(
            Code.FOREIGN_MODEL,
            f"{suspect.subject} is an AOTInductor package. It holds compiled code, and not the "
            "exported program.",
            with_code(
                "Save the program that you gave to aoti_compile_and_package, and upload that:",
                'torch.export.save(program, "exported.pt2")',
            ),
            FROM_THE_SOURCE,
        )
    if {"config.json", "metadata.json", "model.weights.h5"} <= set(paths):
        return tensorflow.keras(suspect, "a Keras model (.keras), as TensorFlow saves", ".keras")
    if paths and all(path.endswith(".npy") for path in paths):
        return _arrays(suspect, [path.removesuffix(".npy") for path in paths])
    return None


def _package(suspect: Suspect, pickles: list[str]) -> Refusal:
    package, _, resource = (pickles or ["model/model.pkl"])[0].rpartition("/")
    return Refusal(
        Code.PICKLED_MODULE,
        f"{suspect.subject} was written by torch.package. It holds pickles and Python source, "
        "which are not run here.",
        with_code(
            "If you trust the file, load it, and upload scripted.pt:",
            "import torch",
            f"package = torch.package.PackageImporter({suspect.name('model.pt')!r})",
            f"model = package.load_pickle({package.replace('/', '.')!r}, {resource!r})",
            SCRIPT,
        ),
        OR_TRACE,
    )


def _arrays(suspect: Suspect, keys: list[str]) -> Refusal:
    cause = f"{suspect.subject} is a NumPy .npz of {counted(len(keys), 'array')} ({listed(keys)})."
    if not any(key.endswith(_WEIGHT_NAMES) for key in keys):
        return unrecognised(cause, AS_SAMPLES)
    loading = [
        "import numpy",
        f"arrays = numpy.load({suspect.name('model.npz')!r})",
        "weights = {name: torch.from_numpy(array) for name, array in arrays.items()}",
    ]
    return weights.refusal(cause, keys, loading)
