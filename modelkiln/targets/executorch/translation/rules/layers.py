"""Products of matrices, and normalisations."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.nn import functional as F

from modelkiln.targets.executorch.translation.call import Call, rule
from modelkiln.targets.executorch.translation.ranges import holds
from modelkiln.targets.executorch.translation.rules.reductions import is_long, mean
from modelkiln.targets.executorch.translation.values import (
    Constant,
    Size,
    Untranslatable,
    is_fixed,
    shape_of,
)
from modelkiln.targets.offsets import may_share_an_offset


def _or_zeros(product: Tensor, summed: list[Size]) -> Tensor:
    """The kernels write nothing if an axis that they sum over is empty."""
    if not (doubtful := [size for size in summed if not holds(size >= 1)]):
        return product
    terms = torch.scalar_tensor(math.prod(doubtful), dtype=torch.int64)
    return product.masked_fill(terms == 0, 0)


@rule("MatMul")
def matmul(call: Call) -> Tensor:
    x, weight = call[0], call.constant(1)
    if weight is not None and weight.ndim == 2 and x.ndim > 1 and x.is_floating_point():
        return F.linear(x, Constant(weight.T).tensor)
    return _or_zeros(torch.matmul(x, call[1]), shape_of(x)[-1:])


@rule("Gemm")
def gemm(call: Call) -> Tensor:
    x, weight, bias = (
        call[0].t() if call.attribute("transA") else call[0],
        call.constant(1),
        call.constant(2),
    )
    alpha, beta = call.attribute("alpha"), call.attribute("beta")
    if weight is None or not x.is_floating_point():
        product = torch.mm(x, call[1].t() if call.attribute("transB") else call[1])
        product = _or_zeros(product, shape_of(x)[-1:])
    else:
        rows = call[1] if call.attribute("transB") else Constant(weight.T).tensor
        if bias is not None and bias.shape == rows.shape[:1] and alpha == beta == 1:
            return F.linear(x, rows, call[2])
        product = F.linear(x, rows)
    product = product if alpha == 1 else product * alpha
    return product + (call[2] if beta == 1 else call[2] * beta) if call.has(2) and beta else product


@rule("Einsum")
def einsum(call: Call) -> Tensor:
    operands = call.tensors()
    sizes = [size for x in operands for size in shape_of(x)]
    return _or_zeros(torch.einsum(call.attribute("equation"), *operands), sizes)


@rule("BatchNormalization")
def batch_normalization(call: Call) -> Tensor:
    if call.attribute("training_mode"):
        raise Untranslatable("it is in training mode")
    x, scale, bias, centre, variance = call.tensors()
    epsilon, along = call.attribute("epsilon"), [-1, *[1] * (x.ndim - 2)]
    if has_free_unbacked_symbols(x):  # torch would ask whether it is empty
        factor = scale * torch.rsqrt(variance + epsilon)
        return (x - centre.reshape(along)) * factor.reshape(along) + bias.reshape(along)
    return F.batch_norm(x, centre, variance, scale, bias, eps=epsilon)


def _by_root_mean_square(x: Tensor, axes: list[int], call: Call) -> Tensor:
    return x * torch.rsqrt(mean(x * x, axes) + call.attribute("epsilon"))


def _standardised(x: Tensor, axes: list[int], call: Call) -> Tensor:
    """The second mean is the error of the first, which would outweigh a flat region's variance."""
    centred = x - mean(x, axes)
    return _by_root_mean_square(centred - mean(centred, axes), axes, call)


@rule("LayerNormalization")
def layer_normalization(call: Call) -> Tensor:
    """The kernel's variance is E[x²] - E[x]², so an offset is taken off beforehand."""
    x, scale, bias = call[0], call[1], call.optional(2)
    axes = list(range(call.attribute("axis") % x.ndim, x.ndim))
    sizes = shape_of(x)[axes[0] :]
    fits = is_fixed(*sizes) and all(p is None or shape_of(p) == sizes for p in (scale, bias))
    if fits and not is_long(x, axes):
        x = x - mean(x, axes) if may_share_an_offset(call.node) else x
        return F.layer_norm(x, sizes, scale, bias, call.attribute("epsilon"))
    scaled = _standardised(x, axes, call) * scale
    return scaled if bias is None else scaled + bias


@rule("RMSNormalization")
def rms_normalization(call: Call) -> Tensor:
    x = call[0]
    axes = list(range(call.attribute("axis") % x.ndim, x.ndim))
    return _by_root_mean_square(x, axes, call) * call[1]


@rule("InstanceNormalization", "GroupNormalization")
def group_normalization(call: Call) -> Tensor:
    """Written out, since the kernel's variance is E[x²] - E[x]², and a flat image has none."""
    x, scale, bias = call.tensors()
    if groups := call.attribute("num_groups"):
        batch, channels, *sizes = shape_of(x)
        grouped = x.reshape(batch, groups, channels // groups, math.prod(sizes))
        x = _standardised(grouped, [2, 3], call).reshape(x.shape)
        if scale.shape[0] != channels:  # before opset 21 they are given for each group
            scale, bias = (p.unsqueeze(1).expand(-1, channels // groups) for p in (scale, bias))
    else:
        x = _standardised(x, list(range(2, x.ndim)), call)
    along = [-1, *[1] * (x.ndim - 2)]
    return x * scale.reshape(along) + bias.reshape(along)
