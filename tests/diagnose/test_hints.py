"""A model that is rewritten as its hint says gives the same values, and converts."""

import importlib.util
import itertools
import re
import sys
import textwrap
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from modelkiln import Limits

ROWS = {"name": "rows", "shape": [6, 4]}
FREE_ROWS = ROWS | {"min_shape": [2, 4], "max_shape": [9, 4]}
INDEX = {"name": "index", "shape": [6], "dtype": "int64", "low": 0, "high": 2}
IMAGE = {"name": "x", "shape": [1, 2, 8, 8]}
# Only diagnosis knows the operator of torch, on which these hints depend. The rest go without it.
BY_OPERATOR = {"packed", "index_add", "bincount", "repeat_interleave", "embedding_bag"}
_numbers = itertools.count()


@dataclass
class Case:
    says: str
    inputs: list
    before: str
    after: str
    """HINT stands for the hint's lines of code. Code in its prose must be in `says`."""
    trim: object = None
    """What the calling program then does with the results."""
    target: str = "tensorrt"


def counted(rows, count):
    return [rows[:count]]


CASES = {
    "list": Case(
        "Make the whole tensor first",
        [FREE_ROWS],
        "return torch.stack([step(i) for i in range(rows.size(0))])",
        "count, width = rows.size(0), 4\nHINT\nreturn out",
    ),
    "mask": Case(
        "Keep every row",
        [ROWS],
        "return rows[rows[:, 0] > 0]",
        "keep = rows[:, 0] > 0\nHINT",
        counted,
    ),
    "packed": Case(
        "Leave the batch padded",
        [{"name": "x", "shape": [6, 3, 4]}, INDEX | {"name": "lengths", "low": 1, "high": 3}],
        "packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, False)\n"
        "return nn.utils.rnn.pad_packed_sequence(packed, True, 0.0, 3)[0]",
        "HINT\nreturn x",
    ),
    "unique": Case(
        "count each of them",
        [INDEX | {"name": "values"}],
        "return torch.unique(values, return_counts=True)[1]",
        "n = 3\nHINT\nreturn counts",
        lambda counts: [counts[counts > 0]],
    ),
    "index_add": Case(
        "as a matrix product",
        [ROWS, INDEX],
        "return torch.zeros(3, 4).index_add(0, index, rows)",
        "n = 3\nHINT\nreturn total",
    ),
    "scatter_reduce": Case(
        "Mask the rows",
        [ROWS, INDEX | {"shape": [6, 4]}],
        "return torch.full([3, 4], -1e30).scatter_reduce(0, index, rows, 'amax')",
        "n = 3\nHINT\nreturn most",
    ),
    "bincount": Case(
        "Count by comparing",
        [INDEX | {"name": "labels"}],
        "return torch.bincount(labels, minlength=3)",
        "n = 3\nHINT\nreturn counts",
    ),
    "repeat_interleave": Case(
        "Make a fixed number",
        [ROWS, INDEX | {"name": "repeats"}],
        "return rows.repeat_interleave(repeats, dim=0)",
        "n = 12\nHINT",
        counted,
    ),
    "embedding_bag": Case(
        "Pad the bags",
        [INDEX | {"name": "ids", "shape": [2, 5]}, ROWS | {"name": "weight"}],
        "return F.embedding_bag(ids, weight, mode='sum')",
        "real = ids >= 0\nHINT\nreturn total",
    ),
    "long_sort": Case(
        "x.topk(3840, dim)",
        [{"name": "x", "shape": [4000]}],
        "return x.sort(0, descending=True)[0][:3840]",
        "dim = 0\nreturn x.topk(3840, dim)[0]",
    ),
    "topk": Case(
        "Take the most that `k` can be",
        [{"name": "scores", "shape": [6]}],
        "return scores.topk(int((scores > 0).sum().clamp(1, 4)))[0]",
        "most, count = 4, (scores > 0).sum().clamp(1, 4)\nHINT",
        counted,
    ),
    "dilated_pool": Case(
        "shifted slices",
        [IMAGE],
        "return F.max_pool2d(x, 3, stride=1, dilation=2)",
        "HINT\nx = x.mT\nHINT\nreturn x.mT",
    ),
    "uint8": Case(
        "x = x.float()",
        [IMAGE | {"dtype": "uint8", "low": 0, "high": 255}],
        "return x.permute(0, 2, 3, 1).float() / 255",
        "x = x.float()\nreturn x.permute(0, 2, 3, 1) / 255",
    ),
    "bitwise": Case(
        "`x & 15` is `x % 16`, and `x >> 4` is `x // 16`",
        [IMAGE | {"dtype": "int32", "low": -300, "high": 300}],
        "return x & 15, x >> 4",
        "return x % 16, x // 16",
    ),
    "eigenvalue": Case(
        "power iteration",
        [ROWS | {"low": 0.1, "high": 1}],
        "return torch.linalg.eigvals(rows.mT @ rows).abs().max()",
        "a, v = rows.mT @ rows, torch.ones(4)\nHINT\nreturn v @ a @ v",
        target="onnx",  # TensorRT-RTX did not finish building this in minutes
    ),
    "least_squares": Case(
        "normal equations",
        [{"name": "a", "shape": [12, 3]}, {"name": "b", "shape": [12, 2]}],
        "return torch.linalg.lstsq(a, b)[0]",
        "HINT\nreturn x",
    ),
}


@pytest.fixture
def module(tmp_path, monkeypatch):
    """From a file, as TorchScript needs the source."""

    def make(inputs, body):
        path = tmp_path / f"hinted_{next(_numbers)}.py"
        path.write_text(
            "import torch\nfrom torch import nn\nfrom torch.nn import functional as F\n"
            "class Model(nn.Module):\n"
            f"    def forward(self, {', '.join(item['name'] for item in inputs)}):\n"
            + textwrap.indent(body.replace("step(i)", "rows[i].tanh() * i"), " " * 8)
        )
        spec = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, path.stem, loaded := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(loaded)
        return loaded.Model()

    return make


def drawn(item, rng):
    dtype = item.get("dtype", "float32")
    if "int" in dtype:
        return rng.integers(item["low"], item["high"], item["shape"], dtype, endpoint=True)
    return rng.uniform(item.get("low", -1), item.get("high", 1), item["shape"]).astype(dtype)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_a_hint_gives_the_same_values_and_converts(convert, tensorrt, module, name):
    case, limits = CASES[name], Limits(diagnosis_seconds=120 * (name in BY_OPERATOR))
    options = {"target": case.target, "limits": limits, "repairs": "none"}
    before = module(case.inputs, case.before)
    report = convert(before, *case.inputs, **options).report
    assert report.failure, "the model converts as it is"
    hints = [hint for cause in (report.failure, *report.blockers) for hint in cause.hints]
    fitting = [hint for hint in hints if case.says in hint]
    assert fitting, hints
    code = "\n".join(re.findall(r"^    (.*)", fitting[0], re.MULTILINE))
    assert bool(code) == ("HINT" in case.after)

    after = convert(module(case.inputs, case.after.replace("HINT", code)), *case.inputs, **options)
    assert after.report.failure is None
    assert (after.out / "model.engine").exists() == (case.target == "tensorrt")
    rng = np.random.default_rng(0)
    for _ in range(8):
        feed = {item["name"]: drawn(item, rng) for item in case.inputs}
        wanted = before(*map(torch.from_numpy, feed.values()))
        got = list(after.run(**feed).values())
        for mine, theirs in zip(
            case.trim(*got) if case.trim else got,
            wanted if isinstance(wanted, tuple) else [wanted],
            strict=True,
        ):
            np.testing.assert_allclose(mine, theirs.numpy(), rtol=1e-3, atol=1e-4, strict=True)
