"""How the windows of a convolution or a pooling slide, as an ONNX node's attributes say.

It is plain arithmetic on sizes. A caller whose sizes are not the lifter's symbols passes its own
`maximum` or `minimum`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from modelkiln.graph.call import NodeCall
from modelkiln.tensors import symbols
from modelkiln.tensors.tensor import Size

Extreme = Callable[[Size, Size], Size]


class Slide(NamedTuple):
    """How windows slide along one axis of an image."""

    kernel: Size
    stride: Size = 1
    dilation: Size = 1
    before: Size = 0
    after: Size = 0

    @property
    def reach(self) -> Size:
        return self.dilation * (self.kernel - 1) + 1

    def count(self, size: Size) -> Size:
        return (size + self.before + self.after - self.reach) // self.stride + 1

    def count_rounded_up(self, size: Size, minimum: Extreme = symbols.minimum) -> Size:
        """With a last window that hangs over, unless that would start in the padding."""
        count = self.count(size + self.stride - 1)
        return minimum(count, (size + self.before - 1) // self.stride + 1)

    def covered(self, count: Size) -> Size:
        """The least size that has `count` windows."""
        return (count - 1) * self.stride + self.reach - self.before - self.after

    def overhang(self, count: Size, size: Size, maximum: Extreme = symbols.maximum) -> Size:
        """How far the last of `count` windows reaches past the axis."""
        return maximum(self.covered(count) + self.after - size, 0)


def exceeds_one(node: ir.Node, name: str) -> bool:
    return any(number > 1 for number in NodeCall(node).attribute(name, ()))


def slides(
    node: ir.Node, kernel: Sequence[Size], sizes: Sequence[Size], maximum: Extreme = symbols.maximum
) -> list[Slide]:
    """One for each axis of an image of these sizes."""
    call, count = NodeCall(node), len(kernel)
    strides, dilations = (call.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads = call.attribute("pads", [0] * 2 * count)
    rows = zip(kernel, strides, dilations, pads[:count], pads[count:], strict=True)
    if not _is_padded_to_fit(call):
        return [Slide(*row) for row in rows]
    plain = [Slide(*row[:3]) for row in rows]
    return [
        _padded(call, s, maximum(s.covered(symbols.ceil_divide(n, s.stride)) - n, 0))
        for s, n in zip(plain, sizes, strict=True)
    ]


def of_pooling(node: ir.Node, sizes: Sequence[Size]) -> list[tuple[Slide, Size]]:
    """For each axis, how its windows slide and how many there are."""
    call = NodeCall(node)
    count = Slide.count_rounded_up if call.attribute("ceil_mode") else Slide.count
    given = slides(node, call.attribute("kernel_shape"), sizes)
    return [(slide, count(slide, size)) for slide, size in zip(given, sizes, strict=True)]


def of_deconvolution(
    node: ir.Node, kernel: Sequence[Size], sizes: Sequence[Size], maximum: Extreme = symbols.maximum
) -> Iterator[tuple[Slide, Size]]:
    """For each axis, how windows slide over the result, and how many places are added to it."""
    call = NodeCall(node)
    extras = call.attribute("output_padding", [0] * len(sizes))
    wanted = call.attribute("output_shape", [None] * len(sizes))[-len(sizes) :]
    given = slides(node, kernel, sizes, maximum)
    for slide, size, extra, new in zip(given, sizes, extras, wanted, strict=True):
        whole = slide._replace(before=0, after=0).covered(size) + extra
        if new is not None:
            yield _padded(call, slide, maximum(whole - new, 0)), extra + maximum(new - whole, 0)
        elif _is_padded_to_fit(call):
            yield _padded(call, slide, maximum(whole - size * slide.stride, 0)), extra
        else:
            yield slide, extra


def _is_padded_to_fit(call: NodeCall) -> bool:
    return call.attribute("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _padded(call: NodeCall, slide: Slide, total: Size) -> Slide:
    before = total // 2 if call.attribute("auto_pad") == "SAME_UPPER" else total - total // 2
    return slide._replace(before=before, after=total - before)
