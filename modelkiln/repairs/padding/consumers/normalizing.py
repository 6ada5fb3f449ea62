"""Normalizations. One whose statistics run over a padded axis is spelt out, on the valid rows."""

from __future__ import annotations

from collections.abc import Sequence

from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.consumers.layers import with_fixed_weights
from modelkiln.repairs.padding.consumers.reductions import mean
from modelkiln.repairs.padding.values import Padded, padded
from modelkiln.tensors import arrays
from modelkiln.tensors.tensor import Tensor


@handles("BatchNormalization LRN GroupNormalization")
def by_channel(call: Call) -> Sequence[Padded]:
    if call.attribute("training_mode"):
        raise call.decline("it takes its statistics from the batch")
    spatial = () if call.op == "GroupNormalization" else range(2, call[0].rank)
    return call.again(call.tensors, with_fixed_weights(call, [0, *spatial]).sizes)


@handles("InstanceNormalization")
def by_instance(call: Call) -> Padded | Sequence[Padded]:
    spatial = range(2, call[0].rank)
    x = with_fixed_weights(call, [0, *spatial])
    if set(x.padded_axes).isdisjoint(spatial):
        return call.again(call.tensors, x.sizes)
    gain, bias = (arrays.along(weight.tensor, 1, x.rank) for weight in call.given[1:])
    return padded(_standardised(x, spatial, call.attribute("epsilon")) * gain + bias, x.sizes)


def _standardised(x: Padded, axes: Sequence[int], epsilon: float) -> Tensor:
    centred = x.tensor - mean(x, axes, True).tensor
    variance = mean(Padded(centred * centred, x.sizes), axes, True).tensor
    return centred / (variance + epsilon).apply("Sqrt")


@handles("LayerNormalization RMSNormalization")
def by_layer(call: Call) -> Sequence[Padded]:
    axis = call.axis()
    x = with_fixed_weights(call, range(axis))
    moments = [*x.sizes[:axis], *[1] * (x.rank - axis)]
    return call.again(call.tensors, x.sizes, moments, moments)
