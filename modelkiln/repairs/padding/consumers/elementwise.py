"""Operators that take each element alone, so that padding only ever makes padding."""

from __future__ import annotations

from collections.abc import Sequence

from modelkiln.repairs.padding.broadcasting import broadcast
from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.counts import capacity, ledger
from modelkiln.repairs.padding.values import Padded, filled
from modelkiln.tensors import arrays
from modelkiln.tensors.tensor import scalar, where


@handles(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Dropout "
    "Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not "
    "Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh "
    "ThresholdedRelu Trilu"
)
def one_operand(call: Call) -> Sequence[Padded]:
    return call.again(call.tensors, *[call[0].sizes] * len(call.node.outputs))


@handles("QuantizeLinear DequantizeLinear")
def quantization(call: Call) -> Padded | Sequence[Padded]:
    if call[1].tensor.numel != 1:
        channels = call.axis()
        call.only_along(call[0], [axis for axis in range(call[0].rank) if axis != channels])
        call.only_along(call[1], [])
    return one_operand(call)


@handles(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less "
    "LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"
)
def several_operands(call: Call) -> Sequence[Padded]:
    tensors, sizes = broadcast(call.given)
    divisor = tensors[-1]
    if call.op in ("Div", "Mod") and not divisor.is_float and divisor.constant is None:
        # Dividing integers by the 0 in a padded row would stop ONNX Runtime.
        whole = arrays.expand(divisor, [*map(capacity, sizes)])
        whole = filled(Padded(whole, tuple(sizes)), 1)
        is_wanted = ledger().is_wanted
        tensors[1] = whole if is_wanted is True else where(scalar(is_wanted), whole, 1, whole.dtype)
    return call.again(tensors, sizes)
