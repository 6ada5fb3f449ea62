"""Operators that read a whole axis. Its padding is first filled with a value that has no effect."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.values import Padded, extreme, filled, inside, padded
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.tensor import Size, binary


def _reduced(x: Padded, axes: Sequence[int], keep: bool) -> list[Size]:
    return [1 if a in axes else size for a, size in enumerate(x.sizes) if keep or a not in axes]


@handles(
    "ReduceSum ReduceSumSquare ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd "
    "ReduceMax ReduceMin ReduceMean"
)
def reduction(call: Call) -> Padded | Sequence[Padded]:
    x, keep = call[0], bool(call.attribute("keepdims"))
    axes = call.reduced_axes(x.rank) or []
    if call.op == "ReduceMean" and set(axes) & set(x.padded_axes):
        return mean(x, axes, keep)
    neutral = {
        "ReduceMax": extreme(x.dtype, highest=False),
        "ReduceMin": extreme(x.dtype, highest=True),
        "ReduceLogSumExp": extreme(x.dtype, highest=False),
        "ReduceProd": 1,
    }.get(call.op, 0)
    return call.again([filled(x, neutral, axes), *call.tensors[1:]], _reduced(x, axes, keep))


def mean(x: Padded, axes: Sequence[int], keep: bool) -> Padded:
    """The mean of nothing is 0, as ONNX Runtime has it. The lifter spells out torch's NaN."""
    wide = filled(x, 0, axes).to(torch.float32 if x.dtype.itemsize == 2 else None)
    count = symbols.maximum(symbols.product(x.sizes[axis] for axis in axes), 1)
    result = binary("Div", arrays.reduce("ReduceSum", wide, axes, keep), count)
    return padded(result.to(x.dtype), _reduced(x, axes, keep))


@handles("GlobalAveragePool GlobalMaxPool")
def global_pool(call: Call) -> Padded | Sequence[Padded]:
    x, axes = call[0], range(2, call[0].rank)
    if call.op == "GlobalAveragePool":
        return mean(x, axes, True)
    return call.again([filled(x, -math.inf, axes)], _reduced(x, axes, True))


@handles("ArgMax ArgMin")
def position(call: Call) -> Padded:
    x, axis = call[0], call.axis()
    worst = extreme(x.dtype, highest=call.op == "ArgMin")
    sizes = _reduced(x, [axis], bool(call.attribute("keepdims")))
    [found] = call.again([filled(x, worst, [axis])], sizes)
    # Padding can win only by a tie with every valid element, the last of which then serves.
    return padded(inside(found.tensor, symbols.maximum(x.sizes[axis], 1)), sizes)


@handles("Softmax LogSoftmax Hardmax")
def softmax(call: Call) -> Sequence[Padded]:
    return call.again([filled(call[0], -math.inf, [call.axis()])], call[0].sizes)


@handles("CumSum LpNormalization")
def along_an_axis(call: Call) -> Sequence[Padded]:
    axis = (call.ints(1) or [call.axis()])[0] % call[0].rank
    return call.again([filled(call[0], 0, [axis]), *call.tensors[1:]], call[0].sizes)
