"""Lists of tensors, where their lengths are known in advance."""

from __future__ import annotations

import torch
from torch import Tensor

from modelkiln.targets.executorch.translation.call import RULES, Call, rule
from modelkiln.targets.executorch.translation.rules.shapes import pieces
from modelkiln.targets.executorch.translation.values import (
    Untranslatable,
    Value,
    is_fixed,
    plain,
    symbolic,
    tensor_of,
)


def _items(call: Call) -> list[Value]:
    items = call.value(0)
    assert isinstance(items, list)
    return list(items)


RULES |= {
    "SequenceEmpty": lambda call: [],
    "SequenceConstruct": lambda call: [call.value(i) for i in range(len(call.node.inputs))],
    "SequenceLength": lambda call: symbolic(len(_items(call))),
    "SequenceAt": lambda call: _items(call)[call.number(1)],
}


@rule("SequenceInsert")
def insert(call: Call) -> Value:
    items = _items(call)
    items.insert(call.number(2, len(items)), call.value(1))
    return items


@rule("SequenceErase")
def erase(call: Call) -> Value:
    items = _items(call)
    del items[call.number(1, -1)]
    return items


@rule("ConcatFromSequence")
def concatenate(call: Call) -> Tensor:
    join = torch.stack if call.get("new_axis") else torch.cat
    return join([tensor_of(item) for item in _items(call)], call.get("axis"))


@rule("SplitToSequence")
def split(call: Call) -> Value:
    x, axis = call[0], call.get("axis", 0)
    if call.has(1) and call[1].ndim:
        return [*pieces(x, axis, call.sizes(1))]
    [length], total = call.sizes(1, [1]), plain(x.shape[axis])
    if not is_fixed(length, total):
        raise Untranslatable("the length of a list of tensors is not known in advance")
    parts = pieces(x, axis, [min(length, total - start) for start in range(0, total, length)])
    keeps = call.has(1) or call.get("keepdims", 1)
    return [part if keeps else part.squeeze(axis) for part in parts]
