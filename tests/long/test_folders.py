"""Hugging Face folders with no spec, the two censuses, and the hints that need other libraries."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer

from examples.generate import Model, generate
from tests import pretrained
from tests.figures import claimed_by_census
from tests.in_process import converted, follow, succeeded
from tests.running import ROOT
from tests.small_transformers import saved

pytestmark = pytest.mark.long

TEXTS = ["Fine.", "The engine gave other numbers, and nobody could say why."]
TOKENS = 20


@pytest.fixture
def engine_of(converter, tmp_path, tensorrt):
    def convert(name):
        folder, out = pretrained.folder(name, tmp_path), tmp_path / "out"
        report = converter.convert(folder, out)
        assert report.status == "succeeded", report.failure
        assert (out / "model.engine").exists()
        model = getattr(transformers, report.model.architecture).from_pretrained(folder)
        return folder, model.eval().requires_grad_(False), Model(out)

    return convert


def arrays(given):
    return {name: tensor.numpy() for name, tensor in given.items()}


def assert_agrees(model, graph, given):
    wanted = model(**given)
    for name, got in graph(arrays(given)).items():
        np.testing.assert_allclose(got, wanted[name], 1e-3, 1e-4)


def assert_generates_alike(model, given, tokens):
    settings = transformers.GenerationConfig(max_new_tokens=TOKENS, pad_token_id=0)
    model.generation_config = settings
    settings.decoder_start_token_id = getattr(model.config, "decoder_start_token_id", None)
    wanted = transformers.GenerationMixin.generate(model, **given)[:, -TOKENS:]
    assert np.stack([*tokens], 1).tolist() == wanted.tolist()


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ],
)
def test_an_encoder_agrees_on_padded_text(engine_of, name):
    folder, model, graph = engine_of(name)
    given = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True)
    assert_agrees(model, graph, {name: torch.tensor(given[name]) for name in graph.inputs})


def test_vit_agrees_on_photographs(engine_of):
    _, model, graph = engine_of("google/vit-base-patch16-224")
    assert_agrees(model, graph, {"pixel_values": torch.tensor(pretrained.photographs(1)[:2, 0])})


def test_gpt2_generates_the_same_tokens(engine_of):
    folder, model, graph = engine_of("openai-community/gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
    given = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    ids, mask = (given[name].numpy() for name in ("input_ids", "attention_mask"))
    assert_generates_alike(model, given, generate(graph, ids, TOKENS, mask=mask))


def text(folder):
    texts = [f"translate English to German: {each}" for each in TEXTS]
    return transformers.AutoTokenizer.from_pretrained(folder)(
        texts, padding=True, return_tensors="pt"
    )


def sound(folder):
    chirps = [np.sin(np.linspace(0, top, 32000) ** 2) / 4 for top in (60, 90)]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    return extractor(chirps, sampling_rate=16000, return_tensors="pt")


@pytest.mark.parametrize(
    ("name", "prepared"), [("google-t5/t5-small", text), ("openai/whisper-tiny", sound)]
)
def test_an_encoder_decoder_generates_the_same_tokens(engine_of, name, prepared):
    folder, model, graph = engine_of(name)
    given, start = prepared(folder), np.full((2, 1), model.config.decoder_start_token_id)
    assert_generates_alike(model, given, generate(graph, start, TOKENS, encoded=arrays(given)))


@pytest.mark.parametrize("census", ["architectures", "onnx_operators"])
def test_a_census_gives_engines_and_none_that_is_wrong(census, tmp_path, tensorrt):
    command = [sys.executable, "-m", f"tests.census.{census}", file := tmp_path / "census.jsonl"]
    subprocess.run(command, cwd=ROOT, check=True)
    verdicts = [json.loads(line)["verdict"] for line in file.read_text().splitlines()]
    assert "WRONG" not in verdicts
    engines, total = claimed_by_census(census.replace("_", "-"))
    assert len(verdicts) == total
    assert verdicts.count("engine") >= engines


def test_the_hint_for_an_adapter_merges_it(tmp_path, monkeypatch):
    import peft

    monkeypatch.chdir(tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(saved("LlamaForCausalLM", "base"))
    tuned = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    )
    tuned.save_pretrained("adapter")
    follow(converted(tmp_path / "adapter").report.failure.hints[0])
    graph = Model(succeeded(tmp_path / "merged", constants={"use_cache": False}).out)
    ids = torch.randint(100, (2, 7))
    assert_agrees(
        tuned.requires_grad_(False), graph, {"input_ids": ids, "attention_mask": ids * 0 + 1}
    )


def test_the_hint_for_a_zipmap_leads_to_a_checked_file(tmp_path):
    import skl2onnx
    from sklearn.linear_model import LogisticRegression

    x = np.random.default_rng(0).standard_normal((60, 4), np.float32)
    model, file = LogisticRegression().fit(x, x[:, :3].argmax(1)), tmp_path / "model.onnx"
    file.write_bytes(skl2onnx.to_onnx(model, x[:1]).SerializeToString())
    names = follow(converted(file).report.failure.hints[0], model=model, x=x, skl2onnx=skl2onnx)
    file.write_bytes(names["plain"].SerializeToString())
    result = succeeded(file, inputs=[{"name": "X", "shape": [60, 4]}])
    np.testing.assert_allclose(result.run(X=x)["probabilities"], model.predict_proba(x), atol=1e-5)


def fused(source, file):
    optimizer.optimize_model(str(source), "bert").save_model_to_file(str(file))


def fused_and_quantized(source, file):
    """A definition differs in its last bits, and the quantization after it then takes a step."""
    fused(source, file)
    quantize_dynamic(file, file, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def in_four_bits(source, file):
    (tool := MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)).process()
    tool.model.save_model_to_file(str(file))


@pytest.mark.parametrize("tool", [fused, fused_and_quantized, in_four_bits])
def test_minilm_from_the_runtimes_tools_becomes_an_engine(tool, tmp_path, tensorrt):
    model, example, inputs = pretrained.MODELS["minilm"]()
    model.net.set_attn_implementation("eager")
    names = {"input_names": ["ids", "mask"], "dynamic_axes": {"ids": [0, 1], "mask": [0, 1]}}
    torch.onnx.export(model.eval(), (*example,), tmp_path / "plain.onnx", dynamo=False, **names)
    tool(tmp_path / "plain.onnx", file := tmp_path / "model.onnx")
    report = succeeded(file, inputs=inputs, target="tensorrt").report
    assert "runtime-operator" in {repair.code for repair in report.repairs}
