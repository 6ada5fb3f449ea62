"""A job's page shows what a lower precision cost, and what an edge target made."""

import html
import re

PLACE = {"file": "net.py", "line": 12, "module": "<b>head</b>"}
LOWERING = {
    "precision": "int8",
    "layers": [
        {"op": "aten::conv2d", "location": PLACE | {"line": 7}, "error": 0.002},
        {
            "op": "aten::linear",
            "location": PLACE,
            "error": 0.04,
            "kept": "accuracy",
            "why": "It is too coarse.",
        },
        {"op": "aten::matmul", "location": PLACE},
    ],
    "total_layers": 3,
    "kept_layers": 1,
    "float32_bytes": 4000,
}
CHECK = {
    "stage": "verify",
    "runner": "a simulation",
    "tolerance": None,
    "accuracy": {
        "budget": {"cosine": 0.99},
        "outputs": [{"name": "y", "error": 0.05, "cosine": 0.9987}],
    },
    "trials": [{"label": "sample 3", "shapes": {"x": [1]}, "max_error": 0.1, "tolerance_used": 0}],
}


def text_of(reply):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", reply.text.replace("</td>", " "))).split())


def finished(worker, precision, size, filename="lowered.pt", project="default", **report):
    job = worker.start(worker.queue(filename, project, precision=precision))
    return worker.finish(
        job, {"model.onnx": b"o" * size, "model.engine": b"e" * 2 * size}, **report
    )


def test_error_by_layer_and_the_budget(web, worker):
    job = finished(worker, "int8", 1000, "alone.pt", lowering=LOWERING, checks=[CHECK])
    reply = web.get(f"/jobs/{job}")
    assert reply.text.count("<circle") == 2
    for part in (
        "aten::linear net.py:12 in <b>head</b> 4% It is too coarse.",
        "int8 arithmetic was simulated on the CPU. The job left 1 of 3 layers in float32.",
        "y 5% 0.9987 the budget 0.99",
        "fp32 before lowering 4 kB",
    ):
        assert part in text_of(reply)


def test_the_jobs_of_one_model_and_project_are_compared(web, worker):
    timing = {"label": "usual", "shapes": {"x": [1]}, "runs": 9, "runs_per_second": 400}
    timing |= {"p50_ms": 2.5, "p90_ms": 3, "p99_ms": 4}
    measured = {
        "gpu": "NVIDIA L4",
        "gpu_bytes": 9,
        "profiles": [{"scratch_bytes": 9, "timings": [timing]}],
    }
    whole = finished(worker, "fp32", 4000, measurements=measured)
    finished(worker, "bf16", 2001, project="another")
    finished(worker, "bf16", 2002, "other.pt")
    reply = web.get(f"/jobs/{finished(worker, 'fp16', 2000)}")
    assert "fp32 4 kB 8 kB 2.5 ms fp16 this job 2 kB 4 kB not run on a GPU" in text_of(reply)
    assert "bf16" not in reply.text
    assert "Speed on NVIDIA L4" in text_of(web.get(f"/jobs/{whole}"))


def test_a_cure_is_shown_with_its_cost_and_the_engines_that_lost(web, worker):
    latency = {"shapes": {"x": [1]}, "without_ms": 2, "with_ms": 2.5}
    cure = {"code": "fusion-barrier", "summary": "It is parted.", "cures_engine": True}
    first = {"round": 1, "route": "lifter", "optimized": True, "lost": "It differed."}
    attempts = [first, first | {"round": 2, "lost": None, "cures": ["optimization level 2"]}]
    job = finished(worker, "fp32", 4000, repairs=[cure | {"latency": latency}], attempts=attempts)
    text = text_of(web.get(f"/jobs/{job}"))
    assert "a run takes 2.5 ms with it (+25%), and took 2 ms without." in text
    assert "with optimization level 2" in text


def test_an_edge_targets_file_is_described(web, worker):
    pte = {
        "runtime_version": "1.5.1",
        "operators": 9,
        "delegated": 7,
        "partitions": 2,
        "kernels": [],
    }
    pte |= {
        "not_delegated": [{"op": "aten.cumsum", "count": 2, "locations": [PLACE]}],
        "planned_bytes": 10,
    }
    tensor = {"name": "_1st", "dtype": "int32", "shape": [1, 4], "onnx_name": "1st"}
    dlc = {
        "sdk": "2.50",
        "inputs": [],
        "outputs": [tensor],
        "operators": {},
        "simulated_in": "float32",
        "pieces": 1,
    }
    text = text_of(web.get(f"/jobs/{finished(worker, 'fp32', 1, 'edge.pt', pte=pte, dlc=dlc)}"))
    for part in (
        "runs 7 of 9 operators",
        "aten.cumsum 2 net.py:12",
        "_1st for 1st int32 1x4",
        "has not run on a device",
    ):
        assert part in text
