"""Fused attention, with its masks, its caches and its rotary embedding."""

from __future__ import annotations

import math

import torch

from modelkiln.repairs.lifted import Call, Results
from modelkiln.repairs.rule import RepairDeclined
from modelkiln.repairs.runtime.definitions import computes, decline_any, given
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.tensor import Size, Tensor, where


def _in_heads(x: Tensor, heads: int) -> Tensor:
    """From batch x length x width to batch x heads x length x size."""
    return arrays.transpose(arrays.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), 1, 2)


def _joined(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return arrays.reshape(arrays.transpose(x, 1, 2), [batch, length, heads * size])


def _parts(x: Tensor, widths: list[Size]) -> list[Tensor]:
    return [arrays.narrow(x, -1, sum(widths[:at]), width) for at, width in enumerate(widths)]


def _scores(call: Call, query: Tensor, key: Tensor) -> Tensor:
    """In float32, as the runtime's kernels sum them."""
    scale: float = given(call, "scale") or 1 / symbols.function("sqrt", query.shape[-1])
    return arrays.matmul(query.to(torch.float32), arrays.transpose(key.to(torch.float32))) * scale


def _attended(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    scores = _scores(call, query, key)
    scores = scores if bias is None else scores + bias
    (batch, _, length, _), total = query.shape, key.shape[2]
    columns = arrays.arange(total)
    if mask is not None:
        if mask.rank > 3 or (mask.rank == 1 and symbols.known(mask.shape[0] > batch)):
            raise RepairDeclined("Its mask is in a form that the repair does not support.")
        is_kept = columns < arrays.unsqueeze(mask, 1) if mask.rank == 1 else mask > 0
        is_kept = arrays.reshape(is_kept, [batch, 1, length if mask.rank == 3 else 1, total])
        scores = scores + where(is_kept, 0.0, given(call, "mask_filter_value", -10000.0))
    if given(call, "unidirectional"):
        rows = arrays.unsqueeze(arrays.arange(length), 1) + (total - length)
        scores = where(columns <= rows, scores, -math.inf)
    return _joined(arrays.matmul(scores.apply("Softmax", axis=-1).to(value.dtype), value))


@computes("Attention")
def _attention(call: Call) -> Results:
    decline_any(call, [6])
    projected = arrays.matmul(call[0], call[1])
    projected = projected + call[2] if call.has(2) else projected
    return self_attention(call, projected, *map(call.optional, (3, 4, 5)))


def self_attention(
    call: Call, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> Results:
    """`projected` has the queries, keys and values side by side. `past` stacks the last two."""
    decline_any(call, (), "do_rotary", "past_present_share_buffer")
    widths = given(call, "qkv_hidden_sizes") or [projected.shape[2] // 3] * 3
    query, *new = (_in_heads(x, given(call, "num_heads")) for x in _parts(projected, widths))
    if past is not None:
        new = [arrays.cat([arrays.take(past, 0, side), new[side]], 2) for side in (0, 1)]
    present = arrays.stack(new) if call.wants(1) else None
    return _attended(call, query, new[0], new[1], mask, bias), present


@computes("MultiHeadAttention")
def _multi_head(call: Call) -> Results:
    decline_any(call, [8, 9])
    if not (call.has(1) and call.has(2)):
        raise RepairDeclined("Its queries, keys and values are packed into one tensor.")
    three, heads = [call[index] for index in range(3)], given(call, "num_heads")
    if (bias := call.optional(3)) is not None:
        width = three[0].shape[2]
        parts = _parts(bias, [width, width, bias.shape[0] - 2 * width])
        three = [x + part if x.rank == 3 else x for x, part in zip(three, parts, strict=True)]
    query, key, value = (_in_heads(x, heads) if x.rank == 3 else x for x in three)
    if call.has(6):
        key, value = arrays.cat([call[6], key], 2), arrays.cat([call[7], value], 2)
    return _attended(call, query, key, value, call.optional(4), call.optional(5)), key, value


def _rotated(
    x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, by_pairs: bool
) -> Tensor:
    """`x` is batch x heads x length x size, and each table has half of what is rotated."""
    half = cosines.shape[1]
    cos, sin = (arrays.unsqueeze(arrays.take(own, 0, positions), 1) for own in (cosines, sines))
    second, step = (1, 2) if by_pairs else (half, 1)
    a, b = (arrays.narrow(x, 3, start, half, step) for start in (0, second))
    turned = arrays.stack([a * cos - b * sin, b * cos + a * sin], 4 if by_pairs else 3)
    rest = arrays.narrow(x, 3, 2 * half, x.shape[3] - 2 * half)
    return arrays.cat([arrays.reshape(turned, [*x.shape[:3], 2 * half]), rest], 3)


@computes("RotaryEmbedding")
def _rotary(call: Call) -> Tensor:
    decline_any(call, (), "is_packed_batching")
    x, positions, half = call[0], call[1], call[2].shape[1]
    if x.rank == 3:
        x = _in_heads(x, given(call, "num_heads") or x.shape[2] // (2 * half))
    if positions.rank < 2:  # that of the first token
        positions = arrays.reshape(positions, [1, 1]) + arrays.arange(x.shape[2])
    half = given(call, "rotary_embedding_dim", 0) // 2 or half
    cosines, sines = (arrays.narrow(call[index], 1, 0, half) for index in (2, 3))
    x = _rotated(x, positions, cosines, sines, given(call, "interleaved"))
    return _joined(x) if call[0].rank == 3 else x


@computes("GroupQueryAttention")
def _group_query(call: Call) -> Results:
    """Each row's new tokens follow its own past, which may be shorter than the longest."""
    options = ("smooth_softmax", "qk_output", "kv_cache_bit_width", "sliding_window_cache")
    decline_any(call, range(10, len(call.node.inputs)), *options)
    if not given(call, "causal", 1):
        raise RepairDeclined("It is not causal.")
    heads, groups = given(call, "num_heads"), given(call, "kv_num_heads")
    three = [call[index] for index in range(3) if call.has(index)]
    if len(three) == 1:
        size = three[0].shape[2] // (heads + 2 * groups)
        three = _parts(three[0], [heads * size, groups * size, groups * size])
    query, key, value = map(_in_heads, three, (heads, groups, groups))
    batch, _, length, size = query.shape
    ends = arrays.reshape(call[5].to(torch.int64), [batch, 1]) + 1
    starts = arrays.clamp(ends - length, 0)
    rows = starts + arrays.arange(length)
    if given(call, "do_rotary"):
        positions, by_pairs = call[9] if call.has(9) else rows, given(call, "rotary_interleaved")
        query, key = (_rotated(x, positions, call[7], call[8], by_pairs) for x in (query, key))
    if call.has(3):
        key, value = _after(call[3], key, starts), _after(call[4], value, starts)
    total = key.shape[2]
    grouped = arrays.reshape(query, [batch, groups, heads // groups * length, size])
    scores = arrays.reshape(_scores(call, grouped, key), [batch, heads, length, total])
    if cap := given(call, "softcap"):
        scores = (scores / cap).apply("Tanh") * cap
    behind = arrays.reshape(rows, [batch, 1, length, 1]) - arrays.arange(total)
    is_seen, window = behind >= 0, given(call, "local_window_size", -1)
    is_seen = is_seen & (behind < window) if window > 0 else is_seen
    weights = where(is_seen, scores, -math.inf).apply("Softmax", axis=-1).to(value.dtype)
    mixed = arrays.matmul(arrays.reshape(weights, [*grouped.shape[:3], total]), value)
    return _joined(arrays.reshape(mixed, [batch, heads, length, size])), key, value


def _after(past: Tensor, new: Tensor, starts: Tensor) -> Tensor:
    """Gives each row's past up to its start, then its new tokens, and then zeros."""
    both, kept, length = arrays.cat([past, new], 2), past.shape[2], new.shape[2]
    places, starts = arrays.along(arrays.arange(kept + length), 2, 4), arrays.along(starts, 0, 4)
    read = arrays.clamp(
        where(places < starts, places, places - starts + kept), None, kept + length - 1
    )
    return where(
        places < starts + length, arrays.gather(both, 2, arrays.expand(read, both.shape)), 0.0
    )
