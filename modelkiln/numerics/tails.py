"""The tails of sigmoid, tanh and softmax, written out where what follows magnifies their error.

ONNX Runtime's sigmoid is right to about 1e-7, and so is 0 from -18 down. Its tanh can pass 1. On
some processors its softmax flushes results below 1e-38 to 0.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.numerics.magnification import magnified
from modelkiln.numerics.registry import Rewrite, Subject, corrects
from modelkiln.repairs.lifted import Call
from modelkiln.tensors import arrays
from modelkiln.tensors.tensor import Tensor, where

_SIGMOID_TAIL, _TANH_TAIL, _SOFTMAX_TAIL = 5, 2, 80


def _is_magnified(subject: Subject) -> bool:
    return subject.dtype() == ir.DataType.FLOAT and subject.node in subject.context.once(magnified)


@corrects("Sigmoid")
def sigmoid(subject: Subject) -> Rewrite | None:
    def rewrite(call: Call) -> Tensor:
        return 1 / (1 + (-call[0]).apply("Exp"))

    if not _is_magnified(subject) or subject.bounds().is_within(-_SIGMOID_TAIL, _SIGMOID_TAIL):
        return None
    return rewrite


@corrects("Tanh")
def tanh(subject: Subject) -> Rewrite | None:
    def rewrite(call: Call) -> Tensor:
        x = call[0]
        rest = (abs(x) * -2).apply("Exp")
        size = 1 - 2 * rest / (1 + rest)
        return where(abs(x) > _TANH_TAIL, where(x < 0, -size, size), x.apply("Tanh"))

    if not _is_magnified(subject) or subject.bounds().is_within(-_TANH_TAIL, _TANH_TAIL):
        return None
    return rewrite


@corrects("Softmax")
def softmax(subject: Subject) -> Rewrite | None:
    def rewrite(call: Call) -> Tensor:
        x, axis = call[0], call.attribute("axis", -1)
        terms = (x - arrays.reduce("ReduceMax", x, axis, True)).apply("Exp")
        return terms / arrays.total(terms, axis, True)

    if not _is_magnified(subject) or subject.bounds().high - subject.bounds().low < _SOFTMAX_TAIL:
        return None
    return rewrite
