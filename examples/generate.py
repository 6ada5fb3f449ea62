"""Greedy generation with a converted Hugging Face model, in ONNX Runtime.

    modelkiln convert gpt2 --out out
    python examples/generate.py gpt2 out "The quickest way to deploy a model is"

    modelkiln convert t5-small --component encoder --out encoder
    modelkiln convert t5-small --component decoder --out decoder
    python examples/generate.py t5-small decoder "translate English to German: Hello." encoder

An engine has the same inputs and outputs, so only `Model` changes for TensorRT.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime


class Model:
    def __init__(self, folder):
        self._session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
        self.inputs = {item.name: item for item in self._session.get_inputs()}

    def __call__(self, feed):
        names = [item.name for item in self._session.get_outputs()]
        results = self._session.run(None, {name: feed[name] for name in self.inputs})
        return dict(zip(names, results, strict=True))

    def empty_past(self, batch):
        """Each tensor of the cache is batch x heads x length x size."""
        types = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
        return {
            name: np.zeros((batch, item.shape[1], 0, item.shape[3]), types[item.type])
            for name, item in self.inputs.items()
            if name.startswith("past_key_values.")
        }


def generate(model, prompt, count, *, mask=None, encoded=None):
    """Yields the next token of each row, `count` times. Pad the prompts on the left.

    For an encoder-decoder, `prompt` is the decoder's start, and `encoded` has its other inputs.
    """
    mask = np.ones_like(prompt) if mask is None else mask
    past, tokens = model.empty_past(len(prompt)), prompt
    for _ in range(count):
        if encoded is None:
            positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -tokens.shape[1] :]
            feed = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        else:
            feed = encoded | {"decoder_input_ids": tokens}
        results = model(feed | past)
        past = {name: results[name.replace("past_key_values", "present")] for name in past}
        new = results["logits"][:, -1:].argmax(-1)
        tokens = new if past else np.concatenate([tokens, new], 1)
        mask = np.concatenate([mask, np.ones_like(new)], 1)
        yield new[:, 0]


def main(original, converted, text, encoder=None):
    report = json.loads(Path(converted, "report.json").read_bytes())
    if any(output["dtype"] == "bfloat16" for output in report["outputs"]):
        sys.exit(
            "This graph is in bfloat16, which ONNX Runtime cannot run on a CPU. "
            "Save the checkpoint in float32 and convert that, as docs/guides/hugging-face.md shows."
        )
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    config = transformers.AutoConfig.from_pretrained(original)
    given = dict(tokenizer([text], return_tensors="np"))
    prompt, encoded = given["input_ids"], None
    if config.is_encoder_decoder:
        prompt, encoded = np.array([[config.decoder_start_token_id]]), given
    if encoder:
        encoded["encoder_hidden_states"] = Model(encoder)(given)["last_hidden_state"]
    tokens = []
    for [token] in generate(Model(converted), prompt, 20, encoded=encoded):
        if token == tokenizer.eos_token_id:
            break
        tokens.append(token)
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
