"""A new checkpoint of a model that needs the lifter and repairs, against its first conversion."""

import json
import sys

import torch

from benchmarks.speed.timing import JobFailed, command, geometric_mean
from tests.running import ROOT

CORPUS = ROOT / "tests/corpus"
DETECTORS = ("ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn")


def trained_a_little(file):
    """Saving a loaded model rewrites its code, so each checkpoint is made from the same file."""
    model = torch.jit.load(file)
    for weight in model.parameters():
        weight.data *= 1 + 1e-3 * torch.randn_like(weight)
    model.save(checkpoint := file.with_name("checkpoint.pt"))
    return checkpoint


def measure(bench):
    """Each of the newcomers and the zoo's detectors that has weights and needs a repair."""
    import torchvision  # noqa: F401  (registers the operators that detection models use)

    build, ratios = (sys.executable, CORPUS / "build.py", folder := bench.folder / "trained"), []
    command(*build, "--cases", CORPUS / "newcomers")
    command(*build, *DETECTORS, "--cases", CORPUS / "zoo")
    torch.manual_seed(0)
    for file in sorted(folder.glob("*.pt")):
        if not list(torch.jit.load(file).parameters()):
            continue
        spec = json.loads(file.with_suffix(".spec.json").read_text()) | {"repairs": "all"}
        try:
            first = bench.job(trained_a_little(file), **spec)
            later = bench.job(trained_a_little(file), **spec)
        except JobFailed as why:
            print(f"  {file.stem}: a checkpoint was refused. {why}", flush=True)
            continue
        assert not later.report["cached_from"]
        if first.report["repairs"]:
            ratios.append(later.seconds / first.seconds)
            anew = "" if later.report["followed_recipe"] else ", with the whole search"
            print(f"  {file.stem}: {ratios[-1]:.2f}{anew}")
            print(f"    the first: {first}\n    the next: {later}", flush=True)
    geometric_mean(ratios, 0.5)
