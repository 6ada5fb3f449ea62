"""What a rule is given, and how it registers itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import onnx_ir as ir

from modelkiln.graph.bounds import algebra, dtypes
from modelkiln.graph.bounds.derivation import Derivation
from modelkiln.graph.bounds.extents import ANY_SIZE
from modelkiln.graph.bounds.interval import Interval
from modelkiln.graph.call import NodeCall

_STEPS_OF_A_FUNCTION = 16


@dataclass(frozen=True)
class Call(NodeCall):
    """One output of one node."""

    index: int
    dtype: ir.DataType
    analysis: Derivation

    def __getitem__(self, position: int) -> Interval:
        return self.of(self.input(position))

    def of(self, value: ir.Value) -> Interval:
        return self.analysis.known(value)[0]

    def optional(self, position: int, default: Interval) -> Interval:
        return self[position] if self.has(position) else default

    def maker(self, position: int, *operators: str) -> ir.Node | None:
        """The node that makes an operand, if it is one of these."""
        node = self.input(position).producer()
        return node if node and not node.domain and node.op_type in operators else None

    def ints(self, index: int) -> list[int] | None:
        """Also reads an operand that is computed, if its bounds leave it one number."""
        if (found := super().ints(index)) is None and self[index].low == self[index].high:
            return None if 0 in self.count(index) else [int(self[index].low)]
        return found

    @property
    def operands(self) -> list[Interval]:
        return self.analysis.known(*filter(None, self.node.inputs))

    @property
    def is_whole(self) -> bool:
        return dtypes.is_whole(self.dtype)

    @property
    def eps(self) -> float:
        """The rounding of one step inside a kernel, which computes in float32 at the least."""
        if self.is_whole:
            return 0
        wide = self.dtype if self.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
        return dtypes.float_format(wide).eps

    @property
    def slack(self) -> float:
        """The error of a function that runtimes approximate, as a share of its result."""
        return 0 if self.is_whole else _STEPS_OF_A_FUNCTION * dtypes.float_format(_FLOAT).eps

    def rank(self, position: int) -> int | None:
        return self.analysis.rank(self.input(position))

    def count(self, position: int, axes: Iterable[int] | slice = slice(None)) -> Interval:
        """Bounds the product of the sizes of some of an operand's axes."""
        if (rank := self.rank(position)) is None:
            return ANY_SIZE
        chosen = range(rank)[axes] if isinstance(axes, slice) else axes if rank else ()
        sizes = (self.analysis.size(self.input(position), int(axis)) for axis in chosen)
        return reduce(algebra.multiply, sizes, Interval(1, 1))


_FLOAT = ir.DataType.FLOAT
Bound = Callable[[Call], Interval]


@dataclass(frozen=True)
class Rule:
    bound: Bound
    is_loose: bool
    """Whether its bounds may be far from what occurs, so that a chain of them means nothing."""


RULES: dict[str, Rule] = {}


def rule(*operators: str, is_loose: bool = False) -> Callable[[Bound], Bound]:
    def register(bound: Bound) -> Bound:
        RULES.update(dict.fromkeys(operators, Rule(bound, is_loose)))
        return bound

    return register
