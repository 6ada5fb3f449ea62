"""A batch of small jobs on two workers, against one. The argument is the size of the batch.

Here the workers share one machine with each other and with the servers, so its cores set a ceiling.
"""

import os
import statistics

import torch

from benchmarks.production import batch, cpu_used, milliseconds_each, production, size
from tests import making

ROUNDS = 2


def compare(service, servers, workers, model, target):
    jobs, seconds, cpu = size(20), {"one": [], "two": []}, {}
    for pool in seconds:
        batch(service, [model] * 2, target, pool=pool)
    for pool in [*seconds] * ROUNDS:
        with cpu_used(service, servers, workers) as used:
            seconds[pool].append(batch(service, [model] * jobs, target, pool=pool))
        cpu[pool] = sum(used.values()) / seconds[pool][-1]
        print(f"{pool}: {seconds[pool][-1]:.1f} s. CPU ms a job: {milliseconds_each(used, jobs)}")
    one, two = map(statistics.mean, seconds.values())
    print(
        f"{jobs} jobs, {model.stem} to {target}: two workers are {one / two:.2f} times as fast as "
        f"one (the aim: 1.7). Of {os.cpu_count()} cores, one keeps {cpu['one']:.2f} busy, "
        f"and two {cpu['two']:.2f}."
    )


def main():
    with production() as (service, servers, linear):
        workers = [service.add_worker("--pool", pool) for pool in ("one", "two", "two")]
        encoder = torch.nn.TransformerEncoderLayer(32, 4, 64).eval()
        encoder = making.traced(encoder, linear.with_name("encoder.pt"), torch.zeros(8, 2, 32))
        for worker in workers:
            worker.wait_until_ready()
        compare(service, servers, workers, linear, "onnx")
        compare(service, servers, workers, encoder, "tensorrt")


if __name__ == "__main__":
    main()
