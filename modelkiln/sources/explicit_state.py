"""Turns the attributes that a model changes into inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from modelkiln.contracts.codes import Code
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.refusal import Refusal
from modelkiln.graph.feeds import Array
from modelkiln.sources.arrays import array_of
from modelkiln.sources.script_program import ScriptProgram, schema_of
from modelkiln.sources.script_types import ScriptedObject

PREFIX, NEXT = "state.", "next_"


@dataclass(frozen=True)
class StatePart:
    attribute: str
    initial: Array
    is_tensor: bool
    is_unset: bool = False
    """Whether it is saved as None, for which `initial` stands."""
    in_bfloat16: bool = False

    @property
    def input(self) -> str:
        return PREFIX + self.attribute

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.in_bfloat16 else self.initial.dtype.name

    def default_input(self) -> Input:
        fields = {"shape": list(self.initial.shape), "dtype": self.dtype}
        return Input.model_validate({"name": self.input, **fields})


def written_attributes(program: ScriptProgram) -> set[str]:
    """Those that the code sets or writes to by name, whether or not a test input gets there."""
    read = {site.attribute for site in program.sites if site.node.kind() == "prim::GetAttr"}
    written = {site.attribute for site in program.sites if site.node.kind() == "prim::SetAttr"}
    written |= {
        site.attribute
        for site in program.sites
        if site.attribute and not site.attribute.endswith("num_batches_tracked")
        if any(map(_is_written, site.node.outputs()))
    }
    return {path for path in read & written if path}


def _is_written(value: Any) -> bool:
    """Directly, or through a view."""
    for use in value.uses():
        arguments = getattr(schema_of(use.user), "arguments", ())
        alias = arguments[use.offset].alias_info if use.offset < len(arguments) else None
        if alias and (alias.is_write or any(map(_is_written, use.user.outputs()))):
            return True
    return False


def part_of(attribute: str, value: Any, *, unset: bool = False) -> StatePart:
    """`unset` allows a tensor that is saved as None."""
    if value is None and unset:
        return StatePart(attribute, np.zeros(0, np.float32), True, is_unset=True)
    if not isinstance(value, torch.Tensor | bool | int | float):
        raise Refusal(
            Code.STATEFUL_MODEL,
            f"The state '{attribute}' is saved as {type(value).__name__}, and only a tensor "
            "or a number can become an input.",
            "Keep it in a tensor of a fixed rank, and give it a value before saving the model.",
        )
    tensor = torch.as_tensor(value)
    in_bfloat16 = tensor.dtype == torch.bfloat16
    return StatePart(attribute, array_of(tensor), torch.is_tensor(value), in_bfloat16=in_bfloat16)


def read(module: Any, attribute: str) -> Any:
    for name in attribute.split("."):
        if isinstance(module, torch._C.ScriptModule):
            # A name with a dot in it, as old mobile files have, is not found; those never change.
            module = module.getattr(name) if module.hasattr(name) else None  # type: ignore[attr-defined]
        else:
            module = vars(module).get(name) if isinstance(module, ScriptedObject) else None
    return module


def write(module: Any, attribute: str, value: Any) -> None:
    owner, _, name = attribute.rpartition(".")
    (read(module, owner) if owner else module).setattr(name, value)
