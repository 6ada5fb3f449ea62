import numpy as np
import pytest
import torch
from torch import nn

from tests import making

pytestmark = pytest.mark.long


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_a_model_past_2_gb_converts_with_external_data(convert, tmp_path, form):
    model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(9))).eval()
    x = torch.randn(1, 8192)
    path, wanted = getattr(making, form)(model, tmp_path / "large.pt2", x), model(x).detach()
    del model
    result = convert(path)
    path.unlink()
    assert [a.name for a in result.report.artifacts] == ["model.onnx", "model.onnx.data"]
    assert result.report.artifacts[1].bytes > 2**31
    np.testing.assert_allclose(result.run(input=x)["output"], wanted, atol=1e-5)
    (result.out / "model.onnx.data").unlink()
