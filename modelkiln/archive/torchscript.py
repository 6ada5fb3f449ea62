"""Reads the parts of a TorchScript archive that loading it does not give."""

from __future__ import annotations

import io
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.archive.kind import members

STRING_LITERAL = r'"(?:[^"\\\n]|\\.)*"'
"""As torch prints one in archived code. What a string says is no sign of what the code does."""

_STORAGE_TYPES = {
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "DoubleStorage": "float64",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}


@dataclass(frozen=True)
class TracedTensor:
    dtype: str
    shape: tuple[int, ...]


def is_code(name: str) -> bool:
    return name.startswith("code/") and name.endswith(".py")


def code_files(path: Path) -> dict[str, str]:
    with zipfile.ZipFile(path) as archive:
        return {
            name: archive.read(info).decode(errors="replace")
            for name, info in members(archive).items()
            if is_code(name)
        }


def code_of(path: Path) -> str:
    """All the archived code, the user's files first."""
    files = code_files(path)
    order = sorted(files, key=lambda name: name.startswith("code/__torch__/torch"))
    return "\n".join(f"# {name}\n{files[name]}" for name in order)


def traced_arguments(path: Path, method: str) -> list[Any]:
    """The arguments that a trace recorded, with a TracedTensor for each tensor."""
    with zipfile.ZipFile(path) as archive:
        info = members(archive).get("traced_inputs.pkl")
        if info is None:
            return []
        try:
            recorded = ShapesOnly(io.BytesIO(archive.read(info))).load()
        except pickle.UnpicklingError:
            return []
    return list(recorded[method]) if method in recorded else []


class ShapesOnly(pickle.Unpickler):
    """Resolves no real class, so the pickle can run nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        if name == "_rebuild_tensor_v2":
            return lambda dtype, _offset, shape, *_: TracedTensor(dtype, tuple(shape))
        if module == "torch.jit._pickle":
            return lambda value, *_: value
        if name == "OrderedDict":
            return OrderedDict
        raise pickle.UnpicklingError(f"{module}.{name}")

    def persistent_load(self, pid: Any) -> Any:
        return pid[1]
