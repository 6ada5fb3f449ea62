"""The dashboard's list with 100,000 jobs, against the same with 1,000."""

import re
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.dashboard.browsing import signed_in
from tests.dashboard.staging import standing_in
from tests.running import Service

SIZES = (1_000, 100_000)
ROUNDS = 40
VIEWS = {
    "the first page": "",
    "a page near the end": "cursor={late}",
    "by status": "status=failed",
    "by a status that none has": "status=cancelled",
    "by target": "target=onnx",
    "by failure code": "failure_code=timed-out",
    "by a code that none has": "failure_code=crashed",
    "by a label that all have": "label=team%3Dvision",
    "by a label that none has": "label=team%3Dnone",
    "a search that fills the page": "name=resnet",
    "a search that finds nothing": "name=nothing",
}


def rows(count):
    for n in range(count):
        name = f"{('resnet', 'bert', 'yolo')[n % 3]}-checkpoint-{n}.pt"
        failed = {"status": "failed", "failure_code": "timed-out"} if n % 10 == 0 else {}
        yield {"name": name, "target": "tensorrt" if n % 7 else "onnx", **failed}


def filled(stack, count):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    service = stack.enter_context(Service(folder, "--no-worker"))
    with standing_in(service) as worker:
        worker.fill(rows(count), team="vision")
    web = stack.enter_context(signed_in(service))
    late = re.search(r'href="/jobs/(\w+)"', web.get("/jobs?name=checkpoint-100.pt").text)[1]
    return web, late


def seconds(web, address):
    start = time.perf_counter()
    web.get(address).raise_for_status()
    return time.perf_counter() - start


def main():
    with ExitStack() as stack:
        services = [filled(stack, count) for count in SIZES]
        print(f"medians of {ROUNDS}, taken in turns (the aim: a ratio of at most 2)")
        for view, query in VIEWS.items():
            pairs = [
                [seconds(web, f"/jobs?{query.format(late=late)}") for web, late in services]
                for _ in range(ROUNDS)
            ]
            few, many = map(statistics.median, zip(*pairs, strict=True))
            print(f"{view:30} {few * 1e3:5.1f} ms, {many * 1e3:5.1f} ms: ratio {many / few:.2f}")


if __name__ == "__main__":
    main()
