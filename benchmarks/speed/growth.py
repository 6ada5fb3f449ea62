"""What more layers and more weights cost."""

import torch
from torch import nn

from benchmarks.speed.timing import median
from tests import making

ROUNDS = 3


def _stack(bench, layers, width, rounds=0):
    """Gives the job, its peak memory, and the bytes of its weights.

    Watching a job's memory slows it, so `rounds` more are timed unwatched.
    """
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers))
    model = nn.Sequential(*blocks).eval()
    weights = sum(weight.nbytes for weight in model.parameters())
    file = making.traced(model, bench.folder / "stack.pt", torch.zeros(1, 4, width))
    del model
    inputs = [{"name": "x", "shape": [1, 4, width], "max_shape": [2, 4, width]}]
    watched, peak = bench.job_with_memory(file, inputs=inputs, cache=False)
    jobs = [bench.job(file, inputs=inputs, cache=False) for _ in range(rounds)]
    return median(jobs or [watched]), peak, weights


def tenfold(bench):
    _, idle, _ = _stack(bench, 1, 8)
    print(f"  a job of one tiny layer holds {idle / 1e6:.0f} MB")
    for what, sizes in {"layers": ((50, 64), (500, 64)), "weights": ((8, 1296), (8, 4096))}.items():
        (few, less, _), (many, more, weights) = (_stack(bench, *size, ROUNDS) for size in sizes)
        print(
            f"  ten times the {what}: {many.seconds / few.seconds:.1f} times the time, and "
            f"{more / less:.1f} times the memory (the aim: 12)"
        )
        print(f"    {less / 1e6:.0f} MB, {few}\n    {more / 1e6:.0f} MB, {many}", flush=True)
    print(f"  the last holds {(more - idle) / weights:.2f} times its weights more than a tiny job")


def large(bench):
    job, peak, weights = _stack(bench, 10, 7906)
    names = ", ".join(artifact["name"] for artifact in job.report["artifacts"])
    print(f"  {weights / 1e9:.2f} GB of weights take {peak / weights:.2f} times that (the aim: 4)")
    print(f"    {names}: {job}", flush=True)
