"""Whatever a child does, the caller gets a report and the next job runs."""

import signal
import threading

import psutil
import pytest
import torch
from torch import Tensor, nn

from modelkiln import Converter, Limits, Report, Spec
from modelkiln.pipeline import journal
from modelkiln.sandbox.output import OutputLines
from tests.making import Hungry, X
from tests.running import eventually, is_gone


def warm_parent(converter):
    return psutil.Process(converter._launcher.pid)


def once_looping(action):
    return lambda event: event.type == "log" and "looping now" in event.text and action()


@pytest.mark.parametrize(
    ("how", "code", "says"),
    [
        (signal.SIGABRT, "crashed", "Aborted"),
        (signal.SIGSEGV, "crashed", "Segmentation fault"),
        (signal.SIGKILL, "out-of-memory", "SIGKILL"),
    ],
)
def test_a_child_that_dies_gives_a_report(converter, convert, endless, linear, how, code, says):
    def kill():
        warm_parent(converter).children()[-1].send_signal(how)

    brief = Limits(diagnosis_seconds=0.5)  # diagnosis runs the endless model again
    report = convert(endless, X, on_event=once_looping(kill), limits=brief).report
    assert (report.failure.code, report.failure.stage) == (code, "inspect")
    assert says in report.failure.cause
    assert report.stage("inspect").dumps == ["code.py", "torchscript.txt"]
    assert convert(linear).code is None


def test_a_crash_in_the_builder_keeps_the_verified_onnx_file(converter, convert, linear):
    def kill(event):
        if event.type == "stage_started" and event.stage == "build":
            warm_parent(converter).children()[-1].send_signal(signal.SIGABRT)

    result = convert(linear, target="tensorrt", on_event=kill)
    assert result.code == "crashed"
    assert result.files == ["model.onnx"]


class Bytes(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x + 200).float()


@pytest.mark.parametrize("stage", ["optimize", "verify"])
def test_a_crash_in_a_repair_leaves_the_refusal_and_its_graph(converter, convert, tensorrt, stage):
    def kill(event):
        if event.type == "stage_started" and (event.stage, event.round) == (stage, 2):
            warm_parent(converter).children()[-1].send_signal(signal.SIGABRT)

    result = convert(Bytes(), X | {"dtype": "uint8"}, target="tensorrt", on_event=kill)
    report = result.report
    assert (result.code, result.files[:1], report.repairs) == (
        "tensorrt-unsupported",
        ["model.onnx"],
        [],
    )
    assert [each.status for each in report.stages] == ["succeeded"] * 4 + ["failed", "skipped"]
    assert report.attempts[-1].lost.startswith("crashed")


def test_a_hang_is_stopped_at_the_time_limit(converter, convert, endless):
    result = convert(endless, X, limits=Limits(seconds=1))
    assert result.code == "timed-out"
    assert "limit of 1 s" in result.log("inspect")
    assert not warm_parent(converter).children()


def test_a_hungry_model_is_stopped_at_the_memory_limit(convert):
    result = convert(Hungry(), X, limits=Limits(memory=10**9))
    assert result.code == "out-of-memory"
    assert "limit of 1 GB" in result.report.failure.cause


class Impossible(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.new_ones([1 << 50]).sum()


def test_an_allocation_that_fails_is_out_of_memory_too(convert):
    assert convert(Impossible(), X).code == "out-of-memory"


def test_cancelling_ends_the_child(converter, endless, tmp_path):
    cancel = threading.Event()
    report = converter.convert(
        endless, tmp_path, Spec(inputs=[X]), on_event=once_looping(cancel.set), cancel=cancel
    )
    assert (report.status, report.failure) == ("cancelled", None)
    assert not warm_parent(converter).children()


@pytest.mark.long
def test_children_die_with_the_warm_parent_and_it_is_replaced(converter, convert, endless, linear):
    children = []

    def kill():
        children.extend(warm_parent(converter).children())
        warm_parent(converter).kill()

    assert convert(endless, X, on_event=once_looping(kill)).code == "worker-lost"
    eventually(lambda: all(map(is_gone, children)))
    assert convert(linear).code is None


def test_the_warm_parent_holds_no_secret(monkeypatch):
    monkeypatch.setenv("MODELKILN_ADMIN_KEY", "private")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "private")
    with Converter() as converter:
        environment = eventually(warm_parent(converter).environ)
    assert "private" not in environment.values()
    assert environment["ORT_DISABLE_TELEMETRY"] == "1"


def test_output_becomes_whole_lines_without_nul_bytes():
    lines = OutputLines(1000)
    lines.add(b"a\0b\n\x1b[31mc\xc3")
    assert lines.take("export", everything=False) == "ab\n"
    lines.add(b"\xa9\xff")
    assert lines.take("export", everything=True) == "cé\ufffd\n"


def test_a_log_is_capped_with_a_mark_and_the_tail_is_kept():
    lines = OutputLines(1000)
    lines.add(b"x\n" * 1000)
    assert lines.take("export", everything=True).endswith("characters]\n")
    lines.add(b"last words\n")
    assert lines.take("export", everything=True) == ""
    assert lines.tail.endswith("last words\n")


def test_a_dump_is_capped_with_a_mark():
    events = []
    journal.Journal(events.append, Report()).dump("a.txt", "x" * (Limits.dump_characters + 5))
    assert events[0].text.endswith("x\n[cut: 5 more characters]\n")


class Alarmist(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.dim() > 0:
            raise RuntimeError("No space left on device")
        return x


def test_a_models_own_words_do_not_make_the_disk_full(convert):
    assert convert(Alarmist(), X).code == "model-rejects-input"
