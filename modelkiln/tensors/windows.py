"""Reads how the windows of a convolution or a pooling slide from its attributes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.repairs.lifted import attribute
from modelkiln.tensors import symbols
from modelkiln.tensors.operators.sliding_windows import Slide
from modelkiln.tensors.tensor import Size


def exceeds_one(node: ir.Node, name: str) -> bool:
    return any(number > 1 for number in attribute(node, name, ()))


def slides(node: ir.Node, kernel: Sequence[Size], sizes: Sequence[Size]) -> list[Slide]:
    count = len(kernel)
    strides, dilations = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * count)
    rows = zip(kernel, strides, dilations, pads[:count], pads[count:], strict=True)
    if not attribute(node, "auto_pad", "").startswith("SAME"):
        return [Slide(*row) for row in rows]
    plain = [Slide(*row[:3]) for row in rows]
    return [
        padded(node, s, symbols.maximum(s.covered(symbols.ceil_divide(n, s.stride)) - n, 0))
        for s, n in zip(plain, sizes, strict=True)
    ]


def padded(node: ir.Node, slide: Slide, total: Size) -> Slide:
    before = total // 2 if attribute(node, "auto_pad") == "SAME_UPPER" else total - total // 2
    return slide._replace(before=before, after=total - before)


def of_pooling(node: ir.Node, sizes: Sequence[Size]) -> list[tuple[Slide, Size]]:
    """For each axis, how its windows slide and how many there are."""
    axes = []
    for slide, size in zip(
        slides(node, attribute(node, "kernel_shape"), sizes), sizes, strict=True
    ):
        count = slide.count(size)
        if attribute(node, "ceil_mode"):  # a last window may not start in the padding
            starts = (size + slide.before - 1) // slide.stride + 1
            count = symbols.minimum(slide.count(size + slide.stride - 1), starts)
        axes.append((slide, count))
    return axes


def overhang(slide: Slide, count: Size, size: Size) -> Size:
    """How far the last of `count` windows reaches past the axis."""
    return symbols.maximum(slide.covered(count) + slide.after - size, 0)
