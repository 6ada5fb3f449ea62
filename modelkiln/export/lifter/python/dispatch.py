"""Finds the meaning of a node that is not control flow, from its name and its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any, TypeGuard

import torch

from modelkiln.export.lifter import aliasing, operators
from modelkiln.export.lifter.aliasing import held, plain
from modelkiln.export.lifter.heap import Dict, List, Maybe, Ref, Unusable
from modelkiln.export.lifter.operators import Operator
from modelkiln.export.lifter.python import dicts, lists
from modelkiln.export.lifter.python.numbers import NUMBERS
from modelkiln.export.lifter.python.queries import QUERIES, SETTINGS
from modelkiln.export.lifter.sequences import HeldList
from modelkiln.tensors import symbols
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.symbols import Number, Sym

_MAKE_TEXT = ("format", "str", "percentFormat")
_TAKE_SEQUENCES = ("cat", "concat", "concatenate", "stack")


def evaluate(
    name: str, operator: Operator | None, arguments: Sequence[Any], gives_text: bool
) -> Any:
    if name in SETTINGS:
        return SETTINGS[name]
    if name in ("__is__", "__isnot__"):
        return (
            identical(*arguments) if name == "__is__" else symbols.negation(identical(*arguments))
        )
    if gives_text and name != "__getitem__" and not all(map(_is_plain, arguments)):
        return Unusable("text is made from values that are known only at run time")
    if name in _MAKE_TEXT:
        return _text(name, arguments)
    for argument in arguments:
        # Storing a value does not read it.
        if isinstance(argument, Unusable) and (
            name not in ("append", "_set_item") or argument is not arguments[-1]
        ):
            argument.fail()
    first = arguments[0] if arguments else None
    if name == "dict":
        return dicts.new(*arguments)
    if isinstance(first, Dict) and name in dicts.DICTS:
        return dicts.DICTS[name](*arguments)
    if name in lists.LISTS and (isinstance(first, List) or _is_repeat(name, arguments)):
        return lists.LISTS[name](*arguments)
    if isinstance(first, Ref) and name in QUERIES:
        return QUERIES[name](*map(plain, arguments))
    if name in ("eq", "ne") and not any(isinstance(argument, Ref) for argument in arguments):
        same = _equal(*arguments)
        return same if name == "eq" else symbols.negation(same)
    on_numbers = all(map(symbols.is_number, arguments))
    if on_numbers and name in NUMBERS and any(isinstance(argument, Sym) for argument in arguments):
        return NUMBERS[name](*arguments)
    if operator is None:
        raise NoRule("it has no ONNX form")
    if on_numbers and name in NUMBERS:
        return held(operators.fold(operator, arguments))
    if name in ("tensor", "as_tensor") and _varies_in_length(first):
        return held(first.read().vector().to(operator.split(arguments)[1]["dtype"]))
    if name not in _TAKE_SEQUENCES:
        arguments = [List(lists.items(a)) if _varies_in_length(a) else a for a in arguments]
    return aliasing.call(operator, arguments)


def _varies_in_length(value: Any) -> TypeGuard[List]:
    return isinstance(value, List) and isinstance(value.content, HeldList)


def identical(a: Any, b: Any) -> Number:
    for value in (a, b):
        if isinstance(value, Unusable):
            value.fail()
    if isinstance(a, Maybe) or isinstance(b, Maybe):
        optional, other = (a, b) if isinstance(a, Maybe) else (b, a)
        if other is None:
            return symbols.negation(optional.present)
        return symbols.both(optional.present, identical(optional.value, other))
    if symbols.is_number(a) and symbols.is_number(b):
        return symbols.equal(a, b)
    return a is b


def _equal(a: Any, b: Any) -> Number:
    a, b = ((x.value if x.present else None) if isinstance(x, Maybe) else x for x in (a, b))
    return lists.same(a, b)


def _is_repeat(name: str, arguments: Sequence[Any]) -> bool:
    return name == "mul" and isinstance(arguments[-1], List)


def _is_plain(value: Any) -> bool:
    if isinstance(value, List):
        return isinstance(value.content, tuple) and all(map(_is_plain, value.content))
    return not isinstance(value, Sym | Ref | Unusable | Maybe | Dict | tuple)


def _text(name: str, arguments: Sequence[Any]) -> str | Unusable:
    if not all(
        isinstance(argument, str | int | torch.device) and not isinstance(argument, Enum)
        for argument in arguments
    ):
        return Unusable("text is made from a value that TorchScript prints in its own way")
    if name == "str":
        return str(arguments[0])
    if name == "percentFormat":
        return str(arguments[0] % tuple(arguments[1:]))
    first, *pieces = arguments[0].split("{}")
    return str(first) + "".join(
        f"{value}{piece}" for value, piece in zip(arguments[1:], pieces, strict=False)
    )
