"""Steps of real models that an exporter, a lowering or ONNX Runtime could get wrong."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests import making
from tests.lifting import fixed


class Mixes(nn.Module):
    def forward(self, x, mask):
        return x.clamp(1e-3, 50) + (1.0 - mask) + mask // 2.0


def test_a_program_may_mix_integers_and_floats(convert, tmp_path):
    x, mask = torch.tensor([-1.0, 99.0]), torch.tensor([0, 5])
    result = convert(making.exported(Mixes(), tmp_path / "m.pt2", x, mask))
    np.testing.assert_allclose(result.run(x=x, mask=mask)["output"], Mixes()(x, mask))


@pytest.mark.parametrize("product", ["MatMul(t, v)", "MatMul(v, t)"])
def test_an_upload_is_right_in_a_default_session(convert, tmp_path, product):
    text = f"""g (float[2,3,3] x) => (float[2,3] y) <float[3] v = {{1, 2, 4}}>
        {{ t = Transpose<perm=[0,2,1]>(x) y = {product} }}"""
    x, v = np.arange(18, dtype=np.float32).reshape(2, 3, 3), np.float32([1, 2, 4])
    wanted = x.mT @ v if product.endswith("v)") else v @ x.mT
    result = convert(making.onnx_file(text, tmp_path / "m.onnx"))
    np.testing.assert_allclose(result.run(x=x)["y"], wanted)


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(2, 5, 5))

    def forward(self, x):
        q = x.unflatten(2, (2, 8)).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q, self.bias).transpose(1, 2).flatten(2)


def test_a_program_may_flatten_the_heads_of_its_attention(convert, tmp_path):
    model, x = Attends().eval(), torch.randn(2, 5, 16)
    result = convert(making.exported(model, tmp_path / "m.pt2", x))
    np.testing.assert_allclose(result.run(x=x)["output"], model(x).detach(), atol=1e-5)


def shifts(x: Tensor, n: Tensor):
    return x >> n, x << n


def test_a_shift_takes_any_count(convert, tmp_path):
    result = convert(
        making.scripted(shifts, tmp_path / "m.pt"),
        fixed("x", [6], "int64"),
        fixed("n", [6], "int64"),
    )
    x, n = torch.tensor([-5, 5, -5, 5, 2**62, 3]), torch.tensor([-1, -1, 64, 63, 63, 2])
    assert [*map(list, result.run(x=x, n=n).values())] == [y.tolist() for y in shifts(x, n)]


def test_a_half_models_statistics_do_not_overflow(convert):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.GELU()).half()
    image = fixed("x", [1, 3, 8, 8], "float16", low=0, high=2000)
    assert convert(model, image, precision="fp16").report.failure is None
