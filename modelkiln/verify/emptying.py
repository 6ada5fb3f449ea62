"""Looks for an input on which a model's masks select nothing, since random ones seldom do."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.spec import Input
from modelkiln.sources.base import Array, Feed, Source

_IN_TORCH = {f"aten::{name}" for name in ("nonzero", "nonzero_numpy", "argwhere", "where")}
_IN_TORCH |= {"aten::masked_select", "aten::index"}
_IN_ONNX = {"NonZero", "Compress", "NonMaxSuppression"}
_FAR = 8  # standard deviations, for an input with no bounds


class _Selections(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func._schema.name
        by_mask = name == "aten::index" and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if by_mask or name in ("aten::nonzero", "aten::masked_select"):
            self.sizes.append(result.numel())
        return result


def feeds(
    source: Source, shapes: ShapeRange, usual: Feed, operators: Collection[str]
) -> list[Feed]:
    """Inputs of the usual shape, each of which empties a selection that those before it did not."""
    in_onnx = not _IN_ONNX.isdisjoint(operators)
    if not in_onnx and _IN_TORCH.isdisjoint(operators):
        return []

    def sizes(feed: Feed) -> list[int]:
        watch = _Selections()
        with suppress(Exception), watch:  # a model that fails on an empty one is worth knowing of
            results = source.run(feed)
            watch.sizes += [array.size for array in results.values()] * in_onnx
        return watch.sizes

    full, found = {index for index, size in enumerate(sizes(usual)) if size}, []
    for feed in _candidates(shapes) if full else ():
        if emptied := full & {index for index, size in enumerate(sizes(feed)) if not size}:
            found.append(feed)
            if not (full := full - emptied):
                break
    return found


def _candidates(shapes: ShapeRange) -> Iterator[Feed]:
    """Values that are close but not equal come first, since equal ones tie in every sort."""
    rng = np.random.default_rng(2)
    for place, spread in ((0, 0.02), (1, 0.02), (0.5, 0.02), (0, 0), (1, 0), (0.5, 0)):
        yield {item.name: _near(item, place, spread, rng) for item in shapes.inputs}


def _near(item: Input, place: float, spread: float, rng: np.random.Generator) -> Array:
    if np.dtype(item.element_type).kind != "f":
        low, high = item.integer_bounds
        return np.full(item.shape, low + int((high - low) * place), item.element_type)
    least, most = (-_FAR, _FAR) if item.low is None or item.high is None else (item.low, item.high)
    shares = place + spread * (rng.random(item.shape) - place)
    return np.asarray(least + (most - least) * shares, item.element_type)
