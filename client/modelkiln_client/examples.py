"""Example inputs, as a spec's inputs and constants and as samples. Imports no torch or NumPy."""

from __future__ import annotations

import ctypes
import inspect
import struct
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_NPY_TYPES = {
    **{f"float{bits}": f"f{bits // 8}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits // 8}" for bits in (8, 16, 32, 64)},
    "bfloat16": "f4",  # NumPy lacks it, and float32 holds it exactly
    "uint8": "u1",
    "bool": "b1",
}


@dataclass(frozen=True)
class Example:
    """One call of a model."""

    positional: Mapping[str, Any]
    keywords: Mapping[str, Any]

    @classmethod
    def of(cls, given: Any, signature: inspect.Signature | None) -> Example:
        """With no signature, positions are named as numpy.savez does, which the service knows."""
        values: Sequence[Any]
        if isinstance(given, Mapping):
            values, keywords = (), dict(given)
        else:
            values, keywords = tuple(given) if isinstance(given, (tuple, list)) else (given,), {}
        if signature is None:
            return cls({f"arr_{index}": value for index, value in enumerate(values)}, keywords)
        try:
            bound = signature.bind(*values, **keywords)
        except TypeError as error:
            raise TypeError(
                f"The example inputs do not fit ({', '.join(signature.parameters)}): {error}. For "
                "one argument that is a list or a dict, write (argument,)."
            ) from None
        named = [
            name
            for name, parameter in signature.parameters.items()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
        # Inputs bind by position, so an argument that the call passes over must be spelt out.
        last = max((named.index(name) for name in bound.arguments if name in named), default=0)
        for name in named[:last]:
            bound.arguments.setdefault(name, signature.parameters[name].default)
        names = named + [f"input_{index}" for index in range(len(named), len(bound.args))]
        return cls(dict(zip(names, bound.args)), bound.kwargs)

    @property
    def tensors(self) -> dict[str, Any]:
        """In order, by the dotted names that a spec uses."""
        arguments = {**self.positional, **self.keywords}
        return {name: leaf for name, leaf in leaves(arguments) if is_tensor(leaf)}

    @property
    def constants(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in {**self.positional, **self.keywords}.items()
            if not any(is_tensor(leaf) for _, leaf in leaves(value))
        }

    @property
    def fits_a_spec(self) -> bool:
        """Whether each argument is all tensors, or all values that JSON has."""
        plain = (str, int, float, type(None))
        return all(
            all(is_tensor(leaf) for _, leaf in leaves(value))
            or all(isinstance(leaf, plain) for _, leaf in leaves(value))
            for value in (*self.positional.values(), *self.keywords.values())
        )

    def holding(self, tensors: Sequence[Any]) -> Example:
        """The same call with other tensors."""
        take = iter(tensors).__next__
        return Example(_refilled(self.positional, take), _refilled(self.keywords, take))

    def call(self, model: Callable[..., Any]) -> Any:
        return model(*self.positional.values(), **self.keywords)

    def inputs(self, given: Any) -> list[Any]:
        """The spec's `inputs`, with what they leave out taken from the example."""
        own = [_described(name, tensor) for name, tensor in self.tensors.items()]
        given = [given] if isinstance(given, str) else given or []
        if not isinstance(given, (list, tuple)):
            raise ValueError("The spec's `inputs` must be a list.")
        given = [item if isinstance(item, Mapping) else _from_text(item) for item in given]
        state = [item for item in given if self._is_state(item)]
        given = [item for item in given if not self._is_state(item)]
        by_name = {item.get("name"): item for item in given}
        if len(by_name) == len(given) and by_name.keys() <= self.tensors.keys():
            given = [by_name.get(item["name"], {}) for item in own]
        elif len(given) != len(own):
            raise ValueError(
                f"The example's tensors are {', '.join(self.tensors)}. The spec's `inputs` must "
                "use those names, or list every one in order."
            )
        return [{**described, **item} for described, item in zip(own, given)] + state

    def _is_state(self, item: Mapping[str, Any]) -> bool:
        name = str(item.get("name"))
        return name.startswith("state.") and name not in self.tensors

    def save(self, path: Path, names: Sequence[str]) -> None:
        """As an .npz file. Its dates are fixed, so that an idempotency key fits it again."""
        with zipfile.ZipFile(path, "w") as archive:
            for name, (own, tensor) in zip(names, self.tensors.items()):
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy(own, tensor))


def is_tensor(value: Any) -> bool:
    """NumPy's arrays count too."""
    return hasattr(value, "shape") and hasattr(value, "dtype")


def leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, (Mapping, list, tuple)):
        yield name, tree
        return
    for key, part in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from leaves(part, f"{name}.{key}" if name else str(key))


def _refilled(tree: Any, take: Callable[[], Any]) -> Any:
    if isinstance(tree, Mapping):
        return {key: _refilled(part, take) for key, part in tree.items()}
    if isinstance(tree, (list, tuple)):
        parts = [_refilled(part, take) for part in tree]
        return getattr(tree, "_make", type(tree))(parts)
    return take() if is_tensor(tree) else tree


def _from_text(item: Any) -> dict[str, str]:
    return dict(zip(("name", "shape", "dtype"), str(item).split(":", 2)))


def _dtype(name: str, tensor: Any) -> str:
    dtype = str(tensor.dtype).rpartition(".")[2]
    if dtype not in _NPY_TYPES:
        raise ValueError(f"The example's '{name}' is {dtype}. Use one of {', '.join(_NPY_TYPES)}.")
    return dtype


def _described(name: str, tensor: Any) -> dict[str, Any]:
    return {"name": name, "shape": list(tensor.shape), "dtype": _dtype(name, tensor)}


def _npy(name: str, tensor: Any) -> bytes:
    kind = ("<" if sys.byteorder == "little" else ">") + _NPY_TYPES[_dtype(name, tensor)]
    header = repr({"descr": kind, "fortran_order": False, "shape": tuple(tensor.shape)}).encode()
    header += b" " * (-(len(header) + 11) % 64) + b"\n"
    if _dtype(name, tensor) == "bfloat16":
        tensor = tensor.float() if hasattr(tensor, "float") else tensor.astype("float32")
    if hasattr(tensor, "tobytes"):
        data: bytes = tensor.tobytes()
    else:
        dense = tensor.detach().cpu().contiguous()
        data = ctypes.string_at(dense.data_ptr(), dense.numel() * dense.element_size())
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + data
