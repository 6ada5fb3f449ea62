"""A custom operator in C++, which takes half a minute to compile."""

import pytest
import torch
from torch.utils import cpp_extension

from modelkiln import Spec
from tests import extending, making

pytestmark = pytest.mark.long

SOURCE = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>

at::Tensor running_most(at::Tensor const& x, double floor) {
    auto y = x.contiguous().clone();
    auto* values = y.data_ptr<float>();
    for (int64_t i = 0; i < y.numel(); ++i)
        values[i] = std::max(values[i], i ? values[i - 1] : float(floor));
    return y;
}
at::Tensor squared(at::Tensor const& x) { return x.mul(x); }

TORCH_LIBRARY(native_lab, m) {
    m.def("running_most(Tensor x, float floor) -> Tensor", running_most);
    m.def("squared", squared);
}
"""


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.ops.native_lab.running_most(torch.ops.native_lab.squared(x), 0.5) - x


@pytest.mark.parametrize("most", [2, 9])
def test_only_what_reads_memory_itself_stays_a_node(converter, library, tmp_path, most):
    model = making.scripted(Model().eval(), tmp_path / "model.pt")
    x = {"name": "x", "shape": [2, 4], "max_shape": [most, 4]}
    spec = Spec(inputs=[x], target="onnx")
    report = extending.having(converter, library).convert(model, tmp_path / "out", spec)
    assert report.failure is None
    assert report.checks[0].runner.endswith("with torch for native_lab::running_most")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    flags = ["-std=c++20", *(f"-I{folder}" for folder in cpp_extension.include_paths())]
    flags += [f"-L{cpp_extension.library_paths()[0]}", "-lc10", "-ltorch_cpu"]
    path = extending.compiled(SOURCE, tmp_path_factory.mktemp("native") / "liblab.so", *flags)
    torch.ops.load_library(path)
    return path
