"""Pretrained models from Hugging Face, traced, with a free batch and length."""

import json

import pytest
import torch
from torch import nn

from tests import making

pytestmark = pytest.mark.long


def ranged(name, shape, smallest, largest, **fields):
    return {"name": name, "shape": shape, "min_shape": smallest, "max_shape": largest} | fields


def tokens(name, high):
    return ranged(name, [2, 16], [1, 1], [4, 64], dtype="int64", low=0, high=high)


class Field(nn.Module):
    def __init__(self, net, field):
        super().__init__()
        self.net, self.field = net, field

    def forward(self, ids, mask):
        return self.net(input_ids=ids, attention_mask=mask)[self.field]


def resnet():
    import timm

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True)
    image = ranged("image", [1, 3, 224, 224], [1, 3, 224, 224], [4, 3, 224, 224])
    return model, [torch.randn(1, 3, 224, 224)], [image]


def language(loader, name, field, **options):
    import transformers

    net = getattr(transformers, loader).from_pretrained(name, **options)
    example = [torch.randint(1000, (2, 16)), torch.ones(2, 16, dtype=torch.int64)]
    example[1][0, -3:] = 0
    return Field(net, field), example, [tokens("ids", net.config.vocab_size - 1), tokens("mask", 1)]


MODELS = {
    "resnet18": resnet,
    "minilm": lambda: language(
        "AutoModel", "sentence-transformers/all-MiniLM-L6-v2", "last_hidden_state"
    ),
    "distilgpt2": lambda: language(
        "AutoModelForCausalLM", "distilbert/distilgpt2", "logits", use_cache=False
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_becomes_an_engine(judged, tmp_path, name):
    model, example, inputs = MODELS[name]()
    making.traced(model.eval(), tmp_path / f"{name}.pt", *example)
    (tmp_path / f"{name}.spec.json").write_text(json.dumps({"inputs": inputs}))
    assert judged(tmp_path).converted == {name}
