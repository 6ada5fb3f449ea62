"""Trains a classifier of stripes, and converts each best checkpoint on a running service.

python examples/train.py [--url URL] [--epochs N] [--out DIR]
"""

import argparse
import math
import os
import sys
from pathlib import Path

import torch
from modelkiln_client import Client, ConversionFailed, ModelkilnError
from torch import Tensor, nn
from torch.nn import functional as F

DIRECTIONS, SIZE, BATCH = 4, 16, 32
KEY_FILE = Path(os.environ.get("MODELKILN_DATA_DIR", "modelkiln-data"), "admin.key")
# The example batch gives the usual shape and the type.
IMAGE = {"name": "image", "min_shape": [1, 1, SIZE, SIZE], "max_shape": [64, 1, SIZE, SIZE]}


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 5), nn.BatchNorm2d(16), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, DIRECTIONS))

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.features(image).mean([2, 3]))


def stripes(count: int) -> tuple[Tensor, Tensor]:
    """Noisy images, and the direction in which the stripes of each run."""
    labels = torch.randint(DIRECTIONS, (count,))
    angle = (labels * math.pi / DIRECTIONS).view(-1, 1, 1, 1)
    along = torch.arange(SIZE) * angle.cos() + torch.arange(SIZE).view(-1, 1) * angle.sin()
    waves = (along + torch.rand_like(angle) * math.tau).sin()
    return waves + torch.randn_like(waves), labels


def train(client: Client, epochs: int, out: Path) -> int:
    torch.manual_seed(0)
    (images, labels), (held_images, held_labels) = stripes(1024), stripes(256)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    best, converted = math.inf, False
    for epoch in range(1, epochs + 1):
        model.train()
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()

        model.eval()
        with torch.no_grad():
            logits = model(held_images)
        loss = F.cross_entropy(logits, held_labels).item()
        accuracy = (logits.argmax(1) == held_labels).float().mean().item()
        print(f"Epoch {epoch}: loss {loss:.3f}, accuracy {accuracy:.0%}", flush=True)
        if loss >= best:
            continue

        best = loss
        out.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), out / "best.pth")
        spec = {"name": "stripes", "labels": {"epoch": str(epoch)}, "inputs": [IMAGE]}
        try:
            result = client.convert(model, held_images[:8], spec=spec, out=out, timeout=600)
        except ConversionFailed as error:  # it prints the report, and training goes on
            print(error, file=sys.stderr)
            converted = False
        else:
            print(f"Saved {result.engine}", flush=True)
            converted = True
    return 0 if converted else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", default=os.environ.get("MODELKILN_URL", "http://127.0.0.1:8000"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("out/train"))
    arguments = parser.parse_args()
    key = os.environ.get("MODELKILN_KEY") or os.environ.get("MODELKILN_ADMIN_KEY")
    if not (key or KEY_FILE.exists()):
        sys.exit("Start the service first, with `make run`, or set MODELKILN_KEY.")
    try:
        with Client(arguments.url, key or KEY_FILE.read_text()) as client:
            sys.exit(train(client, arguments.epochs, arguments.out))
    except ModelkilnError as error:
        sys.exit(str(error))
