"""Which of the user's samples calibrate int8, and which judge it."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from modelkiln.contracts.spec import Input
from modelkiln.diagnose.codes import Code
from modelkiln.diagnose.refusal import Refusal
from modelkiln.sources.base import Feed

MOST_HELD_OUT = 64
_ONE_IN = 4
_MOST_ALSO_CHECKED = 8
_OF_A_QUANTIZED_MODEL = ("quantize", "QLinear", "ConvInteger", "MatMulInteger", "MatMulNBits")


@dataclass(frozen=True)
class Split:
    """Positions in the list of samples."""

    calibrating: list[int]
    held_out: list[int]

    @property
    def checked(self) -> list[int]:
        """The model is run on these. Its results on all would take memory for each sample."""
        return sorted([*self.held_out, *self.calibrating[:_MOST_ALSO_CHECKED]])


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
    if len(distinct := list(firsts.values())) < 2:
        raise _needed(len(distinct), inputs)
    count = min(max(len(distinct) // _ONE_IN, 1), MOST_HELD_OUT)
    held_out = [distinct[(n + 1) * len(distinct) // count - 1] for n in range(count)]
    return Split([index for index in distinct if index not in held_out], held_out)


def _needed(given: int, inputs: Sequence[Input]) -> Refusal:
    has = "only one that differs" if given else "none"
    arrays = "".join(
        f"        arrays[f'{{n}}/' + {item.name!r}] = inputs[{index}].cpu().numpy()"
        f"  # {item.element_type}{item.shape}\n"
        for index, item in enumerate(inputs)
    )
    return Refusal(
        Code.SAMPLES_NEEDED,
        "int8 takes its scales from real inputs, and is judged on others. It needs at least two "
        f"samples, and the job has {has}.",
        "Save 100 to 500 inputs, prepared as in production, and send the file as `samples`:\n"
        "    arrays = {}\n"
        "    for n, inputs in enumerate(batches):  # each a tuple of the model's input tensors\n"
        f"{arrays}"
        "    numpy.savez('samples.npz', **arrays)",
        'Or set "precision": "fp16", which needs none.',
    )
