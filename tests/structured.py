"""Inputs with the structure that noise lacks, and a judge that allows for torch's own rounding."""

import math

import numpy as np
import torch

MARKS = {777.0: math.inf, -777.0: -math.inf, 555.0: math.nan}
"""Inputs are finite, so a model makes these from the numbers that stand for them."""


def unmarked(x):
    for mark, value in MARKS.items():
        x = torch.where(x == mark, value, x)
    return x


def _rows(shape, rng):
    """Holds for the whole of some rows, and for the end of the others."""
    width = shape[-1] if shape else 1
    starts = rng.choice([0, width // 2, width], [*shape[:-1], 1])
    return (np.arange(width) >= starts).reshape(shape)


def _some(value, where=lambda shape, rng: rng.random(shape) < 0.25):
    return lambda shape, rng: np.where(where(shape, rng), value, rng.normal(size=shape))


FLOATS = {
    "zeros": lambda shape, rng: np.zeros(shape),
    "some zeros": _some(0.0),
    "signed zeros": lambda shape, rng: rng.choice([0.0, -0.0, 1.0, -1.0], shape),
    "zero rows": _some(0.0, _rows),
    "constant": lambda shape, rng: np.full(shape, 0.7),
    "large constant": lambda shape, rng: np.full(shape, 1013.1),
    "halves": lambda shape, rng: rng.integers(-8, 9, shape) / 2,
    "pixels": lambda shape, rng: rng.integers(0, 256, shape),
    "shares": lambda shape, rng: rng.integers(0, 11, shape) / 10,
    "about 1000": lambda shape, rng: rng.normal(1000, 0.5, shape),
    "about -19": lambda shape, rng: rng.normal(-19, 1, shape),
    "about -95": lambda shape, rng: rng.normal(-95, 3, shape),
    "tiny": lambda shape, rng: rng.normal(0, 1e-6, shape),
    "wide": lambda shape, rng: rng.normal(0, 50, shape),
}
MARKED = {
    "some inf": _some(777.0),
    "some -inf": _some(-777.0),
    "one inf": _some(777.0, lambda shape, rng: (r := rng.random(shape)) == np.max(r, initial=0)),
    "masked rows": _some(-777.0, _rows),
    "both infinities": lambda shape, rng: rng.choice([777.0, -777.0, 0.0, 1.5, -2.0], shape),
    "some NaN": _some(555.0),
    "one NaN": _some(555.0, lambda shape, rng: (r := rng.random(shape)) == np.max(r, initial=0)),
}
INTEGERS = {
    "zeros": lambda shape, rng: np.zeros(shape),
    "small": lambda shape, rng: rng.integers(-3, 4, shape),
    "pixels": lambda shape, rng: rng.integers(0, 256, shape),
    "about 2**31": lambda shape, rng: (
        rng.choice([-1, 1], shape) * (2**31 + rng.integers(-3, 4, shape))
    ),
    "to 2**40": lambda shape, rng: rng.integers(-(2**40), 2**40, shape),
    "about 2**60": lambda shape, rng: 2**60 + rng.integers(0, 9, shape),
    "ends": lambda shape, rng: rng.choice([-(2**63) + 1, 2**63 - 1, 2**63 - 2, 1, -2, 63], shape),
}


SINGULAR = (
    "zeros",
    "some zeros",
    "signed zeros",
    "zero rows",
    "constant",
    "large constant",
    "shares",
)


def described(name, array):
    """The spec of an input that may hold any of these. An integer one has no bounds."""
    fields = {"name": name, "shape": list(array.shape), "dtype": array.dtype.name}
    return fields | ({"low": -2048, "high": 2048} if array.dtype.kind == "f" else {})


def patterns(dtype, marked):
    return INTEGERS if dtype.kind in "iu" else MARKED if marked else FLOATS


def drawn(pattern, like, rng):
    return np.asarray(pattern(like.shape, rng)).astype(like.dtype)


def nudged(array, rng):
    """Each float moves by a last bit. Zeros and marks stay."""
    if array.dtype.kind != "f":
        return array
    moved = np.nextafter(array, rng.choice([-np.inf, np.inf], array.shape).astype(array.dtype))
    return np.where(np.isin(array, [0, *MARKS]), array, moved)


def faults(results, run, feed, *, each_alone=False):
    """For each result, None or how it differs from torch's. `run` gives those, or None."""
    rng, none = np.random.default_rng(0), [None] * len(results)
    wide = {name: x.astype(np.float64) if x.dtype == np.float32 else x for name, x in feed.items()}
    nearby = [run({name: nudged(x, rng) for name, x in feed.items()}) or none for _ in range(4)]
    columns = zip(results, run(feed), run(wide) or none, zip(*nearby, strict=True), strict=True)
    found = (_fault(*column, each_alone=each_alone) for column in columns)
    return [why and f"output {index} is {why}" for index, why in enumerate(found)]


def _fault(got, wanted, exact, nearby, *, each_alone):
    """Where `got` differs from torch's result by more than torch's own rounding, in words.

    `exact` is the result in float64, and `nearby` are the results on nudged inputs. With
    `each_alone`, a small element is not excused by a large one beside it.
    """
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{list(got.shape)} for {wanted.dtype}{list(wanted.shape)}"
    wrong = got != wanted
    if wanted.dtype.kind == "f":
        rivals = [x for x in (exact, *nearby) if x is not None and x.shape == wanted.shape]
        with np.errstate(all="ignore"):
            spread = np.zeros(wanted.shape)
            for rival in rivals:
                spread = np.fmax(spread, np.nan_to_num(abs(rival - wanted), nan=0, posinf=0))
            scale = np.max(abs(wanted), where=np.isfinite(wanted), initial=0)
            slack = 4 * spread + 1e-37 if each_alone else 4 * spread.max(initial=0) + 1e-5 * scale
            wrong = ~np.isclose(got, wanted, 5e-4, slack, equal_nan=True)
            if exact is not None and exact.shape == wanted.shape:
                wrong &= ~np.isclose(got, exact, 5e-4, 0, equal_nan=True)
    places = np.flatnonzero(wrong)[:3]
    return f"{got.flat[places]} for {wanted.flat[places]} at {places}" if places.size else None
