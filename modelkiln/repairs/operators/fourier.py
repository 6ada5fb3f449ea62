"""DFT(x) = x times a matrix of roots of unity, and STFT = the DFT of each windowed frame.

Past a length of 2,048 the matrix is split in two by Cooley and Tukey's identity, or, for a prime or
dynamic length, by Bluestein's. It declines a length that has no bound.
"""

from __future__ import annotations

from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.rule import RepairDeclined
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.composites import Complex, as_real
from modelkiln.tensors.operators.fourier import Signal, each
from modelkiln.tensors.operators.shapes import unfold
from modelkiln.tensors.operators.spectral import along_axis
from modelkiln.tensors.tensor import Size, Tensor, item


class Fourier(LiftedRule):
    code = "fourier"
    summary = "A Fourier transform became matrix products."
    order = 1090
    exact = False
    operators = ("DFT", "STFT")

    def compute(self, call: Call) -> Tensor:
        pairs = call.lift(call.input(0), bounded=True)
        if call.op == "STFT" and pairs.rank == 2:  # as PyTorch's exporters write it
            pairs = arrays.unsqueeze(pairs, 2)
        parts = [arrays.take(pairs, -1, at) for at in range(symbols.static(pairs.shape[-1]))]
        x: Signal = Complex(tuple(parts)) if len(parts) == 2 else parts[0]
        if call.op == "STFT":
            return _short_time(call, x)
        given = call.optional(2)
        axis = call.attribute("axis", 1 if call.g.context.opset < 20 else -2)
        axis = pairs.axis(axis if given is None else item(given))
        length = _length(call, 1) if call.has(1) else None
        kind = "i" * call.attribute("inverse", 0) + "r" * call.attribute("onesided", 0) + "fft"
        result = along_axis(kind, x, length, axis, None)
        return as_real(result) if isinstance(result, Complex) else arrays.unsqueeze(result, -1)


def _length(call: Call, index: int) -> Size:
    [length] = call.sizes(index, bounded=True)
    if arrays.most_of(length) is None:
        raise RepairDeclined("The inputs' shapes put no bound on its length.")
    return length


def _short_time(call: Call, x: Signal) -> Tensor:
    window = call.lift(call.input(2), bounded=True) if call.has(2) else None
    size, [step] = _length(call, 3) if window is None else window.shape[0], call.sizes(1)
    frames = each(x, lambda part: unfold(part, 1, size, step))
    frames = frames if window is None else each(frames, lambda part: part * window)
    kind = "rfft" if call.attribute("onesided", 1) else "fft"
    return as_real(along_axis(kind, frames, size, -1, None))
