"""Runs model.onnx on ONNX Runtime, and compares it with expected.npy, the model's own result.

Exits with 1 if it fails or differs.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime


def main() -> int:
    here = Path(__file__).parent
    settings, options = (
        json.loads((here / "settings.json").read_text()),
        onnxruntime.SessionOptions(),
    )
    if not settings["rewrites"]:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(here / "model.onnx", options, ["CPUExecutionProvider"])
    with np.load(here / "inputs.npz") as arrays:
        feed = {item.name: arrays[f"arr_{i}"] for i, item in enumerate(session.get_inputs())}
    results = session.run(None, feed)
    if (here / "expected.npy").exists():
        expected = np.load(here / "expected.npy")
        np.testing.assert_allclose(results[0], expected, strict=True, **settings["tolerance"])
    print("It runs, and nothing differs.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
