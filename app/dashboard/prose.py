"""A report's sentences as HTML. They quote the model, so nothing in them is taken as markup."""

from __future__ import annotations

import re
import textwrap
from itertools import groupby

from markupsafe import Markup, escape

from app.dashboard.highlighter import highlighted

_QUOTED = re.compile(r"`([^`\n]+)`")


def sentence(text: str) -> Markup:
    parts = _QUOTED.split(text)
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part
        for index, part in enumerate(parts)
    )


def hint(text: str) -> Markup:
    """Prose, and code in lines that are indented by four spaces."""
    blocks, in_code = [], False

    def is_code(line: str) -> bool:
        nonlocal in_code
        in_code = line.startswith("    ") if line.strip() else in_code
        return in_code

    for code, lines in groupby(text.split("\n"), is_code):
        block = textwrap.dedent("\n".join(lines)).strip("\n")
        if code:
            blocks.append(Markup("<pre><code>{}</code></pre>").format(highlighted(block, "python")))
        elif block:
            blocks.append(Markup("<p>{}</p>").format(sentence(block)))
    return Markup().join(blocks)


def marked(text: str, span: tuple[int, int] | None) -> Markup:
    if span is None or not 0 <= span[0] < min(span[1], len(text)):
        return escape(text)
    start, end = span
    return Markup("{}<mark>{}</mark>{}").format(text[:start], text[start:end], text[end:])
