"""Branches, loops and containers: folded where the spec decides them, and dynamic elsewhere."""

from enum import Enum
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torchvision
from torch import Tensor, nn

from modelkiln.contracts.refusal import Refusal
from modelkiln.export.deprecated_exporter import DeprecatedExporter
from modelkiln.export.lifter import loops
from tests.lifting import agrees, fixed, free, lifted

ROWS = free("x", [1, 3], [9, 3])


def refusal_of(model, *inputs):
    with pytest.raises(Refusal) as refused:
        lifted(model, *inputs)
    assert refused.value.code == "not-liftable"
    return refused.value


def by_height(x):
    return x.cos() if x.size(0) > 4 else x.sin()


@pytest.mark.parametrize(
    ("least", "most", "operators"),
    [(1, 4, {"Sin"}), (5, 9, {"Cos"}), (4, 5, {"Sin", "Cos", "If"})],
)
def test_a_branch_is_folded_only_if_the_whole_range_decides_it(least, most, operators):
    model = agrees(by_height, free("x", [least, 3], [most, 3]))
    assert {"Sin", "Cos", "If"} & set(model.operators) == operators


def test_a_branch_on_the_data_keeps_the_side_that_no_example_takes():
    def guarded(x):
        if bool(x.max() > 1000):
            return x[:1] * 0
        return x + 1

    agrees(guarded, ROWS).check({"x": np.full([5, 3], 2000, np.float32)})


def test_a_branch_between_numbers_is_a_select():
    def crop(x):
        return x[: x.size(0) // 2 if x.size(0) > 4 else 1]

    assert "If" not in agrees(crop, ROWS).operators


def test_numbers_follow_python():
    def numbers(x):
        n = x.size(0) - 5
        return n // 2, n % 3, n % -3, int(n / 2), round(n / 2), int(x.size(0) * 0.7), n / 4

    agrees(numbers, ROWS, optimize=True)


def repeated(x, turns: int):
    for turn in range(turns):
        x = (x + turn).sin()
    return x


def test_a_short_loop_is_unrolled_and_a_long_one_is_a_loop():
    assert agrees(repeated, ROWS, constants={"turns": 3}).operators.count("Sin") == 3
    long = agrees(repeated, ROWS, constants={"turns": loops.PREFER_LOOP_PAST_NODES})
    assert "Loop" in long.operators


def test_a_loop_that_the_data_ends_is_a_loop():
    def halved(x):
        turns = 0
        while bool(x.abs().max() > 0.01):
            x, turns = x / 2, turns + 1
        return x, turns

    model = agrees(halved, ROWS)
    for value in (0, 1e20):
        model.check({"x": np.full([2, 3], value, np.float32)})


def test_a_loop_with_no_faithful_form_is_refused_at_its_line():
    def deepening(x):
        while bool(x.abs().sum() > 1):
            x = x[None] / 2
        return x.sum()

    assert "while" in refusal_of(deepening, ROWS).location.source


def test_lists_of_run_time_length_are_sliced_reversed_and_joined():
    def reordered(x):
        rows = [row * 2 for row in x]
        both = rows[::-1] + rows[1:-1:2] + rows[-3:]
        both.insert(-2, x[0])
        both.reverse()
        total = x[0] * 0
        for row in both[5:0:-2]:
            total = total * 2 + row
        return torch.stack(both), total

    agrees(reordered, free("x", [1, 3], [200, 3]), optimize=True).check(
        {"x": np.eye(3, dtype=np.float32)}
    )


class Hit(NamedTuple):
    place: int
    row: Tensor


def test_a_list_of_run_time_length_may_hold_tuples_lists_and_dicts():
    def hits(x):
        found: list[Hit] = []
        spans: list[list[float]] = []
        tables = [{"row": x[0], "sum": x.sum()}]
        for place in range(len(x)):
            if bool(x[place, 0] > 0):
                found.append(Hit(place, x[place]))
                spans.append([place / 2, float(x[place, 1])])
                tables.append({"row": x[place] * 2, "sum": x[place].sum()})
        total = x[0] * 0
        for hit in found[::-1]:
            total = total * 2 + hit.row * hit.place
        return total, torch.tensor(spans).reshape(-1, 2), torch.stack([t["row"] for t in tables])

    model = agrees(hits, ROWS, optimize=True)
    model.check({"x": np.full([4, 3], -1, np.float32)})


def test_a_write_to_an_item_of_such_a_list_is_refused_and_not_lost():
    def stretched(x):
        spans = [[0, 0]]
        for place in range(len(x)):
            if bool(x[place, 0] > 0):
                spans.append([place, place])
            else:
                spans[-1][1] = place
        return torch.tensor(spans)

    refusal_of(stretched, free("x", [1, 3], [200, 3]))


class Mode(Enum):
    SUM = "sum"
    MAX = "max"


class Pooling(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode

    def forward(self, x: Tensor, scale: float | Tensor | None = None) -> dict[str, Tensor]:
        assert x.dim() == 2, "rows are expected"
        pooled = x.sum(0) if self.mode == Mode.SUM else x.amax(0)
        if scale is None:
            return {"pooled": pooled}
        if isinstance(scale, float):
            return {"pooled": pooled * scale}
        return {"pooled": pooled + scale}

    @torch.jit.export
    def first(self, x: Tensor) -> Tensor:
        return x[0]


@pytest.mark.parametrize("mode", list(Mode))
def test_enums_unions_and_defaults_leave_no_branch(mode):
    for more, fields in (([], {}), ([], {"constants": {"scale": 0.5}}), ([fixed("s", [3])], {})):
        assert "If" not in agrees(Pooling(mode), ROWS, *more, **fields).operators


def test_the_spec_may_name_another_method(convert):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert convert(Pooling(Mode.SUM), ROWS, method="first").run(x=x)["output"].tolist() == [0, 1, 2]


def test_a_write_reaches_every_view_of_its_memory():
    def views(x):
        y = x.clone()
        column, flat, before = y.t()[1], y.view(-1), y + 0
        column.mul_(2)
        flat[::2] += 1
        for piece in y.chunk(2):
            piece[0] = 7
        return y, column, flat, before

    agrees(views, free("x", [2, 3], [9, 3]), optimize=True)


def test_a_write_to_memory_that_only_some_inputs_share_follows_each():
    def sometimes(x):
        a, b = x.clone(), x * 2
        chosen = a if bool(x.sum() > 0) else b
        chosen.add_(1)
        return a, b

    model = agrees(sometimes, ROWS)
    for value in (-1, 1):
        model.check({"x": np.full([2, 3], value, np.float32)})


def test_a_write_on_one_side_is_kept_when_the_other_side_rebinds_its_holder():
    def reset_or_grow(x):
        table, rows = {"h": x[0] + 1}, [x[0] + 2]
        if bool(x.sum() > 0):
            table["h"].zero_()
            rows[0].neg_()
        else:
            table["h"] = table["h"] * 2
            rows.append(x[0])
        return table["h"], torch.stack(rows)

    model = agrees(reset_or_grow, ROWS)
    for value in (-3, 3):
        model.check({"x": np.full([2, 3], value, np.float32)})


def test_the_deprecated_exporter_is_not_given_a_write_that_it_would_drop(convert):
    class Floors(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            rows = [row * 1.0 for row in x]
            for row in rows:
                row.clamp_(min=1e-7)
            return torch.stack(rows).log()

    report = convert(Floors(), free("x", [1, 3], [200, 3], low=0, high=1)).report
    assert report.failure.code == "not-liftable"
    assert "may drop an in-place write" in report.attempts[-1].lost


def test_it_is_still_given_writes_that_nothing_else_sees():
    block = torchvision.models.resnet.BasicBlock(3, 3)
    assert "Relu" in agrees(block, fixed("x", [1, 3, 4, 4]), route=DeprecatedExporter).operators


def test_text_about_the_device_is_known_in_advance():
    def as_older_encoders_ask(x):
        return x.sin() if x.is_cuda or "cpu" in str(x.device) else x.cos()

    assert "Cos" not in agrees(as_older_encoders_ask, ROWS).operators
