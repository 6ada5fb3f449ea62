"""Which of the user's samples calibrate int8 or fp8, and which judge it.

Every fourth sample is held out from calibration, up to `MOST_HELD_OUT`. Of a small set, up to half
is held out. A job needs at least 4 distinct samples, or 8 at a batch size of 1.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from modelkiln.contracts.codes import Code
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.refusal import Refusal
from modelkiln.graph.feeds import Feed
from modelkiln.verify.tally import FEWEST_VALUES

MOST_HELD_OUT = 64
_ONE_IN = 4
_FEWEST_CHOOSING = 8
# A row is one item of a batch. A few samples will do if each has many.
_FEWEST_HELD_OUT, _ENOUGH_ROWS = 2, 8
_OF_A_QUANTIZED_MODEL = (
    *("quantize", "fake_quant", "QLinear", "QGemm", "QAttention"),
    *("ConvInteger", "MatMulInteger", "MatMulNBits"),
)


@dataclass(frozen=True)
class Split:
    """Positions in the list of samples."""

    calibrating: list[int]
    held_out: list[int]

    @property
    def checked(self) -> list[int]:
        """Those that the model is run on, since its results on all would take too much memory.

        They are the held-out ones, and as many of the others, on which kept layers are chosen.
        """
        count = min(max(len(self.held_out), _FEWEST_CHOOSING), len(self.calibrating))
        return sorted([*self.held_out, *_spread(self.calibrating, count)])


def is_quantized(operators: Collection[str]) -> bool:
    return any(mark.lower() in name.lower() for name in operators for mark in _OF_A_QUANTIZED_MODEL)


def split(samples: Sequence[Feed], inputs: Sequence[Input]) -> Split:
    """Those held out are spread over the file, which may be sorted. A repeat counts once."""
    firsts: dict[bytes, int] = {}
    for index, feed in enumerate(samples):
        digest = hashlib.blake2b(digest_size=16)
        for array in feed.values():
            digest.update(array.tobytes())
        firsts.setdefault(digest.digest(), index)
    distinct = list(firsts.values())
    rows = min((_rows(samples[index]) for index in distinct), default=1)
    fewest = max(math.ceil(FEWEST_VALUES / rows), _FEWEST_HELD_OUT)
    if len(distinct) < 2 * fewest:
        raise _needed(len(distinct), 2 * fewest, inputs)
    enough = min(math.ceil(_ENOUGH_ROWS / rows), len(distinct) // 2)
    held_out = _spread(distinct, min(max(len(distinct) // _ONE_IN, enough, fewest), MOST_HELD_OUT))
    return Split([index for index in distinct if index not in held_out], held_out)


def _rows(feed: Feed) -> int:
    return next((max(len(array), 1) for array in feed.values() if array.ndim > 1), 1)


def _spread(positions: Sequence[int], count: int) -> list[int]:
    return [positions[(n + 1) * len(positions) // count - 1] for n in range(count)]


def _needed(given: int, fewest: int, inputs: Sequence[Input]) -> Refusal:
    has = "none" if not given else f"only {given} that differ{'s' * (given == 1)}"
    arrays = "".join(
        f"        arrays[f'{{n}}/' + {item.name!r}] = inputs[{index}].cpu().numpy()"
        f"  # {item.element_type}{item.shape}\n"
        for index, item in enumerate(inputs)
    )
    return Refusal(
        Code.SAMPLES_NEEDED,
        "A quantized graph takes its scales from real inputs, and is judged on others. It needs "
        f"at least {fewest} samples, and the job has {has}.",
        "Save 100 to 500 inputs, prepared as in production, and send the file as `samples`:\n"
        "    arrays = {}\n"
        "    for n, inputs in enumerate(batches):  # each a tuple of the model's input tensors\n"
        f"{arrays}"
        "    numpy.savez('samples.npz', **arrays)",
        'Or set "precision": "fp16", which needs none.',
    )
