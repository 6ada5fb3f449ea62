"""Rejects an input on which a model returns memory that it never wrote."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from modelkiln.graph.feeds import Feed
from modelkiln.sources.base import Results
from modelkiln.sources.operator_watch import Watcher, is_plain

OPERATORS = {f"aten::{name}" for name in ("empty", "empty_like", "new_empty", "empty_strided")}
_ODD_INTEGER = 113


class _Filling(Watcher):
    def __init__(self, *, marked: bool) -> None:
        super().__init__()
        self._marked = marked

    def call(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if name in OPERATORS and is_plain(result) and result.device != torch.device("meta"):
            mark = math.nan if result.is_floating_point() else _ODD_INTEGER
            result.fill_(mark if self._marked else 0)
        return result


def checked(run: Callable[[Feed], Results], feed: Feed) -> Results:
    """New memory is marked. If a mark may have reached a result, zeros are tried in its place."""
    with _Filling(marked=True):
        results = run(feed)
    if any((array != array).any() or (array == _ODD_INTEGER).any() for array in results.values()):
        with _Filling(marked=False):
            others = run(feed)
        if not all(
            np.array_equal(others.get(p, ()), a, equal_nan=True) for p, a in results.items()
        ):
            raise ValueError("its result has values from torch.empty that nothing has written")
    return results
