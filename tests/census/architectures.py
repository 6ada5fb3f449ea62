"""Takes the census of transformers' architectures: each from its folder to an engine.

python -m tests.census.architectures RESULTS.jsonl [--shard 0/2] [--docs FILE] [CLASS...]
"""

import json
import tempfile
import textwrap
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers

from examples.generate import Model, generate
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.requests import ConvertRequest
from modelkiln.pipeline import loop
from tests.census import forks
from tests.small_transformers import MOST_WEIGHTS, small_model

CHOSEN = json.loads(Path(__file__).with_suffix(".json").read_text())
PATIENCE_S, DRAWS, TOKENS = 400, 4, 12
RTOL, ATOL = 2e-3, 1e-3


def _apart(got, wanted):
    wanted = wanted.numpy()
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return got.shape != wanted.shape or not np.allclose(got, wanted, RTOL, ATOL * scale, True)


def disagreement(model, report, out):
    """A check of its own, at fresh sizes. A decoder's steps are held against generate()'s."""
    graph, shapes, rng = Model(out), ShapeRange(report.inputs), np.random.default_rng(11)
    has_cache = any(name.startswith("past_key_values") for name in graph.inputs)
    for _ in range(DRAWS):
        at = shapes.shapes_at({d: int(rng.integers(d.least, d.most + 1)) for d in shapes.dynamic})
        feed = {
            item.name: rng.integers(item.low or 0, (item.high or 1) + 1, at[item.name])
            if "int" in item.dtype
            else rng.standard_normal(at[item.name], np.float32)
            for item in report.inputs
        }
        if "attention_mask" in feed:
            rows, length = feed["attention_mask"].shape
            kept = rng.integers((length + 1) // 2, length + 1, (rows, 1))
            feed["attention_mask"] = (np.arange(length) < kept).astype(np.int64)
        if why := (_in_generation if has_cache else _in_one_call)(model, graph, feed):
            return f"At {at[report.inputs[0].name]}, {why}."
    return None


def _in_one_call(model, graph, feed):
    wanted = model(**{name: torch.from_numpy(array) for name, array in feed.items()})
    names = (
        name for name, got in graph(feed).items() if name in wanted and _apart(got, wanted[name])
    )
    return next((f"{name} differs" for name in names), None)


def _in_generation(model, graph, feed):
    """The graph is fed generate()'s tokens, so that a near tie cannot part the two."""
    feed = {n: a for n, a in feed.items() if not n.startswith(("past_key_values", "position_ids"))}
    is_crossed = "decoder_input_ids" in feed
    prompt = feed["decoder_input_ids" if is_crossed else "input_ids"]
    mask = np.ones_like(prompt)
    if is_crossed:
        feed["decoder_input_ids"] = prompt = np.full_like(prompt[:, :1], 3)
    else:
        mask[1:, : prompt.shape[1] // 2] = 0
        feed["attention_mask"] = mask
    settings = transformers.GenerationConfig(
        max_new_tokens=TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
        decoder_start_token_id=3,
        pad_token_id=1,
    )
    model.generation_config = settings
    given = {name: torch.from_numpy(array) for name, array in feed.items()}
    wanted, steps = transformers.GenerationMixin.generate(model, **given), []

    class Led(Model):
        def __init__(self):
            vars(self).update(vars(graph))

        def __call__(self, feed):
            results = graph(feed)
            steps.append(results["logits"][:, -1])
            token = wanted.sequences[:, len(steps) - 1 - len(wanted.logits)]
            return results | {"logits": np.eye(steps[-1].shape[-1])[token.numpy()][:, None]}

    list(
        generate(Led(), prompt, len(wanted.logits), mask=mask, encoded=feed if is_crossed else None)
    )
    apart = [_apart(*pair) for pair in zip(steps, wanted.logits, strict=True)]
    return f"the logits of token {apart.index(True) + 1} differ" if any(apart) else None


def examine(name):
    start, model = time.monotonic(), small_model(name)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model.save_pretrained(saved := Path(folder, "model"))
        (out := Path(folder, "out")).mkdir()
        report = loop.convert(ConvertRequest(model=saved, folder=out), lambda message: None)
        record = {
            "repairs": sorted({each.code for each in report.repairs}),
            "has_cache": any(item.name.startswith("past_key") for item in report.inputs),
            "stages": {stage.name: round(stage.seconds) for stage in report.stages},
        }
        if failure := report.failure:
            why = f"{failure.cause} At {failure.location}."
            record |= {"verdict": "refused", "code": failure.code, "why": why}
        elif why := disagreement(model, report, out):
            record |= {"verdict": "WRONG", "why": why}
        else:
            record["verdict"] = "engine" if (out / "model.engine").exists() else "WRONG"
    return record | {"seconds": round(time.monotonic() - start)}


def summary(records):
    tally = Counter(record["verdict"] for record in records)
    return (
        f"{tally['engine']} of {tally.total()} architectures "
        f"({tally['engine'] / tally.total():.1%}) "
        f"become an engine, and {tally['WRONG']} are reported as a success while wrong."
    )


def page(records, tensorrt):
    method = (
        f"**{summary(records)}** They are a sample of the model types of transformers "
        f"{transformers.__version__}, chosen before any was converted: for each kind, the first in "
        "the order of their names' SHA-256 whose default config can be shrunk to at most "
        f"{MOST_WEIGHTS:,} weights and still runs. Each is saved with random weights, and "
        f"converted [from its folder](../guides/hugging-face.md) with no spec, "
        f"on {tensorrt}. A separate check then holds "
        f"`model.onnx` against transformers at {DRAWS} new shapes, and a decoder's logits against "
        f"those of `generate()` over {TOKENS} tokens. No engine was run."
    )
    groups = {}
    for record in sorted(records, key=lambda record: record["name"].lower()):
        kind = CHOSEN[record["name"]]
        if record["verdict"] == "crashed":
            result = f"Crashes, or takes more than {PATIENCE_S} s"
        elif record["verdict"] != "engine":
            result = f"Fails with `{record.get('code', record['verdict'])}`"
        else:
            lacks_cache = "decoder" in kind and not record["has_cache"]
            result = "An engine, with no cache" if lacks_cache else "An engine"
        groups.setdefault((kind.capitalize(), result), []).append(record["name"])
    rows = [f"| {' | '.join(key)} | {', '.join(names)} |" for key, names in sorted(groups.items())]
    parts = [
        "<!-- Generated by `python -m tests.census.architectures census.jsonl --docs FILE`. -->",
        "# Transformers' architectures",
        textwrap.fill(method, 100),
        "\n".join(["| Kind | Result | Classes |", "| --- | --- | --- |", *rows]),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    forks.main(__doc__, CHOSEN, examine, PATIENCE_S, summary, page)
