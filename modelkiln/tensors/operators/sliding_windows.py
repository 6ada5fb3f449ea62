"""Sliding windows as tensors of their own: cut out of an image, and added back into one."""

from __future__ import annotations

from collections.abc import Sequence

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.operators.shapes import flatten, windows
from modelkiln.tensors.tensor import Size, Tensor, binary, where
from modelkiln.tensors.windows import Slide


def cut(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    """From [..., *sizes] to [..., taps, windows], with zeros for the padding."""
    front, sizes = x.shape[: -len(slides)], x.shape[-len(slides) :]
    x = arrays.pad(x, [(slide.before, slide.after) for slide in slides])
    x = arrays.reshape(x, [symbols.product(front), *x.shape[len(front) :]])
    for axis, (slide, size) in enumerate(zip(slides, sizes, strict=True)):
        places = windows(slide.count(size), slide.kernel, slide.stride, slide.dilation)
        x = arrays.take(x, 1 + 2 * axis, arrays.transpose(places))
    shape = [*front, symbols.product(x.shape[1::2]), symbols.product(x.shape[2::2])]
    return arrays.reshape(arrays.permute(x, [0, *range(1, x.rank, 2), *range(2, x.rank, 2)]), shape)


def overlap_add(x: Tensor, slides: Sequence[Slide], sizes: Sequence[Size]) -> Tensor:
    """From [..., taps, windows] to [..., *sizes]. Each place gathers the taps that land on it."""
    front, rank = x.shape[:-2], len(slides)
    counts = [slide.count(size) for slide, size in zip(slides, sizes, strict=True)]
    x = arrays.reshape(x, [symbols.product(front), *(slide.kernel for slide in slides), *counts])
    x = arrays.permute(x, [0, *(1 + axis + side for axis in range(rank) for side in (0, rank))])
    for axis, (slide, size, count) in enumerate(zip(slides, sizes, counts, strict=True), 1):
        places = arrays.unsqueeze(arrays.arange(size) + slide.before, 1)
        depth = symbols.ceil_divide(slide.reach, slide.stride)
        window = binary("Div", places, slide.stride) - arrays.arange(depth)
        offset = places - window * slide.stride
        tap = binary("Div", offset, slide.dilation)
        lands = (window >= 0) & (window < count) & (offset >= 0) & (tap < slide.kernel)
        lands = lands & (tap * slide.dilation).equals(offset)
        line = flatten(x, axis, axis + 1)
        line = arrays.pad(line, [(0, 1), *[(0, 0)] * (line.rank - axis - 1)])
        taps = arrays.take(line, axis, where(lands, tap * count + window, slide.kernel * count))
        x = arrays.total(taps, axis + 1).to(x.dtype)
    return arrays.reshape(x, [*front, *sizes])


def filtered(columns: Tensor, weight: Tensor, groups: Size) -> Tensor:
    """From [batch, channels, taps, windows] to [batch, filters, windows]."""
    batch, count, length = columns.shape[0], columns.shape[-1], symbols.product(weight.shape[1:])
    filters = arrays.reshape(weight, [groups, weight.shape[0] // groups, length])
    result = arrays.matmul(filters, arrays.reshape(columns, [batch, groups, length, count]))
    return arrays.reshape(result, [batch, weight.shape[0], count])


def convolved(x: Tensor, weight: Tensor, slides: Sequence[Slide], groups: Size) -> Tensor:
    """A convolution as a matrix product, in which any size may be dynamic."""
    counts = [slide.count(size) for slide, size in zip(slides, x.shape[2:], strict=True)]
    result = filtered(cut(x, slides), weight, groups)
    return arrays.reshape(result, [*result.shape[:2], *counts])


def deconvolved(x: Tensor, weight: Tensor, slides: Sequence[Slide], groups: Size) -> Tensor:
    """The transpose of `convolved`. A negative `after` adds places at the end."""
    batch, inner, count = x.shape[0], weight.shape[0] // groups, symbols.product(x.shape[2:])
    filters = arrays.reshape(weight, [groups, inner, symbols.product(weight.shape[1:])])
    columns = arrays.matmul(
        arrays.transpose(filters), arrays.reshape(x, [batch, groups, inner, count])
    )
    shape = [batch, groups * weight.shape[1], symbols.product(weight.shape[2:]), count]
    sizes = [slide.covered(size) for slide, size in zip(slides, x.shape[2:], strict=True)]
    return overlap_add(arrays.reshape(columns, shape), slides, sizes)


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + arrays.along(bias, 1, x.rank)
