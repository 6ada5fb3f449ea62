"""The table of rules, by an operator's name, or by `name.overload` where overloads differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.symbols import Number, is_number, static
from modelkiln.tensors.tensor import Tensor

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def floats(x: Tensor) -> Tensor:
    """For an operator that ONNX has for floats only."""
    if not x.is_float:
        raise NoRule("ONNX has it for floats, and not for integers")
    return x


def each_axis(values: Number | Sequence[Number], count: int) -> list[Any]:
    """torch takes one number, or a list of one, for all axes."""
    values = [values] if is_number(values) else list(values)
    return values * count if len(values) == 1 else values


def attribute(values: Number | Sequence[Number], count: int) -> list[int]:
    return [static(value) for value in each_axis(values, count)]
