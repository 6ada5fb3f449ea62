"""The dashboard's code for loading a result runs, with the stand-in beneath each engine."""

import subprocess
import sys

import pytest
import torch

from app.dashboard import snippets
from tests import making
from tests.in_process import succeeded
from tests.running import ROOT, environment


class Cast(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, x, rows):
        return (x[rows] * 2).to(self.dtype)


@pytest.mark.parametrize(
    ("given", "returned", "files"),
    [
        (torch.float32, torch.float16, ["model.engine", "model.onnx"]),
        (torch.bfloat16, torch.float32, ["model.engine"]),
        (torch.float32, torch.bfloat16, ["model.engine"]),
    ],
    ids=["no bfloat16", "takes bfloat16", "gives bfloat16"],
)
def test_each_loader_that_is_offered_runs(given, returned, files, gpu, tmp_path):
    example = torch.randn(2, 4).to(given), torch.tensor([1, 0, 1])
    file = making.exported(Cast(returned).eval(), tmp_path / "model.pt2", *example)
    x = {"name": "x", "shape": [2, 4], "dtype": str(given).removeprefix("torch.")}
    rows = {"name": "rows", "shape": [3], "dtype": "int64", "low": 0, "high": 1}
    result = succeeded(file, target="tensorrt", inputs=[x, rows])
    loaders = snippets.loaders(result.report)
    assert list(loaders) == files
    for code in loaders.values():
        printed = subprocess.check_output(
            [sys.executable, "-m", "tests.docs.without_gpu", "-"],
            input=code,
            cwd=result.out,
            env=environment() | {"PYTHONPATH": str(ROOT)},
            text=True,
        )
        assert printed.splitlines()[-1] in ("output (3, 4)", "output torch.Size([3, 4])")
