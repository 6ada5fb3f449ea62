"""Checks the operands that torch's kernels trust, and with wrong ones would read any memory."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from modelkiln.sources.operator_watch import Watcher

BAGS = {"aten::_embedding_bag", "aten::_embedding_bag_forward_only"}
_REGIONS = {f"torchvision::{ps}roi_{how}" for ps in ("", "ps_") for how in ("align", "pool")}
_MOST_SAMPLES_OF_A_REGION = 2**26


def guard(operators: Collection[str]) -> AbstractContextManager[Any]:
    """A context for running a model that has these operators."""
    is_needed = any(name in _REGIONS or "embedding_bag" in name for name in operators)
    is_guarded = any(isinstance(mode, Guard) for mode in _get_current_dispatch_mode_stack())
    return Guard() if is_needed and not is_guarded else nullcontext()


def ends_with_the_size(args: tuple[Any, ...]) -> bool:
    """Whether a call of one of `BAGS` has `include_last_offset`."""
    return len(args) > 7 and bool(args[7])


def check(name: str, args: tuple[Any, ...]) -> None:
    if name in BAGS and len(offsets := args[2]):
        if bool((offsets.diff() < 0).any()):
            raise ValueError("embedding_bag: the offsets must be sorted")
        if ends_with_the_size(args) and offsets[-1] != len(args[1]):
            raise ValueError("embedding_bag: the last offset must be the number of indices")
    if name in _REGIONS:
        image, regions = args[:2]
        if not bool(((regions[:, 0] > -1) & (regions[:, 0] < len(image))).all()):
            raise ValueError(f"{name}: a region's first column must be the index of an image")
        sides = ((regions[:, 3:] - regions[:, 1:3]) * args[2]).abs()
        if bool((sides.prod(1) > _MOST_SAMPLES_OF_A_REGION).any() | torch.isinf(sides).any()):
            raise ValueError(f"{name}: a region is far larger than any image")


class Guard(Watcher):
    def call(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check(name, args)
        return func(*args, **kwargs)
