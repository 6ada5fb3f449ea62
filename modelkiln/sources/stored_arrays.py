"""The arrays of an .npz file, read when used, so that any number of them takes no memory."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from modelkiln.graph.feeds import Array

_PIECE = 1 << 20


@dataclass(frozen=True)
class StoredArray:
    file: IO[bytes]
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def row(self, index: int) -> StoredArray:
        step = math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, start=self.start + index * step, shape=self.shape[1:])

    def read(self) -> Array:
        array = np.empty(math.prod(self.shape), self.dtype)
        for first, piece in zip(range(0, array.size, _PIECE), self.pieces(), strict=True):
            array[first : first + _PIECE] = piece
        return array.reshape(self.shape)

    def pieces(self) -> Iterator[Array]:
        """Its values in order, a million at a time."""
        count, width = math.prod(self.shape), self.dtype.itemsize
        for first in range(0, count, _PIECE):
            size, start = min(_PIECE, count - first) * width, self.start + first * width
            yield np.frombuffer(os.pread(self.file.fileno(), size, start), self.dtype)


@dataclass(frozen=True, eq=False)
class Sample(Mapping[str, Array]):
    arrays: Mapping[str, StoredArray]
    dtypes: Mapping[str, str]
    position: int

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name].read().astype(self.dtypes[name], copy=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)


def unpack(path: Path) -> dict[str, StoredArray]:
    """Into one nameless file, since a zip's members can only be read from their start."""
    file, arrays = tempfile.TemporaryFile(), {}  # noqa: SIM115  (it closes with its last array)
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as member:
                arrays[entry.filename.removesuffix(".npy")] = _copied(member, entry.filename, file)
    file.flush()
    return arrays


def _copied(member: IO[bytes], name: str, file: IO[bytes]) -> StoredArray:
    is_first_format = npy.read_magic(member) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_format else npy.read_array_header_2_0
    shape, is_transposed, dtype = read_header(member)
    start = file.tell()
    if dtype.kind not in "biuf":
        return StoredArray(file, start, shape, dtype)
    if is_transposed:
        file.write(np.frombuffer(member.read(), dtype).reshape(shape, order="F").tobytes())
    shutil.copyfileobj(member, file)
    if min(shape, default=0) < 0 or file.tell() - start < math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{name} is cut short")
    return StoredArray(file, start, shape, dtype)
