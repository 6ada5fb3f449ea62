"""MobileNetV3 as a .pte made from TorchScript, against one exported from the Python module."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torchvision
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime

from modelkiln import Converter, Spec
from tests import making

ROUNDS = 300
SHAPE = [1, 3, 224, 224]


def network():
    """With statistics and biases of its own: equal tensors would be stored only once."""
    torch.manual_seed(0)
    model = torchvision.models.mobilenet_v3_small()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
        if getattr(module, "bias", None) is not None:
            torch.nn.init.normal_(module.bias, std=0.1)
    with torch.no_grad():
        model(torch.randn(4, *SHAPE[1:]))
    return model.eval()


def seconds(method, image):
    start = time.perf_counter()
    method.execute([image])
    return time.perf_counter() - start


def main():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    model, image = network(), torch.randn(SHAPE)
    with tempfile.TemporaryDirectory() as name, Converter() as converter:
        spec = Spec(inputs=[{"name": "image", "shape": SHAPE}], target="executorch")
        report = converter.convert(making.scripted(model, Path(name, "m.pt")), Path(name), spec)
        assert report.status == "succeeded", report.failure
        ours = Path(name, "model.pte").read_bytes()
    program = torch.export.export(model, (image,))
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    theirs = lowered.to_executorch().buffer

    _unsafe_reset_threadpool(1)  # threads that wait for a busy core would be all that is measured
    programs = [Runtime.get().load_program(file) for file in (ours, theirs)]
    methods = [each.load_method("forward") for each in programs]
    torch.testing.assert_close(*(m.execute([image]) for m in methods), rtol=1e-3, atol=1e-4)
    pairs = [[seconds(method, image) for method in methods] for _ in range(ROUNDS)]
    our_time, their_time = map(statistics.median, zip(*pairs, strict=True))
    print(f"XNNPACK runs {report.pte.delegated} of {report.pte.operators} operators")
    print(
        f"median of {ROUNDS}: converted {our_time * 1e3:.2f} ms, direct {their_time * 1e3:.2f} ms"
    )
    print(f"time ratio {our_time / their_time:.3f} (the aim: at most 1.1)")
    print(f"size ratio {len(ours) / len(theirs):.3f} (the aim: at most 1.05)")


if __name__ == "__main__":
    main()
