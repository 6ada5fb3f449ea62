import re
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import Tensor, nn

from modelkiln import Report
from modelkiln.contracts.report import Divergence, Failure, Location, Reproducer
from modelkiln.render.terminal import render
from tests.making import X

BLOCKED = """\
warning[branch-not-tested]: Never true.
 --> code/__torch__.py:8, archived code
  |
8 | if _0:
  | ^^^^^^
  = note: The file has no original source, so the archived code is torch's rewording of it.

error[data-dependent-shape]: The number of rows depends on the data.
   --> detector.py:41, in module head.filter, node 'NonZero_2'
    |
 41 | return boxes[scores > 0.7]
    |        ^^^^^^^^^^^^^^^^^^^ aten::index
    = calls: outermost first
        detector.py:112: kept = self.head(x)
        detector.py:41: return boxes[scores > 0.7]
        torch/functional.py:9
   ::: detector.py:41, in module tail.filter
   ::: nms.py:100
    |
100 | keep = order[mask]
    | ^^^^^^^^^^^^^^^^^^
    = note: This is a limit of the installed TensorRT. Another may take it.
    = note: reproducer.zip shows the same failure in 2 nodes. It holds none of the model's weights.
    = help: Keep a fixed number:
                if ready:
                    best = scores.topk(100)

error[tensorrt-unsupported]: TensorRT has no Det.
 --> node 'Det_7'
  = note: This is a limit of every TensorRT.
  = help: Move it out.

The conversion failed at build, with 2 blockers.
For more, run `modelkiln explain data-dependent-shape`. There are pages for tensorrt-unsupported too.
There may be other blockers: the search did not cover the whole model.
out/model.onnx (2,048 bytes)
"""  # noqa: E501


def failing(**fields):
    return Report().failed(Failure(code="crashed", stage="verify", cause="No.", hints=[], **fields))


def test_every_blocker_is_drawn_with_its_places(blocked):
    assert render(blocked, folder=Path("out")) == BLOCKED


def test_colour_adds_nothing_but_styles(blocked):
    coloured = render(blocked, colour=True)
    assert "\x1b[1;31merror[data-dependent-shape]\x1b[0m" in coloured
    assert re.sub(r"\x1b\[[\d;]+m", "", coloured) == render(blocked)


@pytest.mark.parametrize(
    ("source", "span", "shown", "marks"),
    [
        ("y = f(x)", (4, 8), "y = f(x)", "    ^^^^"),
        ("  y = f(x) ", None, "  y = f(x)", "  ^^^^^^^^"),
        ("高さ = f(x)", (5, 6), "高さ = f(x)", "       ^"),
        ("'\u202e' + f(x)", (6, 7), "'\\u202e' + f(x)", "           ^"),
        ("y =\tf(x)", (4, 5), "y = f(x)", "    ^"),
        ("y = f(x)", (4, 99), "y = f(x)", "    ^^^^"),
        ("y = f(x)", (50, 99), "y = f(x)", "^^^^^^^^"),
        ("y = f(x)", (-3, 2), "y = f(x)", "^^^^^^^^"),
    ],
)
def test_the_marks_lie_under_the_span(source, span, shown, marks):
    report = failing(location=Location(file="m.py", line=7, source=source, span=span))
    assert render(report).splitlines()[3:5] == [f"7 | {shown}", f"  | {marks}"]


def test_a_trace_has_a_place_and_no_line_to_draw():
    lines = render(failing(location=Location(file="m.py", line=7))).splitlines()
    assert lines[:3] == ["error[crashed]: No.", " --> m.py:7", ""]


def test_a_long_list_of_places_says_how_many_it_leaves_out(blocked):
    places = [Location(node=f"Det_{index}") for index in range(25)]
    second = blocked.blockers[1].model_copy(update={"locations": places})
    text = render(blocked.model_copy(update={"blockers": [blocked.blockers[0], second]}))
    assert " ::: node 'Det_19'\n ::: and 5 more places" in text


def test_a_divergence_gives_the_shapes_the_error_and_the_node():
    divergence = Divergence(
        shapes={"x": [2, 4]},
        output="y",
        max_error=0.21358,
        node="Div_3",
        op="Div",
        difference="3 of 8 values differ.",
    )
    assert render(failing(divergence=divergence)).splitlines()[1:3] == [
        "  = note: With x [2, 4], the output 'y' differs by up to 0.214.",
        "  = note: The first to go wrong is the Div node 'Div_3'. 3 of 8 values differ.",
    ]


def test_a_graph_that_gave_no_result_is_not_said_to_differ():
    text = render(failing(divergence=Divergence(shapes={"x": [0, 4]})))
    assert text.splitlines()[1:3] == ["  = note: It happens with x [0, 4].", ""]


def test_a_reproducer_says_what_is_private_in_it():
    report = failing(reproducer="reproducer.zip")
    assert "may hold the model's own weights" in render(report)
    held = Reproducer(nodes=1, real_weights=True, real_inputs=True, exhaustive=False)
    assert (
        "in 1 node. It holds some of the model's own weights. "
        "Its inputs come from your samples or your model. "
        "The search for a smaller graph ran out of time.\n"
    ) in render(report.model_copy(update={"reproducer": held}))


def test_the_blockers_are_called_all_only_after_a_whole_search(blocked):
    text = render(blocked.model_copy(update={"blockers_complete": True}))
    assert "found no other blocker" in text
    assert "may be other" not in text
    assert "blocker" not in render(failing())


def test_a_stored_report_with_no_blockers_still_shows_its_failure():
    report = failing().model_copy(update={"blockers": []})
    assert render(report).startswith("error[crashed]: No.\n\nThe conversion failed at verify.\n")


def test_a_cancelled_job_is_not_called_failed():
    assert render(Report().cancelled()) == "The conversion was cancelled.\n"


@given(text=st.text())
@example(text="\x1b[2J\x1b]8;;x\x07\x9b1m\r\x08\u202e\u2066\u2028\x00")
@example(text="a\nThe conversion succeeded.")
def test_text_from_a_model_cannot_steer_the_terminal(saying, text):
    lines = render(saying(text)).split("\n")
    assert all(line.isprintable() for line in lines)
    assert "The conversion succeeded." not in lines


def test_richs_markup_is_only_text(saying):
    assert ": [red]x[/] :smile:\x1b[0m" in render(saying("[red]x[/] :smile:"), colour=True)


class Noisy(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + torch.randn_like(x)


def test_a_real_failure_shows_the_users_line(convert):
    lines = render(convert(Noisy(), X).report).splitlines()
    assert lines[0].startswith("error[random-output]: ")
    assert f"--> {__file__}:{Noisy.forward.__code__.co_firstlineno + 1}" in lines[1]
    assert lines[3].endswith("| return x + torch.randn_like(x)")
    assert lines[4].index("^") == lines[3].index("torch.randn_like")
