"""Weights with no code, in whichever format."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from modelkiln.archive.wrong.advice import BUILD, OR_TRACE, SCRIPT, counted, listed, with_code
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

NO_CODE = "It has no code that says what the model computes."
_WRAPPERS = {"module.": "DataParallel", "_orig_mod.": "torch.compile"}
_MOST_AXES = 32


def summary(shapes: Mapping[str, object]) -> str:
    values = sum(map(_count, shapes.values()))
    return f"{counted(len(shapes), 'tensor')} with {counted(values, 'value')} ({listed(shapes)})"


def refusal(cause: str, keys: Collection[str], loading: Sequence[str], *more: str) -> Refusal:
    """`loading` are the lines that leave a state_dict in `weights`."""
    hint = with_code(
        "Load the weights into the model where its class is defined, and upload scripted.pt:",
        "import torch",
        *loading,
        *_unwrapping(keys),
        BUILD,
        "model.load_state_dict(weights)",
        SCRIPT,
    )
    return Refusal(Code.WEIGHTS_ONLY, f"{cause} {NO_CODE}", hint, *more, OR_TRACE)


def _unwrapping(keys: Collection[str], done: str = "") -> list[str]:
    for prefix, wrapper in _WRAPPERS.items():
        if prefix not in done and keys and all(key.startswith(done + prefix) for key in keys):
            line = f'weights = {{k.removeprefix("{prefix}"): v for k, v in weights.items()}}'
            return [f"{line}  # from {wrapper}", *_unwrapping(keys, done + prefix)]
    return []


def _count(shape: object) -> int:
    is_shape = isinstance(shape, list) and len(shape) <= _MOST_AXES
    sizes = shape if isinstance(shape, list) and is_shape else [0]
    return math.prod(size if isinstance(size, int) and 0 <= size < 2**63 else 0 for size in sizes)
