"""Reads samples from an .npz file, from one .npy array, or from what torch.save wrote."""

from __future__ import annotations

import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.format import MAGIC_PREFIX

from modelkiln.archive.kind import members
from modelkiln.archive.sizes import check_zip
from modelkiln.sources.arguments import leaves
from modelkiln.sources.arrays import array_of
from modelkiln.sources.stored_arrays import StoredArray, unpack


def arrays_in(path: Path) -> dict[str, StoredArray]:
    """Gives them under the names that an .npz file would have. Raises what the readers do."""
    with path.open("rb") as file:
        if file.read(len(MAGIC_PREFIX)) == MAGIC_PREFIX:
            return _stored({"arr_0": np.load(path, mmap_mode="r")})
    check_zip(path, "The samples file")
    with zipfile.ZipFile(path) as archive:
        if "data.pkl" not in members(archive):
            return unpack(path)
    with path.open("rb") as file:
        saved = torch.load(file, map_location="cpu", weights_only=True)
    return _stored({name: array_of(tensor) for name, tensor in _named(saved).items()})


def _named(saved: Any) -> dict[str, torch.Tensor]:
    """A list is of samples. One sample is a tensor, a tuple of arguments, or a dict of them."""
    if isinstance(saved, list):
        return {
            f"{n}/{name}": own for n, each in enumerate(saved) for name, own in _one(each).items()
        }
    return _one(saved)


def _one(sample: Any) -> dict[str, torch.Tensor]:
    if isinstance(sample, dict):
        found = {n: leaf for key, part in sample.items() for n, leaf in leaves(part, key).items()}
    else:
        found = {f"arr_{n}": leaf for n, leaf in enumerate(leaves(sample, "").values())}
    if odd := [name for name, leaf in found.items() if not torch.is_tensor(leaf)]:
        raise TypeError(f"'{odd[0]}' is a {type(found[odd[0]]).__name__}, and not a tensor")
    return found


def _stored(arrays: dict[str, Any]) -> dict[str, StoredArray]:
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file, **arrays)
        file.flush()
        return unpack(Path(file.name))
