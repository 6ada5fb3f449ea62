"""A new checkpoint of a model that needs the lifter and repairs, against its first conversion."""

import json
import sys

import torch

from benchmarks.speed.timing import command, median
from tests.running import ROOT

ROUNDS = 3
CORPUS = ROOT / "tests/corpus"
MODELS = (
    ("cases", "cell_loop_stacked"),
    ("cases", "grow_then_transpose"),
    ("zoo", "ssdlite320_mobilenet_v3_large"),
    ("zoo", "fasterrcnn_mobilenet_v3_large_320_fpn"),
)


def trained_a_little(file):
    model = torch.jit.load(file)
    for weight in model.parameters():
        weight.data *= 1 + 1e-3 * torch.randn_like(weight)
    model.save(file)
    return file


def measure(bench):
    import torchvision  # noqa: F401  (registers the operators that detection models use)

    torch.manual_seed(0)
    for folder, name in MODELS:
        command(sys.executable, CORPUS / "build.py", bench.folder, name, "--cases", CORPUS / folder)
        file = bench.folder / f"{name}.pt"
        spec = json.loads(file.with_suffix(".spec.json").read_text()) | {"repairs": "all"}
        rounds = [
            (bench.job(file, **spec, cache=False), bench.job(trained_a_little(file), **spec))
            for _ in range(ROUNDS)
        ]
        firsts, laters = zip(*rounds, strict=True)
        assert all(run.report["followed_recipe"] and run.report["repairs"] for run in laters)
        assert not any(run.report["cached_from"] for run in laters)
        first, later = median(firsts), median(laters)
        print(f"  {name}: {later.seconds / first.seconds:.2f} (the aim: 0.5)")
        print(f"    the first: {first}\n    the next: {later}", flush=True)
