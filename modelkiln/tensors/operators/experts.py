"""The grouped matrix product with which a mixture of experts runs its tokens."""

from __future__ import annotations

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.operators.registry import rule
from modelkiln.tensors.tensor import Tensor, binary, where


@rule("_grouped_mm")
def grouped_mm(
    x: Tensor,
    weights: Tensor,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if bias is not None:
        raise NoRule("it has a bias, which torch itself does not run")
    if ends is None:
        return arrays.matmul(x, weights).to(dtype)
    if (x.rank, weights.rank) != (2, 3):
        raise NoRule("it groups columns, as only a backward pass does")
    return by_groups(x, weights, ends.to(torch.int64)).to(dtype)


@rule("transformers::grouped_mm_fallback")
def _fallback(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return grouped_mm(x, weights, ends)


def by_groups(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiplies the rows before each of `ends` by that group's matrix. Rows past the last are 0.

    The groups' sizes depend on the data, and an engine's sizes must not. So each group is cut into
    blocks of the average size, of which there are at most twice as many as groups, and each block
    gathers its group's matrix. That is at most twice the work, however the rows are routed.
    """
    rows, groups = x.shape[0], weights.shape[0]
    height = symbols.maximum(symbols.ceil_divide(rows, groups), 1)
    blocks = symbols.minimum(rows, 2 * groups)
    starts = arrays.narrow(arrays.pad(ends, [(1, 0)]), 0, 0, groups)
    counts = binary("Div", ends - starts + (height - 1), height)
    last_blocks = arrays.running_sum(counts, 0)
    shifts = (last_blocks - counts) * height - starts  # from a row to its place among the blocks

    def group_of(places: Tensor, bounds: Tensor) -> Tensor:
        passed = arrays.total(arrays.unsqueeze(places, 1) >= bounds, 1)
        return arrays.clamp(passed, None, groups - 1)

    owners = group_of(arrays.arange(blocks), last_blocks)
    places = arrays.reshape(arrays.arange(blocks * height), [blocks, height])
    read = arrays.clamp(places - arrays.unsqueeze(arrays.take(shifts, 0, owners), 1), 0, rows - 1)
    products = arrays.matmul(arrays.take(x, 0, read), arrays.take(weights, 0, owners))
    products = arrays.reshape(products, [blocks * height, weights.shape[2]])
    own = arrays.arange(rows)
    found = arrays.clamp(own + arrays.take(shifts, 0, group_of(own, ends)), 0, blocks * height - 1)
    is_grouped = arrays.unsqueeze(own < arrays.take(ends, 0, groups - 1), 1)
    return where(is_grouped, arrays.take(products, 0, found), 0.0)
