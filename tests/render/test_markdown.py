import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from modelkiln.render.lines import printable
from modelkiln.render.markdown import render
from modelkiln.render.quoting import code, prose

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = [
    *"`*_~|\\<>[]()!#@$&:.-+='\" \n\t",
    *("```", "~~~", "\n\n", "\n    ", "1.", "a", "&lt;", "\x1b[2J", "\u202e", "\r"),
    *("</details>", "<img src=x>", "<!--", "[a](b)", "@team", "GH-1", "www.a.test", "a://b.test"),
]
HOSTILE = st.lists(st.sampled_from(MARKUP), max_size=12).map("".join) | st.text()
# What a tracker acts on in text outside code: mentions, references, addresses, emoji and math.
LIVE = re.compile(r"[@#$<>|]|GH-\d|://|\w\.[a-z]|:\w+:")


def test_a_failure_is_followed_by_the_details_that_a_maintainer_needs(blocked):
    shown, details = render(blocked).split("<details>\n<summary>Details</summary>\n\n")
    assert re.findall(r"(?m)^#+ .*", shown) == [
        "## modelkiln: the conversion failed at build, with 2 blockers",
        "### Error `data-dependent-shape`",
        "### Error `tensorrt-unsupported`",
        "### Warning `branch-not-tested`",
    ]
    assert " 41 | return boxes[scores > 0.7]\n    |        ^^^^^^^^^^^^^^^^^^^ aten::index" in shown
    hint = (
        "**Help:** Keep a fixed number:\n\n```python\nif ready:\n    best = scores.topk(100)\n```"
    )
    assert hint in shown
    assert "**Note:** This is a limit of every TensorRT." in shown
    assert "It holds none of the model's weights." in shown
    assert "`modelkiln explain data-dependent-shape`" in shown
    assert "- `torch 2.14.1`" in details
    assert "- `image`: `float32 [1, 3]`, from `[1, 3]` to `[4, 3]`; from 0 to 1" in details
    assert details.endswith(
        "```text\nIn node 2: no importer\n    at parser.cpp\n```\n\n</details>\n"
    )


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("It's 0.5% of 'max_shape' (or -1e-3).", "It's 0.5% of 'max_shape' (or -1e-3)."),
        ("No form for aten::eig, or squeeze().", "No form for `aten::eig`, or `squeeze()`."),
        ("It fails (x float32[2, 5]): see a.py.", "It fails (x `float32[2, 5]`): see `a.py`."),
        ("Run `modelkiln inspect` (`--json`).", "Run `modelkiln inspect` (`--json`)."),
        ("Ask @team about #1 and __init__", "Ask `@team` about `#1` and `__init__`"),
        ("a`b", "``a`b``"),
    ],
)
def test_prose_stays_readable(text, wanted):
    assert prose(text) == wanted


def inline(markdown):
    return PARSER.parseInline(markdown)[0].children


@given(HOSTILE)
def test_no_character_is_lost(text):
    shown = "".join(token.content for token in inline(f"a {prose(text)}"))
    assert re.sub("[` ]", "", shown) == re.sub("[` ]", "", f"a{printable(text)}")
    if text.strip(" "):
        assert [token.content for token in inline(code(text))] == [printable(text)]


@given(text=HOSTILE)
@example(text="".join(MARKUP))
@example(text=" ".join(MARKUP))
@example(text="\n".join(MARKUP))
def test_text_from_a_model_stays_text(saying, text):
    markdown = render(saying(text))
    assert all(line.isprintable() for line in markdown.split("\n"))
    blocks = PARSER.parse(markdown)
    assert [block.content for block in blocks if block.type == "html_block"] == [
        "<details>\n<summary>Details</summary>\n",
        "</details>\n",
    ]
    kinds = [re.sub("_(open|close)$", "", block.type) for block in blocks]
    ours = {"heading", "paragraph", "inline", "fence", "bullet_list", "list_item", "html_block"}
    assert set(kinds) <= ours
    assert kinds.count("heading") == 2 * 3
    for block in blocks:
        for index, token in enumerate(block.children or ()):
            is_label = token.type.startswith("strong") and index <= 3
            assert is_label or token.type in ("text", "code_inline")
            assert token.type != "text" or not LIVE.search(token.content)
