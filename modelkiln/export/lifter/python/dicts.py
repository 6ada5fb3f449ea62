"""Dicts. Their keys must be known in advance."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from modelkiln.export.lifter.heap import Dict, List, Ref
from modelkiln.export.lifter.python import lists
from modelkiln.tensors.errors import CannotLift, Raised
from modelkiln.tensors.symbols import static

_MISSING = object()


def key_of(key: Any) -> Any:
    if isinstance(key, Ref):
        raise CannotLift("a tensor is used as the key of a dict")
    return static(key)


def _get(target: Dict, key: Any, default: Any = _MISSING) -> Any:
    if (found := target.read().get(key_of(key), default)) is _MISSING:
        raise Raised(f"no key {key!r}")
    return found


def _set(target: Dict, key: Any, value: Any) -> None:
    target.write(target.read() | {key_of(key): value})


def _pop(target: Dict, key: Any, default: Any = _MISSING) -> Any:
    found = _get(target, key, default)
    target.write({k: v for k, v in target.read().items() if k != key_of(key)})
    return found


def _set_default(target: Dict, key: Any, default: Any) -> Any:
    _set(target, key, found := _get(target, key, default))
    return found


def new(source: Dict | List | None = None) -> Dict:
    if isinstance(source, List):
        return Dict({key_of(key): value for key, value in lists.items(source)})
    return Dict({} if source is None else source.read())


DICTS: dict[str, Callable[..., Any]] = {
    "len": lambda target: len(target.read()),
    "__getitem__": _get,
    "get": lambda target, key, default=None: _get(target, key, default),
    "_set_item": _set,
    "setdefault": _set_default,
    "pop": _pop,
    "Delete": _pop,
    "update": lambda target, other: target.write(target.read() | other.read()),
    "clear": lambda target: target.write({}),
    "copy": new,
    "__contains__": lambda target, key: key_of(key) in target.read(),
    "keys": lambda target: List(tuple(target.read())),
    "values": lambda target: List(tuple(target.read().values())),
    "items": lambda target: List(tuple(target.read().items())),
}
