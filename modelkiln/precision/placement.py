"""Chooses which tensors get Q/DQ nodes, by the rules of NVIDIA's Model Optimizer.

Only a layer's operands are quantized, so nothing parts a convolution from the activation and the
pooling after it, and TensorRT makes one kernel of them. Of a residual sum only the skip input is
quantized, which lets that kernel take the sum in too. A layer that is too narrow for the 8-bit
tensor cores is faster in float16.

- A convolution or a linear layer has its input and its weight quantized.
- An attention layer has both factors of both products quantized.
- A narrow layer, or a product with one vector, is left out, and is `kept` for `speed`. If the model
  has only such layers they are quantized anyway, with the warning `not-faster`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelkiln.contracts.targets import Precision
from modelkiln.fusion import attention
from modelkiln.fusion.patterns import beside, made_by, only_reader, result
from modelkiln.graph.call import NodeCall
from modelkiln.graph.feeds import Array
from modelkiln.graph.work import Work
from modelkiln.precision.layers import Step

_FLOAT = ir.DataType.FLOAT
_LEAST_SIDE, _ALIGNMENT = 16, 8
_LARGEST_FP8_FILTER, _MOST_INT8_KEYS = 32, 512
Operand = tuple[ir.Node, int]


@dataclass(frozen=True)
class Site:
    """A layer that can be quantized."""

    step: Step
    operands: Sequence[Operand]
    """The computed ones that get Q/DQ nodes."""
    weight: Array | None = None
    axis: int = 0
    """That of the weight's output channels."""
    slower: str | None = None
    """Why it would be slower than in float16, if so."""
    has_dynamic_keys: bool = False
    rank: int = 0
    """Of its result, if known."""

    @property
    def tensors(self) -> list[ir.Value]:
        return [NodeCall(node).input(index) for node, index in self.operands]


def sites_of(
    model: ir.Model, precision: Precision, work: Work, layers: Sequence[attention.Layer]
) -> list[Site]:
    """Gives them in running order."""
    runs, depths = attention.runs_in(model), _depths(model)
    of_attention = {runs[x.name]["values"]: x for x in layers if x.name in runs}
    sites = []
    for node in model.graph.all_nodes():
        if layer := of_attention.get(node):
            products = (runs[layer.name]["scores"], node)
            if all(product.outputs[0].dtype == _FLOAT for product in products):
                operands = [(product, index) for product in products for index in (0, 1)]
                slower, varies = _slower_attention(layer, precision), len(layer.keys) > 1
                sites.append(Site(Step(products), operands, None, 0, slower, varies))
        elif (weight := _weight_of(node)) is not None:
            call = NodeCall(node)
            axis = int(
                node.op_type == "ConvTranspose"
                or (weight.ndim == 2 and not node.attributes.get_int("transB"))
            )
            if weight.ndim == 2:
                slower = _slower_product(call, weight, axis, work)
            else:
                slower = _slower_convolution(call, weight, precision, depths[node])
            rank = weight.ndim if weight.ndim > 2 else len(work.shape(node.outputs[0]))
            operands = [(node, 0), *_skip_input(node, depths, work)]
            sites.append(Site(Step((node,)), operands, weight, axis, slower, rank=rank))
    return sites


def sharing_a_scale(tensors: Collection[ir.Value]) -> list[set[ir.Value]]:
    """Groups each concatenation with those of its parts that are quantized too.

    With one scale, the kernels before it write straight into the joined tensor.
    """
    groups = {value: {value} for value in tensors}
    for value in tensors:
        for part in _parts(value):
            if part in groups:
                joined = groups[value] | groups[part]
                groups |= dict.fromkeys(joined, joined)
    return [*{id(group): group for group in groups.values()}.values()]


def _parts(value: ir.Value) -> Iterator[ir.Value]:
    joined = made_by(value, "Concat")
    for part in filter(None, joined.node.inputs if joined else ()):
        yield part
        yield from _parts(part)


def _weight_of(node: ir.Node) -> Array | None:
    if node.domain or node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return None
    x, weight = node.inputs[:2]
    if x is None or weight is None or x.dtype != _FLOAT or x.is_initializer():
        return None
    order = None
    if moved := made_by(weight, "Transpose"):  # of a tied weight
        weight, order = moved.input(0), moved.attribute("perm", (1, 0))
    if weight.const_value is None or not weight.is_initializer():
        return None
    array = weight.const_value.numpy()
    if not array.size or (array.ndim != 2 and (order or node.op_type == "MatMul")):
        return None
    return (array.transpose(order) if order else array) if np.isfinite(array).all() else None


def _slower_product(call: NodeCall, weight: Array, axis: int, work: Work) -> str | None:
    if min(weight.shape) < _LEAST_SIDE:
        sizes = f"{weight.shape[1 - axis]} inputs and {weight.shape[axis]} outputs"
        return f"It has {sizes}, and 8-bit kernels need {_LEAST_SIDE} of each to be faster."
    shape = work.shape(call.input(0))
    if shape and math.prod(shape) == weight.shape[1 - axis] and work.is_known(call.input(0)):
        return (
            "At the usual shape it multiplies a single vector, which tensor cores do not speed up."
        )
    return None


def _slower_convolution(
    call: NodeCall, weight: Array, precision: Precision, depth: int
) -> str | None:
    """Tells why the convolution would be no faster, if so.

    int8 gains with 16 channels on both sides. With fewer, it needs a multiple of 8 on one side, and
    a layer that is grouped, is the first, or has 16 on its wider side. fp8 needs more than 16
    channels on both sides, and a filter of at most 32 taps.
    """
    (made, read, *kernel), groups = weight.shape, call.attribute("group")
    why = f"Its filters have the shape {list(weight.shape)}, for which {precision} is no faster."
    if precision == "fp8":
        is_fast = min(made, read) > _LEAST_SIDE and math.prod(kernel) <= _LARGEST_FP8_FILTER
    elif groups > 1 and made % _ALIGNMENT == 0 and min(kernel) >= 3:
        is_fast = True
    else:
        is_aligned = groups == 1 and 0 in (made % _ALIGNMENT, read % _ALIGNMENT)
        is_wide = depth == 1 or max(made, read) >= _LEAST_SIDE
        is_fast = min(made, read) >= _LEAST_SIDE or (is_aligned and is_wide and len({*kernel}) == 1)
    return None if is_fast else why


def _slower_attention(layer: attention.Layer, precision: Precision) -> str | None:
    if layer.head_size % _LEAST_SIDE:
        return f"{precision} attention needs heads of a multiple of {_LEAST_SIDE} features."
    if precision == "int8" and layer.keys[-1] > _MOST_INT8_KEYS:
        return f"TensorRT fuses int8 attention only for up to {_MOST_INT8_KEYS} keys."
    return None


def _depths(model: ir.Model) -> dict[ir.Node, int]:
    """Gives the most convolutions on a way from the inputs, up to and with each node."""
    depths: dict[ir.Node, int] = {}
    for node in model.graph.all_nodes():
        before = max((depths.get(maker, 0) for maker in node.predecessors()), default=0)
        depths[node] = before + node.op_type.startswith("Conv")
    return depths


def _skip_input(layer: ir.Node, depths: dict[ir.Node, int], work: Work) -> list[Operand]:
    """Gives the other operand of a sum that ends a convolution's branch."""
    value = layer.outputs[0]
    if layer.op_type != "Conv":
        return []
    if activation := only_reader(value, "Relu", "Clip"):
        value = result(activation)
    if not (total := only_reader(value, "Add")) or (skip := beside(total, value)) is value:
        return []
    if skip.is_initializer() or work.shape(skip) != work.shape(value):  # a bias, or a gate
        return []
    index, maker = total.node.inputs.index(skip), skip.producer()
    # Where both sides end in a convolution, the sum goes with the deeper one, or with the first.
    is_main = (depths[layer], index) > (depths.get(maker, 0) if maker else 0, 1 - index)
    return [(total.node, index)] if is_main else []
