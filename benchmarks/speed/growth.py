"""What more layers and more weights cost."""

import torch
from torch import nn

from tests import making


def _stack(bench, layers, width):
    """Gives the job, its peak memory, and the bytes of its weights."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers))
    model = nn.Sequential(*blocks).eval()
    weights = sum(weight.nbytes for weight in model.parameters())
    file = making.traced(model, bench.folder / "stack.pt", torch.zeros(1, 4, width))
    del model
    inputs = [{"name": "x", "shape": [1, 4, width], "max_shape": [2, 4, width]}]
    return *bench.job_with_memory(file, inputs=inputs, cache=False), weights


def tenfold(bench):
    _, idle, _ = _stack(bench, 1, 8)
    print(f"  a job of one tiny layer holds {idle / 1e6:.0f} MB")
    for what, sizes in {"layers": ((50, 64), (500, 64)), "weights": ((8, 1296), (8, 4096))}.items():
        (few, less, _), (many, more, _) = (_stack(bench, *size) for size in sizes)
        print(
            f"  ten times the {what}: {many.seconds / few.seconds:.1f} times the time, and "
            f"{more / less:.1f} times the memory (the aim: 12)"
        )
        print(f"    {less / 1e6:.0f} MB, {few}\n    {more / 1e6:.0f} MB, {many}", flush=True)


def large(bench):
    job, peak, weights = _stack(bench, 10, 7906)
    names = ", ".join(artifact["name"] for artifact in job.report["artifacts"])
    print(f"  {weights / 1e9:.2f} GB of weights take {peak / weights:.2f} times that (the aim: 4)")
    print(f"    {names}: {job}", flush=True)
