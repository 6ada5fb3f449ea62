"""Hugging Face folders: their inputs, their results, and what is said of a bad one."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers

from examples import generate
from modelkiln import Spec
from tests import making
from tests.census.architectures import disagreement
from tests.docs.pages import FENCE
from tests.in_process import converted, follow, succeeded
from tests.running import ROOT
from tests.small_transformers import saved, small_model

BERT, LLAMA, T5 = "BertForSequenceClassification", "LlamaForCausalLM", "T5ForConditionalGeneration"
SHORT = {"batch_size": [1, 2], "sequence_length": [1, 12]}


@pytest.fixture
def bert(tmp_path):
    return saved(BERT, tmp_path / "model")


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_right(name, result):
    with torch.no_grad():
        assert disagreement(small_model(name), result.report, result.out) is None


def test_an_archive_with_no_spec_becomes_an_engine_in_the_sandbox(convert, bert, tensorrt):
    (bert / "modeling.py").write_text("raise SystemExit('never run')")
    result = convert(shutil.make_archive(bert, "zip", bert.parent, bert.name), target="tensorrt")
    assert (result.report.model.kind, result.report.model.architecture) == ("huggingface", BERT)
    ids, mask, _ = result.report.inputs
    assert (ids.name, ids.high, ids.largest[1]) == ("input_ids", 119, 64)
    assert (mask.name, mask.values) == ("attention_mask", "mask")
    assert "model.engine" in result.files
    assert_right(BERT, result)


@pytest.mark.parametrize(
    "name", [LLAMA, T5, pytest.param("MixtralForCausalLM", marks=pytest.mark.long)]
)
def test_a_decoder_generates_from_an_empty_past_as_the_model_does(name, tmp_path):
    result = succeeded(saved(name, tmp_path / "model"))
    past = next(item for item in result.report.inputs if item.name == "past_key_values.0.key")
    assert past.min_shape[2] == 0
    assert "greedy generation, token 20" in [t.label for t in result.report.checks[0].trials]
    assert_right(name, result)


@pytest.mark.long
def test_the_components_of_an_encoder_decoder_together_are_the_model(tmp_path):
    folder, ids = saved(T5, tmp_path / "model"), torch.randint(100, (2, 5))
    given = {
        "input_ids": ids,
        "attention_mask": (torch.arange(5) < torch.tensor([[5], [3]])).long(),
    }
    [states] = succeeded(folder, component="encoder", axes=SHORT).run(**given).values()
    decoder = succeeded(folder, component="decoder", axes=SHORT, constants={"use_cache": False})
    got = decoder.run(
        encoder_hidden_states=states, attention_mask=given["attention_mask"], decoder_input_ids=ids
    )
    wanted = small_model(T5)(**given, decoder_input_ids=ids).logits.detach()
    np.testing.assert_allclose(got["logits"], wanted, atol=1e-4)


@pytest.mark.long
def test_a_bfloat16_checkpoint_stays_so_and_is_checked_at_its_tolerance(tmp_path, tensorrt):
    folder = saved(LLAMA, tmp_path / "model", torch.bfloat16)
    report = succeeded(folder, axes=SHORT, target="tensorrt").report
    assert {output.dtype for output in report.outputs} == {"bfloat16"}
    assert (report.checks[0].tolerance.rtol, "simulation" in report.checks[0].runner) == (
        8e-2,
        True,
    )


@pytest.mark.long
def test_the_example_names_bfloat16_and_generates_from_the_guides_copy(
    converter, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    saved(LLAMA, "gpt2", torch.bfloat16)
    converter.convert("gpt2", "out", Spec(target="onnx", axes=SHORT))
    with pytest.raises(SystemExit, match="bfloat16"):
        generate.main("gpt2", "out", "Hello")

    exec(dict(FENCE.findall((ROOT / "docs/guides/hugging-face.md").read_text()))["python"], {})
    graph = generate.Model(succeeded(copy := tmp_path / "gpt2-float32", axes=SHORT).out)
    model = transformers.AutoModelForCausalLM.from_pretrained(copy)
    wanted = model.generate(prompt := torch.tensor([[5, 9, 7]]), max_new_tokens=6)[0, 3:]
    assert [token for [token] in generate.generate(graph, prompt.numpy(), 6)] == wanted.tolist()


@pytest.mark.long
def test_a_checkpoint_can_be_lowered(bert):
    graph = onnx.load(succeeded(bert, axes=SHORT, precision="fp16").out / "model.onnx").graph
    assert onnx.TensorProto.FLOAT16 in {weight.data_type for weight in graph.initializer}


def test_axes_set_the_ranges_by_name(bert):
    [ids, *_] = succeeded(bert, axes={"batch_size": 3, "sequence_length": "2:5:9"}).report.inputs
    assert (ids.min_shape, ids.shape, ids.max_shape) == ([3, 2], [3, 5], [3, 9])
    failure = converted(bert, axes={"length": 4}).report.failure
    assert (failure.code, "sequence_length" in failure.hints[0]) == ("spec-mismatch", True)


def test_shards_are_read_and_a_missing_one_is_named(tmp_path):
    small_model(BERT).save_pretrained(folder := tmp_path / "model", max_shard_size="40KB")
    assert_right(BERT, succeeded(folder, axes=SHORT))
    (lost := sorted(folder.glob("model-*"))[1]).unlink()
    failure = converted(folder).report.failure
    assert (failure.code, lost.name in failure.cause) == ("external-data-missing", True)


def test_pickled_weights_are_not_loaded_and_the_hint_makes_safetensors(bert, monkeypatch):
    (bert / "model.safetensors").unlink()
    torch.save(small_model(BERT).state_dict(), bert / "pytorch_model.bin")
    monkeypatch.chdir(bert.parent)
    follow(converted(bert).report.failure.hints[0])
    assert_right(BERT, succeeded(bert.with_name("saved"), axes=SHORT))


def test_weights_that_would_be_filled_with_random_numbers_are_refused(tmp_path):
    edit_config(folder := saved("BertModel", tmp_path / "model"), architectures=[BERT])
    failure = converted(folder).report.failure
    assert (failure.code, "classifier.weight" in failure.cause) == ("load-failed", True)


def test_a_model_with_its_own_code_is_refused_and_the_hint_makes_a_program(tmp_path, monkeypatch):
    folder = saved("BertModel", tmp_path / "model")
    edit_config(folder, auto_map={"AutoModel": "own.OwnModel"})
    (folder / "own.py").write_text("import transformers\nclass OwnModel(transformers.BertModel): 0")
    failure = converted(folder).report.failure
    assert (failure.code, "own.OwnModel" in failure.cause) == ("own-code-needed", True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    given = {"input_ids": torch.randint(100, (2, 5))}
    names = {"AutoModel": transformers.AutoModel, "torch": torch, "example_inputs": given}
    model = follow(failure.hints[0], **names)["model"]
    ids = {"name": "input_ids", "shape": [2, 5], "dtype": "int64", "low": 0, "high": 119}
    got = succeeded(tmp_path / "model.pt2", inputs=[ids]).run(**given)
    np.testing.assert_allclose(got["pooler_output"], model(**given)[1].detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "code"),
    [
        ("config.json", b'{"model_type": "bert"', "damaged-file"),
        ("config.json", b'{"model_type": "from_next_year"}', "own-code-needed"),
        ("config.json", b"{}", "unrecognised-file"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "not-downloaded"),
        ("adapter_config.json", b'{"base_model_name_or_path": "base"}', "weights-only"),
    ],
)
def test_a_bad_file_in_the_folder_is_named(bert, name, content, code):
    (bert / name).write_bytes(content)
    assert converted(bert).code == code


@pytest.mark.long
def test_other_jobs_do_not_import_transformers(tmp_path):
    program = making.exported(torch.nn.Linear(4, 3), tmp_path / "model.pt2", torch.zeros(2, 4))
    script = (
        "import sys, pathlib; from modelkiln import Spec; from modelkiln.pipeline import entry;"
        "from modelkiln.contracts.requests import ConvertRequest as R;"
        "m = pathlib.Path(sys.argv[1]);"
        "r = entry.loop.convert(R(model=m, folder=m.parent, spec=Spec(target='onnx')), id);"
        "print(r.status, 'transformers' in sys.modules)"
    )
    said = subprocess.check_output([sys.executable, "-c", script, program], text=True)
    assert said.split()[-2:] == ["succeeded", "False"]
