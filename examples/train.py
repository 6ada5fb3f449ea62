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
from stripes import SIZE, Classifier, stripes, train_epoch
from torch.nn import functional as F

KEY_FILE = Path(os.environ.get("MODELKILN_DATA_DIR", "modelkiln-data"), "admin.key")
# The example batch gives the usual shape and the type.
IMAGE = {"name": "image", "min_shape": [1, 1, SIZE, SIZE], "max_shape": [64, 1, SIZE, SIZE]}


def train(client: Client, epochs: int, out: Path) -> int:
    torch.manual_seed(0)
    held_images, held_labels = stripes(256)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    best, converted = math.inf, False
    for epoch in range(1, epochs + 1):
        train_epoch(model, optimizer)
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
