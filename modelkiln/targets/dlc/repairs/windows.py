"""Convolutions, poolings and resizes that QNN lacks, or gets wrong."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

import onnx_ir as ir

from modelkiln.repairs.context import IDLE_PADDING
from modelkiln.repairs.lifted import attribute, operand
from modelkiln.repairs.operators.deconvolution import Deconvolution
from modelkiln.repairs.operators.pooling import Pooling
from modelkiln.repairs.operators.resize import Resize
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined
from modelkiln.targets.dlc.repairs.fixed import (
    FixedRule,
    ValueRule,
    given,
    part,
    permuted,
    reshaped,
    shape,
)
from modelkiln.tensors import windows


class Volumes(FixedRule):
    """Over a volume = the sum, or the maximum, over the kernel's planes of the same in 2-D."""

    code = "volumes"
    summary = "A 3-D convolution or max pooling became 2-D ones."
    order = 2040
    exact = False
    operators = ("Conv", "MaxPool")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return len(shape(given(node))) == 5 and len(node.outputs) == 1

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        batch, channels, depth, height, width = shape(x := given(node))
        kernel = attribute(node, "kernel_shape") or shape(given(node, 1))[2:]
        deep, *flat = windows.slides(node, kernel, [depth, height, width])
        result = _, filters, planes, *picture = shape(node.outputs[0])
        if node.op_type == "MaxPool":
            ceil = attribute(node, "ceil_mode")
            x = reshaped(g, x, [batch, channels * depth, height, width])
            x = g.MaxPool(x, kernel_shape=kernel[1:], ceil_mode=ceil, **_attributes(flat))
            x = reshaped(g, x, [batch, channels, depth, picture[0] * picture[1]])
            along = _attributes([deep, windows.Slide(1)])
            x = g.MaxPool(x, kernel_shape=[deep.kernel, 1], ceil_mode=ceil, **along)
            return reshaped(g, x, result)
        x = permuted(g, reshaped(g, x, [batch, channels, depth, height * width]), [0, 2, 1, 3])
        x = (
            g.Pad(x, [0, deep.before, 0, 0, 0, deep.after, 0, 0])
            if deep.before or deep.after
            else x
        )
        terms, weight = [], given(node, 1)
        for tap in range(deep.kernel):
            start = tap * deep.dilation
            seen = part(g, x, 1, start, start + (planes - 1) * deep.stride + 1, deep.stride)
            terms.append(
                g.Conv(
                    reshaped(g, seen, [batch * planes, channels, height, width]),
                    g.Gather(weight, tap, axis=2),
                    *filter(None, [None if tap else operand(node, 2)]),
                    group=attribute(node, "group"),
                    **_attributes(flat),
                )
            )
        total = reshaped(g, reduce(g.Add, terms), [batch, planes, filters, picture[0] * picture[1]])
        return reshaped(g, permuted(g, total, [0, 2, 1, 3]), result)


def _attributes(slides: list[windows.Slide]) -> dict[str, list[int]]:
    _, strides, dilations, before, after = map(list, zip(*slides, strict=True))
    return {"pads": before + after, "strides": strides, "dilations": dilations}


class UnevenPooling(FixedRule):
    code = "uneven-pooling"
    summary = "A max pooling whose strides differ became one of stride 1, and slices."
    order = 2050
    operators = ("MaxPool",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        is_plane = len(shape(given(node))) == 4 and len(node.outputs) == 1
        return is_plane and len(set(attribute(node, "strides", ()))) > 1

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        if attribute(node, "ceil_mode") or "SAME" in attribute(node, "auto_pad", ""):
            raise RepairDeclined("Its padding follows from its strides.")
        window = {name: attribute(node, name) for name in ("kernel_shape", "pads", "dilations")}
        x = g.MaxPool(given(node), **window)
        for axis, stride in enumerate(attribute(node, "strides"), 2):
            x = part(g, x, axis, 0, shape(x)[axis], stride)
        return x


class PaddedPooling(ValueRule):
    code = "padded-pooling"
    summary = "A max pooling's input is now padded beforehand, with the lowest number."
    order = 2340
    fault = "QNN pads with zeros, which win in a window whose values are all negative."
    operators = ("MaxPool",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        if len(node.outputs) > 1 or len(shape(given(node))) > 4:
            return False
        return any(map(any, _padding(node))) and context.bounds.of(given(node)).least < 0

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        before, after = zip(*_padding(node), strict=True)
        dtype = g.dtype(x := given(node))
        x = g.Pad(x, [0, 0, *before, 0, 0, *after], g.const(dtype.min, dtype))
        g.mark(x, IDLE_PADDING)
        window = {name: attribute(node, name) for name in ("kernel_shape", "strides", "dilations")}
        return g.MaxPool(x, **window)


def _padding(node: ir.Node) -> Iterator[tuple[int, int]]:
    """How far the windows reach before and past each axis."""
    sizes = shape(given(node))[2:]
    for (slide, count), size in zip(windows.of_pooling(node, sizes), sizes, strict=True):
        yield slide.before, slide.overhang(count, size)


class AverageOfPadded(FixedRule):
    """QNN takes the zeros of a Pad before it for the pooling's own, and leaves them uncounted."""

    code = "average-of-padded"
    summary = "An average pooling of a padded tensor is told to count the padding."
    order = 2020
    operators = ("AveragePool",)
    preempts = True

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        maker = given(node).producer()
        if maker is None or maker.op_type != "Pad" or attribute(node, "count_include_pad"):
            return False
        return not any(map(any, _padding(node)))

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        window = {name: attribute(node, name) for name in ("kernel_shape", "strides", "dilations")}
        return g.AveragePool(given(node), count_include_pad=1, **window)


class DilatedDeconvolution(Deconvolution):
    """QNN lacks those with a dilation, and those over three axes."""

    order = 2000

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return windows.exceeds_one(node, "dilations") or context.sizes.rank(given(node)) == 5


class RoundedUpPooling(Pooling):
    code = "rounded-up-pooling"
    summary = "An average pooling whose last window may overhang became one pooling for each axis."
    order = 2010
    preempts = True
    operators = ("AveragePool",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return bool(attribute(node, "ceil_mode"))


class NearestResize(Resize):
    """QNN takes these, and picks other pixels than ONNX says."""

    code = "nearest-resize"
    summary = "A resize to the nearest pixel became a gather along each axis."
    order = 2030
    exact = True
    preempts = True

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        placing = attribute(node, "coordinate_transformation_mode"), attribute(node, "nearest_mode")
        return attribute(node, "mode", "nearest") == "nearest" and placing != (
            "asymmetric",
            "floor",
        )
