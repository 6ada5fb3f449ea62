"""A custom operator that PyTorch cannot decompose stays one node, for a plugin to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from modelkiln.export.lifter.operators import Operator, mapped
from modelkiln.extensions.operators import CustomOperator, NoNode
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.symbols import Sym, extremes, static
from modelkiln.tensors.tensor import Size, Tensor, emit_many, wrap

_LARGEST_TRIED = 256


def as_node(custom: CustomOperator, operator: Operator, values: Sequence[Any]) -> Any:
    names = [name for name, _, _ in operator.parameters]
    fixed = mapped(list(values), lambda x: static(x) if isinstance(x, Sym) else x)
    try:
        inputs, attributes = custom.split(dict(zip(names, fixed, strict=False)))
    except NoNode as error:
        raise NoRule(str(error)) from None
    if not all(isinstance(x, Tensor) for x in inputs):
        raise NoRule("it takes a complex or quantized tensor, which a plugin cannot")
    tried = [(sizes, _try(custom, inputs, attributes, sizes)) for sizes in _trial_sizes(inputs)]
    if not (runs := [(sizes, results) for sizes, results in tried if results]):
        raise NoRule("it raises on generated inputs, so the types of its results are unknown")
    outputs = emit_many(custom.name, inputs, [x.dtype for x in runs[0][1]], **attributes)
    tensors = [
        wrap(value, _shape([(sizes, results[index].shape) for sizes, results in runs]))
        for index, value in enumerate(outputs)
    ]
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _trial_sizes(inputs: Sequence[Tensor]) -> list[dict[Sym, int]]:
    """Both ends of each dynamic size, and a trial in which no two are alike if that can be."""
    dynamic = dict.fromkeys(size for x in inputs for size in x.shape if isinstance(size, Sym))
    lows = {size: int(min(max(extremes(size)[0], 1), extremes(size)[1])) for size in dynamic}
    highs = {size: int(max(min(extremes(size)[1], _LARGEST_TRIED), lows[size])) for size in dynamic}
    apart = {size: max(highs[size] - 1 - n, lows[size]) for n, size in enumerate(dynamic)}
    return [lows, highs, apart] if dynamic else [{}]


def _try(
    custom: CustomOperator,
    inputs: Sequence[Tensor],
    attributes: Mapping[str, Any],
    sizes: Mapping[Sym, int],
) -> list[torch.Tensor] | None:
    """Few libraries tell their shapes, so it is run. Zeros are safe as indices."""
    generator = torch.Generator().manual_seed(0)

    def example(x: Tensor) -> torch.Tensor:
        if x.constant is not None:
            return x.constant.clone()
        shape = [sizes.get(size, size) for size in x.shape]
        return (torch.rand(shape, generator=generator) * x.is_float).to(x.dtype)

    try:
        return custom.call([*map(example, inputs)], attributes)
    except Exception:  # sizes that follow each other may have been tried apart
        return None


def _shape(runs: Sequence[tuple[Mapping[Sym, int], Sequence[int]]]) -> list[Size | None]:
    """A guess, which verification holds against the real operator. None is read at run time."""
    trials, shapes = zip(*runs, strict=True)
    if len({len(shape) for shape in shapes}) > 1:
        raise NoRule("its result's number of axes depends on a dynamic size")
    meanings = {tuple(sizes[size] for sizes in trials): size for size in trials[0]}
    if len(meanings) < len(trials[0]) or any(len(set(seen)) == 1 for seen in meanings):
        return [None] * len(shapes[0])  # the trials did not tell the dynamic sizes apart
    return [
        seen[0] if len(set(seen)) == 1 else meanings.get(seen) for seen in zip(*shapes, strict=True)
    ]
