"""The table of definitions, by an operator's name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from modelkiln.graph.call import NodeCall
from modelkiln.repairs.emitter import Emitter
from modelkiln.repairs.lifted import Call, Results, emitted
from modelkiln.repairs.rule import RepairDeclined

Definition = Callable[[Emitter, NodeCall], ir.Value | Sequence[ir.Value | None]]
_Own = TypeVar("_Own", bound=Callable[..., Any])

DEFINITIONS: dict[str, Definition] = {}


def defines(*operators: str) -> Callable[[_Own], _Own]:
    def register(definition: _Own) -> _Own:
        DEFINITIONS.update(dict.fromkeys(operators, definition))
        return definition

    return register


def computes(*operators: str) -> Callable[[Callable[[Call], Results]], Callable[[Call], Results]]:
    """The same, for a definition that is written on symbolic tensors."""

    def register(compute: Callable[[Call], Results]) -> Callable[[Call], Results]:
        defines(*operators)(lambda g, _: emitted(compute, g))
        return compute

    return register


def given(call: NodeCall, name: str, default: Any = None) -> Any:
    """An attribute, without the default of a standard operator that has the same name."""
    return call.attribute(name) if name in call.node.attributes else default


def decline_any(call: NodeCall, inputs: Sequence[int] = (), *attributes: str) -> None:
    """Declines a node that has one of those inputs, or a true value of one of those attributes."""
    used = [f"its input {index}" for index in inputs if call.has(index)]
    used += [f"`{name}`" for name in attributes if given(call, name)]
    if used:
        raise RepairDeclined(f"This {call.op} uses {used[0]}, which the repair does not support.")
