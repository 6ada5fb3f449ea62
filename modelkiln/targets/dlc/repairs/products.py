"""Products that QNN lacks, as plain matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from modelkiln.repairs.lifted import attribute, operand
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined
from modelkiln.targets.dlc.repairs.fixed import FixedRule, given, permuted, reshaped, shape

_OF_THE_ELLIPSIS = 0x3B1  # Greek letters, which no equation has


class _Term(NamedTuple):
    value: ir.Value
    letters: Sequence[str]


class ScaledGemm(FixedRule):
    code = "scaled-gemm"
    summary = "A Gemm with scale factors, or with a matrix added, became separate steps."
    order = 2090
    exact = False
    operators = ("Gemm",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        is_scaled = (attribute(node, "alpha", 1), attribute(node, "beta", 1)) != (1, 1)
        row = shape(node.outputs[0])[1:]
        return is_scaled or (
            (c := operand(node, 2)) is not None and shape(c) not in (row, [1, *row])
        )

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        turned = {name: attribute(node, name) for name in ("transA", "transB")}
        y = g.Gemm(given(node), given(node, 1), **turned)
        y = y if (alpha := attribute(node, "alpha", 1)) == 1 else g.Mul(y, alpha)
        if (c := operand(node, 2)) is None or not (beta := attribute(node, "beta", 1)):
            return y
        return g.Add(y, c if beta == 1 else g.Mul(c, beta))


class OneBatchAxis(FixedRule):
    """With three batch axes, or two that it broadcasts, the x86 back end gives wrong numbers."""

    code = "one-batch-axis"
    summary = "The batch axes of a matrix product were merged."
    order = 2100
    operators = ("MatMul",)
    preempts = True

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        a, b = (shape(given(node, index))[:-2] for index in (0, 1))
        return max(len(a), len(b)) > (1 if a and b and a != b else 2)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        a, b = given(node), given(node, 1)
        batch = np.broadcast_shapes(shape(a)[:-2], shape(b)[:-2])

        def merged(x: ir.Value) -> ir.Value:
            own, matrix = shape(x)[:-2], shape(x)[-2:]
            if math.prod(own) == 1:
                return reshaped(g, x, matrix)
            if math.prod(own) < math.prod(batch):
                x = g.Expand(x, [*batch, *matrix])
            return reshaped(g, x, [math.prod(batch), *matrix])

        return reshaped(g, g.MatMul(merged(a), merged(b)), shape(node.outputs[0]))


class Einsum(FixedRule):
    code = "einsum"
    summary = "An einsum became transposes, sums and matrix products."
    order = 2080
    exact = False
    operators = ("Einsum",)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        terms, wanted = _read(g, node)
        result = terms.pop(0)
        while terms:
            other = terms.pop(0)
            kept = {*wanted, *(letter for term in terms for letter in term.letters)}
            result = _product(g, result, other, kept)
        result = _summed(g, result, set(wanted))
        order = [result.letters.index(letter) for letter in wanted if letter in result.letters]
        return reshaped(g, permuted(g, result.value, order), shape(node.outputs[0]))


def _read(g: Emitter, node: ir.Node) -> tuple[list[_Term], str]:
    """Axes of size 1 are dropped, which is all that broadcasting needs."""
    left, arrow, right = attribute(node, "equation").replace(" ", "").partition("->")
    terms, most = [], 0

    def spelt(text: str, count: int) -> str:
        return text.replace("...", "".join(chr(_OF_THE_ELLIPSIS + n) for n in range(count))[::-1])

    for index, text in enumerate(left.split(",")):
        sizes = shape(given(node, index))
        most = max(most, count := len(sizes) - len(text.replace("...", "")))
        long = [(c, n) for c, n in zip(spelt(text, count), sizes, strict=True) if n != 1]
        if len(dict(long)) < len(long):
            raise RepairDeclined("Its equation takes a diagonal, which the repair cannot rewrite.")
        terms.append(_Term(reshaped(g, given(node, index), [n for _, n in long]), [*dict(long)]))
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    return terms, spelt(right, most)


def _summed(g: Emitter, term: _Term, kept: set[str]) -> _Term:
    if not (axes := [axis for axis, letter in enumerate(term.letters) if letter not in kept]):
        return term
    letters = [letter for letter in term.letters if letter in kept]
    return _Term(g.ReduceSum(term.value, axes, keepdims=0), letters)


def _product(g: Emitter, a: _Term, b: _Term, kept: set[str]) -> _Term:
    a, b = _summed(g, a, kept | {*b.letters}), _summed(g, b, kept | {*a.letters})
    sizes = {c: n for t in (a, b) for c, n in zip(t.letters, shape(t.value), strict=True)}
    batch = [c for c in a.letters if c in b.letters and c in kept]
    inner = [c for c in a.letters if c not in kept]
    rows, columns = ([c for c in x.letters if c not in y.letters] for x, y in ((a, b), (b, a)))

    def matrices(term: _Term, *groups: list[str]) -> ir.Value:
        x = permuted(g, term.value, [term.letters.index(c) for group in groups for c in group])
        return reshaped(g, x, [math.prod(sizes[c] for c in group) for group in groups])

    product = g.MatMul(matrices(a, batch, rows, inner), matrices(b, batch, inner, columns))
    letters = [*batch, *rows, *columns]
    return _Term(reshaped(g, product, [sizes[c] for c in letters]), letters)
