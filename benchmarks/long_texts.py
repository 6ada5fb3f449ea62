"""A log of 100,000 lines and a dump at the size cap in Chromium, against 1,000 lines of each."""

import statistics
import tempfile
import time
from pathlib import Path

from modelkiln import Limits
from tests.dashboard.browsing import Tab, chromium
from tests.dashboard.staging import standing_in
from tests.running import Service

ROUNDS = 5
FEW = 1_000
VIEWS = {
    "the job": "/jobs/{job}",
    "its log": "/jobs/{job}/stages/build/log",
    "the log's end": "/jobs/{job}/stages/build/log?line=100000",
    "a dump": "/jobs/{job}/stages/export/dumps/onnx.txt",
    "a search in it": "/jobs/{job}/stages/export/dumps/onnx.txt?q=conv",
    "a diff of two": "/diff?left={job}/export/1/onnx.txt&right={job}/optimize/1/onnx.txt",
}
# A frame that is late is what a person feels as a freeze.
WATCH_FRAMES = """
window.longestFrame = 0;
let before = performance.now();
(function watch() {
    const now = performance.now();
    window.longestFrame = Math.max(window.longestFrame, now - before);
    before = now;
    requestAnimationFrame(watch);
})();
"""
FRAME = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
SCROLL = f"""async () => {{
    for (let step = 1; step <= 20; step++) {{
        scrollTo(0, (document.body.scrollHeight * step) / 20);
        await {FRAME};
    }}
    return window.longestFrame;
}}"""


def graph(nodes, changed_every=None):
    for n in range(nodes):
        operator = "Gemm" if changed_every and n % changed_every == 0 else "Conv"
        yield f"{n:6} |  # block.{n}/{operator}\n"
        yield f'    %"v_{n + 1}"<FLOAT,[batch,64,56,56]> = ::{operator}(%"v_{n}", %"w_{n}")\n'


def make_job(worker, log_lines, nodes):
    job = worker.start(worker.queue())
    for start in range(0, log_lines, 500):
        lines = (f"[V] tactic {n}: 0.0{n % 97} ms\n" for n in range(start, start + 500))
        worker.log(job, "build", "".join(lines))
    for stage, changed_every in (("export", None), ("optimize", 4)):
        worker.dump(job, stage, "".join(graph(nodes, changed_every))[: Limits.dump_characters])
    return worker.finish(job)


def visit(page, address):
    start = time.perf_counter()
    assert page.goto(address).ok
    page.evaluate(FRAME)
    return time.perf_counter() - start, page.evaluate(SCROLL) / 1000


def main():
    with (
        tempfile.TemporaryDirectory() as name,
        Service(Path(name), "--no-worker") as service,
        standing_in(service) as worker,
        chromium() as browser,
    ):
        jobs = make_job(worker, FEW, FEW // 2), make_job(worker, 100_000, 100_000)
        page = Tab(browser, service).page
        page.add_init_script(WATCH_FRAMES)
        print(f"medians of {ROUNDS}: {FEW:,} lines, the long text, and their ratio")
        for view, address in VIEWS.items():
            rounds = [
                [value for job in jobs for value in visit(page, address.format(job=job))]
                for _ in range(ROUNDS)
            ]
            opens, frame, long_opens, long_frame = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{view:15} opens in {opens:.2f} s, {long_opens:.2f} s: {long_opens / opens:4.1f}; "
                f"longest frame {frame:.2f} s, {long_frame:.2f} s: {long_frame / frame:.1f}"
            )


if __name__ == "__main__":
    main()
