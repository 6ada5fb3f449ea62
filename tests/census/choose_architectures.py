"""Chooses the architectures of the census, without running the converter.

    python -m tests.census.choose_architectures > tests/census/architectures.json

The model types of each kind are taken in the order of their names' SHA-256, as long as a small
config of one runs in transformers itself.
"""

import hashlib
import json
from contextlib import suppress

import torch

from tests.small_transformers import KINDS, small_model

COUNTS = {"text encoder": 26, "encoder-decoder": 12, "speech": 8, "decoder": 38, "vision": 24}


def runs(name):
    ids = torch.randint(3, 100, (2, 16))
    examples = {
        "input_ids": [ids],
        "pixel_values": [torch.randn(2, 3, 64, 64)],
        "input_values": [torch.randn(2, 4000)],
        "input_features": [torch.randn(2, 80, 128), torch.randn(2, 128, 80)],
    }
    with suppress(Exception), torch.no_grad():
        model = small_model(name)
        more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        for example in examples[model.main_input_name]:
            with suppress(Exception):
                return bool(model(**{model.main_input_name: example}, **more)[0].isfinite().all())
    return False


def main():
    chosen, seen = {}, set()
    for kind, classes in KINDS.items():
        order = sorted(classes.keys() - seen, key=lambda key: hashlib.sha256(key.encode()).digest())
        names = (own if isinstance(own, str) else own[0] for own in map(classes.get, order))
        running = filter(runs, (name for name in dict.fromkeys(names) if name not in chosen))
        chosen |= {name: kind for _, name in zip(range(COUNTS[kind]), running, strict=False)}
        seen |= classes.keys()
    print(json.dumps(dict(sorted(chosen.items())), indent=1))


if __name__ == "__main__":
    main()
