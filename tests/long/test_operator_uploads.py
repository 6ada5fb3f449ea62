"""The rules on what other exporters and ONNX Runtime's quantizer write, through the pipeline."""

import onnxruntime.quantization as quantization
import pytest
import torch
import torchvision
from torch import nn

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("tensorrt")]


class Mixed(nn.Module):
    def forward(self, x, offsets, codes):
        return torchvision.ops.deform_conv2d(x, offsets, torch.ones(2, 2, 1, 1)), codes >> 2


class Regions(nn.Module):
    def forward(self, x):
        return torchvision.ops.roi_align(x, torch.tensor([[0, 1, 1, 1.5, 5]]), 2, 1.0, 2)


def codes(result):
    assert result.report.status == "succeeded", result.report.failure
    return {repair.code for repair in result.report.repairs}


def test_a_file_of_torchs_exporter(convert, tmp_path):
    example = torch.randn(1, 2, 4, 4), torch.randn(1, 2, 4, 4), torch.arange(5)
    torch.onnx.export(Mixed().eval(), example, path := tmp_path / "m.onnx", opset_version=19)
    inputs = [{"name": name, "shape": [1, 2, 4, 4]} for name in ("x", "offsets")]
    inputs += [{"name": "codes", "shape": [5], "dtype": "int64", "low": -(2**40), "high": 2**40}]
    found = codes(convert(path, *inputs, target="tensorrt"))
    assert {"deform-conv", "bit-shift", "unsigned-detour"} <= found


def test_a_quantized_file_of_an_old_opset(convert, tmp_path):
    class Calibration(quantization.CalibrationDataReader):
        feeds = iter([{"x": x.numpy()} for x in torch.randn(3, 1, 2, 8, 8)])

        def get_next(self):
            return next(self.feeds, None)

    model, path = nn.Sequential(nn.Conv2d(2, 3, 1), nn.ReLU(), Regions()), tmp_path / "m.onnx"
    example = (torch.randn(1, 2, 8, 8),)
    torch.onnx.export(model, example, path, dynamo=False, opset_version=11, input_names=["x"])
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(path, path, Calibration(), activation_type=unsigned)
    assert {"asymmetric-quantization", "roi-align"} <= codes(convert(path, target="tensorrt"))
