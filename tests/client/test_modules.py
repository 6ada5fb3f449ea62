"""`convert` on live modules."""

import copy
import random
import threading

import modelkiln_client
import numpy as np
import onnxruntime
import pytest
import torch
from modelkiln_client import ConversionFailed, SaveFailed
from torch import Tensor, nn

from tests.running import KEY
from tests.small_transformers import small_model

ONNX = {"target": "onnx"}
FREE = ONNX | {"inputs": [{"min_shape": [1, 4], "max_shape": [8, 4]}]}


class Branching(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2 if bool(x.sum() > 0) else -x


class Arguments(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)

    def forward(
        self,
        batch: dict[str, Tensor],
        mask: Tensor | None = None,
        scale: float = 1.0,
        bias: Tensor | None = None,
    ) -> Tensor:
        x = (self.table(batch["ids"]) + batch["x"]) * scale
        if mask is not None:
            x = x * mask
        return x if bias is None else x + bias


class Unruly(nn.Module):
    """It cannot be scripted or deep-copied, and a call changes all that it can reach."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()
        self.lock, self.calls = threading.Lock(), []
        self.config = {}
        self.config["root"] = self.config
        self.scripted = torch.jit.script(nn.BatchNorm1d(4))
        self.normed = lambda x: self.norm(x)

    def forward(self, x):
        self.calls.append((random.random(), np.random.rand()))
        torch.rand(1)
        self.last = self.drop(self.normed(self.scripted(self.first(x.add_(1)))))
        return self.last


class Sized(nn.Module):
    """It cannot be scripted, and a trace would keep the example's size."""

    def forward(self, x, **_):
        return x / len(x) if len(x.shape) == 1 else x[:, : int(x.shape[1]) // 2].relu()


class Undecided(nn.Module):
    def forward(self, x, **_):
        return x * 2 if x.sum() > 0 else -x


class TwoFaced(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + 1 if torch.jit.is_scripting() else x + 2


class Noisy(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + torch.randn_like(x)


class Encoder(nn.Module):
    def encode(self, x):
        return x.tanh()


def run(result, **feed):
    session = onnxruntime.InferenceSession(result.onnx)
    return torch.from_numpy(session.run(None, {k: v.numpy() for k, v in feed.items()})[0])


def form_of(result):
    model = result.job.report["model"]
    return "export" if model["kind"] == "pt2" else "trace" if model["traced"] else "script"


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]


def test_an_engine_that_was_not_run_is_said_to_be_so(service, tensorrt, tmp_path, caplog):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    result = modelkiln_client.convert(model, x, out=tmp_path, url=service.url, key=KEY)
    torch.testing.assert_close(run(result, input=x), model(x))
    assert (result.engine, result.job.name) == (tmp_path / "model.engine", "Linear")
    assert result.engine_executed == result.job.report["engine"]["executed"]
    for said in (caplog.text, str(result)):
        assert ("The engine was built and not run." in said) != result.engine_executed


def test_the_module_and_the_generators_are_left_as_they_were(client, tmp_path):
    model, x = Unruly(), torch.randn(6, 4)
    model(x.clone()).sum().backward()
    model.drop.eval()
    model.first.bias.requires_grad_(False)
    weights, example, last = copy.deepcopy(model.state_dict()), x.clone(), model.last
    tensors = [(p.data_ptr(), p.requires_grad, p.grad.tolist()) for p in model.parameters()]
    before, torch_before = generators(), torch.get_rng_state()

    with torch.autocast("cpu"), torch.inference_mode():
        result = client.convert(model, x, out=tmp_path, spec=ONNX)
        assert torch.is_inference_mode_enabled()
        assert torch.is_autocast_enabled("cpu")

    assert generators() == before
    assert torch.equal(torch.get_rng_state(), torch_before)
    assert [part.training for part in model.modules()] == [True, True, True, False, True]
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert [(p.data_ptr(), p.requires_grad, p.grad.tolist()) for p in model.parameters()] == tensors
    assert (len(model.calls), model.last is last, torch.equal(x, example)) == (1, True, True)
    assert (form_of(result), result.job.warnings) == ("trace", {})
    torch.testing.assert_close(run(result, x=x), model.eval()(x.clone()))


def test_both_sides_of_a_branch_are_kept_over_the_range(client, tmp_path):
    result = client.convert(nn.DataParallel(Branching()), torch.ones(2, 4), out=tmp_path, spec=FREE)
    assert form_of(result) == "script"
    assert run(result, x=torch.ones(1, 4)).tolist() == [[2] * 4]
    assert run(result, x=-torch.ones(8, 4)).tolist() == [[1] * 4] * 8


@pytest.mark.parametrize("form", ["script", "trace", "export"])
def test_nested_constant_and_passed_over_arguments_reach_their_places(client, tmp_path, form):
    model, ids, x, bias = Arguments(), torch.tensor([3, 9]), torch.randn(4, 2).T, torch.randn(4)
    example = {"bias": bias, "scale": 3.0, "batch": {"ids": ids, "x": x}}
    result = client.convert(model, example, out=tmp_path, spec=ONNX, save_as=form)
    assert form_of(result) == form
    feed = {"batch.ids": ids, "batch.x": x.contiguous(), "bias": bias}
    torch.testing.assert_close(run(result, **feed), model(**example))
    assert result.job.report["inputs"][0]["dtype"] == "int64"
    ids = result.job.report["domain"][0]
    assert (ids["low"], ids["high"]) == (0, 9), "the table's rows, and not the example's 3 to 9"


class Cached(nn.Module):
    def forward(self, past: Tensor, new: Tensor, mask: Tensor) -> Tensor:
        return torch.cat([past, new]) * mask


def test_sums_multiples_and_kinds_of_values_add_to_the_example(client, tmp_path):
    inputs = [
        {"name": "past", "max_shape": [12], "axes": ["past"], "multiple_of": [4]},
        {"name": "new", "max_shape": [3], "axes": ["new"]},
        {"name": "mask", "max_shape": [15], "axes": ["past + new"], "values": "mask"},
    ]
    example = torch.randn(4), torch.randn(1), torch.ones(5, dtype=torch.int64)
    spec = ONNX | {"inputs": inputs}
    result = client.convert(Cached(), example, out=tmp_path, spec=spec, save_as="export")
    for given, settled in zip(inputs, result.job.report["inputs"], strict=True):
        assert given.items() <= settled.items()
    feed = {"past": torch.randn(8), "new": torch.randn(3), "mask": torch.arange(11).lt(9).long()}
    torch.testing.assert_close(run(result, **feed), Cached()(**feed))


def test_a_trace_that_would_freeze_something_gives_way_to_export(client, tmp_path):
    result = client.convert(Sized(), torch.ones(1, 4), out=tmp_path, spec=FREE)
    assert form_of(result) == "export"
    x = torch.randn(7, 4)
    assert torch.equal(run(result, x=x), x[:, :2].relu())


def test_a_saved_form_that_differs_from_the_module_is_not_sent(client, tmp_path):
    with pytest.raises(SaveFailed, match="its result 0 differs from the module's"):
        client.submit(TwoFaced(), torch.ones(2), save_as="script")
    result = client.convert(TwoFaced(), torch.ones(2), out=tmp_path, spec=ONNX)
    assert run(result, x=torch.ones(2)).tolist() == [3, 3]


def test_a_module_with_no_faithful_form_gives_each_cause(proxy, proxied):
    with pytest.raises(SaveFailed) as caught:
        proxied.submit(Undecided(), torch.ones(2))
    line = Undecided.forward.__code__.co_firstlineno + 1
    assert f"trace:\n  {__file__}:{line}: Converting a tensor to a Python bool" in str(caught.value)
    assert [x for x in str(caught.value).split("\n") if x[:1].islower()] == [
        *("script:", "trace:", "export:")
    ]
    assert proxy.requests == []


def test_a_failed_job_raises_with_the_line_and_writes_nothing(client, tmp_path):
    with pytest.raises(ConversionFailed, match=r"error\[random-output\]") as caught:
        client.convert(Noisy(), torch.ones(2), out=tmp_path / "out", spec=ONNX)
    assert "return x + torch.randn_like(x)" in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_another_method_is_converted(client, tmp_path):
    x = torch.randn(3)
    result = client.convert(Encoder(), x, out=tmp_path, spec=ONNX | {"method": "encode"})
    torch.testing.assert_close(run(result, x=x), x.tanh())


@pytest.mark.parametrize("kind", ["scripted", "traced", "exported", "compiled", "file"])
def test_what_is_already_saved_or_wrapped_is_taken(client, tmp_path, kind):
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    torch.jit.script(model).save(tmp_path / "model.pt")
    given = {
        "scripted": lambda: torch.jit.script(model),
        "traced": lambda: torch.jit.trace(model, x),
        "exported": lambda: torch.export.export(model, (x,)),
        "compiled": lambda: torch.compile(model, backend="eager"),
        "file": lambda: tmp_path / "model.pt",
    }[kind]()
    result = client.convert(given, x.numpy() if kind == "file" else x, out=tmp_path, spec=ONNX)
    torch.testing.assert_close(run(result, input=x), model(x))
    assert getattr(given, "training", True)


@pytest.mark.parametrize("form", ["script", "trace", "export"])
def test_the_example_is_sent_only_as_a_sample(proxy, proxied, form):
    x = torch.randn(2, 4)
    proxy.spoil("POST", answer=(400, {}, b""), times=2)
    for samples in (True, False):
        with pytest.raises(modelkiln_client.ApiError):
            proxied.submit(nn.Linear(4, 3), x, save_as=form, samples=samples)
    assert [body.count(x.numpy().tobytes()) for body in proxy.bodies] == [1, 0]


def test_wrong_calls_are_refused_before_any_request(proxy, proxied, linear, tmp_path):
    model, x = nn.Linear(4, 3), torch.ones(2, 4)
    for arguments, options, kind, message in [
        ((model.state_dict(), x), {}, TypeError, "Load these weights into their module"),
        ((model, [x, x]), {}, TypeError, r"do not fit \(input\)"),
        ((model, 3), {}, ValueError, "hold no tensor"),
        ((model, x.cfloat()), {}, ValueError, "'input' is complex64"),
        ((model, torch.ones(2, 5)), {}, SaveFailed, "fails on the example inputs"),
        ((model, x), {"spec": {"inputs": [{}, {}]}}, ValueError, "list every one in order"),
        ((model, x), {"save_as": "pickle"}, ValueError, "save_as must be"),
        ((Undecided(),), {}, SaveFailed, "It needs example inputs"),
        ((linear, (x, 3)), {}, ValueError, "pass a dict"),
        ((tmp_path,), {}, ValueError, "has no Hugging Face config.json"),
        ((tmp_path / "missing.pt",), {}, FileNotFoundError, "No such file"),
    ]:
        with pytest.raises(kind, match=message):
            proxied.submit(*arguments, **options)
    assert proxy.requests == []


def test_a_model_of_transformers_with_no_example_is_sent_as_its_folder(client, tmp_path):
    spec = ONNX | {"axes": {"sequence_length": 2, "past_sequence_length": [0, 4]}}
    result = client.convert(small_model("LlamaForCausalLM"), spec=spec, out=tmp_path)
    assert "present.0.key" in [output["name"] for output in result.job.report["outputs"]]
