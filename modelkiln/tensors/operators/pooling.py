"""Pooling and unpooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.errors import CannotLift
from modelkiln.tensors.operators.reductions import position
from modelkiln.tensors.operators.registry import RULES, each_axis, floats, rule
from modelkiln.tensors.operators.shapes import flatten, windows
from modelkiln.tensors.symbols import Number, known
from modelkiln.tensors.tensor import Size, Tensor, binary, emit, where
from modelkiln.tensors.windows import Slide

Sizes = Sequence[Number]


class Axis(NamedTuple):
    """How windows slide along one axis."""

    size: Size
    kernel: Size
    stride: Size
    padding: Size
    dilation: Size
    windows: Size

    @property
    def overhang(self) -> Size:
        """How far the last window reaches past the padding."""
        reach = (self.windows - 1) * self.stride + self.dilation * (self.kernel - 1) + 1
        return symbols.maximum(reach - self.size - 2 * self.padding, 0)

    @property
    def is_whole(self) -> bool:
        plain = (self.padding, self.dilation) == (0, 1)
        return plain and known(symbols.equal(self.size, self.kernel))

    @property
    def is_static(self) -> bool:
        return arrays.is_static(self.kernel, self.stride, self.padding, self.dilation)


def _geometry(
    count: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil: Number,
) -> list[Axis]:
    options = (each_axis(v, count) for v in (kernel, stride or kernel, padding, dilation))
    axes = []
    for size, width, step, pad, gap in zip(x.shape[-count:], *options, strict=True):
        if pad != 0 and gap != 1 and not known(size >= gap):
            raise CannotLift("a dilated window may hold nothing but padding")
        slide = Slide(width, step, gap, pad, pad)
        number = slide.count_rounded_up(size) if ceil else slide.count(size)
        axes.append(Axis(size, width, step, pad, gap, number))
    return axes


def _pool(op: str, x: Tensor, axes: Sequence[Axis], **options: Any) -> Tensor:
    if x.rank == len(axes) + 1:
        return arrays.squeeze(_pool(op, arrays.unsqueeze(x, 0), axes, **options), [0])
    options["kernel_shape"] = [axis.kernel for axis in axes]
    options["strides"] = [axis.stride for axis in axes]
    options.setdefault("pads", [axis.padding for axis in axes] * 2)
    return emit(op, [x], x.dtype, [*x.shape[:2], *(axis.windows for axis in axes)], **options)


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
    if all(axis.is_whole for axis in axes):
        return arrays.reduce("ReduceMax", x, range(-count, 0), True)
    if not x.is_float or not all(axis.is_static for axis in axes):
        return _max_pool_with_indices(count, x, kernel, stride, padding, dilation, ceil)[0]
    options = {"dilations": [axis.dilation for axis in axes]}
    # Runtimes disagree about ceil_mode, so the last windows get padding of their own. An infinity
    # there would make each later pooling pay for one, so the edge is repeated where that serves.
    extra = [symbols.simplest(axis.overhang) if ceil else 0 for axis in axes]
    if max(options["dilations"]) > 1:
        x = arrays.pad(x, [(0, more) for more in extra], -math.inf)
    elif arrays.is_static(*extra):
        before = [axis.padding for axis in axes]
        options["pads"] = [*before, *(pad + more for pad, more in zip(before, extra, strict=True))]
    else:
        x = arrays.pad(x, [(0, more) for more in extra], mode="edge")
    return _pool("MaxPool", x, axes, **options)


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
    return max_with_places(x, _geometry(count, x, kernel, stride, padding, dilation, ceil))


def max_with_places(x: Tensor, axes: Sequence[Axis]) -> tuple[Tensor, Tensor]:
    """Each place is counted within its own image."""
    places = []
    for size, width, step, pad, gap, number in axes:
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
    axes = _geometry(count, floats(x), kernel, stride, padding, [1], ceil)
    if divisor is None and all(axis.is_whole for axis in axes):
        return arrays.mean(x, range(-count, 0), True)
    if divisor is None and all(a.is_static and (not ceil or a.overhang == 0) for a in axes):
        return _pool("AveragePool", x, axes, count_include_pad=int(bool(count_padding)))
    for axis, (size, width, step, pad, _, number) in enumerate(axes, x.rank - count):
        starts = arrays.arange(number) * step - pad
        margin = pad if count_padding else 0
        counted = arrays.clamp(starts + width, None, size + margin) - arrays.clamp(starts, -margin)
        x = arrays.total(arrays.taps(x, axis, starts, starts + width, width), axis)
        x = x / arrays.along(counted, axis, x.rank) if divisor is None else x
    return x if divisor is None else x / divisor


def _bins(size: Size, count: Size) -> tuple[Tensor, Tensor]:
    index = arrays.arange(count)
    index, count = index * size, symbols.maximum(count, 1)
    return binary("Div", index, count), binary("Div", index + (size + count - 1), count)


def _widest(size: Size, count: Size) -> Size:
    return symbols.minimum(symbols.ceil_divide(size, symbols.maximum(count, 1)) + 1, size)


def _adaptive_avg_pool(count: int, x: Tensor, sizes: Sizes) -> Tensor:
    pairs = list(zip(floats(x).shape[-count:], each_axis(sizes, count), strict=True))
    if all(new == 1 for _, new in pairs):
        return arrays.mean(x, range(-count, 0), True)
    kernel = [symbols.simplest(old // symbols.maximum(new, 1)) for old, new in pairs]
    if arrays.is_static(*kernel) and all(
        old == k * new for (old, new), k in zip(pairs, kernel, strict=True)
    ):
        return _avg_pool(count, x, kernel)
    for axis, (old, new) in enumerate(pairs, x.rank - count):
        starts, ends = _bins(old, new)
        sums = arrays.total(arrays.taps(x, axis, starts, ends, _widest(old, new)), axis)
        x = sums / arrays.along(ends - starts, axis, x.rank)
    return x


def _adaptive_max_pool(count: int, x: Tensor, sizes: Sizes) -> tuple[Tensor, Tensor]:
    places = []
    for old, new in zip(x.shape[-count:], each_axis(sizes, count), strict=True):
        starts, ends = (arrays.unsqueeze(edge, 1) for edge in _bins(old, new))
        places.append(arrays.clamp(starts + arrays.arange(_widest(old, new)), None, ends - 1))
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
