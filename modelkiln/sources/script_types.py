"""Gives an archive's enums and classes the Python types that torch needs to hand them out."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch

_CLASS = re.compile(r"^class (\w+)(\(Enum\))?:\n((?:  .*\n)*)", re.MULTILINE)
_ATTRIBUTE = re.compile(r"^  (\w+) : ", re.MULTILINE)


class ScriptedObject:
    """A copy of an instance of a scripted class. torch sets its attributes."""

    qualified_name: str


def register_types(code: Mapping[str, str]) -> dict[str, type]:
    """`code` is the archive's files, by path."""
    types: dict[str, type] = {}
    for path, text in code.items():
        module = path.removeprefix("code/").removesuffix(".py").replace("/", ".")
        for name, is_enum, body in _CLASS.findall(text):
            qualified = f"{module}.{name}"
            if is_enum:
                pairs = (line.strip().split(" = ", 1) for line in body.splitlines())
                types[qualified] = Enum(name, {k: ast.literal_eval(v) for k, v in pairs})  # type: ignore[assignment]
            else:
                types[qualified] = type(name, (ScriptedObject,), {"qualified_name": qualified})
                _declare(qualified, _ATTRIBUTE.findall(body))
    torch.jit._state._name_to_pyclass.update(types)
    return types


def _declare(qualified: str, attributes: list[str]) -> None:
    """torch takes the attributes' names from a class of that name in its global unit."""
    jit: Any = torch._C
    if torch.jit._state._python_cu.get_class(qualified) is None:
        body = "".join(f"  self.{name} = 0\n" for name in attributes) or "  pass\n"
        constructor = jit._parse_source_def(f"def __init__(self):\n{body}")
        views = jit._jit_tree_views
        tree = views.ClassDef(constructor.name(), [views.Stmt(constructor)], [], [])
        defaults: dict[str, Any] = {"__init__": {}}  # torch spins for ever if a method has no entry
        jit._jit_script_class_compile(qualified, tree, defaults, lambda name: None)
