"""A new checkpoint of a model that needs the lifter and repairs, against its first conversion."""

import json
import sys

import torch

from benchmarks.speed.timing import command
from tests.running import ROOT

CORPUS = ROOT / "tests/corpus"
MODELS = (
    ("cases", "cell_loop_stacked"),
    ("zoo", "ssdlite320_mobilenet_v3_large"),
    ("zoo", "fasterrcnn_mobilenet_v3_large_320_fpn"),
)


def trained_a_little(file):
    """Saving a loaded model rewrites its code, so each checkpoint is made from the same file."""
    model = torch.jit.load(file)
    for weight in model.parameters():
        weight.data *= 1 + 1e-3 * torch.randn_like(weight)
    model.save(checkpoint := file.with_name("checkpoint.pt"))
    return checkpoint


def measure(bench):
    import torchvision  # noqa: F401  (registers the operators that detection models use)

    torch.manual_seed(0)
    for folder, name in MODELS:
        command(sys.executable, CORPUS / "build.py", bench.folder, name, "--cases", CORPUS / folder)
        file = bench.folder / f"{name}.pt"
        spec = json.loads(file.with_suffix(".spec.json").read_text()) | {"repairs": "all"}
        first = bench.job(trained_a_little(file), **spec)
        later = bench.job(trained_a_little(file), **spec)
        assert later.report["followed_recipe"]
        assert later.report["repairs"]
        assert not later.report["cached_from"]
        print(f"  {name}: {later.seconds / first.seconds:.2f} (the aim: 0.5)")
        print(f"    the first: {first}\n    the next: {later}", flush=True)
