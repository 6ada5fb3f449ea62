"""Finds a write in place that another value may see. The deprecated exporter drops such writes."""

from __future__ import annotations

from typing import Any

import torch

from modelkiln.export.call_tags import Tags
from modelkiln.sources.script_program import Node, ScriptProgram, Site, nodes_in, schema_of

# Their schemas hide that they may return the tensor that they were given.
_MAY_RETURN_THEIR_INPUT = ("dropout", "type_as")


def first(program: ScriptProgram) -> Site | None:
    tags = Tags(program)
    graph = tags.inlined()
    torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
    for node in nodes_in(graph):
        is_idle = "dropout" in node.kind()  # in eval mode
        if _writes(node) and not is_idle and not _is_alone(node.inputsAt(0)):
            return tags.site_in(node.sourceRange())
    return None


def _writes(node: Node) -> bool:
    if not node.inputsSize() or node.inputsAt(0).type().kind() != "TensorType":
        return False
    alias = next((a.alias_info for a in getattr(schema_of(node), "arguments", ())), None)
    return bool(alias and alias.is_write)


def _makes_its_own(node: Node) -> bool:
    schema = schema_of(node)
    if schema is None or any(name in node.kind() for name in _MAY_RETURN_THEIR_INPUT):
        return False
    return not any(part.alias_info for part in (*schema.arguments, *schema.returns))


def _is_alone(value: Any) -> bool:
    """Whether it was made by an operator, and nothing has taken a view of it or stored it."""
    maker = value.node()
    if maker.kind() == "prim::GetAttr":  # batch normalisation counts its calls, in training only
        return bool(maker.s("name") == "num_batches_tracked")
    earlier = (use.user for use in value.uses() if use.user.kind() != "prim::Return")
    if not all(_makes_its_own(user) or _writes(user) for user in earlier):
        return False
    return _is_alone(maker.inputsAt(0)) if _writes(maker) else _makes_its_own(maker)
