"""What every model that torch runs has in common: tensors in and out, and explicit state.

NumPy has no bfloat16, so such values travel in float32 arrays, which hold them exactly.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modelkiln.contracts.codes import Code
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Location
from modelkiln.graph.feeds import Array, Feed
from modelkiln.sources import explicit_state
from modelkiln.sources.arrays import array_of
from modelkiln.sources.base import ResultPath, Results, Source
from modelkiln.sources.explicit_state import StatePart


class TorchSource(Source):
    def __init__(self) -> None:
        super().__init__()
        self.exposed: list[StatePart] = []
        """The attributes that a feed sets and the results end with."""
        self._in_bfloat16: set[str | ResultPath] = set()

    def set_types(self, inputs: Sequence[Input]) -> None:
        self._in_bfloat16 |= {item.name for item in inputs if item.dtype == "bfloat16"}

    def type_of(self, path: ResultPath, array: Array) -> str:
        return "bfloat16" if path in self._in_bfloat16 else array.dtype.name

    def tensor(self, feed: Feed, name: str) -> torch.Tensor:
        """Gives a copy, since a model may write to its inputs."""
        tensor = torch.from_numpy(feed[name].copy())
        return tensor.bfloat16() if name in self._in_bfloat16 else tensor

    def results_of(self, result: Any) -> Results:
        """Flattens what a call returned, and adds the exposed state."""
        state = {explicit_state.NEXT + p.input: self.read_state(p.attribute) for p in self.exposed}
        results = {}
        for path, leaf in (*result_leaves(result), *result_leaves(state)):
            results[path] = _array(leaf)
            if getattr(leaf, "dtype", None) == torch.bfloat16:
                self._in_bfloat16.add(path)
        return results

    def read_state(self, attribute: str) -> Any:
        raise NotImplementedError

    def written_attributes(self) -> set[str]:
        """Gives those that the model writes to, whether or not a test input has changed them."""
        return set()

    def expose_state(self, changed: Collection[str]) -> list[StatePart]:
        """`changed` are attributes that calls were seen to change."""
        attributes = sorted({*changed, *self.written_attributes()})
        self.reset()
        self.exposed = [
            explicit_state.part_of(name, self.read_state(name), unset=True) for name in attributes
        ]
        self.set_types([part.default_input() for part in self.exposed])
        return self.exposed

    def companion_files(self, folder: Path) -> list[Path]:
        if not self.exposed:
            return []
        initial: dict[str, Any] = {part.input: part.initial for part in self.exposed}
        np.savez(folder / "state.npz", **initial)
        return [folder / "state.npz"]

    def place_of_operator(self, kind: str) -> Location | None:
        return None


def result_leaves(result: Any, path: ResultPath = ()) -> Iterator[tuple[ResultPath, Any]]:
    """Takes tuples, lists and dicts apart, and drops None."""
    if isinstance(result, dict):
        parts = list(result.items())
    elif isinstance(result, list | tuple):
        parts = list(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    else:
        yield from [(path, result)] * (result is not None)
        return
    for key, part in parts:
        yield from result_leaves(part, (*path, key))


def _array(value: Any) -> Array:
    if not isinstance(value, torch.Tensor | bool | int | float | complex):
        raise Refusal(
            Code.UNSUPPORTED_OUTPUT,
            f"The model returns a {type(value).__name__}, and a graph returns only tensors.",
            "Return the numbers that it is made from, and build it in the calling program.",
        )
    tensor = torch.as_tensor(value).resolve_conj().resolve_neg()
    try:
        return array_of(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
    except (TypeError, RuntimeError) as error:
        raise Refusal(
            Code.UNSUPPORTED_OUTPUT,
            f"A result is a {tensor.layout} tensor of {tensor.dtype}, which cannot be checked.",
            "Return a plain tensor: end with .float(), .dequantize() or .to_dense().",
        ) from error
