"""Attention, and the fused fast paths of torch's own layers."""

from __future__ import annotations

import math
from typing import Any

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.composites import Nested
from modelkiln.tensors.operators.activations import dropout, gelu
from modelkiln.tensors.operators.bins import repeat_interleave
from modelkiln.tensors.operators.linear_algebra import linear
from modelkiln.tensors.operators.normalisation import layer_norm
from modelkiln.tensors.operators.reductions import all_
from modelkiln.tensors.operators.registry import rule
from modelkiln.tensors.operators.shapes import flatten, unflatten
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import Size, Tensor, item, where

_PADDING_MASK = 1


@rule("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: Number = 0.0,
    is_causal: Number = False,
    scale: Number = None,
    enable_gqa: Number = False,
) -> Tensor:
    if enable_gqa:
        key, value = (
            repeat_interleave(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value)
        )
    scale = 1 / symbols.function("sqrt", query.shape[-1]) if scale is None else scale
    scores = arrays.matmul(dropout(query, dropout_p, True) * scale, arrays.transpose(key))
    if is_causal:
        rows, columns = arrays.arange(query.shape[-2]), arrays.arange(key.shape[-2])
        scores = where(columns <= arrays.unsqueeze(rows, 1), scores, -math.inf)
    if mask is None:
        return arrays.matmul(scores.apply("Softmax", axis=-1), value)
    bias = where(mask, 0.0, -math.inf, scores.dtype) if mask.dtype == torch.bool else mask
    # torch gives zeros, not NaN, for a row that may attend to nothing.
    blind = arrays.reduce("ReduceMax", bias, -1, True).equals(-math.inf)
    weights = (scores + where(blind, 0.0, bias)).apply("Softmax", axis=-1)
    return arrays.matmul(weights, value) * (~blind).to(value.dtype)


@rule("_native_multi_head_attention")
def multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: Size,
    heads: Size,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: Number = True,
    average: Number = True,
    mask_type: Number = None,
) -> tuple[Tensor, Tensor | None]:
    projected = []
    for index, x in enumerate((query, key, value)):
        weight, bias = (arrays.narrow(t, 0, index * width, width) for t in (in_weight, in_bias))
        projected.append(
            arrays.transpose(unflatten(linear(x, weight, bias), -1, [heads, -1]), 1, 2)
        )
    scores = arrays.matmul(projected[0] / math.sqrt(width // heads), arrays.transpose(projected[1]))
    if mask is not None:  # the fast path reads any value but zero as "hidden"
        if mask_type == _PADDING_MASK:
            mask = arrays.reshape(mask, [mask.shape[0], 1, 1, mask.shape[1]])
        scores = where(mask, -math.inf, scores)
    weights = scores.apply("Softmax", axis=-1)
    mixed = flatten(arrays.transpose(arrays.matmul(weights, projected[2]), 1, 2), 2)
    shown = arrays.mean(weights, 1) if average else weights
    return linear(mixed, out_weight, out_bias), shown if need_weights else None


@rule("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor | Nested, *arguments: Any) -> Tensor | Nested:
    if isinstance(x, Tensor):
        return _encoder_layer(x, *arguments)
    padded, real = x.parts
    return Nested((_encoder_layer(padded, *[*arguments[:-2], ~real, _PADDING_MASK]), real))


def _encoder_layer(x: Tensor, width: Size, heads: Size, *rest: Any) -> Tensor:
    in_weight, in_bias, out_weight, out_bias, use_gelu, norm_first, epsilon = rest[:7]
    norms, dense, (mask, mask_type) = rest[7:11], rest[11:15], rest[15:]

    def attend(x: Tensor) -> Tensor:
        weights = (in_weight, in_bias, out_weight, out_bias)
        return multi_head_attention(x, x, x, width, heads, *weights, mask, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = linear(x, *dense[:2])
        return linear(gelu(hidden) if use_gelu else hidden.apply("Relu"), *dense[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(layer_norm(x, [width], weight, bias, epsilon))
        else:
            x = layer_norm(x + block(x), [width], weight, bias, epsilon)
    return x


def _left_aligned(real: Tensor) -> Tensor:
    """Each row's true values, up to its first false one."""
    return arrays.running_sum(~real, 1).equals(0)


@rule("_nested_tensor_from_mask_left_aligned")
def is_left_aligned(_x: Tensor, real: Tensor) -> Number:
    return item(all_(real.equals(_left_aligned(real))))


@rule("_nested_tensor_from_mask")
def nested_from_mask(x: Tensor, real: Tensor, _check: Any = True) -> Nested:
    return Nested((x, _left_aligned(real)))


@rule("to_padded_tensor")
def to_padded(x: Nested, filler: Number, shape: Any = None) -> Tensor:
    padded, real = x.parts
    longest = item(arrays.reduce("ReduceMax", arrays.total(real, 1), None))
    filled = where(arrays.unsqueeze(real, -1), padded, filler)
    return arrays.narrow(filled, 1, 0, shape[1] if shape else longest)
