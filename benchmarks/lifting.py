"""How lifting grows with the model, and how it compares with the deprecated exporter on traces."""

import logging
import os
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torchvision
from torch import nn

from modelkiln import Spec
from modelkiln.contracts.requests import ConvertRequest
from modelkiln.export.deprecated_exporter import DeprecatedExporter
from modelkiln.export.lifter.route import Lifter
from modelkiln.pipeline import loop
from tests import making
from tests.lifting import free, prepared

ROUNDS = 3
TRACED = ("resnet18", "mobilenet_v3_small", "efficientnet_b0")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        y = self.linear(x).relu().view(x.size(0), 2, 4).transpose(1, 2).flatten(1)
        return self.norm(x + y) if x.dim() == 2 else x


def least_seconds(work):
    """Processor time, which other work on the machine disturbs less."""
    times = []
    for _ in range(ROUNDS):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def lifting(blocks):
    model = nn.Sequential(*(Block() for _ in range(blocks)))
    with tempfile.TemporaryDirectory() as folder:
        source, goal = prepared(model, free("x", [1, 8], [64, 8]), folder=Path(folder))
        nodes = Lifter(source).export(goal).graph.num_nodes()
        return nodes, least_seconds(lambda: Lifter(source).export(goal))


def job(model, route=Lifter):
    """A whole conversion to ONNX, in this process."""
    image = free("x", [1, 3, 64, 64], [4, 3, 64, 64])
    routes = mock.patch("modelkiln.pipeline.job.routes_for", lambda source, **_: [route(source)])
    with routes, tempfile.TemporaryDirectory() as folder:
        spec = Spec.model_validate({"inputs": [image], "target": "onnx"})
        report = loop.convert(ConvertRequest(model=model, folder=folder, spec=spec), lambda _: None)
    assert report.status == "succeeded", report.failure


def traces(folder):
    for name in TRACED:
        model = torchvision.models.get_model(name).eval()
        yield name, making.traced(model, Path(folder, f"{name}.pt"), torch.zeros(2, 3, 64, 64))


def quiet():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)


def main():
    quiet()
    (few, short), (many, long) = lifting(200), lifting(2000)
    print(f"{few} nodes {short:.2f} s, {many} nodes {long:.2f} s")
    print(f"ratio {long / short:.1f} (the aim: at most 12)")
    with tempfile.TemporaryDirectory() as folder:
        for name, path in traces(folder):
            ours, theirs = (
                least_seconds(partial(job, path, route)) for route in (Lifter, DeprecatedExporter)
            )
            print(f"{name}: lifter {ours:.2f} s, deprecated exporter {theirs:.2f} s")
            print(f"ratio {ours / theirs:.2f} (the aim: at most 1)")


if __name__ == "__main__":
    main()
