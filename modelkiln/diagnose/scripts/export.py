"""Gives a model of one operator to PyTorch's ONNX exporter. Exits with 1 if that fails."""

import importlib
import io
from contextlib import suppress
from pathlib import Path

import torch


def main(here: Path) -> None:
    with suppress(ImportError):
        importlib.import_module("torchvision")  # the operator may be one of its own
    if (here / "model.pt2").exists():
        torch.onnx.export(torch.export.load(here / "model.pt2"), verbose=False)
    else:
        model, inputs = torch.jit.load(here / "model.pt"), torch.load(here / "inputs.pt")
        torch.onnx.export(model, inputs, io.BytesIO(), dynamo=False)  # type: ignore[arg-type]
    print("It exports.")


if __name__ == "__main__":
    main(Path(__file__).parent)
