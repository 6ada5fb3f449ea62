"""A ResNet-18 job, confined against not."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torchvision

from modelkiln import Converter, Spec
from tests import making

ROUNDS = 9
INPUT = {"name": "x", "shape": [1, 3, 224, 224], "max_shape": [4, 3, 224, 224]}


def seconds(converter, model, target):
    start = time.perf_counter()
    report = converter.convert(model, model.parent / "out", Spec(inputs=[INPUT], target=target))
    assert report.status == "succeeded", report.failure
    return time.perf_counter() - start


def main(rounds=ROUNDS):
    with (
        tempfile.TemporaryDirectory() as folder,
        Converter() as confined,
        Converter(confine=False) as free,
    ):
        machine = confined.machine()
        assert machine.confined, machine.not_confined_because
        network = torchvision.models.resnet18().eval()
        model = making.traced(network, Path(folder, "model.pt"), torch.zeros(INPUT["shape"]))
        for target in machine.targets:
            times = {confined: [], free: []}
            for index in range(rounds + 1):  # they take turns to go first
                for converter in (confined, free) if index % 2 else (free, confined):
                    times[converter].append(seconds(converter, model, target))
            ours, bare = (statistics.median(each[1:]) for each in times.values())
            print(f"{target}, median of {rounds}: confined {ours:.2f} s, not {bare:.2f} s")
            print(f"ratio {ours / bare:.3f} (the aim: under 1.05)")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
