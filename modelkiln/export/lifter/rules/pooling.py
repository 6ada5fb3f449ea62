"""Pooling and unpooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from modelkiln.export.lifter import arrays, symbols
from modelkiln.export.lifter.rules.convolution import window_count
from modelkiln.export.lifter.rules.reductions import position
from modelkiln.export.lifter.rules.registry import RULES, attribute, each_axis, rule
from modelkiln.export.lifter.rules.shapes import flatten, windows
from modelkiln.export.lifter.symbols import Number, known
from modelkiln.export.lifter.tensor import Size, Tensor, binary, emit, where

Sizes = Sequence[Number]


def _count(
    size: Size, kernel: Size, stride: Size, padding: Size, dilation: Size, ceil: bool
) -> Size:
    count = window_count(size, kernel, stride, 2 * padding + (stride - 1) * ceil, dilation)
    # A last window may not start in the padding.
    return symbols.minimum(count, (size + padding - 1) // stride + 1) if ceil else count


def _geometry(
    count: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil: Number,
) -> list[Any]:
    """For each pooled axis: size, kernel, stride, padding, dilation, and the number of windows."""
    columns = [
        x.shape[-count:],
        *(each_axis(v, count) for v in (kernel, stride or kernel, padding, dilation)),
    ]
    return [(*axis, _count(*axis, bool(ceil))) for axis in zip(*columns, strict=True)]  # type: ignore[call-arg]


def _overhang(axis: Any) -> Size:
    """How far the last window reaches past the end."""
    size, kernel, stride, padding, dilation, count = axis
    return symbols.maximum((count - 1) * stride + dilation * (kernel - 1) + 1 - size - padding, 0)


def _is_whole(axes: Sequence[Any]) -> bool:
    return all(known(symbols.equal(axis[0], axis[1])) and axis[3:5] == (0, 1) for axis in axes)


def _pool(op: str, x: Tensor, axes: Sequence[Any], ends: Sizes, **options: Any) -> Tensor:
    if x.rank == len(axes) + 1:
        return arrays.squeeze(_pool(op, arrays.unsqueeze(x, 0), axes, ends, **options), [0])
    _, kernel, stride, padding, _, counts = zip(*axes, strict=True)
    kernel, stride, pads = (attribute(v, len(v)) for v in (kernel, stride, [*padding, *ends]))
    return emit(
        op,
        [x],
        x.dtype,
        [*x.shape[:2], *counts],
        kernel_shape=kernel,
        strides=stride,
        pads=pads,
        **options,
    )


def _max_pool(
    count: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil: Number = False,
) -> Tensor:
    axes = _geometry(count, x, kernel, stride, padding, dilation, ceil)
    if _is_whole(axes):
        return arrays.reduce("ReduceMax", x, range(-count, 0), True)
    if not x.is_float or not arrays.is_static(*(value for axis in axes for value in axis[1:5])):
        return _max_pool_with_indices(count, x, kernel, stride, padding, dilation, ceil)[0]
    if ceil:  # runtimes disagree about ceil_mode, so the padding is made explicit
        x = arrays.pad(x, [(0, symbols.maximum(_overhang(a) - a[3], 0)) for a in axes], -math.inf)
    return _pool("MaxPool", x, axes, [a[3] for a in axes], dilations=[a[4] for a in axes])


def _max_over(x: Tensor, places: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The maximum of each window, and where it is. `places` has [windows, size] for each axis."""
    count, index = len(places), None
    for axis, (size, along) in enumerate(zip(x.shape[-count:], places, strict=True)):
        shape = [1] * 2 * count
        shape[axis], shape[count + axis] = along.shape
        along = arrays.reshape(along, shape)
        index = along if index is None else index * size + along
    assert index is not None
    index = flatten(index, count)
    values = arrays.take(flatten(x, -count), -1, index)
    best = position("ArgMax", values, -1, True)
    chosen = [
        arrays.gather(arrays.expand(part, values.shape), -1, best) for part in (values, index)
    ]
    return arrays.take(chosen[0], -1, 0), arrays.take(chosen[1], -1, 0)


def _max_pool_with_indices(
    count: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil: Number = False,
) -> tuple[Tensor, Tensor]:
    places = []
    for size, width, step, pad, gap, number in _geometry(
        count, x, kernel, stride, padding, dilation, ceil
    ):
        index = windows(number, width, step, gap) - pad
        # A place outside the image is replaced by the window's nearest one inside it.
        index = where(index < 0, binary("Mod", index, gap), index)
        places.append(where(index >= size, size - gap + binary("Mod", index - size, gap), index))
    return _max_over(x, places)


def _avg_pool(
    count: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil: Number = False,
    count_padding: Number = True,
    divisor: Number = None,
) -> Tensor:
    axes = _geometry(count, x, kernel, stride, padding, [1], ceil)
    if _is_whole(axes) and divisor is None:
        return arrays.mean(x, range(-count, 0), True)
    if not ceil and divisor is None and arrays.is_static(*(v for a in axes for v in a[1:4])):
        return _pool(
            "AveragePool", x, axes, [a[3] for a in axes], count_include_pad=int(bool(count_padding))
        )
    for axis, (size, width, step, pad, _, number) in enumerate(axes, x.rank - count):
        starts = arrays.arange(number) * step - pad
        inside = _inside(size, starts, starts + width)
        counted = (
            arrays.clamp(size + pad - starts, None, width)
            if count_padding
            else arrays.total(inside, 1)
        )
        x = arrays.mix(
            x, axis, inside if divisor is not None else inside / arrays.unsqueeze(counted, 1)
        )
    return x if divisor is None else x / divisor


def _inside(size: Size, starts: Tensor, ends: Tensor) -> Tensor:
    places = arrays.arange(size)
    return (places >= arrays.unsqueeze(starts, 1)) & (places < arrays.unsqueeze(ends, 1))


def _bins(size: Size, count: Size) -> tuple[Tensor, Tensor]:
    index = arrays.arange(count)
    return binary("Div", index * size, count), binary(
        "Div", index * size + (size + count - 1), count
    )


def _adaptive_avg_pool(count: int, x: Tensor, sizes: Sizes) -> Tensor:
    pairs = list(zip(x.shape[-count:], each_axis(sizes, count), strict=True))
    if all(new == 1 for _, new in pairs):
        return arrays.mean(x, range(-count, 0), True)
    kernel = [symbols.simplest(old // new) for old, new in pairs]
    if arrays.is_static(*kernel) and all(
        old == k * new for (old, new), k in zip(pairs, kernel, strict=True)
    ):
        return _avg_pool(count, x, kernel)
    for axis, (old, new) in enumerate(pairs, x.rank - count):
        inside = _inside(old, *_bins(old, new))
        x = arrays.mix(x, axis, inside / arrays.total(inside, 1, True))
    return x


def _adaptive_max_pool(count: int, x: Tensor, sizes: Sizes) -> tuple[Tensor, Tensor]:
    places = []
    for old, new in zip(x.shape[-count:], each_axis(sizes, count), strict=True):
        starts, ends = (arrays.unsqueeze(edge, 1) for edge in _bins(old, new))
        widest = symbols.minimum(symbols.ceil_divide(old, new) + 1, old)
        places.append(arrays.clamp(starts + arrays.arange(widest), None, ends - 1))
    return _max_over(x, places)


for _n in (1, 2, 3):
    RULES[f"max_pool{_n}d"] = partial(_max_pool, _n)
    RULES[f"max_pool{_n}d_with_indices"] = partial(_max_pool_with_indices, _n)
    RULES[f"avg_pool{_n}d"] = partial(_avg_pool, _n)
    RULES[f"adaptive_avg_pool{_n}d"] = partial(_adaptive_avg_pool, _n)
    RULES[f"_adaptive_avg_pool{_n}d"] = partial(_adaptive_avg_pool, _n)
    RULES[f"adaptive_max_pool{_n}d"] = partial(_adaptive_max_pool, _n)


@rule("max_unpool2d", "max_unpool3d")
def max_unpool(x: Tensor, places: Tensor, sizes: Sizes, *_: Any) -> Tensor:
    front = x.shape[: -len(sizes)]
    canvas = arrays.full([*front, symbols.product(sizes)], 0, x.dtype)
    canvas = arrays.scatter(canvas, -1, flatten(places, -len(sizes)), flatten(x, -len(sizes)))
    return arrays.reshape(canvas, [*front, *sizes])
