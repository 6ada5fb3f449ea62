"""Collects ONNX nodes in nested scopes.

These are records of our own and not onnx-ir's, because much is emitted and then thrown away:
trial passes over a loop's body, and shapes that nobody asks for.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from modelkiln.tensors.errors import CannotLift

MAX_NODES = 500_000
_COMPARED_BY_CONTENT_BYTES = 16 * 1024**2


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
    meaning: object = field(default_factory=object)
    """Shared by values that are computed in the same way, whichever scopes they are in."""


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
        """The inputs' dynamic dimensions, as symbols."""
        self.weight_names: dict[int, str] = {}
        self.writes_qdq = False
        """Whether quantization becomes Q/DQ nodes, and not arithmetic that equals torch's."""
        self._constants: dict[Hashable, Value] = {}
        self._meanings: defaultdict[Hashable, object] = defaultdict(object)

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
        """The same operation on the same values is emitted once, an If or a Loop too."""
        given = (value and value.meaning for value in inputs)
        key = (op, *given, *dtypes, *((k, self._as_key(v)) for k, v in attributes.items()))
        outputs: Sequence[Value] | None = self.find(key)
        if outputs is None:
            outputs = self.scope.made[key] = [
                Value(self.scope, dtype, meaning=self._meanings[key, index])
                for index, dtype in enumerate(dtypes)
            ]
            self._append(op, inputs, outputs, attributes)
        return outputs

    def carried(self, dtype: torch.dtype, rank: int | None = None) -> Value:
        """The next input of the loop body that is being made."""
        inputs, outer = self.scope.inputs, self._loops(self.scopes[:-1])
        inputs.append(Value(self.scope, dtype, rank))
        inputs[-1].meaning = self._meanings["carried", outer, len(inputs), dtype]
        return inputs[-1]

    def _as_key(self, attribute: Any) -> Hashable:
        if isinstance(attribute, Scope):
            outer = self._loops(self.scopes) if attribute.inputs else None
            return outer, *(value.meaning for value in attribute.outputs)
        return tuple(attribute) if isinstance(attribute, list) else attribute

    @staticmethod
    def _loops(scopes: Sequence[Scope]) -> int:
        return sum(bool(scope.inputs) for scope in scopes[1:])

    def _append(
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
        """One that is folded again, in a later case, must be the same value as before."""
        place = (tensor.dtype, tensor.shape, tensor.data_ptr(), tensor.stride())
        if found := self._constants.get(place):
            return found
        name = self.weight_names.get(tensor.data_ptr()) if tensor.numel() else None
        by_content = tensor.nbytes <= _COMPARED_BY_CONTENT_BYTES and not name
        key = (tensor.dtype, tensor.shape, _digest(tensor)) if by_content else place
        if key not in self._constants:
            value = Value(self.root, tensor.dtype, constant=tensor, name=name)
            self._constants[key] = self._constants[place] = value
        return self._constants[key]


def _digest(tensor: torch.Tensor) -> Hashable:
    if tensor.numel() <= 16:
        return repr(tensor.tolist())
    dense = tensor.resolve_neg().contiguous().view(-1).view(torch.uint8)
    return hashlib.sha256(dense.numpy().data).digest()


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
