"""Lists of tensors, which exist only while the graph is traced."""

from __future__ import annotations

from torch import Tensor

from modelkiln.targets.executorch.translation.call import RULES, Call, rule
from modelkiln.targets.executorch.translation.loop_state import UNKNOWN_LENGTH, joined
from modelkiln.targets.executorch.translation.rules.shapes import pieces
from modelkiln.targets.executorch.translation.values import (
    Joined,
    Untranslatable,
    Value,
    is_fixed,
    plain,
    symbolic,
)


def _items(call: Call, *, counted: bool = True) -> list[Value]:
    items = call.value(0)
    assert isinstance(items, list)
    if counted and any(isinstance(item, Joined) for item in items):
        raise Untranslatable(UNKNOWN_LENGTH)
    return list(items)


RULES |= {
    "SequenceEmpty": lambda call: [],
    "SequenceConstruct": lambda call: [call.value(i) for i in range(len(call.node.inputs))],
    "SequenceLength": lambda call: symbolic(len(_items(call))),
    "SequenceAt": lambda call: _items(call)[call.number(1)],
}


@rule("SequenceInsert")
def insert(call: Call) -> Value:
    items = _items(call, counted=call.has(2))
    items.insert(call.number(2, len(items)), call.value(1))
    return items


@rule("SequenceErase")
def erase(call: Call) -> Value:
    items = _items(call)
    del items[call.number(1, -1)]
    return items


@rule("ConcatFromSequence")
def concatenate(call: Call) -> Tensor:
    join = call.attribute("axis"), bool(call.attribute("new_axis"))
    return joined(_items(call, counted=False), join)


@rule("SplitToSequence")
def split(call: Call) -> Value:
    x, axis = call[0], call.attribute("axis")
    if call.has(1) and call[1].ndim:
        return [*pieces(x, axis, call.sizes(1))]
    [length], total = call.sizes(1, [1]), plain(x.shape[axis])
    if not is_fixed(length, total):
        raise Untranslatable(UNKNOWN_LENGTH)
    parts = pieces(x, axis, [min(length, total - start) for start in range(0, total, length)])
    keeps = call.has(1) or call.attribute("keepdims")
    return [part if keeps else part.squeeze(axis) for part in parts]
