"""Finds the rules where they are defined, and puts a target's in the order of trying."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable, Iterator
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from modelkiln.repairs.rule import Rule

SHARED = "modelkiln.repairs"


def rules_in(package: str) -> list[Rule]:
    """Those that a module or a package defines, if it exists. A class with no `code` is a base."""
    return _in_order(
        kind()
        for module in _modules(package)
        for kind in vars(module).values()
        if isinstance(kind, type) and issubclass(kind, Rule)
        if kind.__module__ == module.__name__ and hasattr(kind, "code")
    )


def rules_of(target: str, package: str) -> list[Rule]:
    """The shared rules that serve a target, and its own, which are in `package`.

    One of its own takes the place of a shared rule whose class has the same name, which lets a
    target give that rule another order. To borrow a shared rule that names other targets, subclass
    it in `package`. Every job imports `package`, so it must not import the target's optional
    libraries.
    """
    shared = [rule for rule in rules_in(SHARED) if rule.targets is None or target in rule.targets]
    return _in_order({type(rule).__name__: rule for rule in shared + rules_in(package)}.values())


def is_shared(rule: Rule) -> bool:
    return type(rule).__module__.startswith(f"{SHARED}.")


def _in_order(rules: Iterable[Rule]) -> list[Rule]:
    return sorted(rules, key=lambda rule: (rule.order, type(rule).__name__))


def _modules(name: str) -> Iterator[ModuleType]:
    if find_spec(name):
        yield (module := import_module(name))
        for inner in pkgutil.iter_modules(getattr(module, "__path__", ())):
            yield from _modules(f"{name}.{inner.name}")
