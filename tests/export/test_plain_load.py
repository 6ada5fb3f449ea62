"""The reference and the graph have the types and values that a plain torch.jit.load gives."""

import numpy as np
import pytest
import torch

from tests.lifting import fixed, lifted

HALF = torch.tensor(0.5, dtype=torch.float64)


@torch.jit.script
def times(a, b):
    return a * b


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 0.3, 0.3 * x, x + 0.3, x - 0.3, x / 0.3, torch.add(x, 0.3, alpha=2)),
        lambda x: (x.float().sum() * 0.3, x.int().sum(dtype=torch.int32) * 2, x.size(0) * 0.3),
        lambda x: (times(x, HALF), HALF * x, torch.div(x, 0.3, rounding_mode="floor")),
    ],
    ids=["integers", "no axes", "passed on, or not the second operand"],
)
def test_a_traced_number_does_not_widen_the_result(function, tmp_path):
    x = torch.arange(6).view(2, 3)
    (traced := torch.jit.trace(function, x)).save(file := str(tmp_path / "traced.pt"))
    wanted = torch.jit.load(file)(x)
    model = lifted(traced, fixed("x", [2, 3], "int64", low=0, high=9))
    for results in (model.source.run({"x": x.numpy()}).values(), model.run(x=x)):
        for got, plain in zip(results, wanted, strict=True):
            np.testing.assert_allclose(got, plain.numpy(), 1e-6, strict=True)
