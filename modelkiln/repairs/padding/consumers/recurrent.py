"""RNN, GRU and LSTM. A count of steps becomes the length of each sequence."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.values import Padded, common, filled, fit, matched
from modelkiln.tensors import arrays


@handles("RNN GRU LSTM")
def recurrent(call: Call) -> Sequence[Padded]:
    if call.attribute("layout"):
        raise call.decline("its first axis is the batch")
    call.only_along(call[0], [0, 1])
    states = {index: x for index in (5, 6) if (x := call.optional(index)) is not None}
    batch = common([call[0].sizes[1], *(x.sizes[1] for x in states.values())])
    x = matched(call[0], call[0].resized(1, batch))
    tensors = [filled(x, 0), *call.tensors[1:], *[None] * (5 - len(call.tensors))]
    steps, length = x.sizes[0], x.tensor.shape[1]
    if (given := call.optional(4)) is not None:
        lengths = (
            fit(given.tensor, 0, length) if x.padded_axes or given.padded_axes else given.tensor
        )
        tensors[4] = arrays.clamp(lengths, 0, x.tensor.shape[0])
    elif 0 in x.padded_axes:
        tensors[4] = arrays.full([length], steps, torch.int32)
    for index, state in states.items():
        tensors[index] = filled(matched(state, state.resized(1, batch)), 0)
    last = [call[1].sizes[0], batch, call[2].sizes[2]]
    return call.again(tensors, [steps, *last], last, last)
