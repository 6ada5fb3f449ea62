"""Layers whose weights alone are stored quantized, and which take and give floats."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from modelkiln.tensors import arrays
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.operators import arithmetic, recurrent
from modelkiln.tensors.operators.bins import embedding_bag
from modelkiln.tensors.operators.cells import KINDS, Cell, State
from modelkiln.tensors.operators.linear_algebra import linear
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.tensor import Tensor, constant, where


def integers_and_scales(weight: torch.Tensor) -> tuple[Tensor, torch.Tensor]:
    """Its integers less their zero points, and the scale of each output channel."""
    if weight.qscheme() == torch.per_tensor_affine:
        scales, zeros = torch.tensor([weight.q_scale()]), torch.tensor(weight.q_zero_point())
    else:
        scales, zeros = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    whole = weight.int_repr().float() - zeros.reshape(-1, *[1] * (weight.dim() - 1))
    return constant(whole), scales.float()


@rule("quantized::linear_dynamic", "quantized::linear_dynamic_fp16")
def _dynamic_linear(x: Tensor, packed: Any, reduce_range: bool = False) -> Tensor:
    """Quantizes the input to its own range, as torch does at each call."""
    weight, bias = torch.ops.quantized.linear_unpack(packed)
    offset = None if bias is None else constant(bias)
    if not weight.is_quantized:
        return linear(x, constant(weight), offset)
    (whole, scales), levels = integers_and_scales(weight), 127 if reduce_range else 255
    low = arrays.clamp(arrays.reduce("ReduceMin", x, None), None, 0.0).to(torch.float64)
    high = arrays.clamp(arrays.reduce("ReduceMax", x, None), 0.0).to(torch.float64)
    step = where((high - low).equals(0), 0.1, arrays.clamp((high - low) / levels, 6.1e-5))
    zero = arrays.clamp(-low / step, 0.0, levels).apply("Round").to(torch.float32)
    step = step.to(torch.float32)
    centred = arithmetic.clamp((x * (1 / step) + zero).apply("Round"), 0, 255) - zero
    result = linear(centred, whole) * (step * constant(scales))
    return result if offset is None else result + offset


@rule("quantized::linear_relu_dynamic", "quantized::linear_relu_dynamic_fp16")
def _dynamic_linear_relu(x: Tensor, *arguments: Any) -> Tensor:
    return _dynamic_linear(x, *arguments).apply("Relu")


def _cell(kind: str, packed: Sequence[Any], reduce_range: bool) -> Cell:
    of_input, of_state = (
        partial(_dynamic_linear, packed=weights, reduce_range=reduce_range) for weights in packed
    )
    return Cell(kind, of_input, of_state)


def _layer(kind: str, directions: Sequence[Any], *_: Any) -> recurrent.Layer:
    cells = []
    for parameters in directions:
        (form, _tensors, _floats, flags, packed), _class = parameters.__getstate__()
        if form not in ("quantized_dynamic", "quantized_fp16"):
            raise NoRule("its weights are packed in the oldest format")
        cells.append(_cell(kind, packed, any(flags)))
    return partial(recurrent.stepped, cells)


def _one_step(kind: str, x: Tensor, state: Tensor | State, *packed: Any) -> Any:
    return _cell(kind, packed[:2], True).once(x, state)


for _kind in KINDS:
    recurrent.register(f"quantized_{_kind}", partial(_layer, _kind))
    RULES[f"quantized::quantized_{_kind}_cell_dynamic"] = partial(_one_step, _kind)


def _table(bits: str, packed: Any, is_pruned: bool) -> Tensor:
    """Every row, as torch's own kernel decodes it."""
    if is_pruned:
        raise NoRule("its table is pruned")
    rows = torch.arange(len(torch.ops.quantized.embedding_bag_unpack(packed)))
    return constant(getattr(torch.ops.quantized, f"embedding_{bits}")(packed, rows))


def _embedding(bits: str, packed: Any, ids: Tensor, is_pruned: bool = False) -> Tensor:
    return arrays.take(_table(bits, packed, is_pruned), 0, ids)


def _bags(bits: str, packed: Any, ids: Tensor, offsets: Tensor | None, *options: Any) -> Tensor:
    """torch's kernel sums, whatever mode it is given."""
    is_pruned, gains, _mapping, has_last_offset = options[2:]
    if offsets is None:
        offsets, has_last_offset = arrays.arange(ids.shape[0]) * ids.shape[1], False
    gains = None if gains is None else arrays.flat(gains)
    table, ids = _table(bits, packed, is_pruned), arrays.flat(ids)
    pooled: Tensor = embedding_bag(table, ids, offsets, False, 0, False, gains, has_last_offset)[0]
    return pooled


for _bits in ("byte", "4bit"):
    RULES[f"quantized::embedding_{_bits}"] = partial(_embedding, _bits)
    RULES[f"quantized::embedding_bag_{_bits}"] = partial(_bags, _bits)
