"""PyTorch's samples of each operator, with their values replaced by structured ones.

    python -m tests.census.on_structure [NAME...]

It prints each difference from torch.
"""

import itertools
import multiprocessing
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

from modelkiln.diagnose.refusal import Refusal
from tests import structured
from tests.census import samples
from tests.census.samples import Call, chosen
from tests.census.to_engine import arrays_of
from tests.lifting import fixed, lifted

SAMPLES = {torch.float32: 3, torch.int64: 2}
PATIENCE_S = 120


def differences(op, convert=lifted):
    for dtype, count in SAMPLES.items():
        for sample in chosen(op, dtype, count, lambda sample: _has_elements(sample.input)):
            for marked in {False, dtype.is_floating_point}:
                for why in _of_sample(op, sample, dtype, marked, convert):
                    yield f"{why} <- {sample.summary()}"


def _has_elements(x):
    return not isinstance(x, torch.Tensor) or x.numel() > 1


def _of_sample(op, sample, dtype, marked, convert):
    try:
        call = Call(op, sample)
    except (TypeError, RuntimeError):  # sparse, or of a type that no input can have
        return
    varied = [name for name, x in zip(call.feed, call.example()) if x.dtype == dtype]
    is_elementwise = "Ufunc" in type(op).__name__
    varied = varied if dtype.is_floating_point or is_elementwise else varied[:1]

    def function(*given):
        pairs = zip(call.feed, given, strict=True)
        return call.results([structured.unmarked(x) if marked and n in varied else x for n, x in pairs])

    def run(feed):
        try:
            return arrays_of(function(*map(torch.tensor, feed.values())))
        except Exception:  # values that the operator rejects
            return None

    try:
        traced = torch.jit.trace(function, call.example(), check_trace=False)
        inputs = [fixed(name, list(x.shape), x.dtype.name) for name, x in call.feed.items()]
        model = convert(traced, *inputs, example=call.feed)
    except Exception:  # the census counts these
        return
    rng = np.random.default_rng(0)
    table = structured.patterns(call.feed[varied[0]].dtype, marked) if varied else {}
    for (name, pattern), names in itertools.product(table.items(), {(*varied,), (*varied[:1],)}):
        feed = call.feed | {n: structured.drawn(pattern, call.feed[n], rng) for n in names}
        if (wanted := run(feed)) is None:
            continue
        try:
            got = model.run(**feed)
        except Exception as error:
            yield f"{name}: {str(error)[:150]}"
            continue
        none = [None] * len(wanted)
        exact = run({n: x.astype("d") if x.dtype == "f" else x for n, x in feed.items()}) or none
        nearby = [run({n: structured.nudged(x, rng) for n, x in feed.items()}) or none for _ in range(4)]
        for index, results in enumerate(zip(got, wanted, exact, zip(*nearby))):
            if why := structured.fault(*results, each_alone=is_elementwise):
                yield f"{name}: output {index} is {why}"
