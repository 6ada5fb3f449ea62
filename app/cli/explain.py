"""`modelkiln explain`: the page of a code, or the list of them."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator

from rich.console import Console
from rich.markdown import Markdown

from app.cli.errors import WrongCall
from modelkiln.contracts import catalogue
from modelkiln.render.lines import Line, joined, takes_colour


def run(options: Namespace) -> int:
    colour = takes_colour(sys.stdout)
    if options.code is None:
        sys.stdout.write(joined(_listing(), colour))
        return 0
    try:
        page = catalogue.page(options.code)
    except catalogue.UnknownCode as error:
        raise WrongCall(f"{error} `modelkiln explain` lists them all.") from None
    if colour:
        Console().print(Markdown(page.markdown, code_theme="ansi_dark"))
    else:
        sys.stdout.write(page.markdown)
    return 0


def _listing() -> Iterator[Line]:
    pages = catalogue.pages()
    width = max(len(page.code) for page in pages)
    for kind, title in (("failure", "Failures"), ("warning", "Warnings")):
        yield [(title, "bold")]
        for page in pages:
            if page.kind == kind:
                yield ["  ", (f"{page.code:{width}}", "cyan"), f"  {page.summary}"]
        yield []
    yield ["For what to do about one, with examples, run `modelkiln explain CODE`."]
