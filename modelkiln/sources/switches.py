"""Finds code that a scripted model's saved settings switch off, as under `if self.debug:`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from modelkiln.sources import explicit_state
from modelkiln.sources.script_program import ScriptProgram, Site, argument_for

_UNKNOWN = object()
_PLAIN = (bool, int, float, str, type(None))
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "aten::__not__": operator.not_,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::Bool": bool,
    "aten::len": len,
}


def is_switched_off(site: Site | None, program: ScriptProgram) -> bool:
    if site is None:
        return False
    node = site.node
    while (branch := node.owningBlock().owningNode()) and branch.kind() != "prim::Return":
        if branch.kind() == "prim::If":
            test = _value(branch.inputsAt(0), site.caller, program)
            if test is not _UNKNOWN and bool(test) != (node in list(next(branch.blocks()).nodes())):
                return True
        node = branch
    return is_switched_off(site.caller, program)


def _value(value: Any, caller: Site | None, program: ScriptProgram) -> Any:
    """What it is on every run, within the call that `caller` makes."""
    node = value.node()
    kind = node.kind()
    if kind == "prim::Constant":
        return _if_plain(value.toIValue())
    if kind == "prim::GetAttr":
        name = next(s.attribute for s in program.sites if s.caller is caller and s.node == node)
        if name is None or name in explicit_state.written_attributes(program):
            return _UNKNOWN
        found = explicit_state.read(program.module._c, name)
        # `read` also gives None for what it cannot find.
        may_be_none = value.type().kind() in ("OptionalType", "NoneType")
        return _UNKNOWN if found is None and not may_be_none else _if_plain(found)
    if caller and (passed := argument_for(value, caller)) is not None:
        return _value(passed, caller.caller, program)
    if kind == "prim::If":  # `and` and `or`
        test = _value(node.inputsAt(0), caller, program)
        first, second = (
            _value(list(block.outputs())[value.offset()], caller, program)
            for block in node.blocks()
        )
        if test is _UNKNOWN:
            return first if first == second else _UNKNOWN
        return first if test else second
    if kind in _OPERATIONS:
        given = [_value(each, caller, program) for each in node.inputs()]
        return _UNKNOWN if _UNKNOWN in given else _OPERATIONS[kind](*given)
    return _UNKNOWN


def _if_plain(found: Any) -> Any:
    return found if isinstance(found, _PLAIN) else _UNKNOWN
