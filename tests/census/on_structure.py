"""PyTorch's samples of each operator, with their values replaced by structured ones."""

import itertools
import re
import tempfile
from pathlib import Path

import numpy as np
import torch

from modelkiln.contracts.refusal import Refusal
from modelkiln.export.lifter.route import Lifter
from tests import structured
from tests.census.samples import Call, chosen
from tests.census.to_engine import arrays_of
from tests.census.to_onnx import ANY_PLACE_OF_A_TIE
from tests.lifting import Calling, Lifted, exported, traced_or_exported

SAMPLES = {torch.float32: 3, torch.int64: 2}

SOLVERS = ("linalg.", "cholesky", "lu", "geqrf", "ormqr", "pinverse", "logdet", "fft.", "stft")
"""Which results an infinity or a NaN spoils in these follows the library's own order of work."""
INFINITE, NAN = ({n for n in structured.MARKED if ("NaN" in n) == nan} for nan in (False, True))
LEFT_OPEN = {
    # Whether a statistic of an infinite row is infinite or NaN follows the order of its terms.
    "(var|std)_mean.*|native_.*_norm|.*group_norm": INFINITE,
    # ONNX Runtime's kernel for float64 passes over what is not finite.
    "log_softmax.with_dtype": INFINITE | NAN,
    # torch's own result follows where in a row the NaN is, or which terms its loop skips.
    "mode|.*embedding_bag|.*multi(label)?_margin_loss": INFINITE | NAN,
    # A score that is not finite, and not by the mask.
    ".*scaled_dot_product_attention": INFINITE | NAN,
    # Of several NaNs in a window, torch gives the last one's place.
    ".*max_pool.d": {"some NaN"},
    # Where an infinite coordinate is reflected to is undefined.
    "grid_sampler_3d": INFINITE,
    # Whole slices that hold NaN have no order.
    "unique": {"some NaN"},
    # The result overflows in torch too.
    "pow|__rpow__": {"pixels", "about 2**31", "to 2**40", "about 2**60", "ends"},
    "cov|corrcoef": {"about 2**60", "ends"},
    "ormqr|matrix_exp": {"large constant", "about 1000", "wide"},
    # The matrix is singular, so a pivot or a singular value is rounding error.
    "linalg.(lu_factor|lu_solve|inv_ex|solve_ex|matrix_rank)": set(structured.SINGULAR),
    # The error is under 1e-7, where x is 1e-6.
    ".*[.]s?elu": {"tiny"},
    # x - tanh(x) cancels, so that a last bit of tanh is all of it.
    ".*tanhshrink": {"tiny", "masked rows"},
}


def differences(op):
    """For each input that was compared: None, or how the graph differs from torch."""
    for dtype, count in SAMPLES.items():
        if "polynomial" in op.name and not dtype.is_floating_point:  # a degree of 2**40
            continue
        for sample in chosen(op, dtype, count, lambda sample: _has_elements(sample.input)):
            try:
                call = Call(op, sample)
            except (TypeError, RuntimeError):  # sparse, or of a type that no input can have
                continue
            for marked in {False, dtype.is_floating_point and not op.name.startswith(SOLVERS)}:
                for why in _of_sample(call, dtype, marked):
                    yield why and f"{why} <- {sample.summary()}"


def _has_elements(x):
    return not isinstance(x, torch.Tensor) or x.numel() > 1


def _lifted(function, feed):
    """None if it cannot be traced or is refused, which the census counts."""
    with tempfile.TemporaryDirectory() as folder:
        specified = [structured.described(*item) for item in feed.items()]
        try:
            source, goal = traced_or_exported(
                Calling(function), feed, specified, Lifter, Path(folder)
            )
        except Exception:
            return None
        try:
            return Lifted(source, goal, exported(Lifter(source), goal))
        except Refusal:
            return None


def _of_sample(call, dtype, marked):
    op, is_elementwise = call.op, "Ufunc" in type(call.op).__name__
    varied = [name for name, x in zip(call.feed, call.example(), strict=True) if x.dtype == dtype]
    if "polynomial" in op.name or not (dtype.is_floating_point or is_elementwise):
        varied = varied[:1]  # the others are indices or counts

    def function(*given):
        pairs = zip(call.feed, given, strict=True)
        return call.results(
            [structured.unmarked(x) if marked and n in varied else x for n, x in pairs]
        )

    def run(feed):
        try:
            return arrays_of(function(*map(torch.tensor, feed.values())))
        except Exception:  # values that the operator rejects
            return None

    if not (varied and run(call.feed)) or (model := _lifted(function, call.feed)) is None:
        return
    rng, table = np.random.default_rng(0), structured.patterns(call.feed[varied[0]].dtype, marked)
    skipped = {
        n for ops, names in LEFT_OPEN.items() if re.fullmatch(ops, op.full_name) for n in names
    }
    choices = [varied, varied[:1]] if len(varied) > 1 else [varied]
    for (name, pattern), names in itertools.product(table.items(), choices):
        feed = {n: np.nan_to_num(x, posinf=9, neginf=-9) for n, x in call.feed.items()}
        feed |= {n: structured.drawn(pattern, call.feed[n], rng) for n in names}
        if name not in skipped and run(feed) is not None:
            faults = structured.faults(model.run(**feed), run, feed, each_alone=is_elementwise)
            why = next(filter(None, faults[: 1 if op.name in ANY_PLACE_OF_A_TIE else None]), None)
            yield why and f"{name}: {why}"
