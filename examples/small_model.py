"""Saves a small image classifier as TorchScript: python examples/small_model.py model.pt"""

import sys
import warnings

import torch
from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.head = nn.Linear(16, 10)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.features(image).mean([2, 3]))
        return {"logits": logits, "scores": logits.softmax(1)}


def save(path: str) -> None:
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):  # torch calls TorchScript deprecated
        torch.jit.script(Classifier().eval()).save(path)


if __name__ == "__main__":
    save(sys.argv[1] if len(sys.argv) > 1 else "model.pt")
