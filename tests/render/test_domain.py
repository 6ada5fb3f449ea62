"""A report says which inputs its result is checked for."""

import pytest

from modelkiln import Input, Report
from modelkiln.contracts.domain import ValueRange
from modelkiln.contracts.report import Check
from modelkiln.render import markdown, terminal

INPUTS = [
    Input(name="image", shape=[1, 64], max_shape=[1, 128], multiple_of=[1, 32], axes=[None, "w"]),
    Input(name="mask", shape=[65], max_shape=[129], axes=["w + 1"], values="mask", dtype="int64"),
    Input(name="at", shape=[2], values="offsets", into="w", dtype="int64"),
    Input(name="keys", shape=[2], dtype="int64"),
]
DOMAIN = [
    ValueRange(input="image", low=-2.5, high=2.75, basis="samples"),
    ValueRange(input="at", low=0, high=128, basis="spec"),
    ValueRange(input="keys", low=0, high=2**60 + 1, basis="model"),
]
CHECK = Check(stage="verify", runner="a runtime", tolerance=None, trials=[])


@pytest.mark.parametrize("render", [terminal.render, markdown.render])
def test_each_input_has_its_relations_and_its_values(render):
    text = render(Report(inputs=INPUTS, domain=DOMAIN, checks=[CHECK])).replace("`", "")
    for sentence in (
        "'image' is checked for [1, 64] to [1, 128], axes (-, w), axis 1 a multiple of 32; "
        "values from -2.5 to 2.75, as in the samples.",
        "'mask' is checked for [65] to [129], axes (w + 1); a padding mask.",
        "'at' is checked for [2]; offsets, sorted from 0, within the axis 'w', from 0 to 128.",
        f"values from 0 to {2**60 + 1}, which the model accepts.",
    ):
        assert sentence in text


def test_nothing_is_called_checked_where_no_check_passed():
    report = Report(inputs=INPUTS, domain=DOMAIN)
    assert "is checked for" not in terminal.render(report) + markdown.render(report)
    assert "axis 1 a multiple of 32; from -2.5 to 2.75" in markdown.render(report)


def test_the_name_of_an_axis_stays_text():
    item = Input(name="x", shape=[2], axes=["<img/src=x>@you"])
    assert "`<img/src=x>@you`" in markdown.render(Report(inputs=[item])).replace("(", "").replace(
        ")", ""
    )
