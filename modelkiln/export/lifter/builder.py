"""Collects ONNX nodes in nested scopes.

These are records of our own and not onnx-ir's, because much is emitted and then thrown away:
trial passes over a loop's body, and shapes that nobody asks for.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from modelkiln.export.lifter.errors import CannotLift

MAX_NODES = 500_000
_COMPARED_BY_CONTENT_BYTES = 4096


@dataclass(eq=False)
class Scope:
    """The main graph, a branch of an If, or the body of a Loop."""

    depth: int
    is_case: bool = False
    """Whether it repeats the scope around it, for one outcome of a condition."""
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    facts: dict[Any, bool] = field(default_factory=dict)
    """Conditions that hold wherever this scope runs."""
    made: dict[Hashable, Any] = field(default_factory=dict)
    is_open: bool = True


@dataclass(eq=False, slots=True)
class Value:
    scope: Scope
    dtype: torch.dtype
    rank: int | None = None
    is_sequence: bool = False
    constant: torch.Tensor | None = None
    name: str | None = None


@dataclass(eq=False, slots=True)
class Node:
    op: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    attributes: dict[str, Any]
    site: Any


class Builder:
    def __init__(self) -> None:
        self.root = Scope(0)
        self.scopes = [self.root]
        self.site: Any = None
        self.count = self.cases = 0
        self.symbols: dict[Hashable, Any] = {}
        self.dimensions: list[Any] = []
        """The inputs' free dimensions, as symbols."""
        self.weight_names: dict[int, str] = {}
        self._constants: dict[Hashable, Value] = {}

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    def new_scope(self, *, is_case: bool = False) -> Scope:
        return Scope(len(self.scopes), is_case)

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        self.scopes.append(scope)
        scope.is_open = True
        try:
            yield scope
        finally:
            scope.is_open = False
            self.scopes.pop()

    def find(self, key: Hashable) -> Any:
        for scope in reversed(self.scopes):
            if key in scope.made:
                return scope.made[key]
        return None

    def emit(
        self,
        op: str,
        inputs: Sequence[Value | None],
        dtypes: Sequence[torch.dtype],
        **attributes: Any,
    ) -> Sequence[Value]:
        """The same operation on the same values is emitted once."""
        plain = {k: tuple(v) if isinstance(v, list) else v for k, v in attributes.items()}
        key = (op, *inputs, *dtypes, *plain.items())
        outputs: Sequence[Value] | None = self.find(key)
        if outputs is None:
            outputs = self.scope.made[key] = [Value(self.scope, dtype) for dtype in dtypes]
            self.append(op, inputs, outputs, attributes)
        return outputs

    def append(
        self,
        op: str,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value],
        attributes: dict[str, Any],
    ) -> None:
        self.count += 1
        if self.count > MAX_NODES:
            raise CannotLift(f"the graph grows past {MAX_NODES:,} nodes")
        assert all(value is None or value.scope.is_open for value in inputs), op
        self.scope.nodes.append(Node(op, inputs, outputs, attributes, self.site))

    def constant(self, tensor: torch.Tensor) -> Value:
        key: Hashable = (tensor.data_ptr(), tensor.stride())
        if tensor.nbytes <= _COMPARED_BY_CONTENT_BYTES:
            key = repr(tensor.tolist())
        key = (key, tensor.dtype, tensor.shape)
        if key not in self._constants:
            name = self.weight_names.get(tensor.data_ptr()) if tensor.numel() else None
            self._constants[key] = Value(self.root, tensor.dtype, constant=tensor, name=name)
        return self._constants[key]


_current: ContextVar[Builder] = ContextVar("builder")


def builder() -> Builder:
    """The builder is ambient, so that a rule can be written as plain arithmetic on tensors."""
    return _current.get()


@contextmanager
def building() -> Iterator[Builder]:
    token = _current.set(Builder())
    try:
        yield builder()
    finally:
        _current.reset(token)
