"""Paging, searching, highlighting and comparing text, and the plot."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.dashboard import diffs, formats, listing, plot, prose
from app.dashboard.highlighter import highlighted_lines
from modelkiln.contracts.report import Check

LINES = st.lists(st.text(st.sampled_from("ab <>&\"'#%:\\\r\t\x0c1é"), max_size=12), max_size=8)


def plain(markup):
    return html.unescape(re.sub(r'</?(span|mark)( class="t-\w+")?>', "", str(markup)))


@pytest.mark.parametrize("language", ["python", "ir", "log"])
@given(lines=LINES)
def test_highlighting_changes_no_character_and_adds_no_other_tag(language, lines):
    shown = highlighted_lines(lines, language)
    assert [plain(line) for line in shown] == lines
    assert not any(re.search("<(?!/?span)", line) for line in shown)


def test_pages_cover_each_line_once_and_stay_small():
    lines = [f"line {n}" for n in range(2500)] + ["x" * 50_000] * 150
    numbers, at = [], 1
    while at:
        page = listing.around(lines, at, "log")
        assert len(page.lines) <= 1000
        assert sum(len(line.html) for line in page.lines) < 125_000
        numbers += [line.number for line in page.lines]
        at = page.later
    assert numbers == list(range(1, 2651))
    assert page.lines[-1].cut == 48_000
    assert listing.around(lines, 2000, "log").lines[0].number == 1001


def test_search_goes_through_the_whole_text_and_past_the_cut():
    lines = ["a.b" if n % 2 else "axb" for n in range(500)] + ["x" * 9000 + "A.B"]
    first = listing.search(lines, "a.b", 1)
    second = listing.search(lines, "a.b", first.later)
    assert (first.total, first.later, second.earlier, second.later) == (251, 402, 2, None)
    assert second.lines[-1].html == "…" + "x" * 200 + "<mark>A.B</mark>"


@given(*[st.lists(st.sampled_from(["a", "a", "a", "b", "<c>"]), max_size=30)] * 2)
def test_a_diff_accounts_for_every_line_of_both_texts(left, right):
    rows = diffs.diff("\n".join(left), "\n".join(right), 1).rows
    sides = [], []
    for row in rows:
        start = len(sides[0])
        for side, line in zip(sides, (row.left, row.right), strict=True):
            side += left[start : start + row.folded]
            if line:
                side.append(plain(line.html))
                assert line.number == len(side)
        assert row.kind != "same" or row.left.html == row.right.html
    assert sides == (left, right)


def test_a_diff_shows_a_new_node_and_not_the_renumbering():
    nodes = 20
    names = [f"node_{n}" for n in range(nodes)]
    before, after = (
        "\n".join(f"{index:5} |  # {name}" for index, name in enumerate(graph))
        for graph in (names, [*names[:10], "new", *names[10:-1], "node_last"])
    )
    found = diffs.diff(before, after, 1)
    assert (found.removed, found.added) == (1, 2)
    assert [row.right.number for row in found.rows if row.kind == "changed"] == [11, nodes + 1]


def test_a_diff_of_long_texts_shows_a_moved_line():
    lines = [f"line {n}" for n in range(30_000)]
    found = diffs.diff("\n".join(lines), "\n".join([*lines[1:], lines[0]]), 1)
    assert (found.removed, found.added) == (1, 1)


def test_a_hint_is_prose_and_then_code():
    shown = prose.hint("Use `a<b`:\n    if a:\n        b\n\n    c\nThen retry.")
    assert plain(shown) == (
        "<p>Use <code>a<b</code>:</p><pre><code>if a:\n    b\n\nc</code></pre><p>Then retry.</p>"
    )


def test_the_plot_orders_by_size_and_scales_by_decades():
    trials = [
        {"label": "", "shapes": {"x": [size]}, "max_error": 0, "tolerance_used": used}
        for size, used in ((10, 1), (2, 0.001), (10, 0.01), (2, 0))
    ]
    tolerance = {"rtol": 0, "atol": 0, "atol_of_max": 0}
    found = plot.plot(Check(stage="verify", runner="", tolerance=tolerance, trials=trials))
    assert [(point.x, point.y) for point in found.points] == [
        (25, 75),
        (25, 100),
        (75, 0),
        (75, 50),
    ]
    assert found.ticks == [(25, "10%"), (50, "1%"), (75, "0.1%"), (100, "0.01%")]


def test_numbers_round_into_the_next_unit():
    assert [formats.size(n) for n in (0, 999, 999_600, 2**31)] == [
        "0 B",
        "999 B",
        "1 MB",
        "2.15 GB",
    ]
    durations = [formats.duration(n) for n in (0.9996, 59.96, 3599.6)]
    assert durations == ["1.0 s", "1 min 0 s", "1 h 0 min"]
