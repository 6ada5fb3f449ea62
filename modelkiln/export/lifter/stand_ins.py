"""Stands in for an operator that cannot be lifted, with tensors of the right kinds and shapes.

Only diagnosis uses it: the values are meaningless.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from modelkiln.export.lifter import aliasing
from modelkiln.export.lifter.operators import Operator, leaves, mapped
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.composites import Complex
from modelkiln.tensors.symbols import Sym
from modelkiln.tensors.tensor import Tensor, scalar


def random(shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
    """Integers are 0, as an index may be."""
    return torch.rand(list(shape)).to(dtype)


def result_of(operator: Operator, given: Sequence[Any]) -> tuple[Any, tuple[Any, Any]]:
    """Also gives the random arguments on which the operator was run to see its result."""
    values = [aliasing.plain(argument) for argument in given]
    found = list(leaves(values))
    tensors = [x for x in found if isinstance(x, Tensor | Complex)]
    examples = _examples([*found, *(size for tensor in tensors for size in tensor.shape)])
    dynamic = {number: symbol for symbol, number in examples.items() if symbol.kind is int}

    def concrete(x: Any) -> Any:
        if isinstance(x, Tensor | Complex):
            return random([examples.get(size, size) for size in x.shape], x.dtype)
        return examples[x] if isinstance(x, Sym) else x

    positions, keywords = operator.split(mapped(values, concrete))
    result = operator.overload(*positions, **keywords)
    if operator.written:
        return given[operator.written[0]], (positions, keywords)
    # The result reads the operands, so that what made them stays in the graph.
    parts = [part for x in tensors for part in (x.parts if isinstance(x, Complex) else [x])]
    anchor = sum((arrays.total(part.to(torch.float32), None) for part in parts), scalar(0.0)) * 0

    def lifted(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        shape = [dynamic.get(size, size) for size in x.shape]
        part = arrays.expand(anchor.to(x.dtype.to_real()), shape)
        return Complex((part, part)) if x.is_complex() else part

    return aliasing.held(mapped(result, lifted)), (positions, keywords)


def _examples(numbers: Sequence[Any]) -> dict[Sym, Any]:
    """Each size gets a value that no other has, so that it is known again in the result."""
    taken = {0, 1, *(number for number in numbers if isinstance(number, int))}
    examples = {}
    for symbol in dict.fromkeys(number for number in numbers if isinstance(number, Sym)):
        low, high = symbols.extremes(symbol)
        start = int(max(low, min(high, 2)))
        options = range(start, int(min(high, start + len(taken))) + 1)
        taken.add(chosen := next((n for n in options if n not in taken), start))
        examples[symbol] = symbol.kind(chosen)
    return examples
