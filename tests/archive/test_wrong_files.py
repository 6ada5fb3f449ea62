"""A file that is no model is named for what it is, and its hint's code makes the right one."""

import argparse
import json
import os
import pickle
import random
import struct
import tarfile
import textwrap
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from modelkiln.archive.kind import kind_of
from modelkiln.archive.upload import check_could_hold_model
from modelkiln.contracts.refusal import Refusal
from tests import making

RELU = "g (float[2,4] x) => (float[2,4] y) { y = Relu(x) }"
FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "it's mine.pt"


def refusal_of(path):
    with pytest.raises(Refusal) as caught:
        check_could_hold_model(path)
    return caught.value


def network():
    return nn.Sequential(nn.Linear(4, 3), nn.ReLU())


def code_of(hint):
    return textwrap.dedent("\n".join(line for line in hint.split("\n") if line.startswith("    ")))


def assert_hint_saves(refusal, model):
    exec(code_of(refusal.hints[0]), {"YourModel": network})
    x = torch.randn(2, 4)
    torch.testing.assert_close(torch.jit.load("scripted.pt")(x), model.float()(x))


@FORMATS
def test_a_state_dict_is_counted_and_its_hint_runs(path, zipped):
    model = network()
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=zipped)
    refusal = refusal_of(path)
    assert refusal.code == "weights-only"
    assert "state_dict" in refusal.cause
    assert "2 tensors with 15 values ('0.weight', '0.bias')" in refusal.cause
    assert "weights_only=True" in refusal.hints[0]
    assert_hint_saves(refusal, model)


def test_the_hint_for_a_model_that_does_not_script_runs(path, tmp_path):
    torch.save(network().state_dict(), path)
    exec(code_of(refusal_of(path).hints[-1]), {"torch": torch, "model": nn.Conv2d(3, 1, 1)})
    assert kind_of(tmp_path / "traced.pt") == "torchscript"
    assert kind_of(tmp_path / "exported.pt2") == "pt2"


@FORMATS
def test_a_checkpoints_hint_finds_the_weights_and_drops_their_prefix(path, zipped):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    weights = {f"module._orig_mod.{name}": value for name, value in model.named_parameters()}
    saved = {"optimizer": optimizer.state_dict(), "run": {"g": weights}, "a": argparse.Namespace()}
    torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    refusal = refusal_of(path)
    assert "keys 'optimizer', 'run', 'a'. At ['run']['g']" in refusal.cause
    assert "15 values" in refusal.cause
    assert "can run code" in refusal.hints[0]
    assert_hint_saves(refusal, model)


def test_a_lightning_checkpoint_is_loaded_by_its_own_class(path):
    torch.save({"pytorch-lightning_version": "2.5.1", "state_dict": network().state_dict()}, path)
    refusal = refusal_of(path)
    assert refusal.code == "weights-only"
    assert "Lightning '2.5.1'" in refusal.cause
    assert "load_from_checkpoint" in code_of(refusal.hints[0])


def test_safetensors(path):
    entry = {"dtype": "F32", "shape": [3, 4], "data_offsets": [0, 48]}
    header = json.dumps({"__metadata__": {"format": "pt"}, "fc.weight": entry}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(48))
    refusal = refusal_of(path)
    assert refusal.code == "weights-only"
    assert "safetensors format: 1 tensor with 12 values ('fc.weight')" in refusal.cause
    assert f"load_file({path.name!r})" in refusal.hints[0]


def test_arrays_are_weights_or_samples_by_their_names(tmp_path):
    model = network()
    np.savez("w.npz", **{name: value.numpy() for name, value in model.state_dict().items()})
    assert_hint_saves(refusal_of(tmp_path / "w.npz"), model)
    np.savez("s.npz", image=np.zeros(3))
    assert "`samples`" in refusal_of(tmp_path / "s.npz").hints[0]


def test_the_tar_that_torch_once_wrote_is_no_container(path):
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            member = tarfile.TarInfo(name)
            member.mtime = 0.5  # which takes a PAX header, as torch's had
            archive.addfile(member)
    assert refusal_of(path).code == "weights-only"


@pytest.mark.parametrize(
    ("save", "says"),
    [
        (torch.save, "is a pickled nn.Module of the class 'torch.nn.modules.container.Sequential'"),
        (lambda m, p: torch.save(m, p, _use_new_zipfile_serialization=False), "Sequential'"),
        (lambda m, p: torch.save(m, p, pickle_protocol=5), "Sequential'"),
        (lambda m, p: torch.save(nn.DataParallel(m), p), "Sequential'"),
        (lambda m, p: torch.save({"epoch": 1, "model": m.half()}, p), "at ['model']"),
        (lambda m, p: torch.save(torch.fx.symbolic_trace(m), p), "GraphModule"),
        (lambda m, p: p.write_bytes(pickle.dumps(m)), "written by pickle"),
    ],
    ids=["zip", "legacy", "protocol 5", "wrapped", "checkpoint", "fx", "pickle"],
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::ResourceWarning")
def test_a_pickled_module_is_named_and_its_hint_runs(path, save, says):
    save(model := network(), path)
    refusal = refusal_of(path)
    assert refusal.code == "pickled-module"
    assert says in refusal.cause
    assert_hint_saves(refusal, model)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_torch_package_is_named_and_its_hint_runs(path):
    with torch.package.PackageExporter(str(path)) as package:
        package.extern("**")
        package.save_pickle("my.nets", "net.pkl", model := network())
    assert_hint_saves(refusal_of(path), model)


def test_a_class_that_is_not_installed_is_named(path):
    torch.save({"model": network()}, path)
    old, new = b"torch.nn.modules.container\nSequential", b"ultralytics.nn.tasks\nDetectionModel"
    refusal = refusal_of(making.rewritten(path, lambda _, data: data.replace(old, new)))
    assert "'ultralytics.nn.tasks.DetectionModel'" in refusal.cause
    assert 'export(format="torchscript")' in refusal.hints[0]


@FORMATS
def test_nothing_is_unpickled(path, tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    saved = {"w": torch.zeros(1), "x": MakesAFolder()}
    saved["itself"] = saved
    torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    assert refusal_of(path).code == "weights-only"
    assert not (tmp_path / "ran").exists()


def test_a_key_stays_text_in_the_hints_code(path):
    model = network()
    torch.save({"']\n    raise SystemExit #\x1b[2J": model.state_dict()}, path)
    refusal = refusal_of(path)
    assert "\x1b" not in refusal.cause + refusal.hints[0]
    assert_hint_saves(refusal, model)


def message(number, content):
    assert len(content) < 128
    return bytes([number << 3 | 2, len(content)]) + content


def node(name, op, *inputs):
    parts = [message(1, name), message(2, op), *(message(3, item) for item in inputs)]
    return message(1, b"".join(parts) + message(5, message(1, b"dtype")))


GRAPH_DEF = node(b"x", b"Placeholder") + node(b"a", b"Relu", b"x") + node(b"y", b"Abs", b"a:0")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 46827520\n"
PAGE = "<!-- a -->\n<!DOCTYPE html><html><head><title>\n net.pt &middot; GitHub</title>"
SOURCE = b"import torch\n\nclass Block(nn.Module): ...\nclass Net(torch.nn.Module): ...\n"
FOREIGN, UNKNOWN, NOT_HERE = "foreign-model", "unrecognised-file", "not-downloaded"


@pytest.mark.parametrize(
    ("content", "code", "says", "hint"),
    [
        (b"", "damaged-file", "is empty", "sha256sum"),
        (bytes(4096), "damaged-file", "zeros", "4,096 bytes"),
        (POINTER, NOT_HERE, "46,827,520 bytes", "git lfs pull"),
        (POINTER.replace(b"\n", b"\r\n"), NOT_HERE, "Git LFS pointer", "git lfs pull"),
        (b"/annex/objects/SHA256E-s9--ab.pt\n", NOT_HERE, "git-annex", "git annex get"),
        (b"outs:\n- md5: ab\n  size: 9000\n", NOT_HERE, "9,000 bytes", "dvc pull"),
        (PAGE.encode(), NOT_HERE, "HTML page titled 'net.pt · GitHub'", "curl --fail"),
        (PAGE.encode("utf-16"), NOT_HERE, "HTML page", "curl --fail"),
        (b"<html><title>Google Drive - Virus scan</title>", NOT_HERE, "Drive", "gdown"),
        (b"Entry not found", NOT_HERE, "'Entry not found'", "curl"),
        (b"<?xml ?><Error><Code>AccessDenied</Code>", NOT_HERE, "'AccessDenied'", "curl"),
        (GRAPH_DEF, FOREIGN, "frozen TensorFlow", "--inputs x:0 --outputs y:0"),
        (b"\x08\x01" + message(2, message(1, b"") + message(2, GRAPH_DEF)), FOREIGN, "SavedModel",
         "--saved-model"),
        (b"\x1c\0\0\0TFL3\x14\0", FOREIGN, "TensorFlow Lite", "--tflite"),
        (b"\x89HDF\r\n\x1a\n\0\0", FOREIGN, "Keras", "load_model"),
        (b"ftrt\0\0\0\0\x02", FOREIGN, "TensorRT engine", "torch.jit.script"),
        (b'\x0c\0\0\0{"batch": 1}ptrt\0\0', FOREIGN, "TensorRT engine", "torch.jit.script"),
        (b"\x38\0\0\0ET12eh00", FOREIGN, "ExecuTorch", "torch.jit.script"),
        (b"GGUF\x03\0\0\0", FOREIGN, "GGUF", "torch.jit.script"),
        (b"\x08\x04\x12\x02\n\0\xa2\x1f\x01\0", FOREIGN, "Core ML", "torch.jit.script"),
        (b"7767517\n3 3\n", FOREIGN, "ncnn", "torch.jit.script"),
        (b"\x80\x02csklearn.svm\nSVC\n)\x81.", FOREIGN, "scikit-learn", "skl2onnx"),
        (SOURCE, UNKNOWN, "Python source that defines 'Net'", "model = Net()"),
        (b'{\n "cells": []}', UNKNOWN, "notebook", "torch.jit.script"),
        (b'{"inputs": []}', UNKNOWN, "a spec", "--spec"),
        (b"7z\xbc\xaf\x27\x1c\0", UNKNOWN, "7z archive", "7z x"),
        (b"\x89PNG\r\n", UNKNOWN, "PNG", "torch.jit.script"),
        (pickle.dumps({"a": 1}), UNKNOWN, "a dict with the keys 'a'", "torch.jit.script"),
        (b"hello\nthere", UNKNOWN, "starts with 'hello'", "torch.jit.script"),
        (b"\xde\xad\xbe\xef\0", UNKNOWN, "5 bytes, which start with de ad", "torch.jit.script"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[:20],
)  # fmt: skip
def test_a_file_is_named_by_its_content(path, content, code, says, hint):
    path.write_bytes(content)
    refusal = refusal_of(path)
    assert (refusal.code, says in refusal.cause) == (code, True), refusal.cause
    assert hint in code_of(refusal.hints[0])


@pytest.mark.parametrize(
    ("names", "says"),
    [
        (["metadata.json", "config.json", "model.weights.h5"], "Keras"),
        (["m/archive_format", "m/data/aotinductor/model/a.so"], "AOTInductor"),
    ],
)
def test_a_foreign_zip_is_no_container(path, names, says):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, "{}")
    assert (refusal_of(path).code, says in refusal_of(path).cause) == (FOREIGN, True)


def test_an_engine_from_here_is_named(convert, linear, tensorrt):
    refusal = refusal_of(convert(linear, target="tensorrt").out / "model.engine")
    assert (refusal.code, "TensorRT engine" in refusal.cause) == (FOREIGN, True)


def test_a_model_cut_anywhere_is_damaged(path, linear, tmp_path):
    graph = making.onnx_file(RELU, tmp_path / "m.onnx").read_bytes()
    lengths = set(range(4, len(graph))) - {graph.rindex(b"\x42")}  # loading finds that one
    cuts = [graph[:n] for n in lengths] + [linear.read_bytes()[:n] for n in range(4, 2000, 97)]
    for cut in cuts:
        path.write_bytes(cut)
        refusal = refusal_of(path)
        assert (refusal.code, "cut short" in refusal.cause) == ("damaged-file", True), cut
    path.write_bytes(graph[:30])
    assert f"30 bytes of at least {graph.rindex(b'B')}" in refusal_of(path).cause


def test_damage_to_a_wrong_file_never_crashes_the_naming(path):
    torch.save({"m": nn.DataParallel(network())}, path, _use_new_zipfile_serialization=False)
    wholes = [path.read_bytes(), pickle.dumps({"a": network().state_dict()}), GRAPH_DEF]
    torch.save(network().state_dict(), path)
    draw = random.Random(0)
    for whole in [*wholes, path.read_bytes()] * 150:
        damaged = bytearray(whole)
        for _ in range(3):
            damaged[draw.randrange(len(whole))] = draw.randrange(256)
        path.write_bytes(damaged)
        try:
            check_could_hold_model(path)
        except Refusal as refusal:
            refusal.at("inspect").model_dump_json()
