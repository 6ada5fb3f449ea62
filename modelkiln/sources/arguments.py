"""Binds a spec's flat inputs and constants to the arguments of a TorchScript method."""

from __future__ import annotations

import difflib
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree

from modelkiln.contracts.refusal import Refusal
from modelkiln.sources.base import spec_mismatch

JitType = Any
_CONTAINERS = ("ListType", "TupleType", "DictType")
_SAY_NOTHING = {"", "input", "inputs", "in", "x", "tensor", *"0123456789"}
_SCALARS: dict[str, tuple[type, ...]] = {
    "BoolType": (bool,),
    "IntType": (int,),
    "FloatType": (int, float),
    "NumberType": (bool, int, float),
    "StringType": (str,),
    "NoneType": (type(None),),
}


@dataclass(frozen=True)
class Slot:
    """The place of one of the spec's inputs among the arguments."""

    name: str


def fill(tree: Any, value_of: Callable[[Slot], Any]) -> Any:
    return pytree.tree_map_only(Slot, value_of, tree)


def leaves(tree: Any, name: str) -> dict[str, Any]:
    """What is inside nested arguments, by the dotted names that a spec would use."""
    if not isinstance(tree, dict | list | tuple):
        return {name: tree}
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {
        inner: leaf for key, part in parts for inner, leaf in leaves(part, f"{name}.{key}").items()
    }


def options(jit_type: JitType) -> list[JitType]:
    """The types that a value of this type can have."""
    if jit_type.kind() in ("OptionalType", "UnionType"):
        return [option for part in jit_type.containedTypes() for option in options(part)]
    return [jit_type]


def holds_tensors(jit_type: JitType) -> bool:
    return jit_type.kind() in ("TensorType", "AnyType") or any(
        holds_tensors(part) for part in jit_type.containedTypes()
    )


def bind(
    parameters: Sequence[Any], names: Sequence[str], constants: Mapping[str, Any]
) -> list[Any]:
    """One value for each parameter, with a Slot wherever a tensor goes."""
    signature = ", ".join(f"{p.name}: {p.type.annotation_str}" for p in parameters)
    hint = f"The model takes ({signature})."
    if unknown := [name for name in constants if name not in {p.name for p in parameters}]:
        raise spec_mismatch(f"The model has no argument '{unknown[0]}', named in constants.", hint)
    named, waiting = _by_parameter(parameters, names, constants, hint)
    arguments = []
    for parameter in parameters:
        if parameter.name in constants:
            arguments.append(_constant(parameter.type, constants[parameter.name], parameter.name))
        elif own := named.get(parameter.name):
            parts = [(name, name.split(".")[1:]) for name in own]
            arguments.append(_nest(parameter.type, parts, parameter.name))
        elif waiting and holds_tensors(parameter.type):
            arguments.append(_take(parameter, waiting))
        elif parameter.has_default_value():
            arguments.append(parameter.default_value)
        else:
            where = "inputs" if holds_tensors(parameter.type) else "constants"
            raise spec_mismatch(
                f"The spec gives nothing for the argument '{parameter.name}'.",
                f"Add it to `{where}`.",
                hint,
            )
    if waiting:
        raise spec_mismatch(f"The model has no argument left for the input '{waiting[0]}'.", hint)
    return arguments


def _by_parameter(
    parameters: Sequence[Any], names: Sequence[str], constants: Mapping[str, Any], hint: str
) -> tuple[dict[str, list[str]], deque[str]]:
    """The inputs that have a parameter's name, or are its parts; and the rest, in order."""
    named: dict[str, list[str]] = {}
    labels: deque[str] = deque()
    by_name = {parameter.name: parameter for parameter in parameters}
    for name in names:
        root, dot, _ = name.partition(".")
        own = by_name.get(root)
        # `x.1` is what exporters call the tensor `x`, so it is a part only of a container.
        if own is None or (dot and not any(o.kind() in _CONTAINERS for o in options(own.type))):
            labels.append(name)
        elif root in constants or not holds_tensors(own.type):
            why = "`constants` has too" if root in constants else "takes no tensor"
            raise spec_mismatch(
                f"The input '{name}' has the name of the argument '{root}', which {why}.",
                "Give it in only one of `inputs` and `constants`, or rename the input.",
                hint,
            )
        else:
            named.setdefault(root, []).append(name)
    unbound = [
        p for p in parameters if holds_tensors(p.type) and p.name not in (*named, *constants)
    ]
    optional = [p.name for p in unbound if p.has_default_value()]
    check_no_guess(labels, [p.name for p in unbound], optional, hint)
    return named, labels


def check_no_guess(
    labels: Iterable[str], unbound: Sequence[str], optional: Collection[str] = (), *hints: str
) -> None:
    """Labels go to the `unbound` arguments in order. One that is nearly another's may mean it."""
    given = dict(zip(unbound, dict.fromkeys(x.partition(".")[0] for x in labels), strict=False))
    unsure = [name for name in unbound if not _is_like(given.get(name, ""), name)]
    for name, label in ((name, given[name]) for name in unsure if name in given):
        rivals = [other for other in unsure if other in given or {name, other} <= {*optional}]
        if meant := next((other for other in rivals if _is_like(label, other)), None):
            gets = f"'{given[meant]}'" if meant in given else "nothing"
            raise spec_mismatch(
                f"The input '{label}' would go to the argument '{name}' by its position, "
                f"but its name is like '{meant}', which would get {gets}.",
                f"Name it '{meant}' or '{name}' in `inputs`.",
                *hints,
            )


def by_name_or_position(names: Sequence[str], own: Sequence[str]) -> list[str]:
    """Gives the model's input for each name: the one of that name, or else the next one left."""
    left = (name for name in own if name not in names)
    return [name if name in own else next(left) for name in names]


def _is_like(label: str, name: str) -> bool:
    label, name = label.lower(), name.lower()
    shares_a_word = bool({*label.split("_")} & {*name.split("_")} - _SAY_NOTHING)
    is_numbered = re.sub(r"\d", "", label) == re.sub(r"\d", "", name)  # as from 0, and from 1
    is_close = not is_numbered and difflib.get_close_matches(label, [name], cutoff=0.8)
    return label == name or shares_a_word or bool(is_close)


def _take(parameter: Any, waiting: deque[str]) -> Any:
    kinds = {option.kind() for option in options(parameter.type)}
    root, dot, _ = waiting[0].partition(".")
    if not (dot and kinds.intersection(_CONTAINERS)):
        return _nest(parameter.type, [(waiting.popleft(), [])], parameter.name)
    taken = []
    while waiting and waiting[0].startswith(f"{root}."):
        name = waiting.popleft()
        taken.append((name, name.split(".")[1:]))
    return _nest(parameter.type, taken, parameter.name)


def _nest(jit_type: JitType, named: list[tuple[str, list[str]]], where: str) -> Any:
    """`named` pairs each input with the parts of its name that are not used yet."""
    by_kind = {option.kind(): option for option in options(jit_type)}
    if len(named) == 1 and not named[0][1] and by_kind.keys() & {"TensorType", "AnyType"}:
        return Slot(named[0][0])
    if all(parts for _, parts in named):
        if "DictType" in by_kind:
            return _nest_dict(by_kind["DictType"], named, where)
        groups = _grouped(named)
        if "ListType" in by_kind:
            item = by_kind["ListType"].getElementType()
            keys = _positions(groups, [], where)
            return [_nest(item, groups[key], f"{where}.{key}") for key in keys]
        if "TupleType" in by_kind and len(groups) == len(by_kind["TupleType"].elements()):
            keys = _positions(groups, field_names(by_kind["TupleType"]), where)
            pairs = zip(by_kind["TupleType"].elements(), keys, strict=True)
            return tuple(_nest(item, groups[key], f"{where}.{key}") for item, key in pairs)
    raise _misnamed(where, jit_type.annotation_str, [name for name, _ in named])


def _nest_dict(jit_type: JitType, named: list[tuple[str, list[str]]], where: str) -> Any:
    item = jit_type.getValueType()
    if not any(option.kind() in _CONTAINERS for option in options(item)):
        named = [(name, [".".join(parts)]) for name, parts in named]  # a key may hold dots
    return {
        _key(jit_type, key, where): _nest(item, group, f"{where}.{key}")
        for key, group in _grouped(named).items()
    }


def _grouped(named: list[tuple[str, list[str]]]) -> dict[str, list[tuple[str, list[str]]]]:
    groups: dict[str, list[tuple[str, list[str]]]] = {}
    for name, (key, *rest) in named:
        groups.setdefault(key, []).append((name, rest))
    return groups


def _positions(groups: Mapping[str, Any], fields: list[str], where: str) -> list[str]:
    numbers = [str(index) for index in range(len(groups))]
    for keys in (numbers, fields):
        if set(keys) == set(groups):
            return keys
    raise spec_mismatch(
        f"The items of '{where}' are named {', '.join(groups)}.",
        f"Name them {', '.join(f'{where}.{key}' for key in fields or numbers)}.",
    )


def field_names(tuple_type: JitType) -> list[str]:
    """A named tuple's fields, which Python can read only from the type's text."""
    text = tuple_type.str()
    if not text.startswith("NamedTuple("):
        return []
    names, depth, start = [], 0, len("NamedTuple(")
    for position in range(start, len(text)):
        depth += (text[position] in "([") - (text[position] in ")]")
        if depth == 0 and text[position] == ",":
            start = position + 1
        elif depth == 0 and text[position] == ":":
            names.append(text[start:position].strip())
    return names


def _key(dict_type: JitType, key: str, where: str) -> str | int:
    if dict_type.getKeyType().kind() != "IntType":
        return key
    if not key.removeprefix("-").isdecimal():
        raise spec_mismatch(f"The keys of '{where}' are integers, not '{key}'.", "Use a number.")
    return int(key)


def _constant(jit_type: JitType, value: Any, where: str) -> Any:
    if value is None and jit_type.kind() == "OptionalType":
        return None
    for option in sorted(options(jit_type), key=lambda option: option.kind() == "FloatType"):
        kind = option.kind()
        if type(value) in _SCALARS.get(kind, ()):
            return float(value) if kind == "FloatType" else value
        if kind == "ListType" and isinstance(value, list):
            return [_constant(option.getElementType(), item, where) for item in value]
        if kind == "TupleType" and isinstance(value, list) and len(value) == len(option.elements()):
            pairs = zip(option.elements(), value, strict=True)
            return tuple(_constant(item_type, item, where) for item_type, item in pairs)
        if kind == "DictType" and isinstance(value, dict):
            return {
                _key(option, key, where): _constant(option.getValueType(), item, where)
                for key, item in value.items()
            }
    raise spec_mismatch(
        f"The constant '{where}' holds {value!r} where the model takes {jit_type.annotation_str}.",
        "Give a value of that type. A tensor belongs in `inputs`.",
    )


def _misnamed(where: str, expected: str, names: list[str]) -> Refusal:
    return spec_mismatch(
        f"The argument '{where}' is a {expected}, which {', '.join(names)} cannot fill.",
        f"Name the items of a list or tuple {where}.0, {where}.1 and so on, "
        f"and the entries of a dict {where}.KEY.",
    )
