"""torch's Fourier transforms, and the windows that go with them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.composites import Complex, as_real
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.operators import complex_numbers, shapes, sliding_windows
from modelkiln.tensors.operators.fourier import Signal, each, fitted, transform
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import Size, Tensor, binary, scalar, where
from modelkiln.tensors.windows import Slide


def along_axis(kind: str, x: Signal, length: Size, dim: Number, norm: str | None) -> Any:
    """`kind` is one of fft, ifft, rfft and irfft."""
    axis, sign = int(dim) % x.rank, 1 if kind.startswith("i") else -1
    if length in (None, -1):
        length = 2 * (x.shape[axis] - 1) if kind == "irfft" else x.shape[axis]
    read = symbols.minimum(length // 2 + 1 if kind == "irfft" else length, x.shape[axis])
    x = each(x, lambda part: arrays.narrow(part.floating(), axis, 0, read))
    if kind == "irfft":  # each bin but the ends stands for its mirror image too
        bins = arrays.arange(read)
        weights = arrays.along(
            where(bins.equals(0) | (bins * 2).equals(length), 1.0, 2.0), axis, x.rank
        )
        x = each(x, lambda part: part * weights)
    kept = length // 2 + 1 if kind == "rfft" else length
    if sign < 0 and read == length:
        result = _about_last_sample(x, axis, kept)
    else:
        result = transform(x, axis, length, kept, sign)
    if norm == "ortho":
        result = result.map(lambda part: part / symbols.function("sqrt", length))
    elif (norm == "forward") == (sign < 0):
        result = result.map(lambda part: part / length)
    return result.parts[0] if kind == "irfft" else result


def _about_last_sample(x: Signal, axis: int, kept: Size) -> Complex:
    """Transforms a signal less its last sample, which only the first bin, its sum, depends on.

    torch's butterflies leave exact zeros of a constant, where a matrix product leaves noise.
    """
    length = x.shape[axis]
    rest = each(x, lambda part: part - arrays.narrow(part, axis, length - 1, 1))
    result = transform(rest, axis, length, kept, -1)
    is_first = arrays.along(arrays.arange(kept).equals(0), axis, x.rank)
    parts = list(result.parts)
    for index, part in enumerate(x.parts if isinstance(x, Complex) else [x]):
        parts[index] = where(is_first, arrays.total(part, axis, True), parts[index])
    return Complex(tuple(parts))


def _over_axes(
    kind: str,
    x: Signal,
    sizes: Sequence[Size] | None,
    dims: Sequence[Number] | None,
    norm: str | None,
) -> Any:
    dims = range(-len(sizes or x.shape), 0) if dims is None else dims
    *others, last = zip(sizes or [None] * len(dims), dims, strict=True)
    steps = [(kind.replace("r", ""), *axis) for axis in others]
    steps.insert(0 if kind == "rfft" else len(steps), (kind, *last))
    for step, length, dim in steps:
        x = along_axis(step, x, length, dim, norm)
    return x


def _shift(direction: int, x: Signal, dims: Sequence[Number] | None = None) -> Any:
    dims = range(x.rank) if dims is None else dims
    return each(
        x, lambda part: shapes.roll(part, [direction * (x.shape[d] // 2) for d in dims], dims)
    )


for _kind in ("fft", "ifft", "rfft", "irfft"):
    RULES[f"fft_{_kind}"] = partial(along_axis, _kind)
    RULES[f"fft_{_kind}2"] = RULES[f"fft_{_kind}n"] = partial(_over_axes, _kind)


def _hermitian(apply: Any, kind: str, x: Signal, sizes: Any, dims: Any, norm: str | None) -> Any:
    """Each is the conjugate of a real transform in the other direction."""
    norm = {"forward": "backward", "ortho": "ortho"}.get(norm or "", "forward")
    x = complex_numbers.conjugate(x) if isinstance(x, Complex) else x
    result = apply(kind, x, sizes, dims, norm)
    return complex_numbers.conjugate(result) if isinstance(result, Complex) else result


for _name, _kind in (("hfft", "irfft"), ("ihfft", "rfft")):
    RULES[f"fft_{_name}"] = partial(_hermitian, along_axis, _kind)
    RULES[f"fft_{_name}2"] = RULES[f"fft_{_name}n"] = partial(_hermitian, _over_axes, _kind)


@rule("fft_fftfreq")
def frequencies(count: Size, spacing: Number = 1.0, dtype: torch.dtype | None = None) -> Tensor:
    bins = arrays.arange(count)
    bins = where(bins < (count + 1) // 2, bins, bins - count)
    return binary("Div", bins, count * spacing, dtype or torch.float32)


@rule("fft_rfftfreq")
def real_frequencies(
    count: Size, spacing: Number = 1.0, dtype: torch.dtype | None = None
) -> Tensor:
    return binary("Div", arrays.arange(count // 2 + 1), count * spacing, dtype or torch.float32)


RULES |= {"fft_fftshift": partial(_shift, 1), "fft_ifftshift": partial(_shift, -1)}


def _window(window: Tensor | None, length: Size, size: Size, dtype: torch.dtype) -> Tensor:
    length = size if length is None else length
    window = arrays.full([length], 1, dtype) if window is None else window
    return arrays.pad(window, [((size - length) // 2, size - length - (size - length) // 2)])


@rule("stft")
def stft(
    x: Signal,
    size: Size,
    hop: Size,
    length: Size,
    window: Tensor | None,
    normalized: Number,
    onesided: Number,
    return_complex: Number,
    align_to_window: Any = None,
) -> Signal:
    if align_to_window:
        raise NoRule("it aligns frames to the window")
    window = _window(window, length, size, x.dtype.to_real())
    frames = each(
        x, lambda part: shapes.unfold(part, -1, size, size // 4 if hop is None else hop) * window
    )
    onesided = isinstance(x, Tensor) if onesided is None else onesided
    spectrum = along_axis(
        "rfft" if onesided else "fft", frames, size, -1, "ortho" if normalized else None
    )
    result: Complex = spectrum.map(arrays.transpose)
    return result if return_complex or isinstance(x, Complex) else as_real(result)


@rule("stft.center")
def centred_stft(
    x: Signal,
    size: Size,
    hop: Size,
    length: Size,
    window: Any,
    center: Number,
    mode: str,
    *rest: Any,
) -> Signal:
    x = each(x, lambda part: shapes.pad(part, [size // 2] * 2, mode)) if center else x
    return stft(x, size, hop, length, window, *rest)


@rule("istft")
def istft(
    spectrum: Complex,
    size: Size,
    hop: Size,
    length: Size,
    window: Tensor | None,
    center: Number,
    normalized: Number,
    _onesided: Number,
    wanted: Size,
    return_complex: Number,
) -> Tensor:
    if return_complex:
        raise NoRule("it returns a complex signal")
    hop, count = size // 4 if hop is None else hop, spectrum.shape[-1]
    frames = along_axis(
        "irfft", spectrum.map(arrays.transpose), size, -1, "ortho" if normalized else None
    )
    window, total = _window(window, length, size, frames.dtype), size + hop * (count - 1)

    def overlapped(x: Tensor) -> Tensor:
        return sliding_windows.overlap_add(arrays.transpose(x), [Slide(size, hop)], [total])

    start = size // 2 if center else 0
    wanted = total - 2 * start if wanted is None else wanted
    parts = (overlapped(frames * window), overlapped(arrays.expand(window * window, [count, size])))
    signal, envelope = (shapes.slice_(part, -1, start, start + wanted) for part in parts)
    return fitted(signal / envelope, signal.rank - 1, wanted)


def _cosine_window(
    terms: Sequence[float], size: Size, periodic: Number = True, dtype: torch.dtype | None = None
) -> Tensor:
    period = symbols.maximum(size if periodic else size - 1, 1)
    angle = arrays.arange(size, dtype or torch.float32) * (2 * math.pi / period)
    waves = [(angle * turns).apply("Cos") * gain for turns, gain in enumerate(terms)]
    return where(scalar(symbols.equal(size, 1)), 1.0, sum(waves[1:], waves[0]))


@rule("hamming_window")
def hamming_window(
    size: Size, periodic: Number = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Tensor:
    return _cosine_window((alpha, -beta), size, periodic, **options)


RULES["hann_window"] = partial(_cosine_window, (0.5, -0.5))
RULES["blackman_window"] = partial(_cosine_window, (0.42, -0.5, 0.08))
