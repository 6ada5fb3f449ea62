"""Pairs the rows of two results of which one has a few rows more, as after a tie at a threshold."""

from __future__ import annotations

import numpy as np

from modelkiln.graph.feeds import Array

_LONGEST_RUN = 8
_AGREEING_AFTER = 3
_MOST_EDITS = 512
_STRIDE = 4096
_STEPS = sorted(
    ((a, b) for a in range(_LONGEST_RUN + 1) for b in range(_LONGEST_RUN + 1) if a or b), key=sum
)


def unpaired(got: Array, wanted: Array, rtol: float, atol: float) -> Array | None:
    """A mask of `wanted`: its rows that `got` lacks, and those before which `got` has more.

    None unless the shapes differ on one axis alone, and few rows are left without a partner.
    """
    axes = [
        axis for axis, (a, b) in enumerate(zip(got.shape, wanted.shape, strict=False)) if a != b
    ]
    if got.ndim != wanted.ndim or len(axes) != 1 or not (wanted.size and got.size):
        return None
    a, b = (np.moveaxis(x, axes[0], 0).reshape(x.shape[axes[0]], -1) for x in (got, wanted))

    def agreeing(i: int, j: int, most: int) -> int:
        """How many rows agree from there on."""
        count = max(min(most, len(a) - i, len(b) - j), 0)
        x, y = a[i : i + count], b[j : j + count]
        same = (np.isclose(x, y, rtol, atol, True) if y.dtype.kind == "f" else x == y).all(1)
        return count if same.all() else int(same.argmin())

    def resumes(i: int, j: int) -> bool:
        left = (len(a) - i, len(b) - j)
        if min(left) <= 0:
            return left == (0, 0)
        return agreeing(i, j, _AGREEING_AFTER) == min(_AGREEING_AFTER, *left)

    marked, i, j = np.zeros(len(b), bool), 0, 0
    for _ in range(_MOST_EDITS):
        while run := agreeing(i, j, _STRIDE):
            i, j = i + run, j + run
        if (i, j) == (len(a), len(b)):
            shape = [len(b) if axis == axes[0] else 1 for axis in range(wanted.ndim)]
            return np.broadcast_to(marked.reshape(shape), wanted.shape)
        more, fewer = next((step for step in _STEPS if resumes(i + step[0], j + step[1])), (1, 1))
        if i + more > len(a) or j + fewer > len(b):
            break
        marked[min(j, len(b) - 1) : j + max(fewer, 1)] = True
        i, j = i + more, j + fewer
    return None
