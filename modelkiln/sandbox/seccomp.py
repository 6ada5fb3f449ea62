"""Assembles and installs a seccomp filter."""

from __future__ import annotations

import ctypes
import errno
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from modelkiln.sandbox import syscalls

ALLOW, ASK, _FAIL, _KILL = 0x7FFF0000, 0x7FC00000, 0x00050000, 0x80000000
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_SET_FILTER, _HAS_ACTION, _NEW_LISTENER = 1, 2, 8

_Instruction = tuple[int, int, int, int]


@dataclass(frozen=True)
class When:
    """An action for calls in which the low 32 bits of an argument, masked, have a value."""

    argument: int
    value: int
    action: int
    mask: int = 0xFFFFFFFF
    is_equal: bool = True


Rule = Sequence[When | int]
"""The first that matches decides. The last is a plain action."""


def fail(number: int) -> int:
    """With 0 the call does nothing, and says that it succeeded."""
    return _FAIL | number


def check_available() -> None:
    """Raises OSError."""
    syscalls.call("seccomp", _HAS_ACTION, 0, struct.pack("=I", ASK))


def assemble(rules: Mapping[str, Rule], newer: Iterable[int], architecture: str) -> bytes:
    """An old call without a rule is allowed. Of the newer calls, only `newer` exist."""
    code: list[_Instruction] = [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_IF_EQUAL, 1, 0, syscalls.ARCHITECTURES[architecture]),
        (_RETURN, 0, 0, _KILL),
        (_LOAD, 0, 0, _NUMBER_AT),
    ]
    numbers = syscalls.numbers(architecture)
    numbered = {numbers[name]: rule for name, rule in rules.items() if name in numbers}
    for number, rule in (numbered | dict.fromkeys(newer, (ALLOW,))).items():
        body = [instruction for step in rule for instruction in _instructions(step)]
        code += [(_IF_EQUAL, 0, len(body), number), *body]
    code += [
        (_IF_AT_LEAST, 0, 1, syscalls.FIRST_COMMON),  # also every call of the x32 interface
        (_RETURN, 0, 0, fail(errno.ENOSYS)),
        (_RETURN, 0, 0, ALLOW),
    ]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in code)


def _instructions(step: When | int) -> list[_Instruction]:
    if isinstance(step, int):
        return [(_RETURN, 0, 0, step)]
    return [
        (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * step.argument),
        (_AND, 0, 0, step.mask),
        (_IF_EQUAL, int(not step.is_equal), int(step.is_equal), step.value),
        (_RETURN, 0, 0, step.action),
    ]


def install(code: bytes, *, listen: bool) -> int | None:
    """With `listen`, returns the descriptor on which the calls marked ASK arrive."""
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    listener = syscalls.call("seccomp", _SET_FILTER, _NEW_LISTENER * listen, program)
    return listener if listen else None
