"""A worker's memory after 500 jobs, against the same after the first 100."""

import psutil

from benchmarks.production import batch, production, size
from tests import making

STEPS = 5
# An ONNX file takes the least time. Every tenth job is TorchScript.
GRAPH = "g (float[2,4] x) => (float[2,4] y) { y = Relu(x) }"


def main():
    step, readings = size(500) // STEPS, []
    with production() as (service, _, model):
        quick = making.onnx_file(GRAPH, model.with_name("relu.onnx"))
        started = service.add_worker("--concurrency", "2").wait_until_ready()
        worker = psutil.Process(started.process.pid)
        [warm_parent] = worker.children()
        for done in range(step, step * STEPS + 1, step):
            batch(service, [quick if number % 10 else model for number in range(step)])
            own, warm = (process.memory_info().rss / 1e6 for process in (worker, warm_parent))
            readings.append((own, warm))
            print(
                f"{done:4} jobs: worker {own:.1f} MB, warm parent {warm:.1f} MB, "
                f"{worker.num_threads()} threads, {worker.num_fds()} open files"
            )
    own, warm = (last / first for first, last in zip(readings[0], readings[-1], strict=True))
    print(f"last to first: worker {own:.3f}, warm parent {warm:.3f} (the aim: flat)")


if __name__ == "__main__":
    main()
