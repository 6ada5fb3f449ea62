"""Outlines a pickle from its opcodes. Nothing that it names is imported or called."""

from __future__ import annotations

import pickletools
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, BinaryIO

_MOST_OPCODES = 2_000_000
_MOST_ARGUMENTS = 8
_EMPTY = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": list, "EMPTY_SET": list}
_IGNORED = ("PROTO", "FRAME", "READONLY_BUFFER")


@dataclass(frozen=True)
class Name:
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False)
class Instance:
    """What a call would have made."""

    maker: Name | None
    arguments: list[Any]
    items: dict[Any, Any] = field(default_factory=dict)
    state: Any = None


@dataclass(frozen=True)
class Outline:
    root: Any
    """Text and numbers as they are, dicts as dicts, other collections as lists, else Instance."""
    names: list[Name]
    is_whole: bool
    """If not, `root` is as much as was read."""


def outline(file: BinaryIO) -> Outline:
    """Reads one pickle, and leaves `file` after it."""
    machine = _Machine()
    try:
        for opcode, argument, _ in islice(pickletools.genops(file), _MOST_OPCODES):
            if opcode.name == "STOP":
                return Outline(machine.stack[-1], machine.names, is_whole=True)
            machine.step(opcode, argument)
    except (ValueError, LookupError, TypeError, OverflowError):
        pass
    return Outline(machine.stack[0] if machine.stack else None, machine.names, is_whole=False)


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.names: list[Name] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        name = opcode.name
        if name == "MARK":
            self._marks.append(len(self.stack))
        elif name.endswith("PUT") or name == "MEMOIZE":
            self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
        elif name.endswith("GET"):
            self.stack.append(self._memo[argument])
        elif name == "DUP":
            self.stack.append(self.stack[-1])
        elif name not in _IGNORED:
            result = self._result(name, argument, self._operands(opcode.stack_before))
            if opcode.stack_after:
                self.stack.append(result)

    def _operands(self, wanted: list[pickletools.StackObject]) -> list[Any]:
        if pickletools.markobject in wanted:
            start = self._marks.pop() - wanted.index(pickletools.markobject)
        else:
            start = len(self.stack) - len(wanted)
        if start < 0:
            raise IndexError("the stack is empty")
        operands, self.stack[start:] = self.stack[start:], []
        return operands

    def _result(self, name: str, argument: Any, operands: list[Any]) -> Any:
        if name in _EMPTY:
            return _EMPTY[name]()
        if name in ("GLOBAL", "STACK_GLOBAL"):
            module, own = operands or argument.split(" ", 1)
            if not (isinstance(module, str) and isinstance(own, str)):
                raise TypeError("a name is text")
            self.names.append(Name(module, own))
            return self.names[-1]
        if name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            maker, arguments = operands[:2]
            if not isinstance(arguments, list):
                raise TypeError("arguments are a tuple")
            return Instance(maker if isinstance(maker, Name) else None, arguments[:_MOST_ARGUMENTS])
        if name == "BINPERSID":
            return _persistent(operands[0])
        if name.startswith("TUPLE") or name in ("LIST", "FROZENSET"):
            return operands
        if name == "DICT":
            return _filled({}, "SETITEMS", operands)
        if name in ("SETITEM", "SETITEMS", "APPEND", "APPENDS", "ADDITEMS", "BUILD"):
            return _filled(operands[0], name, operands[1:])
        is_huge = isinstance(argument, int) and argument.bit_length() > 128  # str() refuses some
        return None if is_huge else argument


def _persistent(key: Any) -> Any:
    """torch's older format refers to a module's class as ("module", class, file, source)."""
    is_class = isinstance(key, list) and len(key) > 1 and key[0] == "module"
    return key[1] if is_class else None


def _filled(target: Any, name: str, values: list[Any]) -> Any:
    items = target.items if isinstance(target, Instance) else target
    if name == "BUILD":
        if isinstance(target, Instance):
            target.state = values[0]
    elif name.startswith("SETITEM") and isinstance(items, dict):
        pairs = zip(values[::2], values[1::2], strict=True)
        items.update((key, value) for key, value in pairs if isinstance(key, str | int))
    elif isinstance(target, list):
        target += values
    return target
